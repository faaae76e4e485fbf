"""Result types, array comparison, tolerances and statistical tests. Nothing here runs a framework or writes text."""
