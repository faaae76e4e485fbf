"""The gradients and settings on which an optimiser is tested after its main case."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from parity_tests.backends.recording import Case
from parity_tests.comparison.codes import Title
from parity_tests.comparison.messages import Text
from parity_tests.scenarios.optimizer import PARAMETER_SHAPES

STEP_COUNT = 12
_LONG_STEP_COUNT = 1200
_SHAPES_OF_OTHER_RANKS = {"rank3": (4, 3, 5), "rank5": (2, 3, 2, 2, 3), "wide": (130, 520), "pointwise": (4, 6, 1, 1)}
_MISSING_GRADIENT_STEPS = {"conv.weight": [0, 3, 4], "bn.bias": [2, 7]}


@dataclass(frozen=True)
class OptimizerScenario:
    title: Text
    case: Case
    optional: bool = False  # an optimiser may reject the case by raising an exception
    has_missing_gradients: bool = False


def create_optimizer_case(
    template: Case, gradient_scales: np.ndarray, extra_shapes: Mapping[str, tuple[int, ...]] | None = None
) -> Case:
    """A case with the settings of `template`, and one step for each of `gradient_scales`."""
    step_count = len(gradient_scales)
    rng, inputs, settings = np.random.default_rng(step_count), {}, dict(template.settings)
    for name, shape in {**PARAMETER_SHAPES, **(extra_shapes or {})}.items():
        inputs[name] = np.asarray(rng.normal(0, 0.3, shape), np.float32)
        gradients = rng.standard_normal((step_count, *shape)) * gradient_scales.reshape(-1, *(1,) * len(shape))
        inputs[f"grad.{name}"] = gradients.astype(np.float32)
    if "lr" in settings:
        settings["lr"] = np.repeat(settings["lr"], step_count // STEP_COUNT).tolist()
    return Case("", template.kind, settings, inputs)


def generate_edge_cases(main: Case) -> Iterator[OptimizerScenario]:
    """Extreme gradients, a long run, unusual shapes and missing gradients, with the settings of `main`."""
    small_scales = np.array([0, *np.geomspace(1e-12, 1e-3, STEP_COUNT - 1)])
    yield OptimizerScenario(Title.SMALL_GRADIENTS, create_optimizer_case(main, small_scales))
    yield OptimizerScenario(Title.LARGE_GRADIENTS, create_optimizer_case(main, np.geomspace(1, 1e6, STEP_COUNT)))
    yield OptimizerScenario(Title.STEPS(count=_LONG_STEP_COUNT), create_optimizer_case(main, np.ones(_LONG_STEP_COUNT)))
    ones = np.ones(STEP_COUNT)
    yield OptimizerScenario(Title.OTHER_RANKS, create_optimizer_case(main, ones, _SHAPES_OF_OTHER_RANKS), optional=True)
    yield OptimizerScenario(Title.SCALAR_PARAMETER, create_optimizer_case(main, ones, {"scalar": ()}), optional=True)
    case = create_optimizer_case(main, ones)
    for name, steps in _MISSING_GRADIENT_STEPS.items():
        case.inputs[f"grad.{name}"][steps] = np.nan
    yield OptimizerScenario(Title.MISSING_GRADIENTS, case, optional=True, has_missing_gradients=True)
