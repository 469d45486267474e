"""A data set in one `.npz` file, of which only the images asked for are held in memory."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from keras_sbn.datasets.dataset import SPLITS, BySplit, Listing, check_ids, check_names
from keras_sbn.datasets.options import Options
from keras_sbn.datasets.pixels import MOST_BYTES

_REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_CONTEXTS = ("context_train", "context_test")
_MOST_LABEL_BYTES = 2**28
_MOST_UNUSED_NAMES = 100_000
_BYTES_AT_ONCE = 2**20


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def list_npz(path: Path, options: Options) -> Listing:
    """Lists a file whose arrays are named after the fields of `Dataset`. It unpickles nothing."""
    data_format = options.data_format
    with _open(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        has_contexts = any(key in keys for key in (*_CONTEXTS, "context_names"))
        if missing := [key for key in _REQUIRED + _CONTEXTS * has_contexts if key not in keys]:
            raise ValueError(f"It must hold the arrays {missing}. Received: {keys}")
        counts = _count_images(archive, data_format)
        class_names, y = _read_labels(archive, "y", "class_names", counts)
        context_names: tuple[str, ...] = (path.stem,)
        context: BySplit = {split: np.zeros(counts[split], np.int32) for split in SPLITS}
        if has_contexts:
            context_names, context = _read_labels(archive, "context", "context_names", counts)

    def read(rows: BySplit) -> BySplit:
        with _open(path) as archive:
            return {s: _read_images(archive, f"x_{s}", rows[s], data_format) for s in SPLITS}

    return Listing(str(path), class_names, context_names, y, context, read)


@contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read the data set {path}. {error}") from error


@contextmanager
def _member(archive: zipfile.ZipFile, key: str, limit: int) -> Iterator[tuple[IO[bytes], _Header]]:
    """An array's header, checked before anything is allocated, and the stream of its values."""
    with archive.open(f"{key}.npy") as stream:
        is_first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        header = _Header(*read_header(stream))
        size = math.prod(header.shape) * header.dtype.itemsize
        if size > limit:
            raise ValueError(
                f"`{key}` must take at most {limit / 2**30:g} GiB unpacked. "
                f"Received: {size / 2**30:.1f} GiB, of shape {header.shape}"
            )
        if (
            not header.dtype.hasobject
            and stream.tell() + size > archive.getinfo(stream.name).file_size
        ):
            raise ValueError(f"`{key}` is cut short of its shape {header.shape}.")
        yield stream, header


def _count_images(archive: zipfile.ZipFile, data_format: str | None) -> dict[str, int]:
    shapes = {}
    for split in SPLITS:
        with _member(archive, f"x_{split}", MOST_BYTES) as (_, header):
            _check_images(f"x_{split}", header, data_format)
        shapes[split] = header.shape
    if shapes["train"][1:] != shapes["test"][1:]:
        raise ValueError(f"Both splits must hold images of one shape. Received: {shapes}")
    return {split: shape[0] for split, shape in shapes.items()}


def _check_images(key: str, header: _Header, data_format: str | None) -> None:
    shape = header.shape
    if header.dtype != np.uint8 or len(shape) not in (3, 4) or 0 in shape[1:]:
        raise ValueError(
            f"`{key}` must hold uint8 images, 0 to 255, of shape (N, height, width, channels) or "
            f"(N, height, width). Received: {header.dtype} of shape {shape}"
        )
    if len(shape) == 3:
        return
    _, height, width, channels = shape
    # One `data_format` serves all the files of `load_domains`, and they may differ.
    if data_format == "channels_first" and channels in (1, 3) and height > 4:
        raise ValueError(
            f'`{key}` has the shape {shape}, which is not "channels_first" as `data_format` '
            "says. Save every file with its channels in the same place."
        )
    if data_format is None and height < min(width, channels) and channels not in (1, 3):
        raise ValueError(
            f"`{key}` has the shape {shape}, which would be images of {height}x{width} "
            f"pixels with {channels} channels. If the channels come first, pass "
            'data_format="channels_first"; if it is right, pass data_format="channels_last".'
        )


def _read_images(
    archive: zipfile.ZipFile, key: str, rows: np.ndarray, data_format: str | None
) -> np.ndarray:
    """The images at `rows`, channels last. All pass through, or zip would not see damage."""
    with _member(archive, key, MOST_BYTES) as (stream, (shape, is_fortran, _)):
        count, pixels = shape[0], math.prod(shape[1:])
        flat = np.empty((len(rows), pixels), np.uint8)
        # In Fortran's order, a line of the file holds one pixel of every image.
        lines, length = (pixels, count) if is_fortran else (count, pixels)
        step, order = _BYTES_AT_ONCE // max(length, 1) + 1, np.argsort(rows)
        ordered = rows[order]
        for start in range(0, lines if len(rows) else 0, step):
            block = np.frombuffer(stream.read(step * length), np.uint8).reshape(-1, length)
            if is_fortran:
                flat[:, start : start + step] = block[:, rows].T
            else:
                wanted = order[slice(*np.searchsorted(ordered, [start, start + step]))]
                flat[wanted] = block[rows[wanted] - start]
    images = flat.reshape(len(rows), *shape[1:], order="F" if is_fortran else "C")
    if images.ndim == 4 and data_format == "channels_first":
        images = images.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images if images.ndim == 4 else images[..., None])


def _read_labels(
    archive: zipfile.ZipFile, prefix: str, names_key: str, counts: dict[str, int]
) -> tuple[tuple[str, ...], BySplit]:
    """The names of the classes or contexts, and each split's positions in them."""

    def read(key: str) -> np.ndarray:
        with _member(archive, key, _MOST_LABEL_BYTES) as (stream, _):
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)

    ids = {split: read(f"{prefix}_{split}") for split in SPLITS}
    ids = {split: y[:, 0] if y.shape[1:] == (1,) else y for split, y in ids.items()}
    if f"{names_key}.npy" in archive.namelist():
        names = check_names(names_key, read(names_key).astype(str).tolist())
    else:
        names = _numbers_as_names(f"{prefix}_train", ids)
    return names, {s: check_ids(f"{prefix}_{s}", ids[s], counts[s], len(names)) for s in SPLITS}


def _numbers_as_names(key: str, splits: BySplit) -> tuple[str, ...]:
    """A name for every number from 0 to the highest, so that each id keeps its value."""
    used = {int(i) for ids in splits.values() if ids.dtype.kind in "iu" for i in np.unique(ids)}
    count = max(used | {0}) + 1
    if count > len(used) + _MOST_UNUSED_NAMES:
        raise ValueError(
            f"`{key}` holds positions, counted from 0, but only {len(used)} of the {count} up to "
            "its highest are used. Renumber it, as `np.unique(..., return_inverse=True)` does."
        )
    return tuple(map(str, range(count)))
