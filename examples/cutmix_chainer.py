"""cutmix.py in Chainer. One seed gives both the same boxes.

mixfeat train --framework chainer --method examples/cutmix_chainer.py:CutMix --alpha 1
"""

from chainer_ref import Mixup


class CutMix(Mixup):
    def sample(self, random, shape):
        batch_size, _, height, width = shape
        box_ratio = (1 - random.symmetric_beta(self.alpha, (1,))) ** 0.5
        rows, columns = (_sample_span_mask(random, length, box_ratio) for length in (height, width))
        box = (rows[:, None] & columns).astype(random.dtype)
        return 1 - box.mean().reshape(1), random.permutation(batch_size), box

    def perturb(self, x, lam, perm, box, current_depth=0):
        return box * x[perm] + (1 - box) * x if current_depth == 0 else x


def _sample_span_mask(random, length, box_ratio):
    positions = (random.xp.arange(length, dtype=box_ratio.dtype) + 0.5) / length
    return abs(positions - random.uniform((1,))) < box_ratio / 2
