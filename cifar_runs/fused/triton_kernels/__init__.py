"""The GPU backend of the fused unit, in Triton.

Channels-last feature maps are addressed as a matrix with one row per pixel and one column per channel, and each
program computes one tile of it. No kernel uses atomics, so results are deterministic for fixed block sizes.

| Pass | Kernels |
|---|---|
| Forward | BatchNorm, ReLU, gain and mixing; the convolution, with the residual and the moments in its epilogue |
| Backward | The gradients of the filters, of the activation (with BatchNorm's sums), and of the input |

| Module | Job |
|---|---|
| `backend` | The `KernelBackend`: the sequence of launches in each pass |
| `validation` | Checks of every argument, which the kernels do not make |
| `activation`, `convolution`, `moments` | The kernels, each with its launcher |
| `tiles`, `launching` | Tile addressing; launches and parallel compilation |
| `autotuning`, `candidates`, `cudnn` | The choice of block sizes, or cuDNN, for each convolution |
"""
