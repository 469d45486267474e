"""A data set in one `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_sbn.datasets.dataset import SPLITS, Dataset

_REQUIRED = ("x_train", "y_train", "x_test", "y_test")
_CONTEXTS = ("context_train", "context_test")
_NAMES = ("class_names", "context_names")


def read_npz(path: Path) -> Dataset:
    """Reads a file whose arrays are named after the fields of `Dataset`. It unpickles nothing."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("It is not an .npz archive, or it is cut short.")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                known = (*_REQUIRED, *_CONTEXTS, *_NAMES)
                _require_keys(list(archive))
                arrays = {key: archive[key] for key in known if key in archive}
        return _complete(arrays, path.stem)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read the data set {path}. {error}") from error


def _require_keys(keys: list[str]) -> None:
    has_contexts = any(key in keys for key in (*_CONTEXTS, "context_names"))
    missing = [key for key in _REQUIRED + (_CONTEXTS if has_contexts else ()) if key not in keys]
    if missing:
        raise ValueError(f"It must hold the arrays {missing}. Received: {keys}")


def _complete(arrays: dict, name: str) -> Dataset:
    """Supplies what a file may leave out: the channel axis, the contexts and the names."""
    for key, array in arrays.items():
        if key.startswith("x_") and array.ndim == 3:
            arrays[key] = array[..., None]
        elif key in _NAMES:
            arrays[key] = array.astype(str).tolist()
        elif array.shape[1:] == (1,):
            arrays[key] = array[:, 0]
    if "context_train" not in arrays:
        arrays["context_names"] = [name]
        for split in SPLITS:
            arrays[f"context_{split}"] = np.zeros(arrays[f"x_{split}"].shape[:1], np.int32)
    for prefix, key in zip(("y", "context"), _NAMES, strict=True):
        if key not in arrays:
            ids = [arrays[f"{prefix}_{split}"] for split in SPLITS]
            highest = max((int(i.max(initial=0)) for i in ids if i.dtype.kind in "iu"), default=0)
            arrays[key] = [str(i) for i in range(highest + 1)]
    return Dataset(**arrays)
