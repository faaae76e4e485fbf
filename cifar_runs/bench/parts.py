"""The parts of the benchmark. Each yields one result per case, and its docstring is the title of its table."""

import importlib.util
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch_port
from cifar_runs.backends import load_backend
from cifar_runs.backends.kernels import validate_kernels
from cifar_runs.bench import workloads
from cifar_runs.bench.timing import Timer, Timing, WorkloadFactory
from cifar_runs.data.releases import IMAGE_SIZE
from cifar_runs.protocol.settings import Settings
from cifar_runs.training.options import resolve_settings

_LAYER_SHAPES = (
    *((32, 64), (256, 1024), (128, 64, 8, 8), (128, 16, 32, 32)),
    *((128, 160, 32, 32), (64, 256, 56, 56)),
)
_HELD_OUT_CASES = (  # (model, image size, batch size); the kernels were not tuned on any of them
    *(("resnet8", 32, 512), ("resnet56", 32, 16), ("resnet32", 28, 100), ("resnet14", 96, 24), ("resnet8", 224, 6)),
    *(("wrn-16-1.5", 30, 50), ("wrn-10-4", 16, 256), ("resnet-b47", 48, 20), ("densenet-bc22-20", 40, 30)),
)
_VERIFY_COMMANDS = (
    "verify layer torch_port:MixFeat",
    "verify optimizer torch_port:NesterovAG",
    *(f"verify model --chainer {model} --torch {model} --method mixfeat" for model in ("resnet20", "resnet50")),
)
_MAX_CHAINER_ELEMENTS = 2**25  # for a larger layer, Chainer's temporaries would exhaust the memory
_MAX_CPU_MULTIPLICATIONS = 12e9  # in a step's forward pass; on the CPU the batch size is halved until it fits

BASELINES = ("stock", "tuned", "unfused", "vanilla", "chainer", "copy")


@dataclass(frozen=True)
class CaseResult:
    case: str
    timings: dict[str, Timing]  # by implementation; "ours" is first
    images: dict[str, int] = field(default_factory=dict)  # by implementation, if their workloads differ in size

    def compute_speedup(self, other: str) -> float:
        """Return the time per image of the implementation `other`, divided by ours."""
        seconds = {name: self.timings[name].median / self.images.get(name, 1) for name in ("ours", other)}
        return seconds[other] / seconds["ours"]


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options of `mixfeat bench`, and the settings of its cases."""

    device: str
    precision: str
    quick: bool  # only the smallest case of each part, as a smoke test
    image_count: int | None = None
    case_filter: str = ""  # a substring of the names of the cases to run
    user_models: tuple[str, ...] = ()  # each as file.py:Net, or a built-in model's name
    kernels: str = "auto"
    skipped_baselines: tuple[str, ...] = ()

    @property
    def steps_per_sample(self) -> int:
        return 1 if self.device == "cpu" else 5

    @property
    def skip_reasons(self) -> dict[str, str]:
        """Why an implementation cannot be measured, by its name."""
        reasons = {}
        if self.quick:
            reasons["tuned"] = "--quick skips torch.compile"
        elif shutil.which(os.environ.get("CXX", "cl" if os.name == "nt" else "c++")) is None:
            reasons["tuned"] = "torch.compile needs a C++ compiler"
        if self.kernels == "torch" or (self.device == "cpu" and self.precision == "bf16" and self.kernels == "auto"):
            reasons["unfused"] = "ours uses PyTorch's kernels too"
        if importlib.util.find_spec("chainer") is None:
            reasons["chainer"] = "Chainer is not installed"
        elif self.precision in ("tf32", "bf16"):
            reasons["chainer"] = f"Chainer does not support {self.precision}"
        elif self.device != "cpu" and not load_backend("chainer").count_gpus():
            reasons["chainer"] = "Chainer finds no working CuPy"
        return reasons | dict.fromkeys(self.skipped_baselines, "--skip names it")

    def time_case(self, timer: Timer, case: str, factories: dict[str, WorkloadFactory]) -> Iterator[CaseResult]:
        if self.case_filter in case:
            measurable = {name: factory for name, factory in factories.items() if name not in self.skip_reasons}
            yield CaseResult(case, timer.time_interleaved(measurable))

    def bind_epoch(
        self, implementation: str, settings: Settings, evaluate: bool, image_size: int = IMAGE_SIZE
    ) -> WorkloadFactory:
        kernels = validate_kernels(self.kernels, "torch", self.device, settings)
        return partial(
            workloads.build_epoch_workload, implementation, settings, self.device, evaluate, image_size, kernels
        )

    def build_settings(self, model: str, method: str, image_count: int, batch_size: int | None = None) -> Settings:
        settings = resolve_settings(
            model=model, method=method, dataset="synthetic", precision=self.precision, batch_size=batch_size
        )
        train_size = max(1, image_count // settings.batch_size) * settings.batch_size
        return replace(settings, train_size=train_size, test_size=max(1, train_size // 5))  # CIFAR's ratio

    def build_epoch_settings(self, max_image_count: int = 100_000_000) -> Settings:
        """On the CPU the default epoch is short, since a full one takes stock PyTorch minutes."""
        if self.quick:
            return self.build_settings("resnet8", "mixfeat", 8, 8)
        image_count = self.image_count or (640 if self.device == "cpu" else 50_000)
        return self.build_settings("resnet20", "mixfeat", min(max_image_count, image_count))

    def build_step_settings(self, model: str, method: str, limit_cpu_batch: bool) -> Settings:
        batch_size = 4 if self.quick else self.build_settings(model, method, 1).batch_size
        if limit_cpu_batch and self.device == "cpu":
            multiplications = workloads.count_multiplications(model)
            while batch_size > 8 and batch_size * multiplications > _MAX_CPU_MULTIPLICATIONS:
                batch_size //= 2
        return self.build_settings(model, method, batch_size * self.steps_per_sample, batch_size)


def run_layer_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """The layer, forward and backward"""
    for shape in _LAYER_SHAPES[:1] if config.quick else _LAYER_SHAPES:
        for channels_last in (False, True) if len(shape) == 4 else (False,):
            factories: dict[str, WorkloadFactory] = {
                name: partial(
                    workloads.build_layer_workload, name, shape, channels_last, config.device, config.precision
                )
                for name in ("ours", "stock", "tuned", "copy")
            }
            if not channels_last and math.prod(shape) <= _MAX_CHAINER_ELEMENTS:
                factories["chainer"] = partial(
                    workloads.build_chainer_layer_workload, shape, config.device, config.precision
                )
            case = "×".join(map(str, shape)) + (" channels-last" if channels_last else "")
            yield from config.time_case(timer, case, factories)


def run_epoch_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """An epoch with evaluation"""
    epoch = config.build_epoch_settings()
    settings = dict.fromkeys(("ours", "stock", "tuned", "unfused"), epoch)
    settings["chainer"] = config.build_epoch_settings(max_image_count=640)
    factories = {name: config.bind_epoch(name, settings[name], evaluate=True) for name in settings}
    case = f"{epoch.model} {epoch.method}, {epoch.train_size:,} + {epoch.test_size:,} images"
    for result in config.time_case(timer, case, factories):
        yield replace(result, images={name: settings[name].train_size or 0 for name in settings})


def run_seeds_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """An epoch of five seeds that share the device, against sequential tuned runs"""
    # A GPU runs this part in bf16, which CPUs without AVX-512 only emulate.
    settings = (config if config.device == "cpu" else replace(config, precision="bf16")).build_epoch_settings()
    names = ("ours", *(f"seed {seed}" for seed in range(1, 2 if config.quick else 5)))
    factories = {
        name: config.bind_epoch("ours", replace(settings, seed=seed), evaluate=True) for seed, name in enumerate(names)
    }
    if "tuned" not in config.skip_reasons:
        factories["tuned"] = config.bind_epoch("tuned", settings, evaluate=True)
    timings = timer.time_interleaved(factories, concurrent=names)
    image_count = settings.train_size or 0
    yield CaseResult(
        f"{len(names)} × {settings.model} {settings.method} in {settings.precision}, {image_count:,} images",
        {name: timing for name, timing in timings.items() if name not in names[1:]},
        {"ours": len(names) * image_count, "tuned": image_count},
    )


def run_models_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """Training steps of each model with MixFeat"""
    for model in ("resnet8",) if config.quick else torch_port.MODELS:
        yield from _time_steps(config, timer, config.build_step_settings(model, "mixfeat", limit_cpu_batch=True))


def run_methods_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """Training steps of each other method"""
    if config.quick:
        yield from _time_steps(config, timer, config.build_step_settings("wrn-10-0.25", "ncmn1", limit_cpu_batch=False))
        return
    for name, method in torch_port.METHODS.items():
        if name != "mixfeat":
            model = "wrn-22-2" if method.noise else "resnet20"
            yield from _time_steps(config, timer, config.build_step_settings(model, name, limit_cpu_batch=False))


def run_sizes_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """Training steps with MixFeat at other depths, widths, image sizes and batch sizes"""
    for model, image_size, batch_size in (("resnet8", 10, 3),) if config.quick else _HELD_OUT_CASES:
        settings = config.build_settings(model, "mixfeat", batch_size * config.steps_per_sample, batch_size)
        yield from _time_steps(config, timer, settings, image_size)


def run_user_models_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """Training steps of each --model"""
    for model in config.user_models:
        for method in ("mixfeat",) if config.quick else ("vanilla", "mixfeat"):
            settings = config.build_step_settings(model, method, limit_cpu_batch=False)
            factories = {name: config.bind_epoch(name, settings, evaluate=False) for name in ("ours", "stock", "tuned")}
            case = f"{model} {method}, {config.steps_per_sample} × {settings.batch_size} images"
            yield from config.time_case(timer, case, factories)


def run_verifier_benchmark(config: BenchmarkConfig, timer: Timer) -> Iterator[CaseResult]:
    """The time to a verdict on the CPU, with start-up"""
    if importlib.util.find_spec("chainer") is None:
        return
    for command in _VERIFY_COMMANDS[:1] if config.quick else _VERIFY_COMMANDS:
        if config.case_filter in command:
            yield CaseResult(command, {"ours": timer.time_command(command.split())})


def _time_steps(
    config: BenchmarkConfig, timer: Timer, settings: Settings, image_size: int = IMAGE_SIZE
) -> Iterator[CaseResult]:
    vanilla = config.build_settings(settings.model, "vanilla", settings.train_size or 0, settings.batch_size)
    factories = {
        "ours": config.bind_epoch("ours", settings, False, image_size),
        "stock": config.bind_epoch("stock", settings, False, image_size),
        "vanilla": config.bind_epoch("ours", vanilla, False, image_size),
    }
    images = f"{config.steps_per_sample} × {settings.batch_size} images of {image_size}×{image_size}"
    yield from config.time_case(timer, f"{settings.model} {settings.method}, {images}", factories)


PARTS = {
    "layer": run_layer_benchmark,
    "epoch": run_epoch_benchmark,
    "seeds": run_seeds_benchmark,
    "models": run_models_benchmark,
    "methods": run_methods_benchmark,
    "sizes": run_sizes_benchmark,
    "own": run_user_models_benchmark,
    "verify": run_verifier_benchmark,
}
