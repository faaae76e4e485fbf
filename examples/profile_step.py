"""Profiles a training step on the CPU: python examples/profile_step.py resnet20 mixfeat 128"""

import sys
import time
from collections import Counter

from cifar_runs.bench.parts import BenchmarkConfig
from cifar_runs.bench.workloads import build_epoch_workload
from cifar_runs.fused.kernels import calls, passes

STEPS = 5
seconds, operations = Counter(), Counter()
get_kernel = calls.get_compiled_kernel


def get_timed_kernel(function, dtype):
    def call_and_time(*arguments):
        start_time = time.perf_counter()
        get_kernel(function, dtype)(*arguments)
        elapsed = time.perf_counter() - start_time
        if function is passes.fill_random:
            seconds["random numbers"] += elapsed
            return
        plan, x = arguments[0], arguments[4]
        kind = "Winograd" if plan.uses_winograd else {0: "no convolution", 1: "1×1", 3: "strided 3×3"}[plan.kernel_size]
        subsampling = 1 if function is passes.forward else arguments[-1]
        tiles = len(x) * plan.tiles_per_band * x.shape[1] / subsampling / plan.band_height
        products = 1 if function is passes.forward else 2
        seconds[kind] += elapsed
        operations[kind] += 2 * products * tiles * plan.matrix_count * plan.in_channels * plan.out_channels

    return call_and_time


model, method, batch_size = sys.argv[1], sys.argv[2], int(sys.argv[3])
settings = BenchmarkConfig("cpu", "fp32", quick=False).build_settings(model, method, batch_size, batch_size)
step = build_epoch_workload("ours", settings, "cpu", evaluate=False)
for _ in range(3):  # until the heap has stopped growing
    step()
calls.get_compiled_kernel, start_time = get_timed_kernel, time.perf_counter()
for _ in range(STEPS):
    step()
seconds["outside the kernels"] = time.perf_counter() - start_time - sum(seconds.values())
for kind, elapsed in seconds.most_common():
    rate = f" at {operations[kind] / elapsed / 1e9:.0f} GFLOPS" if operations[kind] else ""
    print(f"{kind}: {1000 * elapsed / STEPS:.1f} ms{rate}")
