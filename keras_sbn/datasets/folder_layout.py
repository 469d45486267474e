"""The `layout` argument: what each level of an image folder stands for."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

Layout = tuple[str, ...]

_SPLIT_WORDS = {
    "train": "train|training|trainval",
    "test": "tests?|testing|holdout|heldout",
    "validation": "val|valid|validation|eval|evaluation|dev",
}
_HELP = (
    'Its words are "class", "context" and "split". "*" is any folder, a last "**" is any number '
    "of them, and any other word is a folder's own name. The file is left out."
)


class ImageFile(NamedTuple):
    """One image. `split` is None while no folder or hold-out has decided it."""

    path: Path
    context: str
    label: str
    split: str | None


def parse_layout(layout: str) -> Layout:
    """The levels of a layout such as "split/context/class"."""
    words = re.split(r"[/\\]", layout.strip("/\\ ")) if isinstance(layout, str) else []
    levels = tuple(_fold(word) for word in words)
    levels = tuple("context" if level == "domain" else level for level in levels)
    splits = [level for level in levels if level == "split" or "|" in level]
    if (
        levels.count("class") != 1
        or max(levels.count("context"), len(splits)) > 1
        or "**" in levels[:-1]
        or any(len(set(level.split("|")) - {""}) != 1 + ("|" in level) for level in levels)
    ):
        raise ValueError(
            '`layout` must be like "split/context/class", with one class and at most one context '
            f"and one split. {_HELP} Received: {layout!r}"
        )
    return levels


def plain_layout(paths: list[Path], folder: Path) -> Layout:
    """The layout of a folder of classes, with or without split folders. No other is clear."""
    deepest = max(paths, key=lambda path: len(path.parts))
    depth = len(_folders_above(deepest, folder))
    splits = {_split_named(name) for path in paths for name in _folders_above(path, folder)[:1]}
    if depth == 2 and None not in splits:
        return ("split", "class")
    # Among other classes, "train" is a vehicle and "valid" a verdict.
    if depth == 1 and None in splits and "test" not in splits and len(splits) <= 2:
        return ("class",)
    raise ValueError(
        f"Without `layout`, {folder} must hold a folder for each class, or train and test folders "
        'that do. Say what each level stands for, as in layout="context/class", "class/split" or '
        f'"split/context/class". Received: images such as {deepest.relative_to(folder)}'
    )


def place_images(paths: list[Path], folder: Path, layout: Layout) -> list[ImageFile]:
    """The images that lie where `layout` says. The others are skipped with a warning."""
    places = {path: _match(_folders_above(path, folder), layout) for path in paths}
    matched = {path: place for path, place in places.items() if place}
    text = "/".join(layout)
    if not matched:
        raise ValueError(
            f'No image in {folder} fits layout="{text}". {_HELP} '
            f"Received: images such as {paths[0].relative_to(folder)}"
        )
    warn_of_skipped([path for path in paths if path not in matched], f"not at {text}")

    context = Path(os.path.abspath(folder)).name  # where no level names one
    files = [
        ImageFile(path, place.get("context", context), place["class"], place.get("split"))
        for path, place in matched.items()
    ]
    return _name_splits(files, folder) if "split" in layout else files


def _split_named(name: str) -> str | None:
    """The split that a word of `name` speaks of, as in "training_set", "segTest" or "val2017"."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    found = [
        split
        for split, pattern in _SPLIT_WORDS.items()
        if any(re.fullmatch(f"({pattern})(set|data|images)?", word.lower()) for word in words)
    ]
    return found[0] if len(found) == 1 else None


def _folders_above(path: Path, folder: Path) -> list[str]:
    """The names of the folders between `folder` and the file."""
    # macOS and Linux may spell an accented name with different code points.
    return [unicodedata.normalize("NFC", part) for part in path.relative_to(folder).parts[:-1]]


def warn_of_skipped(paths: list[Path], reason: str) -> None:
    if paths:
        warnings.warn(
            f"Skipped {len(paths)} image(s), such as {paths[0]}, that are {reason}.", stacklevel=2
        )


def _match(names: list[str], layout: Layout) -> dict[str, str] | None:
    if layout[-1] == "**":
        names, layout = names[: len(layout) - 1], layout[:-1]
    if len(names) != len(layout):
        return None
    place = {}
    for name, level in zip(names, layout, strict=True):
        if level in ("class", "context", "split"):
            place[level] = name
        elif level != "*" and _fold(name) not in level.split("|"):
            return None
        elif "|" in level:
            place["split"] = ("train", "test")[level.split("|").index(_fold(name))]
    return place


def _name_splits(files: list[ImageFile], folder: Path) -> list[ImageFile]:
    """Replaces each split folder's name by "train", "test" or "validation"."""
    names = sorted({str(file.split) for file in files})
    splits = {name: _split_named(name) for name in names}
    folders = defaultdict(set)
    for file in files:
        folders[file.context, splits[str(file.split)]].add(str(file.split).casefold())
    if None in splits.values() or any(len(alike) > 1 for alike in folders.values()):
        raise ValueError(
            f"The split folders in {folder} are {names}, which do not say which is for training "
            'and which is for testing. Name those two in `layout`, in place of "split", as in '
            '"day1|day2/class".'
        )
    return [file._replace(split=splits[str(file.split)]) for file in files]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\s*\|\s*", "|", name.strip())).casefold()
