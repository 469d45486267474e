"""Image files and arrays to 8-bit pixels of one size, through Pillow."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MOST_BYTES = 2**34  # for the images of one split
_QUARTER_TURNS = (5, 6, 7, 8)
_GREY_MODES = ("1", "L", "LA")


def require_room(source: object, shape: tuple[int, ...]) -> None:
    """Refuses an array of images beyond the limit, before it is allocated."""
    if math.prod(shape) > MOST_BYTES:
        raise ValueError(
            f"The images of a split must take at most {MOST_BYTES // 2**30} GiB. Lower "
            f"`image_size`, `max_train` or `max_test`. Received: the shape {shape}, from {source}"
        )


def resize(images: np.ndarray, size: tuple[int, int], channels: int) -> np.ndarray:
    """Brings uint8 images to `size` (bilinear, antialiased) and to grey or RGB."""
    count, height, width, depth = images.shape
    if (height, width, depth) == (*size, channels):
        return images
    if depth == channels and depth not in (1, 3):
        return np.concatenate([resize(plane, size, 1) for plane in np.split(images, depth, 3)], 3)
    if not {depth, channels} <= {1, 3}:
        raise ValueError(
            f"Only grey and RGB images can be brought to {channels} channels. "
            f"Received: images of shape {images.shape[1:]}"
        )
    resized = np.empty((count, *size, channels), np.uint8)
    for row, image in enumerate(images[..., 0] if depth == 1 else images):
        resized[row] = _stretch(Image.fromarray(image), size, channels)
    return resized


def read_shape(path: Path) -> tuple[int, int, int]:
    """The height and width when upright, and the channel count."""
    with _open(path) as image:
        width, height = image.size
        # Pillow reports a TIFF's size already upright.
        orientation = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _QUARTER_TURNS:
            width, height = height, width
        return height, width, 1 if image.mode in _GREY_MODES or _is_deep(image) else 3


def read_image(
    path: Path, size: tuple[int, int], channels: int, bit_depth: int
) -> tuple[np.ndarray, int]:
    """The upright image on white, stretched to `size`, as uint8 `(height, width, channels)`.

    With it comes the file's highest value if it has 16 bits, and otherwise 0.
    """
    with _open(path) as image:
        # Pillow keeps only the upper 8 bits of 16-bit colour, which its raw mode gives away.
        is_cut = not _is_deep(image) and re.search(";16[BLN]", str(getattr(image, "tile", "")))
        if is_cut and bit_depth < 16:
            raise ValueError("`bit_depth` works for grey images only. Save this one with 8 bits.")
        # A large JPEG decodes much faster at a fraction of its size.
        image.draft(None, (2 * max(size), 2 * max(size)))
        ImageOps.exif_transpose(image, in_place=True)
        highest = 256 * int(np.asarray(image.convert("RGB")).max()) if is_cut else 0
        if _is_deep(image):
            pixels = np.asarray(image)
            highest = 0 if image.mode == "F" else int(pixels.max())
            image = Image.fromarray(_to_8_bits(pixels, bit_depth))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return _stretch(image, size, channels), highest


def _stretch(image: Image.Image, size: tuple[int, int], channels: int) -> np.ndarray:
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)).reshape(*size, channels)


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file into memory, which garbles a rotated TIFF.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except UnidentifiedImageError as error:
        raise ValueError(f"Cannot read the image {path}: it is damaged, or no image.") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds, and few name the file.
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _to_8_bits(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Pillow's own conversion clips at 255. A fixed scale keeps images comparable."""
    white = 1 if pixels.dtype.kind == "f" else 2**bit_depth - 1
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(
            f"{pixels.dtype} pixels must lie between 0 and {white}. "
            f"Received: values from {pixels.min()} to {pixels.max()}"
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)
