"""The training loop: parity between the frameworks, resuming, corrupt run directories and divergence."""

import dataclasses
import errno
import json
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from scipy import special

import torch_port
from cifar_runs.backends import load_backend
from cifar_runs.common.errors import InputError
from cifar_runs.protocol.batches import Batches
from cifar_runs.storage.run_directory import RunDirectory, RunLockedError
from cifar_runs.training.loop import Diverged, train

METRIC_KEYS = ("lr", "train_loss", "train_error", "test_loss", "test_error")


def get_metrics(log):
    return np.array([[record[key] for key in METRIC_KEYS] for record in log], float)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def train_until_interrupt(settings, data, out, framework="torch", at_step=6):
    def raise_interrupt(step, total):
        if step == at_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(settings, data, out, framework, "cpu", on_step=raise_interrupt)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not all(load_backend(name).count_gpus() for name in ("torch", "chainer")):
        pytest.skip("needs CUDA and CuPy")
    return request.param


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"method": name, "model": "wrn-10-0.5" if definition.noise else "resnet8"}
            for name, definition in torch_port.METHODS.items()
        ),
        {"model": "resnet-b11", "location": 3, "label_noise": 0.25},
        {"model": "resnet-b11", "method": "inner-mixfeat", "alpha": 1},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_same_seed_gives_equal_logs_in_both_frameworks(tiny_data, tiny_settings, tmp_path, options, device):
    settings = tiny_settings(batch_size=8, train_size=10, **options)
    port, reference = (
        get_metrics(train(settings, tiny_data, tmp_path / name, name, device)) for name in ("torch", "chainer")
    )
    # ND-Adam amplifies rounding in a bias whose exact gradient is zero, which shifts running means and test metrics.
    columns = slice(3 if settings.method in ("ncmn1", "ncmn2") else None)
    np.testing.assert_allclose(port[:, columns], reference[:, columns], rtol=0, atol=1e-9)


@pytest.mark.full
def test_real_cifar_loss_matches_across_frameworks(real_cifar, mixfeat_command, tmp_path):
    options = f"--precision fp64 --epochs 4 --train-size 256 --batch-size 32 --test-size 64 --data {real_cifar}".split()
    for name in ("torch", "chainer"):
        assert mixfeat_command("train", "--framework", name, *options, "--out", tmp_path / name).exit_code == 0
    port, reference = (get_metrics(RunDirectory(tmp_path / name).read_log()) for name in ("torch", "chainer"))
    print("largest difference:", abs(port - reference).max(0))
    np.testing.assert_allclose(port, reference, rtol=0, atol=1e-9)


@pytest.mark.full
@pytest.mark.parametrize("method", torch_port.METHODS)
def test_every_method_reduces_loss_on_real_cifar(real_cifar, mixfeat_command, tmp_path, method):
    model = "wrn-10-1" if torch_port.METHODS[method].noise else "resnet8"
    options = f"--model {model} --epochs 4 --train-size 512 --batch-size 32 --test-size 64 --eval-every 4".split()
    assert (
        mixfeat_command("train", "--method", method, *options, "--data", real_cifar, "--out", tmp_path).exit_code == 0
    )
    losses = [record["train_loss"] for record in RunDirectory(tmp_path).read_log()]
    print(method, losses)
    assert losses[-1] < min(losses[0], np.log(10))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_torch_training_reduces_loss_at_each_precision(tiny_data, tiny_settings, tmp_path, precision, device):
    settings = dataclasses.replace(tiny_settings(epochs=8), precision=precision)
    log = train(settings, tiny_data, tmp_path, "torch", device)
    assert log[-1]["train_loss"] < log[0]["train_loss"] / 2


@pytest.mark.parametrize("framework", ["torch", "chainer"])
def test_evaluation_weights_every_image_equally(tiny_data, tiny_settings, framework):
    settings = tiny_settings()
    batches = Batches(settings, tiny_data)
    trainer = load_backend(framework).Trainer(settings, batches, "cpu")
    for step in range(3):
        trainer.train_step(step, 0.05)
    model = torch_port.build_model("resnet8", 4).double().eval()
    torch_port.set_state(model, {name: array for name, array in trainer.get_state().items() if "/" not in name})
    x = (tiny_data.test_images - batches.statistics[0]) / batches.statistics[1]
    logits, labels = model(torch.tensor(x).permute(0, 3, 1, 2)).numpy(force=True), tiny_data.test_labels
    expected = -special.log_softmax(logits, 1)[np.arange(23), labels].mean(), (logits.argmax(1) != labels).mean()
    assert trainer.evaluate_split() == pytest.approx(expected, abs=1e-12) and 0 < expected[1] < 1


@pytest.mark.parametrize(("first", "second"), [("chainer", "torch"), ("torch", "chainer")])
@pytest.mark.parametrize("protocol", ["mixfeat", "ncmn"])
def test_run_resumes_in_the_other_framework(tiny_data, tiny_settings, tmp_path, first, second, protocol):
    settings, uninterrupted, resumed = (
        tiny_settings(protocol=protocol),
        tmp_path / "uninterrupted",
        tmp_path / "resumed",
    )
    expected = train(settings, tiny_data, uninterrupted, "torch", "cpu")
    train_until_interrupt(settings, tiny_data, resumed, first)
    np.testing.assert_allclose(
        get_metrics(train(settings, tiny_data, resumed, second, "cpu")), get_metrics(expected), rtol=0, atol=1e-9
    )
    for name, array in RunDirectory(uninterrupted).read_checkpoint()[1].items():
        np.testing.assert_allclose(RunDirectory(resumed).read_checkpoint()[1][name], array, rtol=0, atol=1e-9)
    environments = RunDirectory(resumed).read_config()["environments"]
    assert [(entry["from_epoch"], entry["framework"]) for entry in environments] == [(1, first), (3, second)]


def _train_until_killed(settings, data, out, framework, kill_point):
    """Train until SIGKILL. A float `kill_point` is a delay in step durations; an int is an fsync call index."""
    torch.set_num_threads(1)
    fsync_counter, fsync = iter(range(10**6)), os.fsync

    def kill_at_fsync(descriptor):
        if next(fsync_counter) == kill_point:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 20))  # simulate a torn write
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    def set_timer(step, total):
        step_times.append(time.perf_counter())
        if isinstance(kill_point, float) and len(step_times) == 2:
            signal.setitimer(signal.ITIMER_REAL, kill_point * (step_times[1] - step_times[0]))
        if isinstance(kill_point, float) and len(step_times) == 6:  # in case a slow first step made the delay too long
            os.kill(os.getpid(), signal.SIGKILL)

    step_times = []
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    os.fsync = kill_at_fsync
    train(settings, data, out, framework, "cpu", on_step=set_timer)


@pytest.mark.parametrize(
    ("framework", "method"),
    [
        ("torch", "mixfeat"),
        *(pytest.param(*pair, marks=pytest.mark.full) for pair in (("torch", "shakedrop"), ("chainer", "gaussian"))),
    ],
)
def test_run_is_bit_identical_after_20_random_kills(tiny_data, tiny_settings, tmp_path, framework, method):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pytest", "scipy.special", "torch._dynamo", "chainer_ref", "cifar_runs.training.loop"]
    )
    settings = tiny_settings(
        method=method, epochs=60, batch_size=4, train_size=6, test_size=2, lr=0.01, precision="fp32"
    )

    def run_in_subprocess(name, kill_point):
        process = context.Process(
            target=_train_until_killed, args=(settings, tiny_data, tmp_path / name, framework, kill_point)
        )
        process.start()
        process.join()
        return process.exitcode

    rng = random.Random(0)
    for attempt in range(20):
        kill_point = rng.randrange(7) if attempt % 2 else rng.uniform(0.01, 2)
        assert run_in_subprocess("killed", kill_point) == -signal.SIGKILL
    assert 5 < len(RunDirectory(tmp_path / "killed").read_log()) < 60
    assert run_in_subprocess("killed", None) == run_in_subprocess("uninterrupted", None) == 0
    killed, uninterrupted = read_files(tmp_path / "killed"), read_files(tmp_path / "uninterrupted")
    assert killed.keys() == uninterrupted.keys()
    assert all(killed[name] == uninterrupted[name] for name in ("config.json", "checkpoint.safetensors"))
    np.testing.assert_array_equal(
        *(get_metrics(RunDirectory(tmp_path / name).read_log()) for name in ("killed", "uninterrupted"))
    )


@pytest.mark.parametrize("framework", ["torch", "chainer"])
def test_per_element_noise_is_reproduced_after_resuming(tiny_data, tiny_settings, tmp_path, framework):
    settings = tiny_settings(method="shakedrop", precision="fp32")
    train_until_interrupt(settings, tiny_data, tmp_path / "resumed", framework)
    np.testing.assert_array_equal(
        *(
            get_metrics(train(settings, tiny_data, tmp_path / name, framework, "cpu"))
            for name in ("resumed", "uninterrupted")
        )
    )


def test_run_resumes_after_disk_full_error(tiny_data, tiny_settings, tmp_path, monkeypatch):
    settings = tiny_settings(eval_every=2)
    expected = train(settings, tiny_data, tmp_path / "uninterrupted", "torch", "cpu")
    assert [record["test_error"] is None for record in expected] == [True, False, True, False]

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        train(
            settings,
            tiny_data,
            tmp_path / "run",
            "torch",
            "cpu",
            on_log=lambda log: patch.setattr(os, "fsync", raise_disk_full),
        )
    np.testing.assert_array_equal(
        get_metrics(train(settings, tiny_data, tmp_path / "run", "torch", "cpu")), get_metrics(expected)
    )


def test_mismatched_run_directory_is_rejected_and_unmodified(tiny_data, tiny_settings, tmp_path):
    log = train(tiny_settings(), tiny_data, tmp_path, "torch", "cpu")
    before = read_files(tmp_path)
    assert train(tiny_settings(), tiny_data, tmp_path, "torch", "cpu") == log
    for settings, data, framework, message in [
        (tiny_settings(sigma=0.3), tiny_data, "torch", "sigma is 0.2 in the stored run and 0.3 in this"),
        (tiny_settings(), dataclasses.replace(tiny_data, digest="other"), "torch", "images or labels"),
        (tiny_settings(), tiny_data, "chainer", "that torch finished"),
    ]:
        with pytest.raises(InputError, match=message):
            train(settings, data, tmp_path, framework, "cpu")
    with RunDirectory(tmp_path).lock_for_writing(), pytest.raises(RunLockedError):
        train(tiny_settings(), tiny_data, tmp_path, "torch", "cpu")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("checkpoint.safetensors", lambda content: content[:-100], "cannot be read"),
        ("checkpoint.safetensors", lambda content: b"\x80\x04K\x01.", "cannot be read"),
        ("checkpoint.safetensors", None, "a log but no checkpoint"),
        ("log.jsonl", None, "do not belong together"),
        ("log.jsonl", lambda content: content.replace(b'"epoch": 1', b'"epoch": 7'), "not the record of epoch 1"),
        ("config.json", None, "would be overwritten"),
        ("config.json", lambda content: b'{"hidden_size": 768}', "not the config of a mixfeat run"),
        ("config.json", lambda content: content.replace(b'"format": 1', b'"format": 2'), "newer mixfeat"),
    ],
)
def test_corrupt_run_directory_is_rejected_and_unmodified(tiny_data, tiny_settings, tmp_path, name, corrupt, message):
    train_until_interrupt(tiny_settings(), tiny_data, tmp_path)
    path = tmp_path / name
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes()))
    else:
        path.unlink()
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        train(tiny_settings(), tiny_data, tmp_path, "torch", "cpu")
    assert read_files(tmp_path) == before


def test_checkpoint_with_any_flipped_bit_is_rejected(tiny_data, tiny_settings, tmp_path):
    settings, path = tiny_settings(model="wrn-10-0.25"), tmp_path / "checkpoint.safetensors"
    train_until_interrupt(settings, tiny_data, tmp_path)
    original = path.read_bytes()
    for position in [*range(320), *range(320, len(original), 997)]:  # all of the metadata, and some of the rest
        corrupted = bytearray(original)
        corrupted[position] ^= 1 << (position % 8)
        path.write_bytes(corrupted)
        with pytest.raises(InputError, match=r"checkpoint\.safetensors"):
            train(settings, tiny_data, tmp_path, "torch", "cpu")


@pytest.mark.parametrize(
    ("options", "digest", "framework", "message"),
    [
        ({"seed": 1}, "tiny", "torch", "it is from 'custom-resnet8-mixfeat-seed1-"),
        ({}, "other", "torch", "other images or labels"),
        ({}, "tiny", "chainer", "its metrics differ from the log's for epoch 2"),
    ],
)
def test_checkpoint_of_another_run_is_rejected(tiny_data, tiny_settings, tmp_path, options, digest, framework, message):
    run_path, other_path, settings = tmp_path / "run", tmp_path / "other", tiny_settings(precision="fp32")
    train_until_interrupt(settings, tiny_data, run_path)
    train_until_interrupt(
        dataclasses.replace(settings, **options), dataclasses.replace(tiny_data, digest=digest), other_path, framework
    )
    (other_path / "checkpoint.safetensors").replace(run_path / "checkpoint.safetensors")
    with pytest.raises(InputError, match=f"is not of this run: .*{message}"):
        train(settings, tiny_data, run_path, "torch", "cpu")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("framework", ["torch", "chainer"])
def test_divergence_is_logged_and_raised_again_on_resume(tiny_data, tiny_settings, tmp_path, framework):
    for _ in range(2):
        with pytest.raises(Diverged):
            train(tiny_settings(lr=1e30, precision="fp32"), tiny_data, tmp_path, framework, "cpu")
    last = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1], parse_constant=pytest.fail)
    assert last["diverged"] and last["test_error"] is None


def test_divergence_message_names_unconverged_running_variance(tiny_data, tiny_settings, tmp_path):
    settings = tiny_settings(model="resnet-b164", precision="fp32", epochs=1, batch_size=8, train_size=8)
    with pytest.raises(Diverged, match="running variance"):
        train(settings, tiny_data, tmp_path, "torch", "cpu")


@pytest.mark.parametrize("method", torch_port.METHODS)
def test_training_step_has_no_host_sync(tiny_data, tiny_settings, method):
    """Tensors on the meta device have no values, so any host sync in a step would raise."""
    settings = tiny_settings(method=method, precision="fp32", protocol="ncmn" if "ncmn" in method else "mixfeat")
    trainer = load_backend("torch").Trainer(settings, Batches(settings, tiny_data), "cpu", "torch")
    trainer.model.to("meta")
    for name in ("train_images", "train_labels", "row_statistics", "plan", "lr", "totals"):
        setattr(trainer, name, getattr(trainer, name).to("meta"))
    trainer.source.buffers = {kind: buffer.to("meta") for kind, buffer in trainer.source.buffers.items()}
    trainer.source.device = trainer.source.noise.device = torch.device("meta")
    trainer.optimizer.param_groups[0].update(params=list(trainer.model.parameters()), lr=trainer.lr)
    trainer.step()
    assert all(p.grad.is_meta for p in trainer.model.parameters())


def test_train_command_uses_default_directory_and_writes_tensorboard_events(mixfeat_command, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.chdir(tmp_path)
    options = (
        "--model ResNet-8 --dataset synthetic --epochs 2 --train-size 8 --test-size 8 --batch-size 8 --tensorboard"
    )
    threads = set(threading.enumerate())
    result = mixfeat_command("train", *options.split())
    assert set(threading.enumerate()) <= threads  # an unclosed writer would leak a thread per run in a worker
    (run,) = (tmp_path / "runs" / "torch").iterdir()
    assert result.exit_code == 0 and "epoch 2/2" in result.output and run.name in result.output
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx(
        [record["train_loss"] for record in RunDirectory(run).read_log()]
    )
