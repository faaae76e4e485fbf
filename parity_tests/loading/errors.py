"""The exception of this package."""


class LoadError(Exception):
    """A target cannot be loaded. If the user's code raised an exception, that is the `__cause__`."""
