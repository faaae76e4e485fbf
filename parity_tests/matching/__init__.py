"""Finds the map between the tensors of two models. `search.find_weight_map` is the entry point."""
