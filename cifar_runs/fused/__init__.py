"""Training with BatchNorm, ReLU, mixing, convolution and addition fused into units.

| Module | Job |
|---|---|
| `unit` | The definition of a unit, and the interface of a kernel backend |
| `network` | Finds the layer sequences of a built-in network that form units |
| `deferral`, `operators`, `deferred_tensor` | Finds them in a user's model, while its own `forward` runs |
| `coverage` | Which of that model's operators are worth fusing |
| `chains` | Accumulates layers into a unit, and runs it under autograd |
| `numba_backend`, `kernels`, `noise` | The backend for the CPU |
| `triton_kernels` | The backend for GPUs |
"""
