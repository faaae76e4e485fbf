"""A single run: option parsing, the training loop, and loading and evaluating the result."""
