"""The verification of a MixFeat layer, or of a variant of it."""
