"""Test cases stored as files, for verifying a port in any language. docs/case-format.md defines the format."""
