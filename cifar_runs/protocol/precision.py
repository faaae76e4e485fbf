"""The rounding error of each `--precision`, from which tolerances are derived."""

# Half the spacing of the least precise format that takes part in a product.
UNIT_ROUNDOFF = {"fp64": 2.0**-53, "fp32": 2.0**-24, "tf32": 2.0**-11, "bf16": 2.0**-8}
