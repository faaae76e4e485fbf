"""What is run for a layer, an optimiser, a model and training, and how a user's code is called."""
