"""The benchmark's results as Markdown, which is also readable in a terminal."""

import os
import platform
import re
import statistics
from pathlib import Path

import torch

from cifar_runs.bench.parts import CaseResult
from cifar_runs.bench.timing import Timing

# These do less work than ours, so the tables give our time as a multiple of theirs.
_LOWER_BOUNDS = ("copy", "vanilla")


def describe_hardware(device: str) -> str:
    """Return one line with the processor, any GPU, and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    host = f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} of {os.cpu_count()} threads"
    gpu = "" if device == "cpu" else f"{torch.cuda.get_device_name(device)}; "
    return f"{gpu}{host}; PyTorch {torch.__version__}, Python {platform.python_version()}"


def format_table(results: list[CaseResult]) -> str:
    others = list(dict.fromkeys(name for result in results for name in result.timings if name != "ours"))
    names = ["ours", *others]
    ratios = [f"time over {name}" if name in _LOWER_BOUNDS else f"speed over {name}" for name in others]
    rows = [["Case", *(f"{name}, ms" for name in names), *ratios, "peak MB", "warm-up, s"]]
    for result in results:
        timings = [result.timings.get(name) for name in names]
        rows.append(
            [
                result.case,
                *(_format_timing(timing) for timing in timings),
                *(f"{_compute_ratio(result, name):.2f}" if name in result.timings else "" for name in others),
                " / ".join("–" if t is None or t.peak_bytes is None else f"{t.peak_bytes / 1e6:.0f}" for t in timings),
                " / ".join("–" if t is None else f"{t.warm_up:.1f}" for t in timings),
            ]
        )
    if len(results) > 1:
        means = [
            statistics.geometric_mean(_compute_ratio(r, name) for r in results if name in r.timings) for name in others
        ]
        rows.append(["geometric mean", *[""] * len(names), *(f"{mean:.2f}" for mean in means), "", ""])
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _compute_ratio(result: CaseResult, name: str) -> float:
    return 1 / result.compute_speedup(name) if name in _LOWER_BOUNDS else result.compute_speedup(name)


def _format_timing(timing: Timing | None) -> str:
    if timing is None:
        return ""
    milliseconds = 1000 * timing.median
    return f"{milliseconds:{'.0f' if milliseconds >= 100 else '.3g'}} ±{timing.relative_spread:.0%}"
