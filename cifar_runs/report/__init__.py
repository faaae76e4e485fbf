"""Tables and figures that compare a directory of runs with the published results. No framework is imported."""
