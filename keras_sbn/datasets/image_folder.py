"""A data set in a folder of images: which files count, and which are for training and testing."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from keras_sbn.datasets.class_checks import require_one_numbering, require_one_spelling
from keras_sbn.datasets.dataset import SPLITS, BySplit, Listing
from keras_sbn.datasets.folder_layout import ImageFile, place_images, plain_layout, warn_of_skipped
from keras_sbn.datasets.options import Options
from keras_sbn.datasets.pixels import read_image, read_shape, require_room

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
_UNREADABLE_SUFFIXES = {".arw", ".cr2", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef", ".svg"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_LONGEST_DEFAULT_SIDE = 256


def list_image_folder(folder: Path, options: Options) -> Listing:
    """Opens no image until its row is asked for."""
    found = _find_images(folder, options)
    classes = _number(file.label for file in found)
    contexts = _number(file.context for file in found)
    files = {split: [file for file in found if file.split == split] for split in SPLITS}

    def read(rows: BySplit) -> BySplit:
        paths = {split: [files[split][row].path for row in rows[split]] for split in SPLITS}
        size, channels = _choose_shape(paths["train"] + paths["test"] or [found[0].path], options)
        require_room(folder, (max(map(len, paths.values())), *size, channels))
        images = {split: np.empty((len(rows[split]), *size, channels), np.uint8) for split in rows}
        highest = 0
        for split in SPLITS:
            for row, path in enumerate(paths[split]):
                images[split][row], peak = read_image(path, size, channels, options.bit_depth or 16)
                highest = max(highest, peak)
        if options.bit_depth is None and 0 < highest < 2**14:
            raise ValueError(
                f"The 16-bit images in {folder} reach only {highest} of 65535, so they would come "
                "out dark and coarse. Say how many bits they use, as in `bit_depth=12`."
            )
        return images

    y = {split: np.array([classes[file.label] for file in files[split]], int) for split in SPLITS}
    ids = {split: np.array([contexts[f.context] for f in files[split]], int) for split in SPLITS}
    return Listing(str(folder), tuple(classes), tuple(contexts), y, ids, read)


def _number(names: Iterable[str]) -> dict[str, int]:
    """Ids in sorted order; names that are numbers sort by value, so 10 follows 9."""
    ordered = sorted(set(names))
    if all(name.isdecimal() for name in ordered):
        ordered.sort(key=int)
    return {name: position for position, name in enumerate(ordered)}


def _choose_shape(paths: list[Path], options: Options) -> tuple[tuple[int, int], int]:
    """What `options` leaves open: the median size, within bounds, and colour if any file has it."""
    if options.size and options.channels:
        return options.size, options.channels
    shapes = np.array([read_shape(path) for path in paths])
    median = np.median(shapes[:, :2], axis=0)
    scale = min(1, _LONGEST_DEFAULT_SIDE / median.max())
    height, width = (max(1, round(side * scale)) for side in median)
    return options.size or (height, width), options.channels or int(shapes[:, 2].max())


def _find_images(folder: Path, options: Options) -> list[ImageFile]:
    """Lists the training and test images, in a shuffled order that is the same everywhere."""
    paths = [p for p in _walk(folder, ()) if p.suffix.lower() in _SUFFIXES | _UNREADABLE_SUFFIXES]
    if not paths:
        raise ValueError(f"{folder} holds no images: no file ends in one of {sorted(_SUFFIXES)}.")
    files = _readable(place_images(paths, folder, options.layout or plain_layout(paths, folder)))

    classes, contexts, numbers = defaultdict(set), defaultdict(set), defaultdict(set)
    for file in files:
        classes[file.split, file.context].add(file.label)
        contexts[file.split].add(file.context)
        numbers[file.context].add(file.label)
    require_one_spelling(f"classes in {folder}", classes.values())
    require_one_spelling(f"contexts in {folder}", contexts.values())
    if options.classes is None:
        require_one_numbering(numbers)

    files = _settle_splits(files, options.test_fraction)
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


def _readable(files: list[ImageFile]) -> list[ImageFile]:
    """Leaves out a file that cannot be read only beside its copy, as a raw file beside its JPEG."""
    readable = [file for file in files if file.path.suffix.lower() in _SUFFIXES]
    names = {file.path.with_suffix("") for file in readable}
    if lost := [file.path for file in files if file.path.with_suffix("") not in names]:
        raise ValueError(
            f"{len(lost)} image(s), such as {lost[0]}, are in a format that cannot be read. "
            "Convert them to PNG or JPEG, or move them away."
        )
    return readable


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
    warn_of_skipped(unused, "in a validation folder, while a test folder supplies the test rows")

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
