"""A Chainer model as a user of release 0.2.0 wrote it."""

import chainer
import chainer.functions as F
import chainer.links as L


class Net(chainer.Chain):
    def __init__(self, classes):
        super().__init__()
        self.step_count = 0
        with self.init_scope():
            self.conv, self.fc = L.Convolution2D(3, 4, 3), L.Linear(4, classes)

    def __call__(self, x):
        self.step_count += chainer.config.train
        return self.fc(F.mean(self.conv(x), (2, 3))) * (1 + self.step_count / 10)
