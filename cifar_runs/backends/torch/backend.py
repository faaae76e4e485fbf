"""Training in the PyTorch port. The step is one device-independent function of static buffers."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_port as mirror
from cifar_runs.backends.shared.trainer import BaseTrainer
from cifar_runs.backends.torch import adapter
from cifar_runs.backends.torch.capture import BatchFunction, CapturedBatchFunction, capture_training_step
from cifar_runs.backends.torch.eager import EagerSource, choose_layout
from cifar_runs.backends.torch.gpus import count_gpus as count_gpus
from cifar_runs.backends.torch.gpus import find_gpu_faults as find_gpu_faults
from cifar_runs.backends.torch.kernel_selection import KernelChoice, select_kernels
from cifar_runs.backends.torch.kernel_selection import get_triton_unavailable_reason as get_triton_unavailable_reason
from cifar_runs.backends.torch.precision import apply_precision, autocast
from cifar_runs.backends.torch.reorder import move_mixing_to_smaller_tensor
from cifar_runs.backends.torch.sites import FusedSite, GatherSite, install_batched_draws
from cifar_runs.backends.torch.source import StaticSource, generate_draws
from cifar_runs.backends.torch.step_inputs import StepInputs
from cifar_runs.common.files import Record
from cifar_runs.fused.deferral import DeferredNetwork
from cifar_runs.fused.deferred_tensor import UnsupportedOperationError
from cifar_runs.fused.network import fuse_network
from cifar_runs.fused.unit import KernelBackend
from cifar_runs.protocol.batches import Batches, build_augmented_batch
from cifar_runs.protocol.settings import Settings


def fit_network(network: torch.nn.Module, batches: Iterable[tuple[np.ndarray, np.ndarray]], lr: float) -> None:
    """Plain training on the CPU, for toy networks."""
    optimizer = mirror.NesterovAG(network.parameters(), lr)
    for x, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(torch.from_numpy(x)), torch.from_numpy(labels)).backward()
        optimizer.step()


def predict_logits(network: torch.nn.Module, x: np.ndarray) -> np.ndarray:
    return network.eval()(torch.from_numpy(x)).numpy(force=True)


class Trainer(BaseTrainer):
    mirror, adapter = mirror, adapter

    def __init__(
        self,
        settings: Settings,
        batches: Batches,
        device: str,
        kernels: str | KernelChoice = "auto",
        previous_environment: Record | None = None,
    ) -> None:
        """`kernels` is a value of `--kernels`, which `select_kernels` resolves, or an implementation to use as is."""
        if device != "cpu":
            torch.cuda.set_device(device)
        if not isinstance(kernels, KernelChoice):
            build_candidate = functools.partial(Trainer, settings, batches, device)
            kernels = select_kernels(kernels, settings, device, previous_environment, build_candidate)
        self.choice = kernels
        super().__init__(settings, batches, device)
        if self.choice.memory_format == "contiguous":
            self.model._memory_format = torch.contiguous_format
        else:
            choose_layout(self.model, settings, batches, device)
        self.lr = torch.zeros((), dtype=self.statistics.dtype, device=device)
        # Repeated for each pixel of a row, since broadcasting along an axis of 3 channels is slow.
        self.row_statistics = self.statistics[:, None].repeat(1, batches.image_size[1], 1)
        self.totals = torch.zeros(2, dtype=torch.float64, device=device)
        self.logit_penalty = settings.recipe.logit_penalty
        self.optimizer = getattr(mirror, settings.recipe.optimizer)(
            self.model.parameters(), lr=self.lr, weight_decay=settings.weight_decay
        )
        source_type = EagerSource if settings.has_user_code else StaticSource
        self.source = source_type(settings.seed, settings.batch_size, self.lr.dtype, torch.device(device))
        mirror.set_source(self.model, self.source)
        self.network = self._build_optimized_network()
        self.run_step: Callable[[], None] = self.step
        self.run_inference: BatchFunction = self._run_inference_eagerly
        self._allocate_inputs()
        if device != "cpu" and not settings.has_user_code:
            capture_training_step(self)
            self.run_inference = CapturedBatchFunction(self._run_inference_eagerly)

    def _build_optimized_network(self) -> mirror.Network | DeferredNetwork:
        """Return the network that runs instead of `self.model`. It computes the same, on the same state."""
        is_built_in = not self.settings.has_user_code  # only the built-in sites are known to be linear and of one type
        if self.choice.kernels == "torch":
            if is_built_in:
                move_mixing_to_smaller_tensor(self.model)
                install_batched_draws(self.model, self.source, GatherSite)
            return self.model
        if self.settings.model_sha256:
            norms = [module for module in self.model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
            if self.device != "cpu" and any(norm.momentum is None for norm in norms):
                raise UnsupportedOperationError("momentum=None on a GPU, where each momentum is compiled separately")
            return DeferredNetwork(self.model, self._load_kernel_backend(), self.choice.kernels == "triton")
        if is_built_in:
            install_batched_draws(self.model, self.source, FusedSite)
        return fuse_network(self.model, self._load_kernel_backend())

    def _load_kernel_backend(self) -> KernelBackend:
        """Each compiler is imported here, since it is slow to import and the other device does not need it."""
        if self.choice.kernels == "triton":
            from cifar_runs.fused.triton_kernels.backend import TritonBackend

            return TritonBackend(self.settings.precision, self.lr.device)
        from cifar_runs.fused.noise import ParallelNoiseGenerator
        from cifar_runs.fused.numba_backend import NumbaBackend

        if not self.settings.model_sha256:  # a user's model gets the same noise fused as unfused
            self.source.noise = ParallelNoiseGenerator()
        return NumbaBackend()

    def _allocate_inputs(self) -> None:
        """Size the step's input buffers by a dry run, which also compiles any Triton kernels. The state is kept."""
        settings, batches = self.settings, self.batches
        self.plan = self.to_device(batches.build_plan(0))
        # The dry run's values are garbage, which a user's model might branch on.
        is_compiled_by_triton = self.choice.kernels == "triton" and self.device != "cpu" and not settings.model_sha256
        if is_compiled_by_triton or not settings.has_user_code:
            start = self.get_state()
            with self._compile_without_running(), apply_precision(self.device, settings.precision):
                self.source.prepare_step(0)
                with torch.set_grad_enabled(is_compiled_by_triton):
                    loss, _ = self._compute_loss()
                if is_compiled_by_triton:
                    loss.backward()
                    self.evaluate_split(image_count=self.evaluation_batch_size)
            self.set_state(start)
        counts = {} if settings.has_user_code else dict(self.source.offsets)

        def generate_inputs(step: int) -> dict[str, np.ndarray]:
            draws = generate_draws(settings.seed, step, counts, settings.batch_size, settings.dtype)
            return {"plan": batches.build_plan(step), **draws}

        self.inputs = StepInputs(generate_inputs, self.lr.device, prefetch=self.device != "cpu")
        self.source.buffers = dict(self.inputs.buffers)
        self.plan = self.source.buffers.pop("plan")

    def _compile_without_running(self) -> contextlib.AbstractContextManager[None]:
        if self.choice.kernels != "triton":
            return contextlib.nullcontext()
        from cifar_runs.fused.triton_kernels.launching import compile_only

        return compile_only()

    def step(self) -> None:
        with apply_precision(self.device, self.settings.precision):
            self.optimizer.zero_grad()
            loss, error = self._compute_loss()
            loss.backward()
            self.optimizer.step()
            self.totals += torch.stack((loss.detach(), error))

    def _compute_loss(self) -> tuple[Tensor, Tensor]:
        self.source.reset_offsets()
        x, labels = build_augmented_batch(self.train_images, self.train_labels, self.row_statistics, self.plan)
        with autocast(self.device, self.settings.precision):
            return self.network.loss(x, labels, self.logit_penalty)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)

    def load_step(self, step: int, lr: float) -> None:
        self.inputs.load_step(step)
        self.source.prepare_step(step)
        self.seed_user_code("step", step)
        self.lr.fill_(lr)

    def train_step(self, step: int, lr: float) -> None:
        self.load_step(step, lr)
        self.run_step()

    def pop_totals(self) -> tuple[float, float]:
        loss, error = self.totals.tolist()
        self.totals.zero_()
        return loss, error

    def evaluate_split(self, split: str = "test", image_count: int | None = None) -> tuple[float, float]:
        self.network.eval()
        try:
            return super().evaluate_split(split, image_count)
        finally:
            self.network.train()

    def evaluate_batch(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, error = self.run_inference(x, labels)
        return loss, error

    def _run_inference_eagerly(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        precision = self.settings.precision
        with torch.no_grad(), apply_precision(self.device, precision), autocast(self.device, precision):
            return self.network.loss(x, labels)

    def get_environment(self) -> dict[str, Any]:
        kernels = self.choice.kernels
        environment: dict[str, Any] = {"torch": str(torch.__version__), "kernels": kernels}
        if kernels != "torch":
            environment[kernels] = importlib.import_module(kernels).__version__
        if self.device == "cpu":
            return environment | {"threads": torch.get_num_threads()}
        return environment | {
            "memory_format": self.choice.memory_format,
            "gpu": torch.cuda.get_device_name(self.device),
        }
