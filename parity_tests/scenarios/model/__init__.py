"""Scenarios for two whole models: building the pair, choosing inputs and states, running and comparing."""
