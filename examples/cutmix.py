"""CutMix (Yun et al., 2019) in PyTorch: a box of each image comes from another, and the labels are mixed by area.

mixfeat train --method examples/cutmix.py:CutMix --alpha 1
"""

import torch

from torch_port import Mixup


class CutMix(Mixup):
    """A subclass of Mixup acts on the images, and the loss weighs `labels` by λ and `labels[perm]` by 1 - λ."""

    def sample(self, random, shape):
        batch_size, _, height, width = shape
        box_ratio = torch.sqrt(1 - random.symmetric_beta(self.alpha, (1,)))
        rows, columns = (_sample_span_mask(random, length, box_ratio) for length in (height, width))
        box = rows[:, None] & columns
        lam = 1 - box.to(random.dtype).mean().reshape(1)  # the actual area ratio, as the box may cross the edge
        return lam, random.permutation(batch_size), box

    def perturb(self, x, lam, perm, box, current_depth=0):
        return torch.where(box, x[perm], x) if current_depth == 0 else x  # `current_depth` is 0 at the input


def _sample_span_mask(random, length, box_ratio):
    """Return a mask of the pixels along one axis that are within `box_ratio` / 2 of a random centre."""
    positions = (torch.arange(length, dtype=box_ratio.dtype, device=box_ratio.device) + 0.5) / length
    return abs(positions - random.uniform((1,))) < box_ratio / 2
