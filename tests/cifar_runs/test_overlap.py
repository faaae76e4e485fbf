"""Held-out images that a run, or one of its source runs (`init_from`), trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from inline_worker import install_in_process_worker
from run_helpers import (
    IMAGES,
    TEST_INDICES,
    TINY_OPTIONS,
    TRAIN_INDICES,
    evaluate_json,
    format_flags,
    get_input_error,
    run_successfully,
    train_tiny,
    write_image_directories,
    write_npz,
)
from sweep_helpers import read_report_csv

import cifar_runs
from cifar_runs import InputError
from cifar_runs.training import loop


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])
    write_npz("all.npz")


@pytest.fixture
def train_and_get_splits(monkeypatch):
    """Trains a run, and returns the indices into IMAGES of its trainer's training and validation images."""
    index_by_pixels = {image.tobytes(): index for index, image in enumerate(IMAGES)}
    evaluate_splits, recorded_batches = loop.evaluate_splits, []
    monkeypatch.setattr(
        loop, "evaluate_splits", lambda trainer: recorded_batches.append(trainer.batches) or evaluate_splits(trainer)
    )

    def train(out, data="all.npz", **options):
        train_tiny(out, data, **options)
        batches = recorded_batches[-1]
        splits = batches.train_images, batches.validation[0] if batches.validation else []
        return [{index_by_pixels[image.tobytes()] for image in images} for images in splits]

    return train


@pytest.mark.parametrize("data_format", ["same", "reversed", "png"])
def test_validation_split_is_refused_if_source_trained_on_every_image(data_format):
    train_tiny("source", "all.npz")
    data = {
        "same": lambda: "all.npz",
        "reversed": lambda: write_npz("reversed.npz", TRAIN_INDICES[::-1]),
        "png": lambda: write_image_directories("png", "abc"),
    }[data_format]()
    with pytest.raises(InputError, match="trained on 36 of the 36 training images"):
        train_tiny("tuned", data, init_from="source", validation_size=6)
    assert not Path("tuned").exists()


def test_validation_split_excludes_images_of_deleted_and_moved_source_runs(train_and_get_splits):
    first_images, _ = train_and_get_splits("first", train_size=9)
    second_images, _ = train_and_get_splits("second", train_size=9, seed=1, init_from="first")
    shutil.rmtree("first")
    Path("second").rename("moved")
    Path("all.npz").unlink()
    data = write_image_directories("png", "abc")
    splits = [
        train_and_get_splits(f"third{seed}", data, seed=seed, init_from="moved", validation_size=9) for seed in (0, 1)
    ]
    training, validation = splits[0]
    assert not validation & (first_images | second_images | training)
    assert sorted(index % 3 for index in validation) == [0] * 3 + [1] * 3 + [2] * 3
    assert splits[1][1] == validation


def test_validation_split_is_reused_from_source_in_any_data_order(train_and_get_splits):
    _, source_validation = train_and_get_splits("source", validation_size=9)
    reordered = write_npz("reordered.npz", np.roll(TRAIN_INDICES, 7))
    assert train_and_get_splits("a", reordered, init_from="source", validation_size=9)[1] == source_validation
    assert train_and_get_splits("b", init_from="source", validation_size=3)[1] < source_validation
    with pytest.raises(InputError, match="Use --validation-size 9, or"):
        train_tiny("c", "all.npz", init_from="source", validation_size=12)


def test_selected_validation_split_is_stored_and_rebuilt():
    train_tiny("source", "all.npz", train_size=18)
    options = {"init_from": "source", "validation_size": 6}
    expected = train_tiny("tuned", "all.npz", **options).log[-1]["validation_loss"]
    Path("tuned/images.index").write_bytes(b"truncated")
    assert "validation split, is missing or damaged" in get_input_error("evaluate", "tuned")
    train_tiny("tuned", "all.npz", **options)
    shutil.rmtree("source")
    result = evaluate_json("tuned")
    assert (result["validation_loss"], result["overlap"]) == (expected, {"test": 0, "validation": 0})


def test_best_run_refuses_to_rank_different_validation_splits():
    for seed in (0, 1):
        train_tiny(f"source{seed}", "all.npz", train_size=18, seed=seed)
        train_tiny(f"tuned/{seed}", "all.npz", init_from=f"source{seed}", validation_size=6)
    with pytest.raises(InputError, match="validated on different images"):
        cifar_runs.best_run("tuned")


def test_duplicates_are_counted_by_train_evaluate_and_report(train_and_get_splits):
    _, validation = train_and_get_splits("probe", validation_size=6)
    indices = TRAIN_INDICES.copy()
    duplicated = min(validation)
    replaced = next(index for index in indices if index % 3 == duplicated % 3 and index not in validation)
    indices[replaced] = duplicated
    trained = [index for index in indices if index not in validation][:2]
    write_npz("duplicates.npz", indices, [*TEST_INDICES, *trained])
    flags = format_flags(TINY_OPTIONS | {"data": "duplicates.npz", "validation_size": 6})

    output = run_successfully("train", *flags, "--out", "results/source")
    assert "2 of the 14 test images also occur" in output and "1 of the 6 validation images also occur" in output
    assert evaluate_json("results/source")["overlap"] == {"test": 2, "validation": 1}
    run_successfully("train", *flags, "--out", "results/tuned", "--init-from", "results/source")
    run_successfully("report", "results")
    for row in read_report_csv(Path("results")):
        assert "trained on 2 test images; trained on 1 validation image" in row["marks"]
    assert cifar_runs.best_run("results").name in ("source", "tuned")


def test_disjoint_splits_produce_no_notice(capsys):
    train_tiny("results/run", "all.npz", validation_size=6)
    assert not capsys.readouterr().out
    assert "trained on" not in run_successfully("report", "results") + run_successfully("evaluate", "results/run")


def test_test_images_that_a_source_trained_on_are_reported(capsys):
    train_tiny("source", "all.npz")
    swapped = write_npz("swapped.npz", np.arange(12, 48), np.arange(12))
    train_tiny("results/tuned", swapped, init_from="source")
    assert "12 of the 12 test images also occur" in capsys.readouterr().out
    assert "trained on 12 test images" in run_successfully("report", "results")
    assert "trained on 12 of the test images" in run_successfully("evaluate", "source", "--data", swapped)


def test_reproduce_checks_a_finished_run_that_has_no_overlap_record(monkeypatch):
    install_in_process_worker(monkeypatch)
    train_tiny("source", "all.npz", train_size=18)
    options = {name: value for name, value in TINY_OPTIONS.items() if name not in ("framework", "device")}
    options |= {"init_from": "source", "validation_size": 6}
    Path("grid.toml").write_text("seeds = 1\n[[grid]]\n" + "".join(f"{k} = {v!r}\n" for k, v in options.items()))
    command = [
        "reproduce",
        "grid.toml",
        "--framework",
        "chainer",
        "--data",
        "all.npz",
        "--device",
        "cpu",
        "--out",
        "sweep",
    ]
    run_successfully(*command)
    [config_path] = Path("sweep").glob("runs/*/*/config.json")
    config, log = json.loads(config_path.read_text()), config_path.with_name("log.jsonl").read_bytes()
    expected = config["data"].pop("overlap")
    config_path.write_text(json.dumps(config))

    assert "1 of 1 runs to do" in run_successfully(*command)
    assert json.loads(config_path.read_text())["data"]["overlap"] == expected
    assert config_path.with_name("log.jsonl").read_bytes() == log
