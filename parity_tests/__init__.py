"""The verifier. Each `verify_` function returns a Report if the port agrees, and raises ParityError if not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity_tests.errors import CouldNotCheck
    from parity_tests.report import Check, ParityError, Report
    from parity_tests.suite import verify_port
    from parity_tests.verification.layer.verify import verify_layer
    from parity_tests.verification.model.verify import verify_model, verify_training
    from parity_tests.verification.ncmn import verify_ncmn
    from parity_tests.verification.optimizer import verify_optimizer

_MODULE_BY_NAME = {
    **dict.fromkeys(("Check", "ParityError", "Report"), "report"),
    **dict.fromkeys(("verify_model", "verify_training"), "verification.model.verify"),
    "CouldNotCheck": "errors",
    "verify_layer": "verification.layer.verify",
    "verify_ncmn": "verification.ncmn",
    "verify_optimizer": "verification.optimizer",
    "verify_port": "suite",
}
__all__ = [
    "Check",
    "CouldNotCheck",
    "ParityError",
    "Report",
    "verify_layer",
    "verify_model",
    "verify_ncmn",
    "verify_optimizer",
    "verify_port",
    "verify_training",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `mixfeat --help` loads no framework."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
