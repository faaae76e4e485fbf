"""A text classifier in Chainer, a first port with two faults, and the fixed port. See docs/migrating.md."""

import sys

import chainer_ref  # noqa: F401  (first: it lets Chainer import)

# isort: split
import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import torch
from torch import nn


def batch():
    """Token ids, in which 0 is padding, and labels."""
    ids = np.array([[4, 9, 2, 7, 0], [3, 1, 0, 0, 0], [8, 5, 6, 2, 4], [1, 1, 7, 0, 0]], np.int32)
    return {"ids": ids, "labels": np.array([1, 0, 1, 0], np.int32)}


class Reference(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(10, 6, ignore_label=0)
            self.lstm = L.NStepLSTM(1, 6, 8, dropout=0)
            self.out = L.Linear(8, 2)

    def __call__(self, ids, labels):
        last_hidden, _, _ = self.lstm(None, None, list(F.separate(self.embed(ids))))
        logits = self.out(F.dropout(F.leaky_relu(last_hidden[0]), 0.3))
        return {"loss": F.softmax_cross_entropy(logits, labels), "logits": logits}


class FirstPort(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 6, padding_idx=0)
        self.reader = nn.LSTM(6, 8, batch_first=True)
        self.activation, self.dropout = nn.LeakyReLU(), nn.Dropout(0.3)
        self.classify = nn.Linear(8, 2)

    def lookup_embeddings(self, ids):
        return self.words(ids)

    def forward(self, ids, labels):
        _, (last_hidden, _) = self.reader(self.lookup_embeddings(ids))
        logits = self.classify(self.dropout(self.activation(last_hidden[0])))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Port(FirstPort):
    def __init__(self):
        super().__init__()
        self.activation = nn.LeakyReLU(0.2)

    def lookup_embeddings(self, ids):
        return self.words(ids) * (ids != 0)[..., None]


def chainer_setup():
    model = Reference()
    return model, chainer.optimizers.RMSprop(lr=0.01).setup(model)


def torch_setup():
    model = Port()
    return model, torch.optim.RMSprop(model.parameters(), lr=0.01)


if __name__ == "__main__":
    model, optimizer = chainer_setup()
    for _ in range(20):
        optimizer.update(lambda: model(**batch())["loss"])
    chainer.serializers.save_npz(sys.argv[1], model)
    chainer.serializers.save_npz(sys.argv[2], optimizer)
