"""Utilities that every subpackage may import: errors, file I/O, text formatting and process setup."""
