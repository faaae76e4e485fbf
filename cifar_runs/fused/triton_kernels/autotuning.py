"""Chooses, for each pass of each convolution, the fastest of cuDNN and our kernel's block sizes on this GPU."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from cifar_runs.common.files import write_atomically
from cifar_runs.fused.triton_kernels import candidates, convolution, cudnn
from cifar_runs.fused.triton_kernels.convolution import BlockConfig, Convolution
from cifar_runs.fused.triton_kernels.launching import IS_INTERPRETED, is_compile_only
from cifar_runs.protocol.precision import UNIT_ROUNDOFF

Candidate = BlockConfig | None  # None selects cuDNN

_CALLS_PER_GRAPH = 5
_REPLAY_COUNT = 7


class KernelMismatchError(RuntimeError):
    """A Triton kernel and cuDNN give different results for the same convolution."""


class ConvolutionPass(NamedTuple):
    """Two implementations of one pass. They take the same arguments, and ours also a `BlockConfig`."""

    name: str
    run_triton: Callable[..., Any]
    run_cudnn: Callable[..., Any]
    list_configs: Callable[[Convolution], list[BlockConfig]]

    def run_candidate(self, conv: Convolution, arguments: tuple[Any, ...], candidate: Candidate) -> Any:
        if candidate is None:
            return self.run_cudnn(conv, *arguments)
        return self.run_triton(conv, *arguments, candidate)


FORWARD = ConvolutionPass(
    "forward", convolution.run_convolution, cudnn.run_convolution, candidates.list_forward_configs
)
ACTIVATION_GRADIENT = ConvolutionPass(
    "activation_gradient",
    convolution.compute_activation_gradient,
    cudnn.compute_activation_gradient,
    candidates.list_activation_gradient_configs,
)
FILTER_GRADIENT = ConvolutionPass(
    "filter_gradient",
    convolution.compute_filter_gradient,
    cudnn.compute_filter_gradient,
    candidates.list_filter_gradient_configs,
)


class Autotuner:
    """Tunes a pass when it first runs with a shape, on that call's arguments, and caches the choice on disk."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.choices: dict[tuple[str, Convolution], Candidate] = {}

    def run_pass(self, conv_pass: ConvolutionPass, conv: Convolution, *arguments: Any) -> Any:
        key = (conv_pass.name, conv)
        if key not in self.choices:
            configs = conv_pass.list_configs(conv)
            if IS_INTERPRETED:  # its timings mean nothing
                return conv_pass.run_candidate(conv, arguments, configs[0])
            path = self._get_cache_path(conv_pass, conv)
            candidates_by_name = {repr(candidate).encode(): candidate for candidate in (None, *configs)}
            try:
                self.choices[key] = candidates_by_name[path.read_bytes()]
            except (OSError, KeyError):
                if is_compile_only():
                    for config in configs:
                        conv_pass.run_candidate(conv, arguments, config)
                    return conv_pass.run_candidate(conv, arguments, None)
                self.choices[key] = find_fastest(conv_pass, conv, arguments, configs)
                with contextlib.suppress(OSError):  # a read-only or full cache only costs tuning again
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, repr(self.choices[key]).encode())
        return conv_pass.run_candidate(conv, arguments, self.choices[key])

    def _get_cache_path(self, conv_pass: ConvolutionPass, conv: Convolution) -> Path:
        gpu = torch.cuda.get_device_name(self.device)
        versions = (triton.__version__, str(torch.__version__), _hash_kernel_sources())
        digest = hashlib.sha256(repr((gpu, versions, conv_pass.name, conv)).encode()).hexdigest()
        return Path(triton.knobs.cache.dir, "mixfeat-autotuning", digest[:32])


def find_fastest(
    conv_pass: ConvolutionPass, conv: Convolution, arguments: tuple[Any, ...], configs: list[BlockConfig]
) -> Candidate:
    """Return the fastest of cuDNN and `configs`. Raises KernelMismatchError if any config's result is wrong."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{conv} was not autotuned before the CUDA graph capture began.")
    run_candidate = functools.partial(conv_pass.run_candidate, conv, arguments)
    expected = _get_main_output(run_candidate(None)).double()
    # This detects a miscompiled kernel, not a loss of accuracy: cuDNN may use Winograd's or FFT algorithms.
    tolerance = UNIT_ROUNDOFF[conv.precision] ** 0.5 * float(expected.norm())
    timings: dict[Candidate, float] = {None: measure_seconds(functools.partial(run_candidate, None))}
    for config in configs:
        try:
            difference = float((_get_main_output(run_candidate(config)) - expected).norm())
        except OutOfResources:
            continue
        if expected.isfinite().all() and not difference <= tolerance:
            raise KernelMismatchError(
                f"The {conv_pass.name} pass of {conv} with {config} differs from cuDNN's by {difference:.3g}; "
                f"the tolerance is {tolerance:.3g}."
            )
        timings[config] = measure_seconds(functools.partial(run_candidate, config))
    torch.cuda.empty_cache()  # each timed graph leaves a private memory pool behind
    return min(timings, key=timings.__getitem__)


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the GPU time of one call inside a CUDA graph. The minimum is robust to other processes on the GPU."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_get_timing_stream(torch.cuda.current_device())):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(_CALLS_PER_GRAPH):
                function()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAY_COUNT + 1)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
    milliseconds = min(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return milliseconds / 1000 / _CALLS_PER_GRAPH


def _get_main_output(outputs: Any) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


@functools.cache
def _get_timing_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@functools.cache
def _hash_kernel_sources() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
