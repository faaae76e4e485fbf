"""BatchNorm and each method's layer: outputs, gradients and statistics, in training and at inference."""

import inspect
from typing import Any

from hypothesis import given
from hypothesis import strategies as st

from parity_tests.assertions import assert_agrees
from parity_tests.backends.base import Backend
from parity_tests.comparison.codes import Section
from parity_tests.scenarios.mirrors import Mirrored
from parity_tests.strategies import make_options_strategy, make_settings, map_shapes, norms, precisions, seeds

SECTION = Section.LAYERS
Shape = tuple[int, ...]


@make_settings(30)
@given(norm=norms, shape=map_shapes, precision=precisions, seed=seeds)
def test_batchnorm_is_the_same_in_both(
    reference: Backend, port: Backend, norm: str, shape: Shape, precision: str, seed: int
) -> None:
    module = Mirrored(lambda mirror: getattr(mirror, norm)(shape[1]), [shape], seed)
    assert_agrees(module.compare_results(reference, port, precision, trials=6))


@make_settings(10)
@given(data=st.data(), norm=norms, shape=map_shapes, precision=precisions, seed=seeds)
def test_the_layer_is_the_same_in_both(
    reference: Backend,
    port: Backend,
    layer_method: str,
    data: st.DataObject,
    norm: str,
    shape: Shape,
    precision: str,
    seed: int,
) -> None:
    options, channels = data.draw(make_options_strategy(layer_method)), shape[1]

    def build_layer(mirror: Any) -> Any:
        method_spec = mirror.resolve_method(layer_method, **options)
        if method_spec.join:
            return method_spec.join(2, 3)
        if method_spec.noise:
            layers = [
                getattr(mirror, norm)(channels) if name.startswith("bn") else mirror.Conv(channels, channels, 3)
                for name in inspect.signature(method_spec.noise).parameters
                if name.startswith(("conv", "bn"))
            ]
            return method_spec.noise(*layers, method_spec.sigma)
        return (method_spec.site or method_spec.on_input or method_spec.mixup)(method_spec.sigma or method_spec.alpha)

    method_spec = port.mirror.METHODS[layer_method]
    shapes = [shape] * (1 + method_spec.branches if method_spec.join else 1)
    assert_agrees(Mirrored(build_layer, shapes, seed).compare_results(reference, port, precision, trials=6))
