"""The state folder: one file for each context that a client has changed.

In format 1, `HASH.context` is an .npz archive without pickles, where HASH is the SHA-256 of the
context's name as UTF-8 text, so that no name reaches a path. It has these entries:

    header      UTF-8 JSON as bytes: "format", "name", and "model", the model file's SHA-256
    state/KEY   the arrays of `ContextModel.get_context`. A file without any records that one
                of the model file's own contexts was removed.

The archive's comment, which is the last 64 bytes, is the SHA-256 of all the bytes before it:
zip's own checksums leave out its table of contents. A saved folder in the tests pins the format.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from keras_sbn.runtime.files import replacing, sync_folder
from keras_sbn_serve.contexts import Name
from keras_sbn_serve.models import Arrays

FORMAT = 1
_DIGEST = 64


class StateFolder:
    """Holds the folder against other servers until it is closed, or the process ends."""

    def __init__(self, folder: Path, model_file: Path) -> None:
        self.folder = folder
        with model_file.open("rb") as file:
            self._model = hashlib.file_digest(file, "sha256").hexdigest()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(folder / "lock", thread_local=False)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(f"Another server is using the state folder {folder}.") from None
        except OSError as error:
            raise ValueError(f"--state must be a folder that can be written: {error}") from error

    def close(self) -> None:
        self._lock.release()

    def read(self) -> Iterator[tuple[Name, Arrays]]:
        """Each name with its state, which is empty for a context that was removed."""
        for path in sorted(self.folder.glob("[!.]*.context")):
            try:
                yield self._read(path)
            except (OSError, ValueError) as error:
                raise ValueError(f"Cannot use the state file {path}: {error}") from error

    def _read(self, path: Path) -> tuple[Name, Arrays]:
        data = path.read_bytes()
        if _digest(data[:-_DIGEST]).encode() != data[-_DIGEST:]:
            raise ValueError(
                "it is damaged. Restore it from a backup, or delete it to lose the changes to "
                "that one context."
            )
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            header = json.loads(file["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}: it needs a newer keras-sbn.")
            state = {key.removeprefix("state/"): file[key] for key in file if key != "header"}
        if header["model"] != self._model:
            raise ValueError(
                f"it belongs to another model file, whose SHA-256 is {header['model']}. Serve "
                "that file, or give this model a new folder."
            )
        if path != (expected := self._path(header["name"])):
            raise ValueError(f"it was renamed or copied from {expected.name}.")
        return header["name"], state

    def write(self, name: Name, state: Arrays) -> None:
        """Returns once the state is on the disk. If it raises, the earlier state still is."""
        header = json.dumps({"format": FORMAT, "model": self._model, "name": name})
        entries = {f"state/{key}": value for key, value in state.items()}
        np.savez(stream := io.BytesIO(), header=np.frombuffer(header.encode(), "uint8"), **entries)
        with zipfile.ZipFile(stream, "a") as archive:
            archive.comment = bytes(_DIGEST)
        data = stream.getvalue()[:-_DIGEST]
        with replacing(self._path(name)) as temporary:
            temporary.write_bytes(data + _digest(data).encode())

    def delete(self, name: Name) -> None:
        # With what a killed write may have left of it.
        for path in self.folder.glob(f"*{self._path(name).name}"):
            path.unlink()
        sync_folder(self.folder)

    def _path(self, name: Name) -> Path:
        return self.folder / f"{_digest(str(name).encode())}.context"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
