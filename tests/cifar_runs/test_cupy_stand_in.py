"""The Chainer trainer on a fake CuPy. Chainer detects CuPy at import, so these tests use a subprocess."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from cifar_runs.training.loop import train

chainer_ref = pytest.importorskip("chainer_ref")
pytestmark = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="needs a C++ compiler")
STAND_INS = str(Path(__file__).with_name("stand_ins"))


@pytest.fixture(scope="module")
def call_with_fake_cupy():
    """Calls a function in a process whose `import cupy` finds the fake."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(STAND_INS)  # a spawned process starts with its parent's path
            process.submit(int).result()
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def get_metrics(log):
    return [[record[key] for key in ("train_loss", "train_error", "test_loss", "test_error")] for record in log]


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"method": name, "protocol": "ncmn" if method.noise else None}
            for name, method in chainer_ref.METHODS.items()
        ),
        {"model": "pyramidnet11"},
        {"model": "densenet-bc10"},
    ],
    ids=lambda options: next(iter(options.values())),
)
def test_fake_cupy_run_matches_numpy_run(call_with_fake_cupy, tiny_data, tiny_settings, tmp_path, options):
    settings = tiny_settings(epochs=2, batch_size=4, train_size=6, test_size=4, **options)
    log = call_with_fake_cupy(train, settings, tiny_data, tmp_path / "cupy", "chainer", "auto")
    assert '"gpu": "stand-in"' in (tmp_path / "cupy" / "config.json").read_text()
    expected = train(settings, tiny_data, tmp_path / "numpy", "chainer", "cpu")
    np.testing.assert_allclose(get_metrics(log), get_metrics(expected), rtol=1e-8)


def test_user_model_and_method_on_fake_cupy_match_numpy(call_with_fake_cupy, tiny_data, tiny_settings, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import chainer, chainer.links as L\n"
        "def Net(classes): return chainer.Sequential(L.Convolution2D(3, 2, 3), L.Linear(None, classes))"
    )
    cutmix = f"{Path(__file__).parents[2]}/examples/cutmix_chainer.py:CutMix"
    for name, method in (("mixfeat", "mixfeat"), ("cutmix", cutmix)):
        settings = tiny_settings(model=f"{tmp_path}/mine.py:Net", method=method, epochs=2)
        log = call_with_fake_cupy(train, settings, tiny_data, tmp_path / f"{name}-cupy", "chainer", "cuda")
        expected = train(settings, tiny_data, tmp_path / name, "chainer", "cpu")
        np.testing.assert_allclose(get_metrics(log), get_metrics(expected), rtol=1e-8)


def raise_in_third_epoch(completed_steps, total_steps):
    if completed_steps == 5:
        raise InterruptedError


@pytest.mark.parametrize("method", ["gaussian", "ncmn0"])
def test_resumed_run_repeats_device_noise(call_with_fake_cupy, tiny_data, tiny_settings, tmp_path, method):
    """The fake CuPy cannot create a second generator, so this also shows that no step creates one."""
    settings = tiny_settings(method=method, protocol="ncmn", precision="fp32", batch_size=4, train_size=8, test_size=4)
    with pytest.raises(InterruptedError):
        call_with_fake_cupy(
            train, settings, tiny_data, tmp_path / "resumed", "chainer", "cuda", "auto", raise_in_third_epoch
        )
    resumed_log, uninterrupted_log = (
        call_with_fake_cupy(train, settings, tiny_data, tmp_path / name, "chainer", "cuda")
        for name in ("resumed", "uninterrupted")
    )
    assert get_metrics(resumed_log) == get_metrics(uninterrupted_log)


@pytest.mark.parametrize("expression", ["device + host", "host * device", "numpy.asarray(device)", "cupy.sqrt(host)"])
def test_fake_cupy_rejects_numpy_operands(call_with_fake_cupy, expression):
    with pytest.raises(TypeError, match=r"Unsupported type|Implicit conversion"):
        call_with_fake_cupy(exec, f"import cupy, numpy; device, host = cupy.ones(2), numpy.ones(2); {expression}", {})


def test_missing_cudnn_warning_does_not_advise_reinstalling(tmp_path):
    options = "--framework chainer --model resnet8 --dataset synthetic --epochs 1 --train-size 2 --test-size 2"
    command = [sys.executable, "-m", "mixfeat_cli", "train", *options.split(), "--batch-size=2", "--out", tmp_path]
    path = os.pathsep.join(filter(None, [STAND_INS, os.environ.get("PYTHONPATH")]))
    completed = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert completed.stderr.count("expect it to be slower") == 1 and "reinstall" not in completed.stderr
