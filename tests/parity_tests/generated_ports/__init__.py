"""Random Flax and Keras ports of Chainer and PyTorch references, with a ground truth that does not use the verifier.

`grammar` draws a framework-independent tree of nodes, and each framework's `Network` turns it into a model of stock
layers. `python -m generated_ports` verifies a range of seeds.
"""
