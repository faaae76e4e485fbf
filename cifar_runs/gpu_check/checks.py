"""The list of checks. Each runs in its own process, since a CUDA error invalidates the process's context."""

from pathlib import Path
from typing import NamedTuple

_EXPERIMENT = """
seeds = 2

[[grid]]
dataset = "synthetic"
model = "resnet8"
method = "mixfeat"
epochs = 2
train_size = 32
test_size = 16
batch_size = 16
"""


class Check(NamedTuple):
    """Passes if Python exits with status 0 on `arguments`. `weight` is its relative share of the time limit."""

    name: str
    weight: float
    arguments: list[str]


def list_checks(device: str, working_directory: Path) -> list[Check]:
    """Return the checks for `device`. The long ones are last, so that they get the time that the others leave."""

    def build_training_arguments(name: str, framework: str) -> list[str]:
        return ["-m", "cifar_runs.gpu_check.training_checks", name, framework, device]

    def build_command_arguments(*arguments: object) -> list[str]:
        return ["-m", "mixfeat_cli", *map(str, arguments), "--device", device]

    experiment = working_directory / "experiment.toml"
    experiment.write_text(_EXPERIMENT, encoding="utf-8")
    epoch_options = ["--quick"] if device == "cpu" else ["--images", "12800", "--kernels", "triton"]
    layer_options = ["--quick"] if device == "cpu" else ["--case", "128×16×32×32"]
    return [
        Check("torch-device", 1, build_training_arguments("device", "torch")),
        Check("chainer-device", 1, build_training_arguments("device", "chainer")),
        Check("torch-methods", 4, build_training_arguments("methods", "torch")),
        Check("triton-methods", 6, build_training_arguments("triton", "torch")),
        Check("chainer-methods", 4, build_training_arguments("methods", "chainer")),
        Check("torch-learning", 6, build_training_arguments("learning", "torch")),
        Check("chainer-learning", 2, build_training_arguments("learning", "chainer")),
        Check("torch-resuming", 1, build_training_arguments("resuming", "torch")),
        Check("chainer-resuming", 1, build_training_arguments("resuming", "chainer")),
        Check("sweep", 2, build_command_arguments("reproduce", experiment, "--out", working_directory / "sweep")),
        Check("parity", 4, build_command_arguments("verify")),
        Check("benchmark", 5, build_command_arguments("bench", "--part", "epoch", "--rounds", 2, *epoch_options)),
        Check("layer-benchmark", 2, build_command_arguments("bench", "--part", "layer", "--rounds", 2, *layer_options)),
    ]
