"""The two papers' training protocols, as parameters of the shared training loop."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from cifar_runs.user.targets import is_target


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training protocol."""

    optimizer: Literal["NesterovAG", "NDAdam"]
    schedule: Literal["drops", "cosine"]
    padding: Literal["constant", "symmetric"]  # modes of numpy.pad
    logit_penalty: float
    cifar10_statistics: bool  # normalise CIFAR-100 too by CIFAR-10's mean and standard deviation
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float

    def get_lr(self, epoch: int) -> float:
        """The learning rate during `epoch`, which counts from 1."""
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (epoch - 1) / self.epochs)) / 2
        milestones = (self.epochs // 2, 3 * self.epochs // 4)
        decay_count = sum(0 < milestone < epoch for milestone in milestones)
        return self.lr / 10**decay_count


PROTOCOLS = {
    "mixfeat": Recipe("NesterovAG", "drops", "constant", 0.0, False, 300, 128, 0.05, 5e-4),
    "ncmn": Recipe("NDAdam", "cosine", "symmetric", 1e-3, True, 200, 128, 0.04, 5e-6),
}

# NCMN's (σ, weight decay, lr) on CIFAR-10 and on CIFAR-100, from its authors' repository.
_NCMN_HYPERPARAMETERS = {
    ("wrn-22-7.5", "ncmn0"): ((0.35, 5e-6, 0.04), (0.25, 2e-5, 0.04)),
    ("wrn-22-7.5", "ncmn1"): ((0.35, 5e-6, 0.04), (0.25, 2e-4, 0.04)),
    ("wrn-22-7.5", "ncmn2"): ((0.40, 2e-5, 0.03), (0.30, 2e-4, 0.04)),
    ("wrn-28-10", "ncmn2"): ((0.45, 2e-5, 0.03), (0.35, 2e-4, 0.04)),
}


def get_recipe(name: str, model: str, method: str, dataset: str) -> Recipe:
    """The protocol `name`, with its paper's hyperparameters for this model, method and data set."""
    recipe = PROTOCOLS[name]
    if name == "ncmn":
        _, weight_decay, lr = _get_ncmn_hyperparameters(model, method, dataset)
        epochs = 300 if is_of_family(model, "densenet") else recipe.epochs
        return replace(recipe, epochs=epochs, lr=lr, weight_decay=weight_decay)
    if is_of_family(model, "pyramidnet"):
        return replace(recipe, lr=0.01, batch_size=32)
    return recipe


def is_of_family(model: str, family: str) -> bool:
    """Whether `model` is a built-in model of `family`. A user's file name may have the same prefix."""
    return model.startswith(family) and not is_target(model)


def get_default_noise_sigma(model: str, method: str, dataset: str) -> float:
    """The default σ of MN and NCMN, under either protocol."""
    return _get_ncmn_hyperparameters(model, method, dataset)[0]


def _get_ncmn_hyperparameters(model: str, method: str, dataset: str) -> tuple[float, float, float]:
    """(σ, weight decay, lr). An unlisted (model, method) falls back to WRN-22-7.5, and then to NCMN-0."""
    method = method.partition("+")[0]  # ncmn1+mixup has those of ncmn1
    keys = (model, method), ("wrn-22-7.5", method), ("wrn-22-7.5", "ncmn0")
    cifar10_values, cifar100_values = next(_NCMN_HYPERPARAMETERS[key] for key in keys if key in _NCMN_HYPERPARAMETERS)
    return cifar100_values if dataset == "cifar100" else cifar10_values
