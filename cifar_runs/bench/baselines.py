"""Baselines: `stock` is idiomatic eager PyTorch; `tuned` adds device-resident data, channels-last and compilation."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import torch_port
from cifar_runs.backends.shared.networks import create_built_in_method
from cifar_runs.backends.torch import adapter
from cifar_runs.backends.torch.precision import apply_precision, autocast
from cifar_runs.protocol.batches import Batches, normalize_images
from cifar_runs.protocol.settings import Settings


class StockMixFeat(nn.Module):
    """The MixFeat paper's eq. 1, differentiated by autograd."""

    def __init__(self, sigma: float = 0.2) -> None:
        super().__init__()
        self.sigma = sigma

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = (len(x),) + (1,) * (x.ndim - 1)
        r = self.sigma * torch.randn(shape, dtype=x.dtype, device=x.device)
        theta = (2 * torch.rand(shape, dtype=x.dtype, device=x.device) - 1) * math.pi
        if torch.compiler.is_compiling():  # Inductor 2.13 crashes on randperm used as an index
            perm = torch.rand(len(x), device=x.device).argsort()
        else:
            perm = torch.randperm(len(x), device=x.device)
        return x + (r * torch.cos(theta) * x + r * torch.sin(theta) * x[perm])


class _StockVariant(nn.Module):
    """The same formula on a variant's draws."""

    def __init__(self, variant: torch_port.MixLayer) -> None:
        super().__init__()
        self.variant = variant

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.variant(x)
        a, b, perm = self.variant.draw(x)
        a, b = (numbers.to(x.dtype).view(-1, 1, 1, 1) for numbers in (a, b))
        return x + (a * x + b * x[perm])


class _AugmentedImages(Dataset[tuple[Tensor, int]]):
    """Normalises, flips, pads and crops each image, as torchvision's transforms do."""

    def __init__(self, batches: Batches, training: bool) -> None:
        self.images = batches.train_images if training else batches.test_images
        self.labels = batches.train_labels if training else batches.test_labels
        self.mean, self.std = torch.from_numpy(batches.statistics)[:, :, None, None]
        self.training = training

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x = (torch.from_numpy(self.images[index]).permute(2, 0, 1).contiguous() - self.mean) / self.std
        if self.training:
            if torch.rand(()) < 0.5:
                x = x.flip(2)
            top, left = torch.randint(9, (2,)).tolist()
            x = nn.functional.pad(x, (4, 4, 4, 4))[:, top : top + x.shape[1], left : left + x.shape[2]]
        return x, int(self.labels[index])


def _build_builtin_model(settings: Settings, classes: int) -> nn.Module:
    model = torch_port.build_model(settings.model, classes, create_built_in_method(adapter, settings))
    for name, layer in torch_port.random_layers(model).items():
        if isinstance(layer, torch_port.MixLayer):
            stock_layer = StockMixFeat(layer.sigma) if isinstance(layer, torch_port.MixFeat) else _StockVariant(layer)
            model.set_submodule(name, stock_layer)
    return model


class _UserModel(nn.Module):
    """A user's model with a loss and, for MixFeat, with a hook after each convolution."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        assert settings.files.model is not None
        self.model, self.mixfeat = settings.files.model.load_definition()(classes), StockMixFeat()
        for layer in self.model.modules():
            if settings.method == "mixfeat" and isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda layer, inputs, y: self.mixfeat(y))

    def loss(self, x: Tensor, labels: Tensor, logit_penalty: float = 0.0) -> tuple[Tensor, Tensor]:
        logits = self.model(x)
        return nn.functional.cross_entropy(logits, labels), (logits.argmax(1) != labels).float().mean()


class Baseline:
    """The same model, with the mixing as a formula and PyTorch's own optimiser where it has one."""

    def __init__(self, settings: Settings, batches: Batches, device: str, tuned: bool) -> None:
        self.settings, self.device = settings, device
        model: Any = (_UserModel if settings.model_sha256 else _build_builtin_model)(settings, batches.classes)
        model._memory_format = torch.channels_last if tuned else torch.contiguous_format
        self.model = model.to(device, getattr(torch, settings.dtype), memory_format=model._memory_format)
        self.optimizer: torch.optim.Optimizer = (
            torch_port.NDAdam(model.parameters(), settings.lr, weight_decay=settings.weight_decay)
            if settings.recipe.optimizer == "NDAdam"
            else torch.optim.SGD(
                model.parameters(), settings.lr, 0.9, 0, settings.weight_decay, True, fused=tuned or None
            )
        )
        self.loss: Callable[..., Any] = model.loss
        if tuned:
            self.loss = torch.compile(model.loss, dynamic=False, mode=None if device == "cpu" else "reduce-overhead")
        self.train_batches, self.test_batches = (self._build_device_iterators if tuned else self._build_data_loaders)(
            batches
        )

    def train(self) -> None:
        self.model.train()
        with apply_precision(self.device, self.settings.precision):
            for x, labels in self.train_batches():
                self.optimizer.zero_grad()
                with autocast(self.device, self.settings.precision):
                    loss, _ = self.loss(x, labels, self.settings.recipe.logit_penalty)
                loss.backward()
                self.optimizer.step()

    @torch.no_grad()
    def evaluate_split(self) -> float:
        self.model.eval()
        with apply_precision(self.device, self.settings.precision), autocast(self.device, self.settings.precision):
            return float(sum(self.loss(x, labels)[1] * len(x) for x, labels in self.test_batches()))

    def _build_data_loaders(self, batches: Batches) -> list[Callable[[], Iterator[Any]]]:
        # On the CPU, workers would only take cores from the model.
        options: dict[str, Any] = {}
        if self.device != "cpu":
            options = {"num_workers": min(8, torch.get_num_threads()), "persistent_workers": True, "pin_memory": True}
            options["multiprocessing_context"] = "fork"

        def build_loader(training: bool) -> Callable[[], Iterator[Any]]:
            loader = DataLoader(_AugmentedImages(batches, training), self.settings.batch_size, training, **options)
            return lambda: ([part.to(self.device, non_blocking=True) for part in batch] for batch in loader)

        return [build_loader(True), build_loader(False)]

    def _build_device_iterators(self, batches: Batches) -> list[Callable[[], Iterator[Any]]]:
        def upload_split(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
            x = normalize_images(
                torch.tensor(images, device=self.device), torch.tensor(batches.statistics, device=self.device)
            )
            return x, torch.tensor(labels, device=self.device)

        (x, labels), batch_size = upload_split(batches.train_images, batches.train_labels), self.settings.batch_size
        padded, pixel_indices = (
            nn.functional.pad(x, (4, 4, 4, 4)).permute(0, 2, 3, 1),
            torch.arange(x.shape[2], device=self.device),
        )
        test_x, test_labels = upload_split(batches.test_images, batches.test_labels)

        def iterate_training_batches() -> Iterator[Any]:
            for indices in torch.randperm(len(labels), device=self.device).split(batch_size):
                rows, columns = torch.randint(9, (2, len(indices), 1), device=self.device) + pixel_indices
                columns = torch.where(torch.rand(len(indices), 1, device=self.device) < 0.5, columns.flip(1), columns)
                crops = padded[indices[:, None, None], rows[:, :, None], columns[:, None, :]]
                yield crops.permute(0, 3, 1, 2), labels[indices]

        return [
            iterate_training_batches,
            lambda: zip(test_x.split(batch_size), test_labels.split(batch_size), strict=True),
        ]
