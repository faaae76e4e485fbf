"""Static device buffers for each step's batch plan and random draws, prepared ahead and uploaded in blocks."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_MAX_BLOCK_STEPS = 32
_MAX_BLOCK_BYTES = 2**24


class StepInputs:
    """`buffers` holds the arrays of `generate(step)` after `load(step)`, at fixed addresses, as a CUDA graph needs.

    With `prefetch`, a background thread generates the next block of steps. Each block is uploaded at once, and
    loading a step is then one copy on the device.
    """

    def __init__(self, generate: Callable[[int], dict[str, np.ndarray]], device: torch.device, prefetch: bool) -> None:
        self.generate, self.device = generate, device
        arrays = generate(0)
        fields = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        self.record_dtype = np.dtype(fields, align=True)
        self.record = torch.zeros(self.record_dtype.itemsize, dtype=torch.uint8, device=device)
        self.buffers = {name: self._get_field_view(name, array) for name, array in arrays.items()}
        self.block_steps = max(1, min(_MAX_BLOCK_STEPS, _MAX_BLOCK_BYTES // len(self.record))) if prefetch else 1
        self.executor = ThreadPoolExecutor(1) if prefetch else None
        self.block_index, self.block = -1, self.record
        self.pending_blocks: dict[int, Future[np.ndarray]] = {}

    def load_step(self, step: int) -> None:
        block_index, offset = divmod(step, self.block_steps)
        if block_index != self.block_index:
            self._upload_block(block_index)
        self.record.copy_(self.block[offset])

    def _upload_block(self, block_index: int) -> None:
        pending = self.pending_blocks.get(block_index)
        block = torch.from_numpy(self._generate_block(block_index) if pending is None else pending.result())
        if self.device.type == "cuda":  # a copy from pageable memory would wait for the queued steps
            block = block.pin_memory().to(self.device, non_blocking=True)
        self.block_index, self.block = block_index, block
        if self.executor is not None:
            self.pending_blocks = {block_index + 1: self.executor.submit(self._generate_block, block_index + 1)}

    def _generate_block(self, block_index: int) -> np.ndarray:
        """Return one row of bytes per step. This may run during a graph capture, so it must not call CUDA."""
        records = np.zeros(self.block_steps, self.record_dtype)
        for offset in range(self.block_steps):
            for name, array in self.generate(block_index * self.block_steps + offset).items():
                records[name][offset] = array
        return records.view(np.uint8).reshape(self.block_steps, -1)

    def _get_field_view(self, name: str, array: np.ndarray) -> Tensor:
        assert self.record_dtype.fields is not None
        start = self.record_dtype.fields[name][1]
        return self.record[start : start + array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)
