"""A user's model or method: its source files, its hash and its state. This package imports no framework."""
