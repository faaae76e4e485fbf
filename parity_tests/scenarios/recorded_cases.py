"""Computes the results of a recorded case with one of our mirrors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity_tests.backends.base import Backend
from parity_tests.backends.recording import RECORDING_DIRECTORY, Case, read_cases
from parity_tests.backends.registry import get_backend, is_chainer_installed
from parity_tests.comparison.arrays import Arrays
from parity_tests.scenarios.ncmn import NOISE_METHODS, NCMNCaller
from parity_tests.scenarios.optimizer import OptimizerCaller

OPTIMIZER_CLASS_NAMES = {"nesterov": "NesterovAG", "ndadam": "NDAdam"}  # in the mirrors, by kind of case
_MAX_GRADIENT_SIZE = 1000  # a network's larger gradients are omitted from its case, to keep the files small


def load_reference_cases(kind: str) -> list[Case]:
    """The recorded cases of `kind`. If Chainer is installed, their expected results are recomputed with it."""
    _, cases = read_cases(RECORDING_DIRECTORY, [kind])
    if not is_chainer_installed():
        return cases
    return [replace(case, expected=run_case(case, get_backend("chainer"), "float64")) for case in cases]


def run_case(case: Case, backend: Backend, dtype: str) -> Arrays:
    if case.kind in NOISE_METHODS:
        layer = getattr(backend.mirror, NOISE_METHODS[case.kind].mirror_class)
        return NCMNCaller(layer, backend, case, dtype, shift_only=True).run_case().arrays
    if case.kind in OPTIMIZER_CLASS_NAMES:
        optimizer = getattr(backend.mirror, OPTIMIZER_CLASS_NAMES[case.kind])
        return OptimizerCaller(optimizer, backend, case, dtype).run_steps()
    return _FUNCTIONS_BY_KIND[case.kind](case, backend, case.cast_inputs(dtype))


def _run_mixing(case: Case, backend: Backend, inputs: Arrays) -> Arrays:
    draw_names = ("a", "b", "perm") if case.kind == "mix" else ("r", "theta", "perm")
    draws = [backend.to_device(inputs[name]) for name in draw_names]
    y, backward = backend.run_training(lambda x: getattr(backend.mirror, case.kind)(x, *draws), [inputs["x"]])
    return {"y": y, "gx": backward(inputs["gy"])[0]}


def _run_batch_norm(case: Case, backend: Backend, inputs: Arrays) -> Arrays:
    mirror, x = backend.mirror, inputs["x"]
    layer = mirror.place(mirror.BatchNorm(x.shape[1]), x.dtype.name, backend.device)
    mirror.set_state(layer, mirror.get_state(layer) | {name: inputs[name] for name in ("weight", "bias")})
    y, backward = backend.run_training(layer, [x])
    return {"y": y, "gx": backward(inputs["gy"])[0]} | _collect_after_backward(backend, layer, x)


def build_case_network(case: Case, backend: Backend, inputs: Arrays) -> Any:
    """The network of `case`, with the state and draws of `inputs`, in their dtype."""
    mirror, x, settings = backend.mirror, inputs["x"], case.settings
    model = mirror.build_model(settings["model"], settings["classes"], settings["method"])
    mirror.place(model, x.dtype.name, backend.device)
    mirror.set_state(model, {name: inputs[name] for name in mirror.get_state(model)})
    sites = mirror.random_layers(model)
    mirror.set_draws(model, {site: [inputs[f"{site}.{draw}"] for draw in ("a", "b", "perm")] for site in sites})
    return model


def _run_network(case: Case, backend: Backend, inputs: Arrays) -> Arrays:
    model, x = build_case_network(case, backend, inputs), inputs["x"]
    loss, backward = backend.run_training(lambda x: model.loss(x, backend.to_device(inputs["labels"]))[0], [x])
    gx = backward(np.ones((), x.dtype))[0]
    return {"loss": np.asarray(loss), "gx": gx} | _collect_after_backward(backend, model, x)


def _collect_after_backward(backend: Backend, model: Any, x: np.ndarray) -> Arrays:
    """The parameters' gradients, the running statistics, and the output at inference."""
    gradients = backend.mirror.get_gradients(model)
    arrays = {f"grad.{name}": gradient for name, gradient in gradients.items() if gradient.size <= _MAX_GRADIENT_SIZE}
    arrays |= {name: array for name, array in backend.mirror.get_state(model).items() if "running_" in name}
    return arrays | {"y_inference": backend.run_inference(model, [x])}


_FUNCTIONS_BY_KIND: dict[str, Callable[[Case, Backend, Arrays], Arrays]] = {
    "mix": _run_mixing,
    "mixfeat": _run_mixing,
    "batchnorm": _run_batch_norm,
    "network": _run_network,
}
