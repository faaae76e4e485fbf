"""A plain PyTorch model, which `--method` adds MixFeat or any other regulariser to.

mixfeat train --model examples/small_net.py:SmallNet --method mixfeat
"""

from torch import nn


def build_stage(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()
    )


class SmallNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(
            build_stage(3, 16), nn.MaxPool2d(2), build_stage(16, 32), nn.MaxPool2d(2), build_stage(32, 64)
        )
        self.dropout = nn.Dropout(0.1)
        self.classify = nn.Linear(64, classes)

    def forward(self, images):
        return self.classify(self.dropout(self.features(images).mean((2, 3))))
