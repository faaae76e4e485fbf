"""The top-level module of every model, and its training loss."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from torch_port.draws import Draws
from torch_port.layers import Layer, Sequential
from torch_port.methods import Method
from torch_port.models.layer_factory import NamedLayers


class Network(Layer):
    """The top-level module of every model from `build_model`: a stem, three stages and a head.

    Args:
        method: Only its mixup and its layer for the images are added here. Its other layers are in the other arguments.
        stem: The first layers by name, in order.
        stages: The layers of each of the three stages, likewise.
        head: The last layers, likewise.

    Returns:
        When called on images (N, 3, H, W), the logits (N, classes). To train with mixup, call `loss` instead.

    >>> network = build_model("resnet8", method="mixup")
    >>> loss, error = network.loss(torch.ones(2, 3, 8, 8), labels=torch.tensor([3, 7]))
    >>> loss.backward()
    """

    _memory_format = torch.channels_last

    def __init__(self, method: Method, stem: NamedLayers, stages: list[NamedLayers], head: NamedLayers) -> None:
        super().__init__()
        self.mixup = None if method.mixup is None else method.mixup(method.alpha)
        self.on_input = None if method.on_input is None else method.on_input(method.sigma)
        self.stem = Sequential(stem)
        self.stage1, self.stage2, self.stage3 = (Sequential(stage) for stage in stages)
        self.head = Sequential(head)

    def forward(self, x: Tensor) -> Tensor:
        if self.mixup is not None and self.training:
            raise ValueError("mixup mixes the labels too: in training, call model.loss(x, labels)")
        return self._compute_logits(x, None)

    def loss(self, x: Tensor, labels: Tensor, logit_penalty: float = 0.0) -> tuple[Tensor, Tensor]:
        """Run the network on a batch, and compute its loss and error rate.

        Args:
            x: The images.
            labels: Each image's class, from 0.
            logit_penalty: Half of this times the logits' mean squared norm is added to the loss, as NCMN's authors do.

        Returns:
            The mean cross-entropy, and the error rate from 0 to 1. Under mixup both are λ-weighted sums.
        """
        draws = self.mixup.draw(x) if self.mixup is not None and self.training else None
        logits = self._compute_logits(x, draws)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss, error = _compute_loss_and_error(logits, labels)
        if draws is not None:
            lam, perm = draws[0][0], draws[1]
            partner_loss, partner_error = _compute_loss_and_error(logits, labels[perm])
            loss, error = torch.lerp(partner_loss, loss, lam), torch.lerp(partner_error, error, lam)
        if logit_penalty:
            loss = loss + logit_penalty / 2 * logits.square().sum(1).mean()
        return loss, error

    def _compute_logits(self, x: Tensor, mixup_draws: Draws | None) -> Tensor:
        def apply_mixup(h: Tensor, current_depth: int) -> Tensor:
            if self.mixup is None or mixup_draws is None:
                return h
            lam, perm, depth = mixup_draws
            return self.mixup.perturb(h, lam, perm, depth, current_depth)

        h = apply_mixup(x.contiguous(memory_format=self._memory_format), 0)
        if self.on_input is not None:
            h = self.on_input(h)
        h = apply_mixup(self.stage1(self.stem(h)), 1)
        h = apply_mixup(self.stage2(h), 2)
        return self.head(self.stage3(h))


def _compute_loss_and_error(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return cross_entropy(logits, labels), (logits.argmax(1) != labels).to(logits.dtype).mean()
