"""Every change that the verifier makes to global generators, operators and settings.

Each patch is a context manager that restores the previous state on exit. No other module patches anything.
"""
