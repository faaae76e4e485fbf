"""Class names are stored with a run, and other data is matched to the run by name."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from run_helpers import (
    IMAGES,
    LABELS,
    TEST_INDICES,
    evaluate_json,
    get_input_error,
    train_tiny,
    write_image_directories,
    write_image_split,
    write_npz,
    write_parquet,
)
from scipy.special import log_softmax

import cifar_runs
from cifar_runs import InputError
from cifar_runs.storage.run_directory import RunDirectory

NAMES = ["zebra", "émeu", "ant"]  # directories sort as ant, zebra, émeu
MODELS = """
from torch import nn

def hidden_width_equals_class_count(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.Tanh(), nn.Linear(3, num_classes))

def fixed_output_count(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.Tanh(), nn.Linear(5, 3))

def ambiguous(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.Tanh(), nn.Linear(3, 3))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(working_directory):
    return train_tiny("run", write_parquet("parquet", NAMES))


@pytest.mark.parametrize("splits", [("test",), ("train", "test")])
@pytest.mark.parametrize("names", [NAMES, [unicodedata.normalize("NFD", name) for name in NAMES], "012"])
def test_evaluate_maps_classes_by_name(run, names, splits):
    result = evaluate_json("run", "--data", write_image_directories("png", names, splits))
    assert result["test_error"] == run.log[-1]["test_error"]
    assert result["test_loss"] == pytest.approx(run.log[-1]["test_loss"], rel=1e-10)


def test_evaluate_accepts_a_subset_of_the_classes(run):
    indices = TEST_INDICES[LABELS[TEST_INDICES] != 1]
    write_image_split("png/test", IMAGES[indices], [NAMES[label] for label in LABELS[indices]])
    expected = -log_softmax(run(IMAGES[indices]), 1)[np.arange(len(indices)), LABELS[indices]].mean()
    assert evaluate_json("run", "--data", "png")["test_loss"] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("names", [["zebra", "zzz", "ant"], "123"])
def test_evaluate_refuses_unknown_class_names(run, names):
    data = write_image_directories("png", names, ["test"])
    assert "classes that the run lacks" in get_input_error("evaluate", "run", "--data", data)


def test_evaluate_refuses_named_classes_for_a_run_without_names_unless_by_index():
    run = train_tiny("run", write_npz("all.npz"))
    data = write_image_directories("png", "abc", ["test"])
    assert "without class names" in get_input_error("evaluate", "run", "--data", data)
    result = evaluate_json("run", "--data", data, "--by-index")
    assert result["test_loss"] == pytest.approx(run.log[-1]["test_loss"], rel=1e-10)


def test_relabeled_training_data_is_refused_by_train_evaluate_and_load_run(run):
    write_parquet("parquet", NAMES[::-1])
    message = "class 0 is 'zebra' in the run and 'ant' in the data"
    assert message in get_input_error("evaluate", "run")
    with pytest.raises(InputError, match=message):
        train_tiny("run", "parquet")
    with pytest.raises(InputError, match=message):
        cifar_runs.load_run("run", data="parquet")


def test_class_names_are_kept_when_data_without_names_continues_the_run(run):
    assert run.class_names == tuple(NAMES)
    train_tiny("run", write_npz("all.npz"))
    assert cifar_runs.load_run("run").class_names == tuple(NAMES)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"framework": "torch", "model": "models.py:hidden_width_equals_class_count"},
        {"framework": "torch", "model": "models.py:fixed_output_count"},
    ],
)
def test_init_from_reorders_the_classifier_by_name(options):
    Path("models.py").write_text(MODELS)
    train_tiny("source", write_parquet("parquet", NAMES), **options)
    train_tiny("tuned", write_image_directories("png", NAMES), init_from="source", lr=0, **options)
    source, tuned = (RunDirectory(Path(name)).read_checkpoint().state for name in ("source", "tuned"))
    for name in (name for name in source if name.endswith(("weight", "bias"))):
        is_classifier = name.startswith("stem.model.3.") if options else len(source[name]) == 3
        expected = source[name][[2, 0, 1]] if is_classifier else source[name]
        np.testing.assert_array_equal(tuned[name], expected, err_msg=name)


def test_init_from_refuses_to_reorder_an_unidentifiable_classifier():
    Path("models.py").write_text(MODELS)
    options = {"framework": "torch", "model": "models.py:ambiguous"}
    train_tiny("source", write_parquet("parquet", NAMES), **options)
    with pytest.raises(InputError, match="cannot be identified"):
        train_tiny("tuned", write_image_directories("png", NAMES), init_from="source", **options)
