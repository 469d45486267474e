"""The public loaders: find a set by its name, then cut and resize it."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_sbn.datasets.dataset import (
    SPLITS,
    Dataset,
    check_names,
    renumber,
    require_known,
    rows_of,
)
from keras_sbn.datasets.image_folder import read_image_folder
from keras_sbn.datasets.npz import read_npz
from keras_sbn.datasets.options import Options, check_options
from keras_sbn.datasets.resizing import resize
from keras_sbn.datasets.tfds import read_tfds, require_in_tfds

# A path is an `.npz` file or an image folder; a string is a name in tensorflow-datasets.
_Source = Path | str


def load(
    name: str,
    data: str | os.PathLike | None = None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    max_train: int | None = None,
    max_test: int | None = None,
    test_fraction: float = 0.2,
) -> Dataset:
    """Loads one data set by name.

    Args:
        name: Without `data`: "cifar10", "cifar100" (its contexts are the superclasses), "mnist"
            or "svhn", which tensorflow-datasets downloads. With `data`: any name.
        data: A folder that holds `<name>.npz` or an image folder `<name>/`. If it holds neither,
            and no other `.npz` file, it is itself read as an image folder, with a warning.
        image_size: A side, or `(height, width)`, to stretch the images to. By default arrays
            keep their size, and an image folder gets its median size, at most 256 a side.
        channels: 1 for grey or 3 for RGB. By default RGB if any image is.
        classes: The names of the classes to keep, numbered in this order. By default all.
        max_train: Keep only the first so many training rows.
        max_test: Keep only the first so many test rows.
        test_fraction: The share held out of an image folder that has no test folder.
    """
    options = check_options(image_size, channels, classes, max_train, max_test, test_fraction)
    if not isinstance(name, str) or not name:
        raise ValueError(
            f"`name` must be the name of one set; `load_domains` takes several. Received: {name!r}"
        )
    try:
        source = _locate(name, data)
    except FileNotFoundError as missing:
        folder = _check_folder("data", data or "")
        if any(folder.glob("*.npz")):
            raise
        try:
            dataset = _load_one(folder, options)
        except ValueError as error:
            raise ValueError(f"{missing} Reading it as an image folder failed: {error}") from error
        warnings.warn(
            f"{folder} holds no set named {name!r}, so its own images were read: {dataset}",
            stacklevel=2,
        )
        return dataset
    return _load_one(source, options)


def load_images(
    folder: str | os.PathLike,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    max_train: int | None = None,
    max_test: int | None = None,
    test_fraction: float = 0.2,
) -> Dataset:
    """Loads a folder laid out as `context/class/image` or `class/image`.

    `train` and `test` folders may stand above or below the contexts. Sizes, formats, colour modes
    and bit depths may be mixed. Hidden files and files that are not images are ignored; a corrupt
    image is an error that names it. The options are those of `load`.
    """
    options = check_options(image_size, channels, classes, max_train, max_test, test_fraction)
    return _load_one(_check_folder("folder", folder), options)


def load_domains(
    names: Sequence[str],
    data: str | os.PathLike | None = None,
    *,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    max_train: int | None = None,
    max_test: int | None = None,
    test_fraction: float = 0.2,
) -> Dataset:
    """Joins several sets into one, with `names[k]` as context k and classes matched by name.

    Each name is looked up as in `load`, whose options these are. `max_train` and `max_test` apply
    to each domain. Images get the largest size and channel count among the domains by default.
    The domains' rows are interleaved evenly, so a prefix holds each in its share.
    """
    options = check_options(image_size, channels, classes, max_train, max_test, test_fraction)
    names = check_names("names", names)
    sources = [_locate(name, data) for name in names]
    domains = [_read(source, options) for source in sources]
    _require_shared_classes(names, domains)
    domains = _harmonize(domains, options)

    fields: dict = {"class_names": domains[0].class_names, "context_names": names}
    for split in SPLITS:
        counts = [len(getattr(domain, f"y_{split}")) for domain in domains]
        progress = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        order = np.argsort(progress, kind="stable")
        fields[f"context_{split}"] = np.repeat(np.arange(len(names)), counts)[order]
        for field in (f"x_{split}", f"y_{split}"):
            fields[field] = np.concatenate([getattr(domain, field) for domain in domains])[order]
    return Dataset(**fields)


def _check_folder(argument: str, folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser()
    if folder == "" or not path.is_dir():
        kind = NotADirectoryError if path.is_file() else FileNotFoundError
        raise kind(f"`{argument}` must be a folder that exists. Received: {os.fspath(folder)!r}")
    return path


def _locate(name: str, data: str | os.PathLike | None) -> _Source:
    if data is None:
        require_in_tfds(name)
        return name
    folder = _check_folder("data", data)
    if (folder / f"{name}.npz").is_file():
        return folder / f"{name}.npz"
    if (folder / name).is_dir():
        return folder / name
    present = sorted(
        path.name.removesuffix(".npz")
        for path in folder.iterdir()
        if not path.name.startswith(".") and (path.is_dir() or path.suffix == ".npz")
    )
    raise FileNotFoundError(
        f"`data` must hold {name}.npz or an image folder {name}/. "
        f"Received: {folder}, which holds {present}."
    )


def _read(source: _Source, options: Options) -> Dataset:
    if isinstance(source, str):
        return read_tfds(source)
    return read_image_folder(source, options) if source.is_dir() else read_npz(source)


def _load_one(source: _Source, options: Options) -> Dataset:
    return _harmonize([_read(source, options)], options)[0]


def _require_shared_classes(names: Sequence[str], domains: list[Dataset]) -> None:
    for name, domain in zip(names, domains, strict=True):
        others = {label for other in domains if other is not domain for label in other.class_names}
        if others and others.isdisjoint(domain.class_names):
            raise ValueError(
                f"`names` must be domains of one task, but {name!r} shares no class name with the "
                f"rest. Received: {list(domain.class_names)} against {sorted(others)}"
            )


def _harmonize(sets: list[Dataset], options: Options) -> list[Dataset]:
    """Cuts each set as asked, and gives all of them the same classes and image shape."""
    present = tuple(dict.fromkeys(name for dataset in sets for name in dataset.class_names))
    classes = options.classes or present
    require_known("classes", classes, present)
    height, width, depth = np.max([dataset.x_train.shape[1:] for dataset in sets], axis=0).tolist()
    size, channels = options.image_size or (height, width), options.channels or depth

    harmonized = []
    for dataset in sets:
        dataset = renumber(dataset, "y", classes)
        fields: dict = {}
        for split in SPLITS:
            fields |= _first_rows(dataset, split, options.limits[split])
            images = fields.get(f"x_{split}", getattr(dataset, f"x_{split}"))
            fields[f"x_{split}"] = resize(images, size, channels)
        harmonized.append(replace(dataset, **fields))
    return harmonized


def _first_rows(dataset: Dataset, split: str, limit: int | None) -> dict:
    if limit is None or limit >= len(getattr(dataset, f"y_{split}")):
        return {}
    for field in (f"y_{split}", f"context_{split}"):
        ids = getattr(dataset, field)
        # A handful of rows can be in order by chance.
        if len(ids) > 10 and ids[0] != ids[-1] and np.all(np.diff(ids) >= 0):
            warnings.warn(
                f"`max_{split}={limit}` keeps the first rows, but `{field}` is sorted, so they "
                "are no fair sample. Shuffle the rows in the file.",
                stacklevel=2,
            )
    return rows_of(dataset, split, np.arange(limit))
