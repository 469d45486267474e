"""A data set in one `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_sbn.datasets.dataset import SPLITS, Dataset, Listing

_REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_CONTEXTS = ("context_train", "context_test")
_NAMES = ("class_names", "context_names")
_MOST_UNUSED_NAMES = 100_000


def list_npz(path: Path, data_format: str | None) -> Listing:
    """Reads a file whose arrays are named after the fields of `Dataset`. It unpickles nothing."""
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as archive:
            _require_keys(list(archive))
            arrays = {k: archive[k] for k in (*_REQUIRED, *_CONTEXTS, *_NAMES) if k in archive}
        data = _complete(arrays, path, data_format)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read the data set {path}. {error}") from error
    x, y, ids = ({s: getattr(data, f"{key}_{s}") for s in SPLITS} for key in ("x", "y", "context"))
    names = data.class_names, data.context_names
    return Listing(str(path), *names, y, ids, lambda rows: {s: x[s][rows[s]] for s in SPLITS})


def _require_keys(keys: list[str]) -> None:
    has_contexts = any(key in keys for key in (*_CONTEXTS, "context_names"))
    missing = [key for key in _REQUIRED + (_CONTEXTS if has_contexts else ()) if key not in keys]
    if missing:
        raise ValueError(f"It must hold the arrays {missing}. Received: {keys}")


def _complete(arrays: dict, path: Path, data_format: str | None) -> Dataset:
    """Supplies what a file may leave out: the channel axis, the contexts and the names."""
    for key, array in arrays.items():
        if key.startswith("x_"):
            arrays[key] = _channels_last(key, array, data_format)
        elif key in _NAMES:
            arrays[key] = array.astype(str).tolist()
        elif array.shape[1:] == (1,):
            arrays[key] = array[:, 0]
    if "context_train" not in arrays:
        arrays["context_names"] = [path.stem]
        for split in SPLITS:
            arrays[f"context_{split}"] = np.zeros(arrays[f"x_{split}"].shape[:1], np.int32)
    for prefix, key in zip(("y", "context"), _NAMES, strict=True):
        if key not in arrays:
            ids = [arrays[f"{prefix}_{split}"] for split in SPLITS]
            arrays[key] = _numbers_as_names(f"{prefix}_train", ids)
    return Dataset(**arrays)


def _channels_last(key: str, images: np.ndarray, data_format: str | None) -> np.ndarray:
    if images.ndim != 4:
        return images[..., None] if images.ndim == 3 else images
    _, height, width, channels = images.shape
    if data_format == "channels_first":
        # One `data_format` serves all the files of `load_domains`, and they may differ.
        if channels in (1, 3) and height > 4:
            raise ValueError(
                f'`{key}` has the shape {images.shape}, which is not "channels_first" as '
                "`data_format` says. Save every file with its channels in the same place."
            )
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1))
    if data_format is None and height < min(width, channels) and channels not in (1, 3):
        raise ValueError(
            f"`{key}` has the shape {images.shape}, which would be images of {height}x{width} "
            f"pixels with {channels} channels. If the channels come first, pass "
            'data_format="channels_first"; if it is right, pass data_format="channels_last".'
        )
    return images


def _numbers_as_names(key: str, splits: list[np.ndarray]) -> list[str]:
    """A name for every number from 0 to the highest, so that each id keeps its value."""
    used = {int(i) for ids in splits if ids.dtype.kind in "iu" for i in np.unique(ids)}
    count = max(used | {0}) + 1
    if count > len(used) + _MOST_UNUSED_NAMES:
        raise ValueError(
            f"`{key}` holds positions, counted from 0, but only {len(used)} of the {count} up to "
            "its highest are used. Renumber it, as `np.unique(..., return_inverse=True)` does."
        )
    return [str(i) for i in range(count)]
