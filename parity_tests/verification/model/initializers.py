"""Compares the initial distribution of each parameter. A difference is reported, but does not change the verdict."""

import functools

import numpy as np

from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.codes import Note
from parity_tests.comparison.messages import Text
from parity_tests.comparison.significance import Finding, compute_two_sample_p
from parity_tests.scenarios.model.pair import ModelPair
from parity_tests.scenarios.model.profile import ModelProfile

_MAX_SAMPLE_SIZE = 2**14
_MIN_CONSTANT_SIZE = 3  # in a smaller tensor, only a second construction tells a constant from a draw
_SUMMARY_COUNT = 3


def compare_initializers(pair: ModelPair) -> Text | None:
    """A note that names the port's parameters whose initial values have another distribution than the reference's."""
    expected_state, actual_state = pair.weight_map.to_port(pair.reference.initial_state), pair.port.initial_state
    samples = {
        name: (_sample_elements(actual_state[name]), _sample_elements(expected))
        for name, expected in expected_state.items()
        if pair.port.tensors[name].is_parameter and expected.size
    }

    @functools.cache
    def get_rebuilt_states() -> tuple[Arrays, Arrays]:
        return _rebuild_state(pair.port_profile), pair.weight_map.to_port(_rebuild_state(pair.reference_profile))

    def is_different(name: str) -> bool:
        actual, expected = samples[name]
        if np.allclose(actual, expected, 1e-6, 0):
            return False
        if actual.size < _MIN_CONSTANT_SIZE:
            return any(
                name in state and np.array_equal(_sample_elements(state[name]), values)
                for state, values in zip(get_rebuilt_states(), samples[name], strict=True)
            )
        if sorted(len(np.unique(values)) for values in samples[name]) in ([1, 1], [1, actual.size]):
            return True  # two constants, or a constant and a continuous distribution
        # Magnitudes are more sensitive to the scale. With Bonferroni's correction, all parameters count as one test.
        p_value = min(compute_two_sample_p(actual, expected), compute_two_sample_p(abs(actual), abs(expected)))
        return Finding(2 * len(samples) * p_value).is_significant

    if not (names := list(filter(is_different, samples))):
        return None
    summaries = [_summarize_samples(name, *samples[name]) for name in names[:_SUMMARY_COUNT]]
    return Note.INITIALIZERS_DIFFER(names=names, count=len(names), total=len(samples), summaries=summaries)


def _sample_elements(array: np.ndarray) -> np.ndarray:
    """Arrays of equal size are sampled at the same indices. Rounding to float32 makes equal constants tie."""
    values = array.ravel()
    if values.size > _MAX_SAMPLE_SIZE:
        values = values[np.random.default_rng(0).choice(values.size, _MAX_SAMPLE_SIZE, replace=False)]
    return values.astype(np.float32)


def _rebuild_state(profile: ModelProfile) -> Arrays:
    if profile.factory.is_instance:
        return {}
    with profile.rebuild_model() as model:
        return model.initial_state


def _summarize_samples(name: str, actual: np.ndarray, expected: np.ndarray) -> Text:
    return Note.INITIALIZER_SUMMARY(
        name=name,
        actual_mean=actual.mean(),
        actual_std=actual.std(),
        expected_mean=expected.mean(),
        expected_std=expected.std(),
    )
