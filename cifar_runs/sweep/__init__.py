"""Executes the runs of an experiment on local devices or on Dask workers."""
