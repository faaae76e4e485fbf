"""Every way of storing an orientation tag is applied exactly once, in image directories and in Parquet files."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import encode_image, write_files
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from cifar_runs.data import load_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
# For each orientation, the displayed pixels as a function of the stored ones.
TRANSFORMS = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


def move_chunk_after_idat(png, chunk_type):
    start = png.index(chunk_type) - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]  # IEND has 12 bytes


def encode_oriented_image(image_format, storage, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'
    text = PngInfo()
    if storage == "raw profile":  # ImageMagick's text chunk
        text.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex()}\n")
        return encode_image(PIXELS, pnginfo=text)
    if storage == "XMP":
        text.add_itxt("XML:com.adobe.xmp", xmp)
        return encode_image(PIXELS, image_format, pnginfo=text, xmp=xmp.encode())
    encoded = encode_image(PIXELS, image_format, exif=exif)
    return move_chunk_after_idat(encoded, b"eXIf") if storage == "EXIF after IDAT" else encoded


@pytest.mark.parametrize("orientation", TRANSFORMS)
@pytest.mark.parametrize(
    ("image_format", "storage"),
    [
        *((image_format, "EXIF") for image_format in ("PNG", "JPEG", "WEBP", "TIFF")),
        *((image_format, "XMP") for image_format in ("PNG", "JPEG", "WEBP")),
        ("PNG", "EXIF after IDAT"),
        ("PNG", "raw profile"),
    ],
)
def test_orientation_is_applied(tmp_path, image_format, storage, orientation):
    encoded = encode_oriented_image(image_format, storage, orientation)
    stored_pixels = np.asarray(Image.open(io.BytesIO(encode_image(PIXELS, image_format))))
    write_files(tmp_path, {f"images/{path}/image": encoded for path in ("train/a", "train/b", "test/a")})
    for split in ("train", "test"):
        pq.write_table(pa.table({"image": [encoded] * 2, "label": [0, 1]}), tmp_path / f"{split}.parquet")
    for path in ("images", "train.parquet"):
        actual = load_dataset("custom", tmp_path / path).train_images[0]
        np.testing.assert_array_equal(actual, TRANSFORMS[orientation](stored_pixels))
