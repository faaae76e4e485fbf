"""Compiles the Triton kernels for a GPU that is not present, and prints each one's shared memory as JSON.

Arguments: COMPUTE_CAPABILITY PRECISION IN_CHANNELS OUT_CHANNELS. Triton's interpreter must be off.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from cifar_runs.fused.triton_kernels.backend import TritonBackend
from cifar_runs.fused.triton_kernels.launching import compile_only
from cifar_runs.fused.unit import Mixing, Norm, Unit


def run_all_block_configs(conv_pass, conv, *arguments):
    results = [conv_pass.run_candidate(conv, arguments, config) for config in conv_pass.list_configs(conv)]
    return results[0]


def run_first_block_config(conv_pass, conv, *arguments):
    return conv_pass.run_candidate(conv, arguments, conv_pass.list_configs(conv)[0])


def launch_all_variants(precision, in_channels, out_channels):
    """Launch every block size with every optional operation on, and the first block size with each one off."""
    backend, batch_size = TritonBackend(precision, torch.device("cpu")), 16
    dtype = torch.promote_types(backend.dtype, torch.float32)
    bn = torch.nn.BatchNorm2d(in_channels, dtype=dtype)
    factor, coefficient = torch.ones(batch_size, in_channels, dtype=dtype), torch.ones(batch_size, dtype=dtype)
    mixing = Mixing(coefficient, coefficient, torch.arange(batch_size))
    filters = torch.ones(out_channels, in_channels, 3, 3, dtype=dtype)
    x, odd_x = (torch.ones(batch_size, in_channels, size, size, dtype=backend.dtype) for size in (16, 7))
    for update in (False, True):
        statistics = backend.compute_statistics(bn, backend.compute_moments(x), x[:, 0].numel(), update)
    full = Unit(Norm(statistics, bn.weight, bn.bias, 1e-5, True), factor, True, factor, mixing, filters)
    variants = [
        (full, x, True, run_all_block_configs),
        (full._replace(filters=None), odd_x, True, None),
        (full._replace(noise=None, gain=None, mixing=None, stride=2), odd_x, False, run_first_block_config),
        (Unit(filters=filters[:, :, :1, :1]), x, False, run_first_block_config),
    ]
    for unit, x, has_addends, run_convolution in variants:
        backend.autotuner = SimpleNamespace(run_pass=run_convolution)
        y = x.new_ones(unit.get_output_shape(x))
        _, _, saved = backend.forward(unit, x, y if has_addends else None)
        backend.backward(unit, x, saved, y, x if has_addends else None, True)


def main(capability, precision, in_channels, out_channels):
    target = GPUTarget("cuda", int(capability), 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    run_kernel, pending = JITFunction.run, []
    JITFunction.run = lambda *arguments, **options: pending.append(run_kernel(*arguments, **options))
    with compile_only():
        launch_all_variants(precision, int(in_channels), int(out_channels))
    kernels = [kernel.result() for kernel in pending]
    print(json.dumps([[kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"])] for kernel in kernels]))


if __name__ == "__main__":
    main(*sys.argv[1:])
