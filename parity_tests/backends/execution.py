"""Runs a model of any framework in float64, and returns what was observed."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.dtypes import is_rounded_to_float32, upcast_to_64_bit
from parity_tests.backends.patching.draws import DrawStream, create_keyed_rng
from parity_tests.backends.patching.generators import get_global_rng_states, patch_global_rngs, seed_global_rngs
from parity_tests.backends.pytree import tree_leaves_with_path, tree_map_with_path
from parity_tests.backends.records import ModelCall, Observation, OptimizerStep, RunOptions
from parity_tests.comparison.arrays import Arrays
from parity_tests.comparison.output_layouts import OutputLayout, align_outputs, restore_layouts
from parity_tests.errors import wrap_user_errors


def run_model(
    model: ModelAdapter, state: Mapping[str, np.ndarray], calls: Sequence[ModelCall], options: RunOptions
) -> tuple[Observation, ...]:
    """Make `calls` in order, starting from `state`. A tensor that `state` lacks starts from its initial value."""
    model.reset_state()
    loaded_state = model.initial_state | dict(state)
    model.load_state(loaded_state)
    seed = 2 * options.coupling.seed + model.is_port
    with model.target.enable_modules(), seed_global_rngs(seed), np.errstate(all="ignore"):
        return tuple(_run_call(model, loaded_state, call, index, options) for index, call in enumerate(calls))


def _run_call(
    model: ModelAdapter, loaded_state: Arrays, call: ModelCall, call_index: int, options: RunOptions
) -> Observation:
    backend, rng_states_before = model.backend, get_global_rng_states()
    draws = DrawStream(options.coupling, call_index, model.is_port, call.scalar_uniform)
    args, kwargs, leaves = _convert_arguments(model, call)
    input_gradients: Arrays = {}
    gradients: Arrays = {}
    used_rng_in_backward, step = False, None
    if call.update and model.schedule:
        model.schedule.run_until_iteration(call.iteration)
    with wrap_user_errors("in training" if call.train else "at inference", f"The {model.name} model"):
        tracer = model.create_tracer(call, options, draws)
        with tracer.trace_forward(), patch_global_rngs(draws):
            tracer.record_inputs(leaves.values())
            returned = dict(tree_leaves_with_path(model.call_model(call, args, kwargs), backend.tensor_type))
            tensors = {
                path: tracer.convert_output(path, y)
                for path, y in returned.items()
                if isinstance(y, backend.tensor_type)
            }
            tracer.record_outputs(tensors)
        outputs = {
            path: upcast_to_64_bit(backend.to_numpy(tensors[path]) if path in tensors else y)
            for path, y in returned.items()
            if path in tensors or isinstance(y, np.ndarray)
        }
        layouts = [layout for layout in options.output_layouts if layout.is_port == model.is_port]
        if call.backward:
            rng_states_after_forward = get_global_rng_states()
            output_gradients = _create_native_gradients(call, tensors, outputs, layouts)
            input_gradients, gradients = tracer.backward(output_gradients, leaves)
            used_rng_in_backward = get_global_rng_states() != rng_states_after_forward
        if call.update:
            gradients = {name: gradient.copy() for name, gradient in gradients.items()}  # a step may overwrite them
            step = _run_optimizer_step(model, call)
    returned_float32 = any(isinstance(y, np.ndarray) and is_rounded_to_float32(y) for y in returned.values())
    return Observation(
        outputs=align_outputs(outputs, layouts, model.is_port),
        unreadable_outputs={path: type(y).__name__ for path, y in returned.items() if path not in outputs},
        input_gradients=input_gradients,
        gradients=gradients,
        changed_state={
            name: upcast_to_64_bit(array)
            for name, array in model.iter_state()
            if not np.array_equal(array, loaded_state[name])
        },
        used_tensors=tuple(tracer.used_tensors),
        layer_calls=tuple(tracer.layer_calls),
        output_nodes=tracer.output_nodes,
        sites=tuple(tracer.sites),
        draw_requests=tuple(draws.requests),
        generator_samples=tuple(draws.generator_samples),
        dropout_inputs=draws.dropout_inputs,
        step=step,
        used_float32=tracer.used_float32 or returned_float32,
        has_underflow=tracer.has_underflow,
        used_global_rng=get_global_rng_states() != rng_states_before,
        used_global_rng_in_backward=used_rng_in_backward,
    )


def _run_optimizer_step(model: ModelAdapter, call: ModelCall) -> OptimizerStep:
    backend, optimizer = model.backend, model.optimizer
    if call.lr_factor != 1:
        backend.scale_learning_rate(optimizer, call.lr_factor)
    settings_before = backend.get_optimizer_settings(optimizer)
    thresholds: list[float] = []
    with backend.disable_clipping_eps(thresholds) if call.disable_clipping_eps else contextlib.nullcontext():
        backend.apply_gradients(optimizer)
    return OptimizerStep(settings_before, backend.get_optimizer_settings(optimizer), tuple(thresholds))


def _convert_arguments(model: ModelAdapter, call: ModelCall) -> tuple[Any, Any, dict[str, Any]]:
    """Return args and kwargs in the model's framework, and the leaf tensor of each differentiable input by path."""
    leaves = {}

    def convert_input(path: str, array: np.ndarray) -> Any:
        argument, leaf = model.convert_input(array)
        if leaf is not None:
            leaves[path] = leaf
        return argument

    args, kwargs = (tree_map_with_path(tree, convert_input, "input") for tree in (call.args, call.kwargs))
    return args, kwargs, leaves


def _create_native_gradients(
    call: ModelCall, tensors: Mapping[str, Any], outputs: Arrays, layouts: Sequence[OutputLayout]
) -> list[tuple[Any, np.ndarray]]:
    """Gradients that are equal in both models once `layouts`, which are this model's, are applied."""
    if not layouts:
        return create_output_gradients(call, tensors, outputs)
    outputs = {path: y for path, y in outputs.items() if path in tensors and y.dtype.kind == "f"}
    arranged = align_outputs(outputs, layouts, layouts[0].is_port)
    gradients = dict(create_output_gradients(call, {path: path for path in arranged}, arranged))
    return [(tensors[path], gy) for path, gy in restore_layouts(gradients, outputs, layouts).items()]


def create_output_gradients(
    call: ModelCall, tensors: Mapping[str, Any], outputs: Arrays
) -> list[tuple[Any, np.ndarray]]:
    """Pair each float output with a random gradient or, in a training step, the loss alone with a constant one."""
    shapes = {path: outputs[path].shape for path in tensors if outputs[path].dtype.kind == "f"}
    if call.update and call.returns_predictions:
        first_outputs = [(tensors[path], outputs[path]) for path in list(shapes)[:1]]
        return [(tensor, call.loss_factor * np.tanh(y) / y.size) for tensor, y in first_outputs]
    if call.update:
        return [(tensors[path], np.full(shapes[path], float(call.loss_factor))) for path in list(shapes)[:1]]
    return [
        (tensors[path], np.asarray(call.loss_factor * create_keyed_rng("gradient", path).uniform(-1, 1, shape)))
        for path, shape in shapes.items()
    ]
