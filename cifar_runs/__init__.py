"""The CIFAR protocol, written once for both frameworks.

The public names are imported lazily, so importing this package loads no third-party library.
"""

import importlib
from typing import Any

_MODULES = {
    "train": "training.single_run",
    "load_run": "training.loading",
    "TrainedRun": "training.loading",
    "best_run": "report.best",
    "InputError": "common.errors",
    "Diverged": "training.loop",
}
__all__ = ["Diverged", "InputError", "TrainedRun", "best_run", "load_run", "train"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
