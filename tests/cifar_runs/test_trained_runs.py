"""Validation splits, `evaluate`, `load_run` and `init_from`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data_files import encode_parquet
from PIL import Image
from run_helpers import evaluate_json, get_input_error
from scipy.special import log_softmax
from sweep_helpers import (
    TINY_EXPERIMENT,
    read_report_csv,
    run_mixfeat,
    write_experiment_file,
    write_fake_sweep,
    write_tiny_dataset,
)
from user_files import TORCH_SOURCE, create_train_function

import cifar_runs
from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset
from cifar_runs.protocol.batches import Batches, build_validation_mask
from cifar_runs.storage.run_directory import RunDirectory

RELEASE_0_1_FILES = Path(__file__).with_name("format1_commands")
METRIC_KEYS = ("test_error", "test_loss", "validation_error", "validation_loss")


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_train_function(tmp_path)


def compute_loss(run, images, labels):
    return -log_softmax(run(images), 1)[np.arange(len(labels)), labels].mean()


def read_weights(run):
    return {name: array for name, array in RunDirectory(run.path).read_checkpoint().state.items() if "/" not in name}


@pytest.mark.parametrize("size", [1, 9, 10, 27])
def test_validation_split_is_balanced_for_sorted_imbalanced_labels(size):
    labels = np.repeat([0, 1, 2], [10, 50, 200])
    counts = np.bincount(labels[build_validation_mask(labels, size)], minlength=3)
    assert counts.sum() == size and np.ptp(counts) <= 1
    with pytest.raises(InputError, match="at most 27 images: class 0 has 10"):
        build_validation_mask(labels, 28)


def test_validation_split_is_seed_independent_and_disjoint_from_training(tiny_data, tiny_settings):
    options = [{}, {"seed": 1, "train_size": 16, "label_noise": 1.0}]
    full, subset = (Batches(tiny_settings(validation_size=12, **overrides), tiny_data) for overrides in options)
    np.testing.assert_equal(full.validation, subset.validation)
    validation_pixels = {image.tobytes() for image in full.validation[0]}
    assert (len(validation_pixels), full.size, subset.size) == (12, 28, 16)
    assert not validation_pixels & {image.tobytes() for batches in (full, subset) for image in batches.train_images}
    np.testing.assert_allclose(full.statistics[0], full.train_images.mean((0, 1, 2)))


@pytest.fixture
def sweep_directory(tmp_path):
    """A sweep in which σ = 0.1 is best on the test images, and σ = 0.3 with seed 1 on the validation images."""
    path = write_experiment_file(tmp_path, TINY_EXPERIMENT + "sigma = [0.1, 0.3]\nvalidation_size = 6")
    write_fake_sweep(tmp_path, path, lambda settings: 10 + 10 * (settings.sigma or 1))
    for log in tmp_path.glob("runs/*/*/log.jsonl"):
        settings = RunDirectory(log.parent).read_config()["settings"]
        error = {None: 30, 0.1: 25, 0.3: 20}[settings["sigma"]] - settings["seed"]
        log.write_text(log.read_text().replace("}", f', "validation_error": {error}, "validation_loss": 1}}'))
    return tmp_path


def test_report_selects_settings_by_validation_error(sweep_directory):
    assert "Picked" in run_mixfeat("report", sweep_directory).output
    actual = [
        (row["sigma"], row["validation_error"], row["picked"], row["gain"]) for row in read_report_csv(sweep_directory)
    ]
    assert actual == [("", "29.5", "", ""), ("0.1", "24.5", "", "9"), ("0.3", "19.5", "yes", "7")]
    best = cifar_runs.best_run(sweep_directory)
    assert {"sigma": 0.3, "seed": 1}.items() <= RunDirectory(best).read_config()["settings"].items()
    shutil.rmtree(best)
    assert "Picked" not in run_mixfeat("report", sweep_directory).output  # one candidate now lacks a run


def test_best_run_requires_a_validation_split(tmp_path):
    write_fake_sweep(
        tmp_path, write_experiment_file(tmp_path, TINY_EXPERIMENT + "sigma = [0.1, 0.3]"), lambda settings: 10
    )
    assert "--validation-size" in get_input_error("evaluate", tmp_path, "--best")
    assert "Name one run, such as" in get_input_error("evaluate", tmp_path)


@pytest.mark.parametrize("framework", ["torch", "chainer"])
@pytest.mark.parametrize("has_user_code", [False, True])
def test_evaluate_and_load_run_reproduce_last_log_record(train, framework, has_user_code):
    code = {"model": f"my_{framework}.py:Net", "method": f"my_{framework}.py:Noise"} if has_user_code else {}
    path = train(framework=framework, validation_size=6, test_size=7, **code).path
    run, actual = cifar_runs.load_run(path), evaluate_json(path)
    assert [actual[key] for key in METRIC_KEYS] == [run.log[-1][key] for key in METRIC_KEYS]
    assert (actual["framework"], actual["own_data"], type(run.model).__name__) == (
        framework,
        True,
        "Net" if has_user_code else "Network",
    )
    for split, (images, labels) in Batches(run.settings, load_dataset("custom", Path("tiny0.npz"))).held_out.items():
        assert compute_loss(run, images, labels) == pytest.approx(actual[f"{split}_loss"], rel=1e-4)
    assert f"test error {actual['test_error']:.2f}%" in run_mixfeat("evaluate", path).output
    with pytest.raises(InputError, match="uint8"):
        run(images / 255)


@pytest.mark.parametrize(("first", "second"), [("torch", "chainer"), ("chainer", "torch")])
def test_evaluate_supports_other_framework_and_other_data(train, tmp_path, first, second):
    run = train(framework=first, precision="fp64", test_size=4)
    assert evaluate_json(run.path, "--framework", second)["test_loss"] == pytest.approx(
        run.log[-1]["test_loss"], rel=1e-10
    )
    dataset = load_dataset("custom", Path("tiny0.npz"))
    darker = {"x_train": dataset.train_images // 2, "x_test": dataset.test_images[:5] // 2}
    np.savez("darker.npz", **darker, y_train=dataset.train_labels, y_test=dataset.test_labels[:5])
    Path("tiny0.npz").unlink()
    assert "Give the data that" in get_input_error("evaluate", run.path)
    actual = evaluate_json(run.path, "--data", "darker.npz", "--framework", second)
    assert (actual["own_data"], actual["test_images"]) == (False, 5)
    expected = compute_loss(cifar_runs.load_run(run.path, second), darker["x_test"], dataset.test_labels[:5])
    assert actual["test_loss"] == pytest.approx(expected, rel=1e-10)
    np.testing.assert_allclose(run.mean, dataset.train_images.mean((0, 1, 2)))
    assert "has 3 classes, and this data has 10" in get_input_error("evaluate", run.path, "--dataset", "synthetic")


def test_evaluate_accepts_test_split_without_training_split(train):
    run, dataset = train(framework="chainer", precision="fp64"), load_dataset("custom", Path("tiny0.npz"))
    images, labels = dataset.train_images, dataset.train_labels
    np.savez("alone.npz", x_test=images, y_test=labels)
    Path("table").mkdir()
    Path("table/test.parquet").write_bytes(encode_parquet(images, labels, ["a", "b", "c"]))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"directories/test/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"directories/test/{label}/{index}.png")
    for data in (["alone.npz"], ["table", "--by-index"], ["directories"]):
        actual = evaluate_json(run.path, "--data", *data)["test_loss"]
        assert actual == pytest.approx(compute_loss(run, images, labels), rel=1e-10)


@pytest.mark.parametrize("framework", ["torch", "chainer"])
@pytest.mark.parametrize(("name", "finished"), [("*vanilla*", True), ("*mixfeat*", False)])
def test_release_0_1_run_is_evaluated_and_loaded(framework, name, finished):
    [path], data = RELEASE_0_1_FILES.glob(f"sweep/runs/torch/{name}"), RELEASE_0_1_FILES / "images.npz"
    actual = evaluate_json(path, "--data", data, "--framework", framework)
    run = cifar_runs.load_run(path, framework, data=data)
    assert (actual["epoch"] == actual["epochs"], run.epoch) == (finished, actual["epoch"])
    assert [actual[key] for key in METRIC_KEYS[:2]] == pytest.approx(
        [run.log[-1][key] for key in METRIC_KEYS[:2]], rel=1e-9
    )
    batches = Batches(run.settings, load_dataset("custom", data))
    assert compute_loss(run, batches.test_images, batches.test_labels) == pytest.approx(actual["test_loss"], rel=1e-9)
    with pytest.raises(InputError, match="data="):
        cifar_runs.load_run(path)


def test_release_0_1_run_requires_training_data_to_normalize_other_data(tmp_path):
    [path], data = RELEASE_0_1_FILES.glob("sweep/runs/torch/*vanilla*"), RELEASE_0_1_FILES / "images.npz"
    dataset = load_dataset("custom", data)
    arrays = {"x_train": dataset.train_images // 2, "y_train": dataset.train_labels}
    np.savez(tmp_path / "other.npz", **arrays, x_test=dataset.test_images, y_test=dataset.test_labels)
    assert "--train-data" in get_input_error("evaluate", path, "--data", tmp_path / "other.npz")
    expected = compute_loss(cifar_runs.load_run(path, data=data), dataset.test_images, dataset.test_labels)
    actual = evaluate_json(path, "--data", tmp_path / "other.npz", "--train-data", data)
    assert actual["test_loss"] == pytest.approx(expected, rel=1e-9)


def test_stored_code_copy_runs_only_when_passed_explicitly(train):
    run = train(model="my_torch.py:Net")
    Path("my_torch.py").write_text(TORCH_SOURCE + "# edited")
    copy_target = get_input_error("evaluate", run.path).split()[-1]
    assert "is not the model that" in get_input_error("evaluate", run.path, "--model", "my_torch.py:Net")
    (run.path / ".mixfeat-inputs.json").write_text(json.dumps({"model": str(Path(copy_target[:-4]).resolve())}))
    assert "If you trust" in get_input_error("evaluate", run.path)
    assert (
        evaluate_json(run.path, "--model", copy_target, "--data", "tiny0.npz")["test_loss"] == run.log[-1]["test_loss"]
    )


def test_corrupt_or_missing_checkpoint_is_reported(train):
    checkpoint = RunDirectory(train().path).checkpoint_path
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    for command in (["evaluate"], ["train", "--dataset", "synthetic", "--init-from"]):
        assert "checksum" in get_input_error(*command, checkpoint.parent)
    checkpoint.unlink()
    assert "weights cannot be loaded" in get_input_error("evaluate", checkpoint.parent)


@pytest.mark.parametrize("framework", ["torch", "chainer"])
def test_init_from_copies_weights_and_resets_classifier_for_other_class_count(train, framework):
    source = train(method="vanilla", out="source")
    options = {"framework": framework, "init_from": "source", "lr": 0, "seed": 1, "epochs": 1}
    frozen = train(**options, method=f"my_{framework}.py:Noise")
    parameters = [name for name in read_weights(source) if "running" not in name]
    np.testing.assert_equal(*({name: read_weights(run)[name] for name in parameters} for run in (frozen, source)))
    ten_class_weights = read_weights(train(**options, dataset="synthetic", data=None, train_size=8, test_size=8))
    assert ten_class_weights["head.fc.weight"].shape == (10, 64)
    np.testing.assert_equal(ten_class_weights["stem.conv.weight"], read_weights(source)["stem.conv.weight"])

    with pytest.raises(InputError, match="needs the same model"):
        train(**options, model="resnet14", out="deeper")
    assert not Path("deeper").exists()
    shutil.rmtree("source")
    assert evaluate_json(frozen.path)["test_loss"] == frozen.log[-1]["test_loss"]
    other = train(method="vanilla", out="source", data=write_tiny_dataset(Path(), seed=1))
    assert other.settings.name == source.settings.name
    with pytest.raises(InputError, match="initialised with other weights"):
        train(**options, method=f"my_{framework}.py:Noise", out=frozen.path)


def test_package_import_loads_no_heavy_library():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, cifar_runs; print(*sys.modules)"], text=True)
    assert not {"numpy", "torch", "pydantic"} & set(loaded.split())


def test_init_from_rejects_run_without_completed_epoch(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cifar_runs.training.loop.evaluate_splits", lambda trainer: 1 / 0)
        train(out="stopped")
    with pytest.raises(InputError, match="has no trained weights"):
        train(init_from="stopped")
