import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from parity_tests import CouldNotCheck, ParityError, verify_layer, verify_optimizer

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_CHAINER = """
import sys
sys.modules["chainer"] = None
import parity_tests, torch_port
from parity_tests.verification.recording import check_port
for report in (
    parity_tests.verify_layer(sys.argv[1] + "/my_mixfeat.py:MixFeat"),
    parity_tests.verify_optimizer(torch_port.NesterovAG),
    parity_tests.verify_ncmn(sys.argv[1] + "/my_ncmn.py:NCMN1", "ncmn1"),
):
    print(report.reference)
print({check.status for check in check_port("cpu")})
"""


def test_faulty_layer_exits_1_and_replay_command_reproduces_report(tmp_path, mixfeat_command):
    file = shutil.copy(EXAMPLES / "wrong_mixfeat.py", tmp_path / "it's my $port.py")
    first = mixfeat_command("verify", "layer", f"{file}:MixFeat", "--seed", 5, "--json")
    report = json.loads(first.stdout)
    assert (first.exit_code, report["verdict"]) == (1, "differs")
    assert "one r and one θ for the whole batch" in first.stdout
    assert json.loads(mixfeat_command(*shlex.split(report["replay"])[1:], "--json").stdout) == report


def test_port_exception_exits_2_with_traceback(tmp_path, mixfeat_command):
    (tmp_path / "port.py").write_text("import torch\ndef layer(x):\n    return torch.relu(x) + misspelt\n")
    result = mixfeat_command("verify", "layer", f"{tmp_path / 'port.py'}:layer")
    assert result.exit_code == 2
    assert "return torch.relu(x) + misspelt" in result.stderr
    misnamed = mixfeat_command("verify", "layer", f"{tmp_path / 'port.py'}:Layer")
    assert misnamed.exit_code == 2 and "Did you mean 'layer'?" in misnamed.stderr


def test_optimizer_and_ncmn_commands_exit_with_verdict(mixfeat_command):
    assert mixfeat_command("verify", "optimizer", "torch_port:NDAdam", "--rule", "ndadam").exit_code == 0
    assert mixfeat_command("verify", "layer", "torch_port:NCMN0", "--method", "ncmn0", "--sigma", 0.25).exit_code == 0
    result = mixfeat_command("verify", "optimizer", "torch.optim:SGD")
    assert result.exit_code == 1
    assert "Replay: mixfeat verify optimizer torch.optim:SGD --rule nesterov" in result.stdout


def test_cases_commands_exit_with_verdict(tmp_path, mixfeat_command):
    assert mixfeat_command("cases", "export", tmp_path, "--kind", "mix").exit_code == 0
    assert (
        mixfeat_command("cases", "export", tmp_path).exit_code
        == mixfeat_command("cases", "check", tmp_path).exit_code
        == 2
    )
    shutil.copytree(tmp_path / "expected", tmp_path / "actual", dirs_exist_ok=True)
    assert mixfeat_command("cases", "check", tmp_path).exit_code == 0
    (tmp_path / "actual" / "mix-rank-two.safetensors").unlink()
    assert mixfeat_command("cases", "check", tmp_path, "--json").exit_code == 1


def test_recording_is_the_reference_without_chainer():
    process = subprocess.run([sys.executable, "-c", WITHOUT_CHAINER, EXAMPLES], capture_output=True, text=True)
    recording = "a recording of Chainer 4.4.0"
    expected = [
        f"the matrix form of eq. 1, checked against {recording}",
        f"the rule in NumPy, checked against {recording}",
        recording,
        "{'agrees'}",
    ]
    assert process.stdout.splitlines() == expected, process.stderr


@pytest.mark.parametrize("exit_statement", ["os._exit(0)", "ctypes.CDLL(None)._exit(0)"])
def test_port_that_exits_the_process_is_inconclusive(tmp_path, exit_statement):
    (tmp_path / "port.py").write_text(f"import ctypes, os\ndef layer(x):\n    {exit_statement}\n")
    command = [sys.executable, "-m", "mixfeat_cli", "verify", "layer", f"{tmp_path / 'port.py'}:layer", "--json"]
    process = subprocess.run([*command, "--framework", "numpy"], capture_output=True, text=True)
    assert (process.returncode, json.loads(process.stdout)["verdict"]) == (2, "could not check")


@pytest.mark.parametrize("target_template", ["{directory}/port.py:make", "port:make"])
def test_edited_module_is_reloaded(tmp_path, monkeypatch, target_template):
    """The edit is in a lazily imported module, and changes neither the file's size nor its mtime in seconds."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "port.py").write_text(
        "import torch_port\n"
        "def make(params, lr, weight_decay):\n"
        "    from port_config import MU\n"
        "    return torch_port.NesterovAG(params, lr, MU, weight_decay)\n"
    )
    for mu in (0.8, 0.7):
        (tmp_path / "port_config.py").write_text(f"MU = {mu}\n")
        with pytest.raises(ParityError, match=f"its momentum is {mu}"):
            verify_optimizer(target_template.format(directory=tmp_path))
    assert "port_config" not in sys.modules and str(tmp_path) not in sys.path


@pytest.mark.parametrize("package", ["tf_keras", "haiku"])
def test_unsupported_framework_error_suggests_numpy_adapter(package):
    base = type("Layer", (), {"__module__": f"{package}.layers", "__call__": lambda self, x: x})
    with pytest.raises(CouldNotCheck, match="NumPy adapter"):
        verify_layer(type("MixFeat", (base,), {}))


def test_unresolvable_annotation_is_accepted(tmp_path):
    text = (EXAMPLES / "my_mixfeat.py").read_text("utf-8")
    assert "def forward(self, x)" in text
    (tmp_path / "port.py").write_text(text.replace("def forward(self, x)", "def forward(self, x: Tensor)"), "utf-8")
    assert verify_layer(f"{tmp_path}/port.py:MixFeat").verdict == "agrees"


def test_jax_function_is_verified_without_an_adapter():
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(ParityError, match="returns its input unchanged"):
        verify_layer(lambda x: jnp.asarray(x))
