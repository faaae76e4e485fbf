"""The benchmark measures the workloads that it names. No test here depends on a timing."""

import functools
import itertools
import json
import os
from pathlib import Path

import pytest
import torch

import torch_port
from cifar_runs.bench import baselines, tables, workloads
from cifar_runs.bench.parts import PARTS, BenchmarkConfig, CaseResult
from cifar_runs.bench.timing import Timing, open_timer

EXAMPLE = Path(__file__).parents[2] / "examples" / "small_net.py"


class InProcessTimer:
    def time_interleaved(self, factories, concurrent=()):
        for factory in factories.values():
            factory()()
        return {name: Timing([1.0, 1.0], 0.0, None) for name in factories}


@pytest.mark.parametrize("part", [part for part in PARTS if part != "verify"])
def test_every_implementation_of_a_part_runs(part):
    (result,) = PARTS[part](
        BenchmarkConfig("cpu", "fp32", quick=True, user_models=(f"{EXAMPLE}:SmallNet",)), InProcessTimer()
    )
    assert next(iter(result.timings)) == "ours" and result.case in tables.format_table([result])


def test_skipped_baseline_is_not_built():
    config = BenchmarkConfig("cpu", "fp32", quick=True, user_models=("resnet8",), skipped_baselines=("stock",))
    (result,) = PARTS["own"](config, InProcessTimer())
    assert list(result.timings) == ["ours"]


def test_failing_command_is_not_timed():
    with open_timer("cpu", 2) as timer, pytest.raises(RuntimeError, match="exited with status 2"):
        timer.time_command(["unknown"])


def test_the_stock_layer_computes_mixfeat():
    x = torch.randn(8, 3, 2, 2, dtype=torch.float64)
    outputs = []
    for layer in (baselines.StockMixFeat(), torch_port.MixFeat()):
        torch.manual_seed(0)
        outputs.append(layer(x))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("tuned", [False, True])
def test_baseline_reduces_the_test_error(tiny_data, tiny_settings, monkeypatch, tuned):
    from cifar_runs.protocol.batches import Batches

    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    torch.manual_seed(0)
    settings = tiny_settings(precision="fp32", batch_size=8)
    baseline = baselines.Baseline(settings, Batches(settings, tiny_data), "cpu", tuned)
    assert not torch_port.random_layers(baseline.model)
    for _ in range(6):
        baseline.train()
    assert baseline.evaluate_split() < 23 / 3


def test_multiplication_count_of_resnet20():
    assert workloads.count_multiplications("resnet20") == 40_812_544


def test_ratios_are_per_image_and_inverted_for_lower_bounds():
    timings = {name: Timing([seconds] * 3, 0, None) for name, seconds in (("ours", 2), ("chainer", 3), ("copy", 0.5))}
    cells = (
        tables.format_table([CaseResult("case", timings, {"ours": 10, "chainer": 1, "copy": 10})])
        .splitlines()[-1]
        .split("|")
    )
    assert [cell.strip() for cell in cells[5:7]] == ["15.00", "4.00"]


def build_logging_workload(name, path):
    def log_call():
        with path.open("a") as file:
            print(name, os.getpid(), file=file)

    return log_call


@pytest.mark.full
def test_implementations_are_interleaved_in_separate_processes(tmp_path):
    with open_timer("cpu", 2) as timer:
        timings = timer.time_interleaved(
            {name: functools.partial(build_logging_workload, name, tmp_path / "calls") for name in "ab"}
        )
    calls = [line.split() for line, _ in itertools.groupby((tmp_path / "calls").read_text().splitlines())]
    assert [name for name, _ in calls] == list("ababab") and len({pid for _, pid in calls}) == 2
    assert all(len(timing.seconds) == 2 for timing in timings.values())


@pytest.mark.full
def test_command_writes_every_part(mixfeat_command, tmp_path):
    result = mixfeat_command("bench", "--quick", "--rounds", 2, "--out", tmp_path / "bench.json")
    assert result.exit_code == 0 and "speed over stock" in result.stdout
    assert {"layer", "epoch", "models", "methods", "verify"} <= json.loads((tmp_path / "bench.json").read_text()).keys()
