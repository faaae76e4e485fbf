"""Two prepared models, with the map between their tensors."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.dtypes import is_rounded_to_float32
from parity_tests.backends.execution import run_model
from parity_tests.backends.patching.draws import Coupling
from parity_tests.backends.pytree import tree_map_with_path
from parity_tests.backends.records import RunOptions, TensorInfo
from parity_tests.comparison.alignment import LAYOUT_TOLERANCE
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.output_layouts import (
    OutputLayout,
    find_output_layouts,
    has_candidate_layouts,
    measure_relative_error,
    requires_inferred_lengths,
)
from parity_tests.errors import UserCodeError
from parity_tests.matching.weight_map import WeightMap
from parity_tests.scenarios.model.inputs import Inputs
from parity_tests.scenarios.model.profile import ModelProfile
from parity_tests.scenarios.model.states import StatePair, StateSampler

_MAX_LAYOUT_ATTEMPTS = 8


@dataclass(frozen=True)
class ModelPair:
    """`setup.open_model_pair` creates it. Running a scenario does not change it."""

    reference_profile: ModelProfile
    port_profile: ModelProfile
    reference_sampler: StateSampler
    port_sampler: StateSampler
    weight_map: WeightMap
    inputs: Inputs
    modes: tuple[bool, ...]  # the values of `train` that are checked

    @property
    def reference(self) -> ModelAdapter:
        return self.reference_profile.model

    @property
    def port(self) -> ModelAdapter:
        return self.port_profile.model

    @functools.cached_property
    def has_float32_constants(self) -> bool:
        arrays = [self.reference.initial_state[name] for name in self.reference_profile.constants]
        arrays += [self.port.initial_state[name] for name in self.port_profile.fixed_tensors]
        return any(map(is_rounded_to_float32, [*arrays, *self.reference.float_attributes, *self.port.float_attributes]))

    def list_unpaired_tensors(self) -> list[tuple[ModelProfile, list[TensorInfo]]]:
        """The reference's, and then the port's."""
        return [
            (self.reference_profile, self.weight_map.unpaired_reference_tensors),
            (self.port_profile, self.weight_map.unpaired_port_tensors),
        ]

    def list_unused_pairs(self, used_by_reference: Collection[str], used_by_port: Collection[str]) -> list[str]:
        """The port's names of the paired trainable tensors that neither model used."""
        return [
            name
            for name, entry in self.weight_map.entries.items()
            if self.port.tensors[name].is_trainable and entry.reference_names and name not in used_by_port
            if not any(source in used_by_reference for source in entry.reference_names)
        ]

    @functools.cached_property
    def output_layouts(self) -> tuple[OutputLayout, ...]:
        """Chosen on one call with random weights. No later call can choose others."""
        calls, options = self.reference_profile.first_calls[:1], RunOptions(Coupling(suppress_noise=True))
        choices = []
        for attempt in range(_MAX_LAYOUT_ATTEMPTS):
            sampler = self.reference_sampler.create_independent_sampler(attempt) if attempt else self.reference_sampler
            states = replace(self, reference_sampler=sampler).sample_states()
            (actual,) = run_model(self.port, states.port, calls, options)  # the port's initial weights may be invalid
            if not has_candidate_layouts(self.reference_profile.first_run[0].outputs, actual.outputs):
                return ()
            (expected,) = run_model(self.reference, states.reference, calls, options)
            layouts = find_output_layouts(expected.outputs, actual.outputs)
            choices.append(
                (error := measure_relative_error(expected.outputs, actual.outputs, layouts), layouts, states)
            )
            # A sequence's last steps look like padding if these weights turn all of their ReLUs off.
            if error < LAYOUT_TOLERANCE or not requires_inferred_lengths(expected.outputs, actual.outputs):
                break
        _, layouts, states = min(choices, key=lambda choice: choice[0])
        return tuple(
            layout
            for layout in layouts
            if layout.operation != "merge" or layout.lengths or self._has_batch_axis(layout, states)
        )

    def _has_batch_axis(self, layout: OutputLayout, states: StatePair) -> bool:
        """Whether a change to the first sample changes only index 0 of one of the output's first two axes.

        A `reshape` in place of a `transpose` gives a 3-D array with no such axis, whose rows are all in order.
        """
        inputs, model = self.inputs, self.port if layout.is_port else self.reference
        if not inputs.user_call and inputs.shape[0] in inputs.shape[1:]:
            inputs = replace(inputs, shape=(max(inputs.shape) + 1, *inputs.shape[1:]))
        (call,) = inputs.create_first_calls(self.modes[:1])
        x = next(iter((*call.args, *call.kwargs.values())), None)
        if not isinstance(x, np.ndarray) or not x.ndim:
            return False

        def replace_first_sample(_: str, array: np.ndarray) -> np.ndarray:
            return np.concatenate([x[-1:], x[1:]]) if array is x else array

        args, kwargs = (tree_map_with_path(tree, replace_first_sample) for tree in (call.args, call.kwargs))
        try:
            before, after = (
                run_model(model, states.get_state(model), [probe], RunOptions())[0].outputs[layout.path]
                for probe in (call, replace(call, args=args, kwargs=kwargs))
            )
        except UserCodeError:
            return False
        is_changed = ~np.isclose(before, after, 1e-9, 0).all(axis=2)
        return any(len(mask) == len(x) and mask[0].any() and not mask[1:].any() for mask in (is_changed, is_changed.T))

    def sample_states(self, scale: float = 1.0) -> StatePair:
        """Random states that are equal on the paired tensors. An unpaired frozen parameter keeps its initial value."""
        reference_state = self.reference_sampler.sample_state(scale)
        for tensor in self.weight_map.unpaired_reference_tensors:
            if tensor.is_parameter and not tensor.is_trainable:
                del reference_state[tensor.name]
        port_state = {
            tensor.name: self.port_sampler.sample_tensor(tensor, scale)
            for tensor in self.weight_map.unpaired_port_tensors
            if tensor.is_trainable
        }
        port_state |= self.weight_map.to_port(reference_state)
        for vector in self.weight_map.derived_vectors:  # the map's v would hide that the port makes no iteration
            port_state[vector.name] = vector.compute_values(port_state, iterate=False)
        return StatePair(reference_state, port_state)

    def map_state(self, state: Arrays, from_port: bool) -> Arrays:
        """Map one model's state to the other, without the constants that still have their initial values."""
        constants = self.reference_profile.constants
        if from_port:
            entries = self.weight_map.entries
            constants = {name for name, entry in entries.items() if constants.issuperset(entry.reference_names)}
        initial_state = (self.port if from_port else self.reference).initial_state
        state = {
            name: array
            for name, array in state.items()
            if name not in constants or not np.array_equal(array, initial_state[name])
        }
        return self.weight_map.to_reference(state) if from_port else self.weight_map.to_port(state)
