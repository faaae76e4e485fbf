"""Hypothesis strategies for the tests in this package, and the values with which the tests are parametrised."""

import contextlib
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

# Both mirrors have the same method and model registries, and only one of the two frameworks may be installed.
_MIRROR = importlib.import_module("torch_port" if importlib.util.find_spec("torch") else "chainer_ref")

SMALL_MODELS = (
    *("resnet8", "wrn-10-0.5", "cnn-10-0.5", "wrn-10-0.5x2", "resnet-b11"),
    *("densenet7", "densenet-bc10", "densenet-bc10-4", "pyramidnet11"),
)
# A test with a parameter of one of these names is parametrised over its values.
PARAMETER_VALUES = {
    "dtype": ("float64", "float32", "float16"),
    "method": tuple(_MIRROR.METHODS),
    "layer_method": tuple(name for name in _MIRROR.METHODS if name != "vanilla"),
    "optimizer": ("NesterovAG", "NDAdam"),
}

seeds = st.integers(0, 2**32 - 1)
precisions = st.sampled_from(("float64", "float32"))
norms = st.sampled_from(("BatchNorm", "ShiftOnlyBatchNorm"))
map_shapes = st.tuples(st.integers(2, 6), st.integers(1, 5), st.integers(2, 6), st.integers(2, 6))
weight_decays = st.sampled_from((5e-4, 0.0, 0.1))


def make_settings(count: int, shrink: bool = True) -> settings:
    """Return Hypothesis settings for `count` examples, which are deterministic unless a seed is given."""
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, *([Phase.shrink] if shrink else [])],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


@dataclass(frozen=True)
class Batch:
    """An input, the gradient of the output, and one call's draws."""

    x: np.ndarray
    gy: np.ndarray
    draws: tuple[np.ndarray, np.ndarray]  # (a, b) in an exact batch, otherwise (r, θ)
    perm: np.ndarray


# Every permutation of two items is its own inverse, so shrinking would hide a wrong inverse.
THREE_CYCLE = Batch(
    np.array([1.0, 2.0, 4.0]),
    np.array([7.0, -3.0, 5.0]),
    (np.array([0.5, -0.25, 0.125]), np.array([0.75, 0.375, -0.625])),
    np.array([1, 2, 0]),
)


@st.composite
def batches(draw: Any, dtype: str | None = None, exact: bool = False, small: bool = False) -> Batch:
    """Generate batches of any rank and memory layout.

    With `exact`, every sum is a multiple of 1/64 below 24, which is exactly representable even in float16.
    """
    max_length = 2 if small else 6
    batch_size = draw(st.integers(1, 2 * max_length), label="batch size")
    sample_shapes = hnp.array_shapes(min_dims=0, max_dims=2 if small else 4, max_side=max_length)
    shape = (batch_size, *draw(sample_shapes, label="sample shape"))
    array_dtype = np.dtype(dtype or draw(st.sampled_from(PARAMETER_VALUES["dtype"]), label="dtype"))
    if exact:
        elements: Any = st.integers(-8, 8)
        first_draw_elements = second_draw_elements = st.integers(-64, 64).map(lambda k: k / 64)
    else:
        elements = hnp.from_dtype(array_dtype, min_value=-16, max_value=16)
        first_draw_elements, second_draw_elements = (
            hnp.from_dtype(array_dtype, min_value=-limit, max_value=limit) for limit in (4, 7)
        )
    x, gy = (draw(hnp.arrays(array_dtype, shape, elements=elements), label=name) for name in ("x", "gy"))
    if not small and x.ndim > 1 and draw(st.booleans(), label="large enough for the port's one-pass kernel"):
        x, gy = (array.repeat(1 + 2**16 // array.size, axis=1) for array in (x, gy))
    axis_order = draw(st.permutations(range(len(shape))), label="order of the axes in memory")
    x = np.ascontiguousarray(x.transpose(axis_order)).transpose(np.argsort(axis_order))
    draws = (
        draw(hnp.arrays(array_dtype, batch_size, elements=first_draw_elements)),
        draw(hnp.arrays(array_dtype, batch_size, elements=second_draw_elements)),
    )
    return Batch(x, gy, draws, np.array(draw(st.permutations(range(batch_size)), label="perm")))


def make_options_strategy(method: str) -> st.SearchStrategy[dict[str, Any]]:
    """Generate any subset of the options that `method` accepts."""
    ranges = {"sigma": st.floats(0.01, 0.5), "alpha": st.floats(0.01, 4), "location": st.integers(1, 4)}
    method_spec = _MIRROR.METHODS[method]
    return st.fixed_dictionaries({}, optional={name: ranges[name] for name in ranges if getattr(method_spec, name)})


def list_compatible_models(method: str) -> list[str]:
    """Return the entries of SMALL_MODELS that support `method`."""
    models = []
    for model in SMALL_MODELS:
        with contextlib.suppress(ValueError):
            _MIRROR.check_combination(_MIRROR.parse_model(model), _MIRROR.METHODS[method])
            models.append(model)
    return models


@dataclass(frozen=True)
class NetworkSpec:
    """A built-in model, a method with its options, and the shape of the input batch."""

    model: str
    method: str
    options: dict[str, Any]
    shape: tuple[int, ...]

    def build_model(self, mirror: Any) -> Any:
        return mirror.build_model(self.model, 10, self.method, **self.options)


@st.composite
def networks(draw: Any, method: str | None = None) -> NetworkSpec:
    method = method or draw(st.sampled_from(PARAMETER_VALUES["method"]))
    model, batch_size = draw(st.sampled_from(list_compatible_models(method))), draw(st.integers(3, 5))
    return NetworkSpec(model, method, draw(make_options_strategy(method)), (batch_size, 3, 8, 12))


@st.composite
def schedules(draw: Any, max_steps: int) -> list[float]:
    """Generate a learning rate for each step, divided by 10 at the midpoint."""
    lr, step_count = draw(st.floats(0.01, 0.05)), draw(st.integers(4, max_steps))
    return [lr] * (step_count // 2) + [lr / 10] * (step_count - step_count // 2)
