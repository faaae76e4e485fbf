"""The verifier under PyTorch's global precision settings, set through either API."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from parity_tests import verify_model
from parity_tests.backends.patching.torch_precision import ensure_ieee_float32
from parity_tests.backends.registry import get_backend

OPERATORS = [
    *(torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn),
    *(torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn),
]
LEGACY_GETTERS = [
    lambda: torch.backends.cudnn.allow_tf32,
    lambda: torch.backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
]
USER_SETTINGS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'bf16'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.mkldnn.matmul.fp32_precision = backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high'); backends.cuda.matmul.fp32_precision = 'ieee'",
]


@pytest.fixture(autouse=True)
def default_settings():
    """Start from the defaults of PyTorch 2.11, and restore the process's own settings afterwards."""
    with ensure_ieee_float32("cuda"):
        for library in (torch.backends, torch.backends.cudnn, *OPERATORS):
            library.fp32_precision = "none"
        torch._C._set_fp32_precision_setter("mkldnn", "all", "none")
        torch.backends.cudnn.allow_tf32 = True
        yield


def apply_settings(statement):
    exec(statement, {"torch": torch, "backends": torch.backends})


def read_legacy_flags():
    for getter in LEGACY_GETTERS:
        try:
            yield getter()
        except RuntimeError:
            yield "inconsistent"


def read_settings():
    """Every value under each generic precision, which distinguishes an inherited value from an equal explicit one."""
    generic = torch.backends.fp32_precision
    values = [generic, *read_legacy_flags()]
    for precision in ("none", "ieee", "tf32", generic):
        torch.backends.fp32_precision = precision
        values += [library.fp32_precision for library in (torch.backends.cudnn, torch.backends.mkldnn, *OPERATORS)]
    return values


@pytest.mark.parametrize("statement", USER_SETTINGS)
def test_force_ieee_float32_overrides_and_restores_every_setting(statement):
    apply_settings(statement)
    before = read_settings()
    with pytest.raises(ZeroDivisionError), ensure_ieee_float32("cuda"):
        assert {operator.fp32_precision for operator in OPERATORS} == {"ieee"}
        assert list(read_legacy_flags()) == [False, False, "highest"]
        raise ZeroDivisionError
    assert read_settings() == before


def test_force_ieee_float32_restores_the_initial_settings_of_a_process():
    script = (
        "from test_torch_precision import ensure_ieee_float32, read_settings\n"
        "before = read_settings()\n"
        "with ensure_ieee_float32('cuda'): pass\n"
        "assert read_settings() == before"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize("statement", USER_SETTINGS)
def test_cpu_port_runs_in_ieee_float32(statement):
    def run_port(x):
        record_precisions()
        x.register_hook(lambda gradient: record_precisions())
        return 2 * x

    def record_precisions():
        precisions.append({operator.fp32_precision for operator in OPERATORS[3:]})

    apply_settings(statement)
    precisions, before = [], read_settings()
    get_backend("torch").forward(run_port, [np.ones(2, np.float32)]).backward(np.ones(2, np.float32))
    assert len(precisions) == 2 and set.union(*precisions) <= {"none", "ieee"}
    assert read_settings() == before


@pytest.mark.parametrize("statement", USER_SETTINGS)
def test_recurrent_model_agrees_under_any_setting(statement):
    chainer = pytest.importorskip("chainer")

    class Reference(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.rnn = chainer.links.NStepRNNTanh(1, 3, 4, 0.0)

        def __call__(self, x):
            return self.rnn(None, list(chainer.functions.separate(x)))[0]

    class Port(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.RNN(3, 4, batch_first=True)

        def forward(self, x):
            return self.rnn(x)[1]

    apply_settings(statement)
    before = read_settings()
    assert verify_model(Reference, Port, (2, 3), inference_only=True).verdict == "agrees"
    assert read_settings() == before
