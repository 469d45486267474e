"""The state folder: one file for each context that a client has changed.

A file is named `HASH.context`, where HASH is the SHA-256 of the context's name as UTF-8 text, so
that no name reaches a path. Its last 64 bytes are the SHA-256, in hex, of all before them.

In format 2 the rest is one line of JSON, and then the bytes of the arrays that
`ContextModel.get_context` gave, in C order. An .npz archive would be slow to read at the start.

    format      2
    name        the context's name
    arrays      each array's key, NumPy type and shape. A file without any records that one of the
                model file's own contexts was removed.

The arrays tell which weights they were measured on. So a retrained model carries them over each
time that it reads them, and writes nothing.

Format 1 is an .npz archive, whose comment is the checksum. Its entry "header" is JSON as bytes,
with "format", "name" and "model", the model file's SHA-256, and its entries "state/KEY" are the
arrays. Saved folders in the tests pin both formats.
"""

import contextlib
import functools
import hashlib
import io
import json
import math
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from keras_sbn.runtime.files import replacing, sync_folder
from keras_sbn_serve.contexts import Name
from keras_sbn_serve.models import Arrays

FORMAT = 2
_DIGEST = 64


class Saved(NamedTuple):
    name: Name
    state: Arrays  # Empty for a context that was removed.
    format: int


class StateFolder:
    """Holds the folder against other servers until it is closed, or the process ends."""

    def __init__(self, folder: Path, model_file: Path) -> None:
        self.folder, self._model_file = folder, model_file
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._locks = _lock(folder)
        except (Timeout, BlockingIOError):
            raise ValueError(f"Another server is using the state folder {folder}.") from None
        except OSError as error:
            raise ValueError(f"--state must be a folder that can be written: {error}") from error

    def close(self) -> None:
        self._locks.close()

    def read(self) -> list[Saved]:
        saved = []
        for path in sorted(self.folder.glob("[!.]*.context"), key=str):
            try:
                saved.append(self._read(path))
            except (OSError, ValueError) as error:
                raise ValueError(f"Cannot use the state file {path}: {error}") from error
        return saved

    def _read(self, path: Path) -> Saved:
        data = path.read_bytes()
        if _digest(data[:-_DIGEST]).encode() != data[-_DIGEST:]:
            raise ValueError(
                "it is damaged. Restore it from a backup, or delete it to lose the changes to "
                "that one context."
            )
        header, state = self._read_1(data) if data.startswith(b"PK") else self._read_2(data)
        if path.name != (expected := _file_name(header["name"])):
            raise ValueError(f"it was renamed or copied from {expected}.")
        return Saved(header["name"], state, header["format"])

    def _read_2(self, data: bytes) -> tuple[dict[str, Any], Arrays]:
        start = data.index(b"\n") + 1
        header, state = json.loads(data[:start]), {}
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}: it needs a newer keras-sbn.")
        for key, dtype, shape in header["arrays"]:
            state[key] = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
            start += state[key].nbytes
        return header, state

    def _read_1(self, data: bytes) -> tuple[dict[str, Any], Arrays]:
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            header = json.loads(file["header"].tobytes())
            state = {key.removeprefix("state/"): file[key] for key in file if key != "header"}
        if header["model"] != self._model_digest:
            raise ValueError(
                f"it is in format 1 and belongs to the model file with SHA-256 {header['model']}. "
                "Serve that file once, which upgrades the folder, or give this model a new folder."
            )
        return header, state

    @functools.cached_property
    def _model_digest(self) -> str:
        with self._model_file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def write(self, name: Name, state: Arrays) -> None:
        """Returns once the state is on the disk. If it raises, the earlier state still is."""
        arrays = [(key, x.dtype.str, x.shape) for key, x in state.items()]
        header = json.dumps({"format": FORMAT, "name": name, "arrays": arrays})
        data = b"".join([header.encode(), b"\n", *(x.tobytes() for x in state.values())])
        with replacing(self.folder / _file_name(name)) as temporary:
            temporary.write_bytes(data + _digest(data).encode())

    def delete(self, name: Name) -> None:
        # With what a killed write may have left of it.
        for path in self.folder.glob(f"*{_file_name(name)}"):
            path.unlink()
        sync_folder(self.folder)


def _lock(folder: Path) -> contextlib.ExitStack:
    """Locks a file, which works on every system, and the folder, since the file can be deleted."""
    with contextlib.ExitStack() as locks:
        locks.enter_context(FileLock(folder / "lock", thread_local=False, blocking=False))
        if sys.platform != "win32":  # Windows does not let an open file be deleted.
            import fcntl

            locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # NFS locks only what is open for writing, which no folder can be.
                pass
        return locks.pop_all()


def _file_name(name: Name) -> str:
    return f"{_digest(str(name).encode())}.context"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
