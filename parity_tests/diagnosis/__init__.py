"""Fault localisation, and one entry for each known cause. docs/pitfalls.md lists them.

A cause is reported only if applying it reproduces the port's values, or if two settings that were read are unequal.
Diagnosis never changes a verdict.
"""
