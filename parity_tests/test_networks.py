"""Blocks and whole networks of every family, with every method."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from parity_tests.assertions import assert_agrees
from parity_tests.backends.base import Backend
from parity_tests.comparison.arrays import compare_array_dicts, compare_arrays
from parity_tests.comparison.codes import Section
from parity_tests.comparison.tolerances import FLOAT64_EPS, SAFETY_FACTOR
from parity_tests.scenarios.mirrors import Mirrored
from parity_tests.strategies import NetworkSpec, make_settings, networks, precisions, seeds

SECTION = Section.NETWORKS


@make_settings(8)
@given(network=networks(), precision=precisions, seed=seeds)
def test_one_seed_gives_the_same_initial_state(
    reference: Backend, port: Backend, network: NetworkSpec, precision: str, seed: int
) -> None:
    states = []
    for backend in (port, reference):
        model = backend.mirror.place(network.build_model(backend.mirror), precision, backend.device)
        backend.mirror.initialize(model, np.random.default_rng(seed))
        states.append(backend.mirror.get_state(model))
    assert_agrees(compare_array_dicts("the state", *states))


@make_settings(15, shrink=False)
@given(network=networks(), precision=precisions, seed=seeds)
def test_blocks_are_the_same_in_both(
    reference: Backend, port: Backend, network: NetworkSpec, precision: str, seed: int
) -> None:
    """At these depths a stage is one block; the second also changes the shape."""
    model = network.build_model(port.mirror).eval()
    channels = model.stage1(model.stem(port.to_device(np.zeros((1, 3, 4, 4), np.float32)))).shape[1]
    block = Mirrored(lambda mirror: network.build_model(mirror).stage2, [(network.shape[0], channels, 4, 6)], seed)
    assert_agrees(block.compare_results(reference, port, precision))


@make_settings(2, shrink=False)
@given(data=st.data(), precision=precisions, seed=seeds)
def test_networks_are_the_same_in_both(
    reference: Backend, port: Backend, method: str, data: st.DataObject, precision: str, seed: int
) -> None:
    network = data.draw(networks(method))
    assert_agrees(Mirrored(network.build_model, [network.shape], seed).compare_results(reference, port, precision))


def test_resnet20_with_mixfeat_is_the_same_in_both(reference: Backend, port: Backend) -> None:
    module = Mirrored(lambda mirror: mirror.build_model("resnet20"), [(4, 3, 32, 32)], seed=0)
    for precision in ("float64", "float32"):
        assert_agrees(module.compare_results(reference, port, precision))


@make_settings(2, shrink=False)
@given(network=networks("mixfeat"), seed=seeds)
def test_networks_have_their_numerical_gradient(
    reference: Backend, port: Backend, network: NetworkSpec, seed: int
) -> None:
    """Each mirror's gradient along a random direction, against central differences with the ReLU masks fixed."""
    module, step = Mirrored(network.build_model, [network.shape], seed), 1e-5
    masks: list[np.ndarray] = []
    with port.record_relu_masks(masks):
        gradients = {port.name: module.compute_results(port, "float64")["gradient"]}
    gradients[reference.name] = module.compute_results(reference, "float64")["gradient"]
    shapes = {name: g.shape for name, g in sorted(gradients[reference.name].items()) if name != "of input 0"}
    direction = {name: module.sample_normal(key, shapes[name], "float64") for key, name in enumerate(shapes, 2)}
    norm = np.sqrt(sum(np.vdot(values, values) for values in direction.values()))

    def compute_loss(distance: float) -> float:
        model = module.create_module(reference, "float64")
        state = reference.mirror.get_state(model)
        shifted_state = {name: state[name] + distance / norm * direction[name] for name in direction}
        reference.mirror.set_state(model, state | shifted_state)
        x = module.sample_normal(1, network.shape, "float64")
        with reference.replay_relu_masks(masks):
            loss, _ = reference.run_training(module.get_training_function(reference, model), [x])
        return float(loss * module.sample_normal(0, (), "float64"))

    estimate, coarse_estimate = ((compute_loss(h) - compute_loss(-h)) / (2 * h) for h in (step, 2 * step))
    # Doubling the step quadruples the truncation error; the rest is the loss's rounding, divided by the step.
    tolerance = abs(coarse_estimate - estimate) + SAFETY_FACTOR * FLOAT64_EPS * abs(compute_loss(0)) / step
    for name, gradient in gradients.items():
        slope = sum(np.vdot(gradient[key], direction[key]) for key in direction) / norm
        assert_agrees(compare_arrays(f"{name}'s slope", slope, estimate, tolerance))
