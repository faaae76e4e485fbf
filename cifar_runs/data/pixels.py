"""Convert channels-first images to channels-last."""

import numpy as np

_CACHE_BYTES = 2**18


def convert_to_channels_last(batches: list[np.ndarray]) -> np.ndarray:
    """Concatenate batches of shape (n, 3 or 1, H, W) into one (N, H, W, 3) uint8 array."""
    height, width = batches[0].shape[2:]
    images = np.empty((sum(map(len, batches)), height, width, 3), np.uint8)
    # Copy one channel at a time, in chunks that fit the CPU cache. A transposed copy's inner loop would have length 3.
    chunk_size = max(1, _CACHE_BYTES // images[0].size)
    offset = 0
    for batch in batches:
        for start in range(0, len(batch), chunk_size):
            planes = batch[start : start + chunk_size]
            for channel in range(3):
                images[offset : offset + len(planes), :, :, channel] = planes[:, channel % planes.shape[1]]
            offset += len(planes)
    return images
