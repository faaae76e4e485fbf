"""A training step runs at the requested precision, whatever global settings the user has made, and restores them."""

import subprocess
import sys

import pytest

# In a new process, because PyTorch's precision settings are global and its two APIs cannot be reset.
SCRIPT = """
import torch
from cifar_runs.backends.torch.precision import apply_precision

def read_settings():
    backends = torch.backends
    operators = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    return [operator.fp32_precision for operator in operators], backends.cudnn.benchmark

{user_setting}
before = read_settings()
for precision, expected in [("fp32", "ieee"), ("tf32", "tf32")]:
    with apply_precision("cuda:0", precision):
        assert read_settings() == ([expected] * 3, True), read_settings()
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")
    assert read_settings() == before
"""


@pytest.mark.parametrize(
    "user_setting",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'; torch.set_float32_matmul_precision('medium')",
    ],
)
def test_precision_overrides_and_restores_user_settings(user_setting):
    subprocess.run([sys.executable, "-c", SCRIPT.format(user_setting=user_setting)], check=True)
