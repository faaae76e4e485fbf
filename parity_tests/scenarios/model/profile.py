"""Classifies one model's tensors by running it and by constructing it a second time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.execution import run_model
from parity_tests.backends.records import RUNNING_STATISTICS, MixingSite, ModelCall, Observation, RunOptions
from parity_tests.matching.layouts import find_recurrent_cells
from parity_tests.scenarios.model.factories import ModelFactory


@dataclass(frozen=True)
class ModelProfile:
    """Each property is computed on first use, since most verifications need only some of them."""

    factory: ModelFactory
    model: ModelAdapter
    first_calls: Sequence[ModelCall]  # one for each mode
    seed: int

    @functools.cached_property
    def first_run(self) -> tuple[Observation, ...]:
        """`first_calls` on the model's initial state."""
        return run_model(self.model, {}, self.first_calls, RunOptions())

    @property
    def sites(self) -> tuple[MixingSite, ...]:
        return self.first_run[-1].sites

    @functools.cached_property
    def used_tensors(self) -> set[str]:
        return {name for observation in self.first_run for name in observation.used_tensors}

    def is_modified_by_calls(self, tensor_name: str) -> bool:
        return any(tensor_name in observation.changed_state for observation in self.first_run)

    @functools.cached_property
    def fixed_tensors(self) -> list[str]:
        """The tensors that are neither trainable nor running statistics."""
        tensors = self.model.tensors.values()
        return [tensor.name for tensor in tensors if not tensor.is_trainable and tensor.role not in RUNNING_STATISTICS]

    @functools.cached_property
    def random_tensors(self) -> set[str]:
        """The tensors whose values differ between two constructions. None are known for an instance."""
        if self.factory.is_instance:
            return set()
        with self.rebuild_model() as other:
            return {
                name
                for name, array in self.model.initial_state.items()
                if not np.array_equal(array, other.initial_state.get(name, ()))
            }

    @functools.cached_property
    def random_buffers(self) -> set[str]:
        return {name for name in self.fixed_tensors if name in self.random_tensors}

    @functools.cached_property
    def constants(self) -> set[str]:
        """The buffers that are equal in every construction and that no call modifies: part of the model's function."""
        buffers = (name for name in self.fixed_tensors if not self.model.tensors[name].is_parameter)
        return {name for name in buffers if not self.is_modified_by_calls(name)} - self.random_buffers

    @functools.cached_property
    def custom_vectors(self) -> list[str]:
        """The trainable vectors and scalars outside stock layers, such as a temperature."""
        layers = self.model.layers
        cell_tensors = {
            tensor.name
            for cell in find_recurrent_cells(layers)
            for tensors in cell.tensors_by_role.values()
            for tensor in tensors
        }
        return [
            tensor.name
            for layer in layers.values()
            if layer.kind == "other"
            for tensor in layer.tensors.values()
            if tensor.is_trainable and tensor.name not in cell_tensors and not tensor.is_matrix
        ]

    @contextlib.contextmanager
    def rebuild_model(self) -> Iterator[ModelAdapter]:
        """Construct the model again with another seed. The factory must not be an instance."""
        model = self.factory.build_model(self.seed + 1)
        model.calls_predictor = self.model.calls_predictor
        model.boundary = self.model.boundary
        with model.preserve_state():
            model.prepare_for_calls(self.first_calls, self.model.wraps_inputs)
            yield model
