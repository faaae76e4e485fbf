"""Random pairs of models from a grammar of layers, with their ground truth, which does not use the verifier.

A grammar rule takes the shape of one sample and returns (Chainer function, PyTorch function, output shape). The port is
written in one of several styles. Each `self.mutate_...` call is a mutation point, where a fault can be injected.

`python -m generated_pairs` verifies a range of seeds.
"""

from .direct_run import measure_direct_error
from .frameworks import F, FunctionLayer, L, Port, Reference, chainer, chainer_ref, create_parameter
from .model_rules import GeneratedPair
from .selection import find_detectable_mutation

__all__ = [
    "F",
    "FunctionLayer",
    "GeneratedPair",
    "L",
    "Port",
    "Reference",
    "chainer",
    "chainer_ref",
    "create_parameter",
    "find_detectable_mutation",
    "measure_direct_error",
]
