"""Resolves `--kernels` to an implementation. A user's fused model is verified first, and a GPU's candidates timed."""

import gc
import importlib.util
import logging
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from cifar_runs.backends.kernels import get_unsupported_reason
from cifar_runs.backends.torch.step_comparison import State, SteppableTrainer, find_mismatch, measure_state_change
from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.fused.coverage import CoverageCounter
from cifar_runs.protocol.precision import UNIT_ROUNDOFF
from cifar_runs.protocol.settings import Settings

_log = logging.getLogger(__name__)

_MIN_TRITON_VERSION = (3, 6)
_MIN_COMPUTE_CAPABILITY = (8, 0)  # the first with tensor cores for TF32 and bfloat16
_TIMING_ROUNDS = 5
_STEPS_PER_ROUND = 3
# In rounding errors. Winograd's are 8 times PyTorch's, and the perturbed step must flip more ReLUs than they do.
_WINOGRAD_PERTURBATION = 32
# Found in the source text, since the model may make these calls only in a later step than the one that is verified.
_UNFUSABLE_CALL = re.compile(rb"\b(register_hook|retain_grad|autograd\.grad|torch\.compile)\s*\(")


class KernelChoice(NamedTuple):
    """An implementation of the layers. A run records both fields in its `environments`."""

    kernels: str  # "numba", "triton" or "torch"
    memory_format: str = "channels_last"  # or "contiguous", with "torch" only


NUMBA, TRITON, TORCH = KernelChoice("numba"), KernelChoice("triton"), KernelChoice("torch")
TORCH_CONTIGUOUS = KernelChoice("torch", "contiguous")


class CandidateTrainer(SteppableTrainer, Protocol):
    @property
    def evaluation_batch_size(self) -> int: ...

    def evaluate_split(self, split: str = "test", image_count: int | None = None) -> tuple[float, float]: ...


def select_kernels(
    requested: str,
    settings: Settings,
    device: str,
    previous_environment: Record | None,
    build_trainer: Callable[[KernelChoice], CandidateTrainer],
) -> KernelChoice:
    """Return the implementation for a run. `previous_environment` is the last one that the run recorded, if any.

    Raises InputError if `requested` names fused kernels, and they fail or are wrong for this model or GPU.
    """
    if settings.model_sha256 and previous_environment is not None:  # earlier releases never fused a user's model
        previous_environment = {"kernels": "torch", **previous_environment}
    recorded = _get_recorded_choice(previous_environment, device)
    if recorded is not None and requested not in ("auto", recorded.kernels):
        recorded = None
    if device != "cpu":
        return select_gpu_kernels(requested, settings, device, recorded, build_trainer)
    if requested != "auto":
        choice = KernelChoice(requested)
    elif recorded == TORCH or get_unsupported_reason("numba", device, settings):
        choice = TORCH
    else:
        choice = TRITON if recorded == TRITON and not get_triton_unavailable_reason(device) else NUMBA
    if settings.model_sha256 and choice not in (TORCH, recorded):
        return _select_user_model_kernels(choice, requested != "auto", settings, build_trainer)
    return choice


def _select_user_model_kernels(
    fused: KernelChoice,
    is_required: bool,
    settings: Settings,
    build_trainer: Callable[[KernelChoice], CandidateTrainer],
) -> KernelChoice:
    """Return `fused` if it saves time on the CPU and gives PyTorch's step. No timing is used, so this is repeatable."""
    trainer = build_trainer(TORCH)
    start = trainer.get_state()
    with CoverageCounter() as counter:
        trainer.train_step(0, 0.0)
    if not is_required and not counter.is_worth_fusing:
        return TORCH
    if (failure := _find_unfusable_call(settings)) is None:
        try:
            reference = _measure_reference(trainer, start, _WINOGRAD_PERTURBATION if fused == NUMBA else 1)
            del trainer
            gc.collect()  # a trainer with a user's code is in a reference cycle
            reference.verify_step(build_trainer(fused))
        except Exception as error:  # an error that does not come from fusing recurs in the unfused step
            failure = _describe_error(error)
    if failure is None:
        return fused
    if is_required:
        raise InputError(f"--kernels {fused.kernels} cannot be used: {failure}.")
    _log.warning("Using PyTorch's kernels, because %s cannot be fused: %s.", settings.model, failure)
    return TORCH


def _find_unfusable_call(settings: Settings) -> str | None:
    """Describe a call in the code of a run with a user's model that deferred tensors do not support."""
    for code in settings.files.codes if settings.model_sha256 else ():
        for name, source in code.sources.items():
            if match := _UNFUSABLE_CALL.search(source.content):
                return f"{name} calls {match[1].decode()}"
    return None


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}"


def select_gpu_kernels(
    requested: str,
    settings: Settings,
    device: str,
    recorded: KernelChoice | None,
    build_trainer: Callable[[KernelChoice], CandidateTrainer],
) -> KernelChoice:
    """Return the fastest implementation that is correct. Only one candidate holds GPU memory at a time."""
    if recorded is not None and recorded.kernels == "torch":
        return recorded
    if get_unsupported_reason("triton", device, settings) or (requested == "torch" and settings.has_user_code):
        return TORCH

    def run_candidate[Result](choice: KernelChoice, measure: Callable[[Any], Result]) -> Result:
        try:
            return measure(build_trainer(choice))
        finally:
            gc.collect()  # a trainer refers to itself through its captured step
            torch.cuda.empty_cache()

    timings: dict[KernelChoice, float] = {}
    failure = None if requested == "torch" else get_triton_unavailable_reason(device) or _find_unfusable_call(settings)
    if requested != "torch" and failure is None:
        reference, timings[TORCH] = run_candidate(
            TORCH, lambda trainer: (_measure_reference(trainer, trainer.get_state()), measure_step_seconds(trainer))
        )
        try:
            timings[TRITON] = run_candidate(TRITON, reference.verify_and_time)
        except Exception as error:  # compilers and drivers raise many types
            failure = _describe_error(error)
    if failure is not None:
        if requested == "triton":
            raise InputError(f"--kernels triton cannot be used: {failure}.")
        _log.warning("Using PyTorch's kernels, because the Triton kernels cannot be used: %s.", failure)
    if TRITON in timings and (requested == "triton" or recorded == TRITON):
        return TRITON
    # A user's layer may depend on the memory format, which `choose_layout` decides.
    for choice in (TORCH,) if settings.has_user_code else (TORCH, TORCH_CONTIGUOUS):
        if choice not in timings:
            timings[choice] = run_candidate(choice, measure_step_seconds)
    fastest = min(timings, key=timings.__getitem__)
    if TRITON in timings and fastest != TRITON:
        _log.warning(
            "Using PyTorch's kernels, because they are faster here: %.3g ms per step, against %.3g ms with Triton.",
            *(1000 * timings[choice] for choice in (fastest, TRITON)),
        )
    return fastest


def get_triton_unavailable_reason(device: str) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _MIN_TRITON_VERSION:
        return f"Triton {triton.__version__} is installed, and they need {'.'.join(map(str, _MIN_TRITON_VERSION))}"
    if device == "cpu":
        return None if triton.knobs.runtime.interpret else "on the CPU they need TRITON_INTERPRET=1"
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and the interpreter runs on the CPU only"
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < _MIN_COMPUTE_CAPABILITY:
        minimum = ".".join(map(str, _MIN_COMPUTE_CAPABILITY))
        return f"they need an NVIDIA GPU of compute capability {minimum} or later, and {device} is not one"
    return None


def measure_step_seconds(trainer: CandidateTrainer) -> float:
    """Return the duration of a step. The minimum over several rounds is robust to other processes on the GPU."""
    durations = []
    for _ in range(_TIMING_ROUNDS):
        started = time.perf_counter()
        for step in range(_STEPS_PER_ROUND):
            trainer.train_step(step, 0.0)
        trainer.pop_totals()  # synchronises with the device
        durations.append(time.perf_counter() - started)
    return min(durations) / _STEPS_PER_ROUND


class StepMismatchError(RuntimeError):
    """The fused step and PyTorch's own give different results."""


class _ReferenceStep(NamedTuple):
    """What one step does with PyTorch's own operators."""

    start: State
    result: State
    perturbed_result: State  # from weights that differ by rounding, which measures the step's sensitivity to it

    def verify_step(self, trainer: CandidateTrainer) -> None:
        eps = 2 * UNIT_ROUNDOFF[trainer.settings.precision]
        if mismatch := find_mismatch(_measure_step(trainer, self.start), self.result, self.perturbed_result, eps):
            raise StepMismatchError(f"the fused step does not match PyTorch's: {mismatch}")

    def verify_and_time(self, trainer: CandidateTrainer) -> float:
        self.verify_step(trainer)
        return measure_step_seconds(trainer)


def _measure_reference(trainer: CandidateTrainer, start: State, perturbation: int = 1) -> _ReferenceStep:
    random = np.random.default_rng(0)
    eps = 2 * perturbation * UNIT_ROUNDOFF[trainer.settings.precision]
    perturbed = {
        name: (array * (1 + eps * random.uniform(-1, 1, array.shape))).astype(array.dtype)
        for name, array in start.items()
        if name.endswith(".weight")
    }
    return _ReferenceStep(start, _measure_step(trainer, start), _measure_step(trainer, start | perturbed))


def _measure_step(trainer: CandidateTrainer, start: State) -> State:
    """Return the state change and the loss of one step, and the inference loss after it."""
    changes = measure_state_change(trainer, start)
    return changes | {"inference loss": np.array(trainer.evaluate_split(image_count=trainer.evaluation_batch_size)[0])}


def _get_recorded_choice(environment: Record | None, device: str) -> KernelChoice | None:
    """Return the choice in `environment` if it was made for the same kind of device."""
    if environment is None or "kernels" not in environment:
        return None
    if environment.get("gpu") != (None if device == "cpu" else torch.cuda.get_device_name(device)):
        return None
    choice = KernelChoice(environment["kernels"], environment.get("memory_format", "channels_last"))
    return choice if choice in (NUMBA, TRITON, TORCH, TORCH_CONTIGUOUS) else None
