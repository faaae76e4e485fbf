"""Converting the weights and the optimiser state of a user's model, validated by running both models."""
