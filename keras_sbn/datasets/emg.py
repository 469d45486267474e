"""UCI's "EMG data for gestures": forearm signals of 36 subjects, cut into windows."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

_URL = "https://archive.ics.uci.edu/static/public/481/emg+data+for+gestures.zip"
_RECORDING = re.compile(r"(?:^|/)(?P<subject>\d+)/(?P<series>[1-9])_raw_data[^/]*\.txt$")
# Classes 1 to 6. Class 0 marks the pauses, and few subjects performed class 7.
_GESTURES = (
    "rest", "fist", "wrist_flexion", "wrist_extension", "radial_deviation", "ulnar_deviation",
)  # fmt: skip
_CHANNELS = 8
_COLUMNS = 1 + _CHANNELS + 1  # the time in milliseconds, the channels, the class
_STEPS_PER_UNIT = 1e5  # The files hold the bracelet's 8-bit readings, divided by this.
_LONGEST_GAP_MS = 500
_WINDOW = 24


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recordings:
    """Labelled windows of a signal, in recorded order. See `load_emg_gestures` for the fields."""

    x: np.ndarray
    y: np.ndarray
    context: np.ndarray
    session: np.ndarray
    class_names: np.ndarray
    context_names: np.ndarray

    def __repr__(self) -> str:
        return (
            f"<Recordings: {len(self.x)} windows of shape {self.x.shape[1:]}, "
            f"{len(self.class_names)} classes, {len(self.context_names)} contexts>"
        )


def load_emg_gestures(path: str | os.PathLike | None = None) -> Recordings:
    """Loads six hand gestures of 36 subjects, recorded by eight sensors around the forearm.

    This is "EMG data for gestures" by Krilova, Kastalskiy, Kazantsev, Makarov and Lobov (2018),
    number 481 in the UCI Machine Learning Repository. Each subject was recorded in two sessions.
    Readings that repeat the one before are dropped, and each gesture is cut into windows of 24.

    The rows are in recorded order, so neighbours are alike. Split them by subject or by session,
    never at random.

    Args:
        path: The archive, or the folder that it was unpacked into. By default the archive is
            downloaded once and cached in `~/.keras/datasets`. The download itself is untested.

    Returns:
        An object with these NumPy arrays.

            - `x`: int8 readings of shape `(N, 24, 8)`, not standardized.
            - `y`, `context`: int32 positions in `class_names` and `context_names`.
            - `session`: 0 or 1, as int32.
            - `class_names`, `context_names`: strings, such as `"fist"` and `"subject_01"`.

    Example:
        ```py
        from keras_sbn import datasets

        emg = datasets.load_emg_gestures()  # downloads the archive
        subject = emg.context_names[emg.context]
        ```

        A made-up recording in the archive's format shows how it is cut:

        ```python
        from pathlib import Path

        from keras_sbn import datasets

        lines = [f"{ms} " + f"{ms}e-5 " * 8 + "2" for ms in range(50)]
        Path("emg/07").mkdir(parents=True, exist_ok=True)
        Path("emg/07/1_raw_data.txt").write_text("\\n".join(["time channels class", *lines]))

        emg = datasets.load_emg_gestures("emg")
        assert emg.x.shape == (2, 24, 8)
        assert emg.class_names[emg.y[0]] == "fist" and emg.context_names[0] == "subject_07"
        ```
    """
    source = _download() if path is None else Path(path).expanduser()
    found: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
    for name, match, content in _files(source):
        key = int(match["subject"]), int(match["series"]) - 1
        if key in found:
            raise ValueError(
                f"{source} holds series {match['series']} of subject {match['subject']} twice; "
                f"the second is {name}. `path` must hold one copy of the archive."
            )
        try:
            found[key] = _windows(_parse(content))
        except ValueError as error:
            raise ValueError(f"Cannot read the recording {name} in {source}: {error}") from error
    if not found:
        raise ValueError(
            f"`path` must hold recordings such as 01/1_raw_data_13-12_22.03.16.txt, as {_URL} "
            f"does. Received: {source}, which holds none."
        )

    keys = sorted(found)
    counts = [len(found[key][1]) for key in keys]
    subject, session = np.repeat(keys, counts, axis=0).T
    subjects, context = np.unique(subject, return_inverse=True)
    return Recordings(
        x=np.concatenate([found[key][0] for key in keys]),
        y=np.concatenate([found[key][1] for key in keys]),
        context=context.astype(np.int32),
        session=session.astype(np.int32),
        class_names=np.array(_GESTURES),
        context_names=np.array([f"subject_{number:02}" for number in subjects]),
    )


def _download() -> Path:
    try:
        return Path(keras.utils.get_file("emg_data_for_gestures.zip", _URL))
    except Exception as error:  # `get_file` raises a plain Exception.
        raise OSError(
            f"Could not download the EMG recordings: {error}. Fetch {_URL} in another way, and "
            "pass the file as `path`."
        ) from error


def _files(source: Path) -> Iterator[tuple[str, re.Match[str], bytes]]:
    """The name, its parts and the content of each recording in a folder or an archive."""
    if source.is_dir():
        for file in sorted(source.resolve().rglob("*.txt")):
            if match := _RECORDING.search(file.as_posix()):
                yield f"{file.parent.name}/{file.name}", match, file.read_bytes()
        return
    if not source.exists():
        raise FileNotFoundError(
            f"`path` must be the archive or its unpacked folder. Received: {source}, which does "
            "not exist."
        )
    try:
        with zipfile.ZipFile(source) as archive:
            for name in archive.namelist():
                if match := _RECORDING.search(name):
                    yield name, match, archive.read(name)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{source} is no zip archive, or it is damaged: {error}. If it is a download, delete "
            "it and try again."
        ) from error


def _parse(content: bytes) -> np.ndarray:
    """The rows under the header, as numbers."""
    header, *lines = content.decode("utf-8-sig").strip().splitlines() or [""]
    names = header.lower().split()
    if names[:1] != ["time"] or names[-1] != "class" or names[1:-1] != sorted(names[1:-1]):
        raise ValueError(
            "the first line must name the time, the channels in order and the class. "
            f"Received: {header!r:.200}"
        )
    # One file of the archive is reported to end in a line without its class.
    if lines and len(lines[-1].split()) < _COLUMNS:
        lines.pop()
    if not lines:
        raise ValueError("it holds no readings.")
    table = np.loadtxt(lines, ndmin=2)
    if table.shape[1] != _COLUMNS:
        raise ValueError(
            f"each line must hold the time, {_CHANNELS} channels and the class. "
            f"Received: {table.shape[1]} columns"
        )
    if (odd := table[~np.isin(table[:, -1], range(8)), -1]).size:
        raise ValueError(f"classes must be from 0 to 7. Received: {odd[0]:g}")
    return table


def _windows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The windows of one file, and their labels. No window spans a pause or two gestures."""
    table = table[np.isin(table[:, -1], np.arange(len(_GESTURES)) + 1)]
    time, labels = table[:, 0], table[:, -1].astype(np.int32) - 1
    readings = np.rint(table[:, 1:-1] * _STEPS_PER_UNIT)
    if not np.all((readings >= -128) & (readings <= 127)):
        raise ValueError(
            "readings must lie between -0.00128 and 0.00127. "
            f"Received: values from {table[:, 1:-1].min()} to {table[:, 1:-1].max()}"
        )
    starts = np.flatnonzero((np.diff(labels) != 0) | (np.diff(time) > _LONGEST_GAP_MS)) + 1
    kept = []
    for run in np.split(np.arange(len(table)), starts):
        # The files repeat a reading until the bracelet sends the next.
        fresh = np.diff(readings[run], axis=0, prepend=np.nan).any(axis=1)
        kept.append(run[fresh][: fresh.sum() // _WINDOW * _WINDOW])
    rows = np.concatenate(kept).reshape(-1, _WINDOW)
    if not len(rows):
        raise ValueError(f"no gesture in it lasts for {_WINDOW} readings.")
    return readings[rows].astype(np.int8), labels[rows[:, 0]]
