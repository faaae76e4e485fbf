"""The verification of a whole model, or of its training, against a reference."""
