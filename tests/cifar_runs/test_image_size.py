"""`--image-size` and `--normalization`: the readers, and a run's identity, evaluation and source runs."""

import io
import json
import tracemalloc
from pathlib import Path

import data_files
import numpy as np
import pytest
from data_files import encode_image, encode_npz, encode_parquet, make_arrays, write_files
from inline_worker import install_in_process_worker
from PIL import ExifTags, Image
from run_helpers import (
    IMAGES,
    TINY_OPTIONS,
    evaluate_json,
    format_flags,
    get_input_error,
    run_successfully,
    train_tiny,
    write_image_split,
    write_mixed_size_jpegs,
    write_npz,
)
from sweep_helpers import write_experiment_file

import cifar_runs
from cifar_runs import InputError
from cifar_runs.data import load_dataset
from cifar_runs.data.resizing import resize_image
from cifar_runs.data.standalone_test_set import load_test_set
from cifar_runs.training.options import resolve_settings

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])


def create_pixels(*shape):
    return RANDOM.integers(256, size=(*shape, 3), dtype=np.uint8)


def write_keras_npz(x_train, x_test):
    labels = {"y_train": np.arange(len(x_train)) % 2, "y_test": np.arange(len(x_test)) % 2}
    Path("images.npz").write_bytes(encode_npz(x_train=x_train, x_test=x_test, **labels))
    return "images.npz"


def write_parquet_splits(images):
    content = encode_parquet(images, np.arange(len(images)) % 2)
    write_files(Path("images"), {"train.parquet": content, "test.parquet": content})
    return "images"


def write_directory_splits(images):
    for split in ("train", "test"):
        write_image_split(Path("images", split), images, ["ab"[index % 2] for index in range(len(images))])
    return "images"


def test_resize_keeps_the_aspect_ratio_and_crops_the_centre():
    pixels = np.zeros((20, 60, 3), np.uint8)
    pixels[:, 14:46] = 200
    assert np.array_equal(resize_image(pixels, 10), np.full((10, 10, 3), 200))
    pixels = create_pixels(14, 10)
    assert np.array_equal(resize_image(pixels, 10), pixels[2:12])


def test_resize_is_antialiased():
    stripes = np.zeros((64, 64, 3), np.uint8)
    stripes[::2] = 255
    assert np.abs(resize_image(stripes, 8).astype(int) - 128).max() < 12


@pytest.mark.parametrize(
    "create_files",
    [
        "create_binary_files",
        "create_python_files",
        "create_chainer_files",
        "create_image_files",
        "create_parquet_files",
    ],
)
def test_every_format_gives_the_same_pixels_and_keeps_its_digest(create_files, tmp_path):
    arrays = make_arrays()
    write_files(tmp_path, getattr(data_files, create_files)(arrays))
    original, resized = (load_dataset("cifar10", tmp_path, image_size) for image_size in (None, 20))
    assert np.array_equal(resized.train_images, [resize_image(image, 20) for image in arrays[0]])
    assert np.array_equal(resized.test_images, [resize_image(image, 20) for image in arrays[2]])
    assert np.array_equal(resized.train_labels, arrays[1]) and np.array_equal(resized.test_labels, arrays[3])
    assert (resized.digest, resized.class_names) == (original.digest, original.class_names)


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, lambda x: x.transpose(0, 3, 1, 2).copy(), lambda x: x.astype(">i4"), lambda x: x[..., 0]],
)
def test_npz_is_read_in_chunks_in_any_layout(convert, monkeypatch):
    monkeypatch.setattr("cifar_runs.data.npz._CHUNK_BYTES", 1000)
    path = write_keras_npz(convert(create_pixels(7, 9, 12)), convert(create_pixels(3, 9, 12)))
    original, resized = load_dataset("custom", path), load_dataset("custom", path, 6)
    assert np.array_equal(resized.train_images, [resize_image(image, 6) for image in original.train_images])
    assert resized.digest == original.digest


def test_npz_checksum_is_verified_when_resizing():
    images = create_pixels(4, 80, 80)
    path = Path(write_keras_npz(images, images[:2]))
    content = bytearray(path.read_bytes())
    content[content.index(images[3].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_dataset("custom", path, 8)


@pytest.mark.parametrize(
    "write", [write_directory_splits, write_parquet_splits, lambda images: write_keras_npz(images[::2], images[1::2])]
)
def test_mixed_sizes_need_image_size(write):
    path = write([create_pixels(9, 30), create_pixels(16, 12)] * 2)
    with pytest.raises(InputError, match="--image-size"):
        load_dataset("custom", path)
    assert load_dataset("custom", path, 10).test_images.shape[1:] == (10, 10, 3)


def test_image_beyond_the_side_limit_needs_image_size():
    path = write_directory_splits([create_pixels(8, 4100)] * 2)
    with pytest.raises(InputError, match="--image-size"):
        load_dataset("custom", path)
    assert load_dataset("custom", path, 8).train_images.shape == (2, 8, 8, 3)
    with pytest.raises(InputError, match="before the crop"):
        load_dataset("custom", path, 1024)


@pytest.mark.parametrize("image_size", [0, 4, 4097, 32.0, "32"])
def test_invalid_image_size_is_rejected(image_size):
    with pytest.raises(InputError, match=r"image.size must be"):
        load_dataset("synthetic", image_size=image_size)
    with pytest.raises(InputError, match=r"image.size must be"):
        resolve_settings("chainer", image_size=image_size)


def test_orientation_is_applied_before_resizing():
    upright, exif = create_pixels(21, 10), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = encode_image(np.rot90(upright), exif=exif)
    write_files(Path("images"), {"test/a/0.png": rotated, "test/b/1.png": encode_image(upright)})
    assert np.array_equal(load_test_set(Path("images"), 7).test_images, [resize_image(upright, 7)] * 2)
    run = train_tiny("run", write_npz("all.npz"), image_size=8)
    logits = run([upright, "images/test/a/0.png", Image.open(io.BytesIO(rotated))])
    np.testing.assert_allclose(logits[1:], [logits[0]] * 2, rtol=1e-12)


def test_digest_covers_pixels_that_the_crop_removes():
    images = [create_pixels(8, 40), create_pixels(9, 9)]
    first = load_dataset("custom", write_directory_splits(images), 8)
    assert load_dataset("custom", "images", 16).digest == first.digest
    images[0][0, 0] ^= 1
    second = load_dataset("custom", write_directory_splits(images), 8)
    assert np.array_equal(first.train_images, second.train_images) and first.digest != second.digest


@pytest.mark.parametrize("write", [write_directory_splits, write_parquet_splits, lambda x: write_keras_npz(x, x)])
def test_peak_memory_is_a_fraction_of_the_original_pixels(write):
    images = np.zeros((120, 512, 512, 3), np.uint8)
    path = write(images)
    load_dataset("synthetic", image_size=8)  # imports are not counted
    tracemalloc.start()
    try:
        load_dataset("custom", path, 8)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < images.nbytes / 4


def test_settings_change_the_run_name_only_if_not_default():
    names = [
        resolve_settings("chainer", **options).name
        for options in ({}, {"normalization": "Dataset"}, {"normalization": "ImageNet"}, {"image_size": 32})
    ]
    assert names[0] == names[1] and len(set(names)) == 3


def test_evaluate_and_predict_repeat_the_preprocessing():
    test_paths = write_mixed_size_jpegs("photos")
    assert "--image-size" in get_input_error("train", *format_flags(TINY_OPTIONS), "--data", "photos")
    run = train_tiny("run", "photos", image_size=12, normalization="imagenet")
    assert run.mean / 255 == pytest.approx([0.485, 0.456, 0.406])
    assert evaluate_json("run")["test_loss"] == run.log[-1]["test_loss"]
    dataset = load_dataset("custom", "photos", 12)
    assert np.array_equal(cifar_runs.load_run("run")(test_paths), run(dataset.test_images))
    assert run.preprocess(create_pixels(2, 30, 40)).shape == (2, 3, 12, 12)
    Path("other").mkdir()
    Path("photos/test").rename("other/test")
    result = evaluate_json("run", "--data", "other")
    assert not result["own_data"] and result["test_loss"] == pytest.approx(run.log[-1]["test_loss"], rel=1e-12)


def test_evaluate_image_size_overrides_the_size_but_not_the_normalization():
    run = train_tiny("run", write_npz("all.npz"))
    write_mixed_size_jpegs("photos")
    arguments = ("run", "--data", "photos", "--by-index")
    assert "--image-size" in get_input_error("evaluate", *arguments)
    assert "image-size must be" in get_input_error("evaluate", *arguments, "--image-size", 0)
    for data, options in (("photos", arguments), ("all.npz", ["run"])):
        dataset = load_dataset("custom", data, 12)
        logits = run(dataset.test_images)
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), dataset.test_labels]
        assert evaluate_json(*options, "--image-size", 12)["test_loss"] == pytest.approx(losses.mean(), rel=1e-9)


def test_run_without_image_size_rejects_mixed_sizes_in_predict():
    run = train_tiny("run", write_npz("all.npz"))
    with pytest.raises(InputError, match="must have one size"):
        run.predict([create_pixels(8, 8), create_pixels(9, 8)])
    with pytest.raises(InputError, match="as a list"):
        run.predict("image.png")


def test_init_from_inherits_the_preprocessing():
    train_tiny("source", write_npz("all.npz"), image_size=12, normalization="imagenet")
    inherited = train_tiny("inherited", "all.npz", init_from="source").settings
    assert (inherited.image_size, inherited.normalization) == (12, "imagenet")
    overridden = train_tiny("other", "all.npz", init_from="source", image_size=8, normalization="dataset").settings
    assert (overridden.image_size, overridden.normalization) == (8, "dataset")


@pytest.mark.parametrize(("source_size", "image_size"), [(None, 12), (12, 16), (12, 8)])
def test_trained_images_are_recognized_at_another_size(source_size, image_size):
    train_tiny("source", write_npz("all.npz"), image_size=source_size)
    with pytest.raises(InputError, match="trained on 36 of the 36 training images"):
        train_tiny("tuned", "all.npz", init_from="source", image_size=image_size, validation_size=6)
    write_npz("swapped.npz", np.arange(36, 48), np.r_[0:5, 46:48])
    train_tiny("swapped", "swapped.npz", init_from="source", image_size=image_size)
    assert evaluate_json("swapped")["overlap"] == {"test": 7}


def test_overlap_follows_the_subsets_of_resized_data():
    write_npz("same.npz", np.arange(36), np.arange(36))
    options = {"train_size": 12, "test_size": 20, "validation_size": 6}
    for name, image_size in (("original", None), ("resized", 12)):
        train_tiny(name, "same.npz", image_size=image_size, **options)
    overlap = evaluate_json("original")["overlap"]
    assert evaluate_json("resized")["overlap"] == overlap and 0 < overlap["test"] < 20


def test_images_that_are_equal_only_after_the_crop_overlap():
    padded = np.pad(IMAGES[:2], ((0, 0), (0, 0), (3, 3), (0, 0)))
    train_tiny("run", write_keras_npz(IMAGES[:12], padded), image_size=8)
    assert evaluate_json("run")["overlap"] == {"test": 2}


def test_sweep_trains_each_image_size(monkeypatch, tmp_path):
    install_in_process_worker(monkeypatch)
    settings = "".join(
        f"{key} = {json.dumps(TINY_OPTIONS[key])}\n" for key in ("model", "dataset", "epochs", "batch_size")
    )
    grids = (
        '[[grid]]\nmethod = "vanilla"\n[[grid]]\nmethod = "vanilla"\nimage_size = [12, 16]\nnormalization = "imagenet"'
    )
    experiment = write_experiment_file(tmp_path, f"seeds = 1\n[settings]\n{settings}{grids}")
    arguments = ("reproduce", experiment, "--data", write_npz("all.npz"), "--framework", "chainer", "--out", "sweep")
    run_successfully(*arguments)
    configs = [json.loads(path.read_text()) for path in Path("sweep").glob("runs/*/*/config.json")]
    actual = sorted((config["data"]["image_size"], config["settings"]["normalization"]) for config in configs)
    assert actual == [([8, 8], "dataset"), ([12, 12], "imagenet"), ([16, 16], "imagenet")]
    run_successfully(*arguments)
