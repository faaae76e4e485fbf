"""The top-level module of every model, and its training loss."""

import chainer
import chainer.functions as F
from chainer import Variable

from chainer_ref.draws import Array, Draws
from chainer_ref.layers import Sequential, _Chain
from chainer_ref.methods import Method
from chainer_ref.models.layer_factory import NamedLayers


class Network(_Chain):
    """The top-level module of every model from `build_model`: a stem, three stages and a head.

    Args:
        method: Only its mixup and its layer for the images are added here. Its other layers are in the other arguments.
        stem: The first layers by name, in order.
        stages: The layers of each of the three stages, likewise.
        head: The last layers, likewise.

    Returns:
        When called on images (N, 3, H, W), the logits (N, classes). To train with mixup, call `loss` instead.

    >>> network = build_model("resnet8", method="mixup")
    >>> loss, error = network.loss(np.ones((2, 3, 8, 8), "f"), labels=np.array([3, 7]))
    >>> loss.backward()
    """

    def __init__(self, method: Method, stem: NamedLayers, stages: list[NamedLayers], head: NamedLayers) -> None:
        super().__init__()
        with self.init_scope():
            self.mixup = None if method.mixup is None else method.mixup(method.alpha)
            self.on_input = None if method.on_input is None else method.on_input(method.sigma)
            self.stem = Sequential(stem)
            self.stage1, self.stage2, self.stage3 = (Sequential(stage) for stage in stages)
            self.head = Sequential(head)

    def forward(self, x: Variable) -> Variable:
        if self.mixup is not None and chainer.config.train:
            raise ValueError("mixup mixes the labels too: in training, call model.loss(x, labels)")
        return self._compute_logits(x, None)

    def loss(self, x: Variable, labels: Array, logit_penalty: float = 0.0) -> tuple[Variable, Array]:
        """Run the network on a batch, and compute its loss and error rate.

        Args:
            x: The images.
            labels: Each image's class, from 0.
            logit_penalty: Half of this times the logits' mean squared norm is added to the loss, as NCMN's authors do.

        Returns:
            The mean cross-entropy, and the error rate from 0 to 1. Under mixup both are λ-weighted sums.
        """
        draws = self.mixup.draw(x) if self.mixup is not None and chainer.config.train else None
        logits = self._compute_logits(x, draws)
        loss, error = _compute_loss_and_error(logits, labels)
        if draws is not None:
            lam, perm = draws[0].item(), draws[1]
            partner_loss, partner_error = _compute_loss_and_error(logits, labels[perm])
            loss = lam * loss + (1 - lam) * partner_loss
            error = lam * error + (1 - lam) * partner_error
        if logit_penalty:
            loss = loss + logit_penalty / 2 * F.mean(F.sum(logits * logits, axis=1))
        return loss, error

    def _compute_logits(self, x: Variable, mixup_draws: Draws | None) -> Variable:
        def apply_mixup(h: Variable, current_depth: int) -> Variable:
            if self.mixup is None or mixup_draws is None:
                return h
            lam, perm, depth = mixup_draws
            return self.mixup.perturb(h, lam, perm, depth, current_depth)

        h = apply_mixup(x, 0)
        if self.on_input is not None:
            h = self.on_input(h)
        h = apply_mixup(self.stage1(self.stem(h)), 1)
        h = apply_mixup(self.stage2(h), 2)
        return self.head(self.stage3(h))


def _compute_loss_and_error(logits: Variable, labels: Array) -> tuple[Variable, Array]:
    # With NumPy 2, softmax_cross_entropy's own mean turns float32 into float64.
    loss = F.mean(F.softmax_cross_entropy(logits, labels.astype("int32"), reduce="no"))
    return loss, (logits.array.argmax(axis=1) != labels).astype(logits.dtype).mean()
