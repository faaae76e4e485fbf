"""The NumPy adapter, through which a layer of any other framework is verified."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend, ForwardPass, get_first_output, is_adapter_result
from parity_tests.errors import CouldNotCheck

NUMPY_ADAPTER_HINT = (
    "Wrap it in the NumPy adapter, a function of an array that returns (y, backward): see docs/validating.md."
)


class NumpyBackend(Backend):
    """Runs a function that returns (y, backward).

    >>> y, backward = NumpyBackend().run_training(lambda x: (2 * x, lambda gy: 2 * gy), [np.ones(1)])
    >>> y, backward(np.ones(1))
    (array([2.]), [array([2.])])
    """

    framework, name, version, tensor_type = "numpy", "a NumPy adapter", np.__version__, np.ndarray

    def to_device(self, array: np.ndarray) -> np.ndarray:
        return array.copy(order="K")

    def forward(
        self, function: Callable[..., Any], inputs: Sequence[np.ndarray], train: bool = True, grad: bool = True
    ) -> ForwardPass:
        arguments = [self.to_device(x) for x in inputs]
        result = function(*arguments)
        if not is_adapter_result(result):
            raise CouldNotCheck(
                f"The port returned {type(result).__name__}, which has no gradient. {NUMPY_ADAPTER_HINT}"
            )
        y, backward = result
        return ForwardPass(arguments, np.asarray(y), lambda gy: [np.asarray(get_first_output(backward(gy)))])
