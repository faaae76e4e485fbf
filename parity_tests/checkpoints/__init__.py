"""Reading and writing checkpoint files. Importing this package imports no framework."""
