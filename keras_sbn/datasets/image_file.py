"""One image file to 8-bit grey or RGB pixels, through Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_sbn.extras import import_extra

_EXIF_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_GREY_MODES = ("1", "L", "LA")


def read_shape(path: Path) -> tuple[int, int, int]:
    """The height and width when upright, and the channel count."""
    with _open(path) as image:
        width, height = image.size
        # Pillow reports a TIFF's size already upright.
        if image.format != "TIFF" and image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS:
            width, height = height, width
        return height, width, 1 if image.mode in _GREY_MODES or _is_deep(image) else 3


def read_image(path: Path, size: tuple[int, int], channels: int) -> np.ndarray:
    """The upright image on white, stretched to `size`, as uint8 `(height, width, channels)`."""
    pillow = import_extra("PIL.Image", "datasets")
    with _open(path) as image:
        # A large JPEG decodes much faster at a fraction of its size.
        image.draft(None, (2 * max(size), 2 * max(size)))
        image = import_extra("PIL.ImageOps", "datasets").exif_transpose(image)
        if _is_deep(image):
            image = pillow.fromarray(_to_8_bits(np.asarray(image)))
        if image.has_transparency_data:
            white = pillow.new("RGBA", image.size, "white")
            image = pillow.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize(size[::-1], pillow.Resampling.BILINEAR)
        return np.asarray(image).reshape(*size, channels)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    pillow = import_extra("PIL.Image", "datasets")
    try:
        # Given a path, Pillow maps the file into memory, which garbles a rotated TIFF.
        with path.open("rb") as file, pillow.open(file) as image:
            yield image
    except pillow.UnidentifiedImageError as error:
        raise ValueError(f"Cannot read the image {path}: it is damaged, or no image.") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds, and few name the file.
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _is_deep(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips at 255. A fixed scale keeps images comparable."""
    white = 1 if pixels.dtype.kind == "f" else 65535
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(
            f"{pixels.dtype} pixels must lie between 0 and {white}. "
            f"Received: values from {pixels.min()} to {pixels.max()}"
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)
