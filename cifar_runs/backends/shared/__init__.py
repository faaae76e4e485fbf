"""The framework-independent part of the backends."""
