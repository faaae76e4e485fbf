"""Numba CPU kernels for the forward and backward pass of one fused unit:

    y = convolve(mix(gain * relu(batch_norm(x)))) + residual

Each thread processes a slice of the batch, a few images at a time, so that all intermediate values stay in its cache.

| Module | Contents |
|---|---|
| `vectors` | A SIMD vector type of 16 channels, and the panel layout of every buffer |
| `products` | Matrix multiplication in that layout |
| `winograd`, `direct` | The convolutions: 3×3 with stride 1, and all others |
| `filters`, `maps` | Packing and unpacking of filters and feature maps; `maps` also does all elementwise operations |
| `batchnorm` | BatchNorm's per-channel arithmetic |
| `prefetching` | Prefetching of the next images during the matrix multiplications |
| `random_numbers` | A counter-based generator for elementwise noise |
| `passes` | The compiled entry points, with the loops over threads and images |
| `compiling`, `disk_cache` | Signatures, thread counts, and the cache of machine code |
| `plans` | Blocking parameters and workspace allocation |
| `calls` | The Python interface, which validates the arguments |
"""
