"""A run's log, copied into TensorBoard's event files."""

import importlib.util
from pathlib import Path
from typing import Any

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs TensorBoard: python -m pip install tensorboard")


class TensorBoardLog:
    """Writes events under the run directory, from epoch 1 even in a resumed run. The file is created lazily."""

    def __init__(self, run_directory: Path) -> None:
        require_tensorboard()
        self.directory = run_directory / "tensorboard"
        self.writer: Any = None
        self.written_count = 0

    def write_new_epochs(self, log: list[Record]) -> None:
        """Add the epochs of `log` that have not been written yet."""
        from torch.utils.tensorboard import SummaryWriter

        if self.writer is None:
            self.writer = SummaryWriter(str(self.directory), purge_step=1)
        for record in log[self.written_count :]:
            for name, value in record.items():
                if name != "epoch" and value is not None:
                    self.writer.add_scalar(name.replace("_", "/"), value, record["epoch"])
        self.writer.flush()
        self.written_count = len(log)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
