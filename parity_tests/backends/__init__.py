"""The only code that imports a framework. NumPy arrays go in and come out. Start at `registry.get_backend`."""

# The kinds of recorded case. They are here so that the command line can list them without importing NumPy.
CASE_KINDS = (
    *("mix", "mixfeat", "sampler", "batchnorm", "nesterov", "ndadam"),
    *("mn", "ncmn0", "ncmn1", "ncmn2", "network"),
)
