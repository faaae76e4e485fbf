"""Imports a user's `file.py:Name` and reads its signature, for the verifier and for training.

This package imports only the standard library.
"""
