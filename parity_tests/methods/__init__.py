"""Method-specific code: reference formulas, the distributions of the random draws, and recovery of those draws."""
