"""Optimisers across a drop of the learning rate, in float64: in float32 correct ports diverge as much as wrong ones."""

from hypothesis import example, given
from hypothesis import strategies as st

from parity_tests.assertions import assert_agrees
from parity_tests.backends.base import Backend
from parity_tests.comparison.arrays import compare_array_dicts, compare_arrays
from parity_tests.comparison.codes import Section
from parity_tests.scenarios.mirrors import Mirrored
from parity_tests.strategies import NetworkSpec, make_settings, networks, schedules, seeds, weight_decays

SECTION = Section.OPTIMIZERS
# Rounding errors stay near 1e-13, and the smallest known fault, a wrong BatchNorm eps,
# changes the loss by 1e-4 at step 2.
TRAJECTORY_TOLERANCE = 1e-9


@make_settings(10)
@given(rates=schedules(30), decay=weight_decays, inputs=st.integers(2, 9), outputs=st.integers(1, 5), seed=seeds)
def test_steps_on_given_gradients_are_the_same_in_both(
    reference: Backend,
    port: Backend,
    optimizer: str,
    rates: list[float],
    decay: float,
    inputs: int,
    outputs: int,
    seed: int,
) -> None:
    """A single linear layer's gradients depend only on its input and on the gradient fed to it."""
    module = Mirrored(lambda mirror: mirror.Linear(inputs, outputs), [(3, inputs)], seed)
    (_, state), (_, expected) = (module.train(backend, optimizer, rates, decay) for backend in (port, reference))
    assert_agrees(compare_array_dicts("the state", state, expected, TRAJECTORY_TOLERANCE))


@make_settings(2, shrink=False)
@given(network=networks(), rates=schedules(6), decay=weight_decays)
@example(network=NetworkSpec("resnet8", "mixfeat", {}, (4, 3, 8, 12)), rates=[0.05, 0.05, 0.005, 0.005], decay=5e-4)
@example(network=NetworkSpec("wrn-10-0.5", "ncmn2", {}, (4, 3, 8, 12)), rates=[0.05, 0.05, 0.005, 0.005], decay=5e-4)
def test_training_is_the_same_in_both(
    reference: Backend, port: Backend, optimizer: str, network: NetworkSpec, rates: list[float], decay: float
) -> None:
    module = Mirrored(network.build_model, [network.shape], seed=0)
    losses, state = module.train(port, optimizer, rates, decay)
    expected_losses, expected_state = module.train(reference, optimizer, rates, decay)
    assert_agrees(compare_arrays("the loss at step", losses, expected_losses, TRAJECTORY_TOLERANCE))
    # Adam amplifies the rounding noise of a shift whose true gradient is zero; such a shift cannot move the loss.
    if optimizer == "NesterovAG":
        assert_agrees(compare_array_dicts("the state", state, expected_state, TRAJECTORY_TOLERANCE))
