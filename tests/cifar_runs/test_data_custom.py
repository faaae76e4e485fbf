"""Custom classes and image sizes, in npz files and image directories."""

import struct
import unicodedata
import zlib

import numpy as np
import pytest
from data_files import (
    CIFAR10_NAMES,
    Arrays,
    assert_arrays_equal,
    assert_load_error,
    create_chainer_files,
    create_image_files,
    encode_image,
    encode_keras_npz,
    encode_npz,
    make_arrays,
    to_flat_rows,
    write_files,
)
from PIL import Image
from scipy import ndimage

from cifar_runs.data import load_dataset

CUSTOM_ARRAYS = make_arrays(3, (8, 12))
IMAGES = CUSTOM_ARRAYS.train_images
GREY = Arrays(*(np.repeat(a[..., :1], 3, axis=3) if a.ndim == 4 else a for a in CUSTOM_ARRAYS))


@pytest.mark.parametrize(
    ("arrays", "to_stored_layout"),
    [
        (CUSTOM_ARRAYS, lambda x: x),
        (CUSTOM_ARRAYS, np.asfortranarray),
        (CUSTOM_ARRAYS, lambda x: x.astype(">i4")),
        (CUSTOM_ARRAYS, lambda x: x.transpose(0, 3, 1, 2)),
        (GREY, lambda x: x[..., 0]),
        (GREY, lambda x: x[..., :1]),
        (GREY, lambda x: x[:, None, :, :, 0]),
    ],
)
def test_npz_pixel_layouts_load_identically(tmp_path, arrays, to_stored_layout):
    content = encode_npz(
        np.savez_compressed,
        X_train=to_stored_layout(arrays.train_images),
        y_train=arrays.train_labels[:, None].astype(np.uint8),
        X_test=to_stored_layout(arrays.test_images),
        y_test=arrays.test_labels.astype(np.float32),
        unused=np.array([{}]),
    )
    dataset = load_dataset("custom", write_files(tmp_path, {"custom.npz": content}))
    assert_arrays_equal(dataset, arrays)
    assert (dataset.name, dataset.classes, dataset.official) == ("custom", 3, False)


def test_chainer_flat_rows_support_other_square_sizes(tmp_path):
    arrays = make_arrays(4, (6, 6))
    assert_arrays_equal(load_dataset("custom", write_files(tmp_path, create_chainer_files(arrays, 4))), arrays)


def create_smooth_images(height, width):
    """Images whose neighbouring pixels are similar, as in photographs."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(8, height, width, 3)), (0, 2, 2, 1))
    return np.interp(noise, (noise.min(), noise.max()), (0, 255)).astype(np.uint8)


def write_flat_npz(directory, flat_rows):
    labels = np.arange(4)
    return write_files(
        directory,
        {"custom.npz": encode_npz(train_x=flat_rows[:4], train_y=labels, test_x=flat_rows[4:], test_y=labels)},
    )


def test_flat_rows_in_planar_layout_load(tmp_path):
    images = create_smooth_images(32, 32)
    np.testing.assert_array_equal(
        load_dataset("custom", write_flat_npz(tmp_path, to_flat_rows(images))).train_images, images[:4]
    )


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (create_smooth_images(32, 32), "32×32 images with interleaved channels"),
        (create_smooth_images(32, 32)[..., [0, 0, 0]], "not like Chainer's three planes of 32×32"),
        (to_flat_rows(create_smooth_images(16, 64)), "16×64 images in colour planes"),
        (create_smooth_images(48, 64)[..., 0], "64 images"),
    ],
    ids=["interleaved", "interleaved grey", "not square", "one channel"],
)
def test_flat_rows_in_other_layouts_raise(tmp_path, stored, cause):
    assert_load_error(
        "custom", write_flat_npz(tmp_path, stored.reshape(8, -1)), "train_x", cause, "(N, height, width, 3)"
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"x_train": to_flat_rows(IMAGES[:, :8, :8])}, "flat rows"),
        ({"x_train": np.zeros((3, 3, 8, 3), np.uint8)}, "either axis"),
        ({"x_train": np.zeros((3, 8, 8, 4), np.uint8)}, "not a batch of grey or RGB"),
        ({"x_train": IMAGES.reshape(3, 96, 3)}, "each side must be"),
        ({"x_train": IMAGES / 255}, "scale is unknown"),
        ({"x_train": IMAGES.astype(int) + 255}, "pixels are 0 to 255"),
        ({"x_train": IMAGES[:0]}, "no images"),
        ({"x_train": IMAGES[:, :6]}, "differ in size"),
        ({"y_train": np.eye(3)}, "one class number"),
        ({"y_train": np.array([0, 1])}, "one class number"),
        ({"y_train": np.array([0, 1, None])}, "dtype object"),
        ({"y_train": np.array([0, -1, 2])}, "label -1 of image 1"),
        ({"y_train": np.array([0, 1.5, 2])}, "label 1.5 of image 1"),
        ({"y_train": np.array([0, np.nan, 2])}, "label nan of image 1"),
        ({"y_train": np.array([0, 1, 2**62])}, "out of range"),
        ({"y_train": np.array([0, 1, 255])}, "no image of class 2"),
        ({"y_train": np.array([1, 2, 3])}, "no image of class 0"),
        ({"y_train": np.array([0, 0, 0])}, "at least 2 classes"),
        ({"y_test": np.array([0, 0, 0, 0, 3])}, "label 3 of image 4"),
        ({"train_x": 0, "train_y": 0, "test_x": 0, "test_y": 0}, "exactly one"),
    ],
)
def test_invalid_npz_raises(tmp_path, overrides, cause):
    assert_load_error(
        "custom",
        write_files(tmp_path, {"custom.npz": encode_keras_npz(CUSTOM_ARRAYS, **overrides)}),
        "custom.npz",
        cause,
    )


@pytest.mark.parametrize("arrays", [make_arrays(3), make_arrays(12), make_arrays(10, (8, 8))])
def test_non_cifar_data_loaded_as_cifar10_suggests_custom(tmp_path, arrays):
    for files in ({"custom.npz": encode_keras_npz(arrays)}, create_image_files(arrays, len(arrays.train_labels))):
        path = write_files(tmp_path, files)
        assert_load_error("cifar10", path, path, "--dataset custom")
        assert_arrays_equal(load_dataset("custom", path), arrays)


@pytest.mark.parametrize(
    "names",
    [
        ["ant", "Bee", "cow"],
        ["class 2", "class 10", "class 11"],
        ["plane", "car", *CIFAR10_NAMES[2:]],
    ],
)
def test_class_directories_are_sorted_naturally(tmp_path, names):
    arrays = make_arrays(len(names), (8, 8))
    assert_arrays_equal(load_dataset("custom", write_files(tmp_path, create_image_files(arrays, names=names))), arrays)


def test_val_split_with_decomposed_class_names_loads(tmp_path):
    files = {
        unicodedata.normalize("NFD", name.replace("/test/", "/Val/")) if "/test/" in name else name: data
        for name, data in create_image_files(CUSTOM_ARRAYS, names=["aé", "bé", "cé"]).items()
    }
    assert_arrays_equal(load_dataset("custom", write_files(tmp_path, files)), CUSTOM_ARRAYS)


@pytest.mark.parametrize(("train", "test"), [("train", "valid"), ("Train", "Validation"), ("training", "testing")])
def test_split_directory_synonyms_are_accepted(tmp_path, train, test):
    files = create_image_files(CUSTOM_ARRAYS, 3).items()
    renamed = {name.replace("/train/", f"/{train}/").replace("/test/", f"/{test}/"): data for name, data in files}
    assert_arrays_equal(load_dataset("custom", write_files(tmp_path, renamed)), CUSTOM_ARRAYS)


@pytest.mark.parametrize(
    "stream", [":Zone.Identifier", "\uf03aZone.Identifier", "Zone.Identifier", ":com.dropbox.attrs"]
)
def test_alternate_data_stream_files_are_ignored(tmp_path, stream):
    files = create_image_files(CUSTOM_ARRAYS, 3)
    files |= {name + stream: b"[ZoneTransfer]\r\nZoneId=3" for name in [*files, "images/train/0"]}
    assert_arrays_equal(load_dataset("custom", write_files(tmp_path, files)), CUSTOM_ARRAYS)


def test_files_numbered_within_each_class_are_interleaved(tmp_path):
    pixel_values = {"train/a/1": 1, "train/b/1": 2, "train/a/2": 3, "train/a/9": 4, "train/b/2": 5, "train/a/10": 6}
    files = {f"{name}.png": encode_image(np.full((8, 8), value, np.uint8)) for name, value in pixel_values.items()}
    write_files(tmp_path, files | {"test/a/nested/x.png": encode_image(IMAGES[0, :, :8])})
    dataset = load_dataset("custom", tmp_path)
    assert dataset.train_labels.tolist() == [0, 1, 0, 0, 1, 0]
    assert dataset.train_images[:, 0, 0, 2].tolist() == [1, 2, 3, 4, 5, 6]


def write_images_replacing_first(tmp_path, content):
    files = create_image_files(CUSTOM_ARRAYS, 3)
    return write_files(tmp_path, files | {next(iter(files)): content})


def to_palette_image(pixels):
    """A palette entry for each pixel. Pillow's own `quantize` may merge colours."""
    height, width = pixels.shape[:2]
    image = Image.frombytes("P", (width, height), bytes(range(height * width)))
    image.putpalette(pixels.tobytes())
    return image


def encode_16_bit_png(channels, colour_type):
    """12-bit values in a PNG of 16 bits a channel, which Pillow cannot write."""
    values = np.full((8, 12, channels), 4000, ">u2")
    if colour_type & 4:
        values[..., -1] = 65535
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 12, 8, 16, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + image_format + data + struct.pack(">I", zlib.crc32(image_format + data))
        for image_format, data in chunks.items()
    )


def encode_16_bit_tiff():
    """An RGB TIFF with 16 bits a channel."""
    pixels, start = np.full((8, 12, 3), 4000, "<u2").tobytes(), 8 + 2 + 7 * 12 + 4
    tags = {
        256: (1, 12),
        257: (1, 8),
        258: (3, start),
        262: (1, 2),
        273: (1, start + 6),
        277: (1, 3),
        279: (1, len(pixels)),
    }
    directory = b"".join(struct.pack("<HHII", tag, 3, count, value) for tag, (count, value) in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + directory + struct.pack("<IHHH", 0, 16, 16, 16) + pixels


def encode_two_frames(image_format):
    return encode_image(IMAGES[0], image_format, save_all=True, append_images=[Image.fromarray(IMAGES[1])])


def test_mpo_decodes_to_its_first_frame(tmp_path):
    with_preview, without_preview = (
        load_dataset("custom", write_images_replacing_first(tmp_path, content))
        for content in (encode_two_frames("MPO"), encode_image(IMAGES[0], "JPEG"))
    )
    assert with_preview.digest == without_preview.digest


def test_image_formats_and_modes_decode_to_the_same_pixels(tmp_path):
    image, exif = Image.fromarray(IMAGES[0]), Image.Exif()
    exif[0x0112] = 6  # rotate 90° clockwise for display
    for content in [
        *(encode_image(image, image_format) for image_format in ("BMP", "PPM", "TIFF")),
        encode_image(image, "WEBP", lossless=True),
        encode_image(image.convert("RGBA")),
        encode_image(to_palette_image(IMAGES[0])),
        encode_image(image.rotate(90, expand=True), exif=exif),
    ]:
        assert_arrays_equal(load_dataset("custom", write_images_replacing_first(tmp_path, content)), CUSTOM_ARRAYS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_image(IMAGES[0, :6]), "--image-size"),
        (encode_image(np.zeros((8, 12, 4), np.uint8)), "transparent"),
        (encode_image(np.full((8, 12), 999, np.uint16)), "more than 8 bits"),
        *((encode_16_bit_png(*image_format), "more than 8 bits") for image_format in ((3, 2), (2, 4), (4, 6))),
        (encode_16_bit_tiff(), "more than 8 bits"),
        (b"P6 12 8 65535\n" + bytes(8 * 12 * 6), "more than 8 bits"),
        (encode_image(IMAGES[0, ..., 0], "TIFF", tiffinfo={339: 2}), "signed values"),
        *(
            (encode_two_frames(image_format), "several pages or frames")
            for image_format in ("TIFF", "GIF", "PNG", "WEBP")
        ),
        (encode_image(IMAGES[0], "JPEG")[:-30], "truncated"),
        (b"P6 5000 5000 255\n", "each side must be"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_error_names_the_file(tmp_path, content, cause):
    assert_load_error("custom", write_images_replacing_first(tmp_path, content), "/0.png", cause)


@pytest.mark.parametrize(
    ("extra", "location", "cause"),
    [
        ("train/0/photo.heic", "photo.heic", "not a PNG"),
        ("train/loose.png", "loose.png", "outside the class directories"),
        ("train/new/notes.txt", "new", "contains no images"),
        ("test/new/1.png", "new", "training directory lacks"),
    ],
)
def test_unexpected_file_or_class_raises(tmp_path, extra, location, cause):
    assert_load_error(
        "custom",
        write_files(tmp_path, create_image_files(CUSTOM_ARRAYS, 3) | {f"images/{extra}": b"unknown"}),
        location,
        cause,
    )


def test_symlink_cycle_and_missing_test_directory_raise(tmp_path):
    directory = write_files(tmp_path, create_image_files(CUSTOM_ARRAYS, 3))
    (directory / "train/0/loop").symlink_to(".")
    assert_load_error("custom", directory, "loop", "symbolic link cycle")
    (directory / "test").rename(directory / "other")
    assert_load_error("custom", directory, "needs both train/<class>/ and test/<class>/")
