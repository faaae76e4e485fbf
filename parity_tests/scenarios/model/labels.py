"""Adds labels to the inputs of two models that need them, and bypasses a reference's loss if the port has none."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity_tests.backends.base import ModelAdapter
from parity_tests.backends.execution import run_model
from parity_tests.backends.records import ModelCall, Observation, RunOptions
from parity_tests.errors import CouldNotCheck, try_candidates
from parity_tests.loading.signatures import get_signature
from parity_tests.scenarios.model.inputs import Inputs, LabelFormat

_LABEL_PARAMETERS = frozenset(("t", "y", "label", "labels", "target", "targets"))


def select_predictor(reference: ModelAdapter, port: ModelAdapter, inputs: Inputs) -> Inputs:
    """Against a bare predictor, make a classifier call its own predictor, and drop the labels from `inputs`."""
    if reference.predictor is None:
        return inputs
    call = _get_example_call(inputs)
    if _has_labels(reference, call):
        if _is_call_accepted(port.model, call, port.supplied_parameters):
            return inputs
        call = _remove_labels(call, reference.model.label_key)
    if not _is_call_accepted(port.model, call, port.supplied_parameters):
        return inputs
    reference.calls_predictor = True
    return replace(inputs, user_call=call if inputs.user_call else None, returns_predictions=True)


def needs_labels(reference: ModelAdapter, inputs: Inputs) -> bool:
    """Whether the reference requires one more positional argument than `inputs` has, and it is the labels."""
    call = _get_example_call(inputs)
    if reference.calls_predictor or not call.args:
        return False
    if reference.predictor is not None:
        return not _has_labels(reference, call) and reference.model.label_key in (-1, len(call.args))
    signature = _find_signature(reference.model)
    if signature is None or _is_call_accepted(reference.model, call):
        return False
    return not _LABEL_PARAMETERS.isdisjoint(list(signature.parameters)[len(call.args) :][:1])


def add_labels(reference: ModelAdapter, inputs: Inputs, prepare: Callable[[Inputs], Inputs]) -> Inputs:
    """Infer the labels from the shape of the predictions. `prepare` prepares the reference for some inputs."""

    def run_first_call(candidate: Inputs) -> Observation:
        return run_model(reference, {}, candidate.create_first_calls([False]), RunOptions(record=True))[0]

    if reference.predictor is None:  # class 0 exists in every model
        inputs = prepare(replace(inputs, label_format=LabelFormat((), 1)))
        layer_outputs = [call.y for call in run_first_call(inputs).layer_calls if call.y is not None]
        return replace(inputs, label_format=LabelFormat((), _get_sample_shape(layer_outputs[-1:])[0]))
    reference.calls_predictor = True
    inputs = prepare(inputs)
    shape = _get_sample_shape(list(run_first_call(inputs).outputs.values()))
    reference.calls_predictor = False
    formats = {
        LabelFormat(shape, None): "float targets",
        LabelFormat(shape, 2): "binary labels",
        LabelFormat(shape[1:], shape[0]): "class labels",
    }
    return try_candidates(
        list(reversed(formats)),
        lambda label_format: prepare(replace(inputs, label_format=label_format)),
        lambda label_format: f"Called with {formats[label_format]}",
    )


def _get_sample_shape(predictions: list[np.ndarray]) -> tuple[int, ...]:
    if len(predictions) != 1 or predictions[0].ndim < 2:
        raise CouldNotCheck("The models take labels, whose shape cannot be inferred. Give a batch with --inputs.")
    return predictions[0].shape[1:]


def _get_example_call(inputs: Inputs) -> ModelCall:
    return inputs.user_call or ModelCall("", (None,))


def _has_labels(classifier: ModelAdapter, call: ModelCall) -> bool:
    if isinstance(label_key := classifier.model.label_key, str):
        return label_key in call.kwargs
    if len(call.args) + len(call.kwargs) < 2 or not -len(call.args) <= label_key < len(call.args):
        return False
    return _is_call_accepted(classifier.predictor, _remove_labels(call, label_key))


def _remove_labels(call: ModelCall, label_key: int | str) -> ModelCall:
    if isinstance(label_key, str):
        kwargs: Mapping[str, Any] = {name: value for name, value in call.kwargs.items() if name != label_key}
        return replace(call, kwargs=kwargs)
    args = list(call.args)
    del args[label_key]
    return replace(call, args=tuple(args))


def _find_signature(model: Any) -> inspect.Signature | None:
    """That of the first of the frameworks' entry points that names its parameters, or None."""
    for name in ("__call__", "forward", "call"):
        if inspect.ismethod(method := getattr(model, name, None)):
            signature = get_signature(method)
            if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
                return signature
    return None


def _is_call_accepted(model: Any, call: ModelCall, ignored_names: Collection[str] = ()) -> bool:
    """A model that takes `*args` is assumed to accept any call. The parameters `ignored_names` take no argument."""
    try:
        if signature := _find_signature(model):
            parameters = [
                p for name, p in signature.parameters.items() if name not in ignored_names or name in call.kwargs
            ]
            signature.replace(parameters=parameters).bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True
