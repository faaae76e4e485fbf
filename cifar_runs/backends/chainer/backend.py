"""Training in the Chainer reference, on NumPy or CuPy."""

import functools
import importlib.util
import logging
from collections.abc import Iterable
from typing import Any

import chainer_ref as mirror  # before Chainer, which needs it to import

# isort: split
import chainer
import numpy as np
from chainer.backends import cuda

from cifar_runs.backends.chainer import adapter
from cifar_runs.backends.shared.trainer import BaseTrainer
from cifar_runs.common.files import Record
from cifar_runs.protocol.batches import Batches, build_augmented_batch
from cifar_runs.protocol.settings import Settings
from cifar_runs.protocol.streams import StepSource, derive_device_seed, is_per_element

_logger = logging.getLogger(__name__)

_TOOLKIT_HINT = "The extras cuda12 and cuda13 bring the CUDA libraries that it needs."


def count_gpus() -> int:
    """The number of GPUs, or 0 if CUDA cannot be initialised."""
    return cuda.cupy.cuda.runtime.getDeviceCount() if cuda.available and not find_gpu_faults() else 0


def find_gpu_faults() -> dict[int, str]:
    """Why an installed CuPy is unusable, by GPU index. The cause applies to every GPU, and is listed under 0."""
    if not importlib.util.find_spec("cupy"):
        return {}
    if not cuda.available:  # Chainer hides the reason, such as a missing cuBLAS
        cause = _format_on_one_line(cuda._resolution_error)
        return {0: f"CuPy is installed, but Chainer cannot load it ({cause}). {_TOOLKIT_HINT}"}
    try:
        cuda.cupy.cuda.nvrtc.getVersion()  # CuPy compiles its kernels, and looks for the compiler only then
    except (ImportError, RuntimeError) as error:
        return {0: f"CuPy finds no compiler for its kernels ({_format_on_one_line(error)}). {_TOOLKIT_HINT}"}
    try:
        cuda.cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return {0: f"CUDA does not start ({_format_on_one_line(error)})."}
    return {}


def _format_on_one_line(error: Exception) -> str:
    return " ".join(str(error).split())


@functools.cache
def _warn_missing_cudnn() -> None:
    """Replaces Chainer's advice to reinstall CuPy, which cannot help."""
    _logger.warning(
        "Chainer runs without cuDNN, which CuPy 14 no longer has. It computes the same, but its own convolutions "
        "copy out every image patch, so expect it to be slower and to need more memory. --framework torch uses cuDNN."
    )


def fit_network(network: chainer.Link, batches: Iterable[tuple[np.ndarray, np.ndarray]], lr: float) -> None:
    """Train a toy network on the CPU, with Nesterov momentum and a constant `lr`."""
    optimizer = mirror.NesterovAG(lr).setup(network)
    for x, labels in batches:
        optimizer.update(lambda x, t: chainer.functions.softmax_cross_entropy(network(x), t), x, labels.astype("int32"))


def predict_logits(network: chainer.Link, x: np.ndarray) -> np.ndarray:
    with chainer.using_config("train", False):
        return network(x).array


def _get_seeded_generator(xp: Any, seed: int) -> Any:
    """CuPy's global generator is reseeded, since a new one would allocate and fill its state on the GPU."""
    if xp is np:
        return np.random.default_rng(seed)
    xp.random.seed(seed)
    return xp.random


class _StepRandomSource:
    """The step's random streams, with per-element noise from the device's generator unless the run is in fp64."""

    def __init__(self, settings: Settings, step: int, xp: Any) -> None:
        self.host_source = StepSource(settings.seed, step)
        self.device_source = (
            self.host_source
            if settings.precision == "fp64"
            else _get_seeded_generator(xp, derive_device_seed(settings.seed, step))
        )
        self.permutation = self.host_source.permutation

    def random(self, size: tuple[int, ...]) -> Any:
        return (self.device_source if is_per_element(size) else self.host_source).random(size)

    def standard_normal(self, size: tuple[int, ...]) -> Any:
        return (self.device_source if is_per_element(size) else self.host_source).standard_normal(size)


class Trainer(BaseTrainer):
    mirror, adapter = mirror, adapter

    def __init__(
        self,
        settings: Settings,
        batches: Batches,
        device: str,
        kernels: str = "auto",
        previous_environment: Record | None = None,
    ) -> None:
        """The last two arguments select PyTorch's kernels. The reference has one implementation, and ignores them."""
        if device != "cpu" and not cuda.cudnn_enabled:
            _warn_missing_cudnn()
        super().__init__(settings, batches, device)
        self.optimizer = getattr(mirror, settings.recipe.optimizer)(weight_decay=settings.weight_decay)
        self.optimizer.setup(self.model)
        self.totals = self.model.xp.zeros(2)

    def to_device(self, array: np.ndarray) -> Any:
        return self.model.xp.asarray(array)

    def train_step(self, step: int, lr: float) -> None:
        plan = self.to_device(self.batches.build_plan(step))
        x, labels = build_augmented_batch(self.train_images, self.train_labels, self.statistics, plan)
        mirror.set_source(self.model, _StepRandomSource(self.settings, step, self.model.xp))
        self.seed_user_code("step", step)
        loss, error = self.model.loss(x, labels, self.settings.recipe.logit_penalty)
        self.model.cleargrads()
        loss.backward()
        self.optimizer.lr = lr
        self.optimizer.update()
        self.totals[0] += loss.array
        self.totals[1] += error

    def pop_totals(self) -> tuple[float, float]:
        loss, error = self.totals.tolist()
        self.totals[...] = 0
        return loss, error

    def evaluate_batch(self, x: Any, labels: Any) -> tuple[Any, Any]:
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            loss, error = self.model.loss(x, labels)
        return loss.array, error

    def get_environment(self) -> dict[str, Any]:
        if self.device == "cpu":
            return {"chainer": chainer.__version__}
        gpu_name = cuda.cupy.cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()
        return {"chainer": chainer.__version__, "cupy": cuda.cupy.__version__, "gpu": gpu_name}
