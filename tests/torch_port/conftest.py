import importlib.util
import sys
from unittest import mock

import pytest
import torch

TORCHVISION_SUBMODULES = ["", ".datasets", ".models", ".models.feature_extraction", ".ops", ".ops.misc", ".transforms"]


@pytest.fixture(scope="session")
def timm():
    """The real timm, installed without torchvision, whose builds are tied to one build of PyTorch.

    timm imports torchvision for its data pipeline and for one `isinstance` check. No model here calls it.
    """
    if importlib.util.find_spec("timm") is None:
        pytest.skip("needs `pip install --no-deps timm`")
    stubs = {f"torchvision{name}": mock.MagicMock() for name in [*TORCHVISION_SUBMODULES, ".transforms.functional"]}
    stubs["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
    with pytest.MonkeyPatch.context() as patch:
        for name, stub in stubs.items():
            patch.setitem(sys.modules, name, stub)
        return importlib.import_module("timm")


@pytest.fixture(autouse=True)
def reset_compiler():
    """After a few recompilations of a function, the compiler falls back to eager mode and would go untested."""
    torch.compiler.reset()
