"""Every Triton kernel compiles for an A100 and an H100, within their shared memory. No GPU is needed."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Per thread block, from the table of compute capabilities in NVIDIA's CUDA programming guide.
MAX_SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
PRECISIONS = ("fp64", "fp32", "tf32", "bf16")
KERNEL_NAMES = {
    *("_pool_kernel", "_activation_kernel", "_norm_sums_kernel", "_input_gradient_kernel"),
    *("_convolution_kernel", "_activation_gradient_kernel", "_filter_gradient_kernel"),
}
# 128 channels select the largest blocks, which need the most shared memory.
CHANNELS = [(128, 128), (3, 16), (16, 16), (32, 64), (36, 12), (83, 332)]
QUICK_CASES = [(80, "bf16", 128, 128)]
CASES = [
    (capability, precision, *channels)
    for capability, precision, channels in itertools.product(MAX_SHARED_MEMORY, PRECISIONS, CHANNELS)
]


@pytest.mark.parametrize(
    ("capability", "precision", "in_channels", "out_channels"),
    [pytest.param(*case, marks=() if case in QUICK_CASES else pytest.mark.full) for case in CASES],
)
def test_kernels_compile_within_shared_memory(capability, precision, in_channels, out_channels):
    script = Path(__file__).with_name("triton_offline_compile.py")
    command = [sys.executable, script, *map(str, (capability, precision, in_channels, out_channels))]
    process = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert {name for name, _, _ in kernels} == KERNEL_NAMES
    for name, shared_memory, binary_size in kernels:
        assert shared_memory <= MAX_SHARED_MEMORY[capability] and binary_size > 0, name
