"""Which files of an image folder are images, and the context, class and split of each."""

import hashlib
import os
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
_UNSUPPORTED_SUFFIXES = {".arw", ".cr2", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef", ".svg"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}


class ImageFile(NamedTuple):
    """One image. `split` is None while no folder or hold-out has decided it."""

    path: Path
    context: str
    label: str
    split: str | None


def find_images(folder: Path, test_fraction: float) -> list[ImageFile]:
    """Lists the training and test images, in a shuffled order that is the same everywhere."""
    paths = list(_walk(folder, ()))
    _warn_of(
        [path for path in paths if path.suffix.lower() in _UNSUPPORTED_SUFFIXES],
        "in a format that cannot be read; convert them to PNG or JPEG",
    )
    places = {path: _place(path, folder) for path in paths if path.suffix.lower() in _SUFFIXES}
    if not places:
        raise ValueError(f"{folder} holds no images: no file ends in one of {sorted(_SUFFIXES)}.")

    # Competitions ship `test/image` beside `train/class/image`; "test" is no class there.
    split_parents = {_above_split(path, folder) for path, (_, split) in places.items() if split}
    unlabelled = [
        path
        for path, (_, split) in places.items()
        if not split and path.parent.name.lower() in _SPLIT_FOLDERS
        if path.parent.parent in split_parents
    ]
    _warn_of(unlabelled, "directly in a train, validation or test folder, and so have no class")
    for path in unlabelled:
        del places[path]

    # Most images show the layout; the others are strays, such as a preview or thumbnails.
    depths = Counter(len(names) for names, _ in places.values())
    depth = max(depths, key=lambda depth: (depths[depth], depth == 2, depth == 1))
    if depth not in (1, 2):
        example = next(path for path, (names, _) in places.items() if len(names) == depth)
        raise ValueError(
            f"The images in {folder} must lie at context/class/image or class/image, with "
            f"optional train and test folders above the classes. Received: {example}"
        )
    _warn_of(
        [path for path, (names, _) in places.items() if len(names) != depth],
        f"not at {'context/' * (depth - 1)}class/image like the others",
    )
    only_context = Path(os.path.abspath(folder)).name
    files = [
        ImageFile(path, names[0] if depth == 2 else only_context, names[-1], split)
        for path, (names, split) in places.items()
        if len(names) == depth
    ]
    files = _settle_splits(files, test_fraction)
    return sorted(files, key=lambda file: _digest("order", file.context, file.label, _name(file)))


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    """The files that are not hidden. Links are followed, unless they lead in a circle."""
    real = folder.resolve()
    if real in parents:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _SYSTEM_FOLDERS:
            continue
        if path.is_dir():
            yield from _walk(path, (*parents, real))
        else:
            yield path


def _place(path: Path, folder: Path) -> tuple[list[str], str | None]:
    """The folders between `folder` and `path`, apart from the one that names a split."""
    # macOS and Linux may spell an accented name with different code points.
    names = [unicodedata.normalize("NFC", part) for part in path.relative_to(folder).parts[:-1]]
    # The last folder is always a class: "train" is also a vehicle.
    for position, name in enumerate(names[:-1]):
        if name.lower() in _SPLIT_FOLDERS:
            return names[:position] + names[position + 1 :], _SPLIT_FOLDERS[name.lower()]
    return names, None


def _above_split(path: Path, folder: Path) -> Path:
    """The folder that holds the split folder in which `path` lies."""
    parts = path.relative_to(folder).parts
    return folder.joinpath(*takewhile(lambda name: name.lower() not in _SPLIT_FOLDERS, parts))


def _settle_splits(files: list[ImageFile], test_fraction: float) -> list[ImageFile]:
    """Follows the split folders, and holds out a share of each class and context without them."""
    tested = {file.context for file in files if file.split == "test"}
    has_test_folder = any(file.split in ("test", "validation") for file in files)
    settled, unused = [], []
    groups = defaultdict(list)
    for file in files:
        if file.split == "validation" and file.context in tested:
            unused.append(file.path)
        elif file.split == "validation":
            settled.append(file._replace(split="test"))
        elif file.split and has_test_folder:
            settled.append(file)
        else:
            groups[file.context, file.label].append(file)
    _warn_of(unused, "in a validation folder, while a test folder supplies the test rows")

    for group in groups.values():
        # The context is no part of the key, so that contexts with the same files split alike.
        group.sort(key=lambda file: _digest("split", file.label, _name(file)))
        held_out = max(round(test_fraction * len(group)), int(test_fraction > 0))
        held_out = min(held_out, len(group) - 1)
        settled += [file._replace(split="test") for file in group[:held_out]]
        settled += [file._replace(split="train") for file in group[held_out:]]
    return settled


def _name(file: ImageFile) -> str:
    return unicodedata.normalize("NFC", file.path.stem)


def _digest(*parts: str) -> bytes:
    return hashlib.sha256("/".join(parts).encode(errors="surrogateescape")).digest()


def _warn_of(paths: list[Path], reason: str) -> None:
    if paths:
        warnings.warn(
            f"Skipped {len(paths)} image(s), such as {paths[0]}, that are {reason}.", stacklevel=2
        )
