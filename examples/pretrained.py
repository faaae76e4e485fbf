"""A pretrained timm model to fine-tune: mixfeat train --model examples/pretrained.py:create_resnet"""

import timm


def create_resnet(num_classes):
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=num_classes)
