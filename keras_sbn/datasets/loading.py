"""The public loaders: find a set by its name, then cut and resize it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_sbn.datasets import class_checks
from keras_sbn.datasets.dataset import (
    SPLITS,
    Dataset,
    Listing,
    check_names,
    positions,
    require_known,
)
from keras_sbn.datasets.image_folder import list_image_folder
from keras_sbn.datasets.npz import list_npz
from keras_sbn.datasets.options import Options
from keras_sbn.datasets.pixels import require_room, resize
from keras_sbn.datasets.sampling import choose_rows, interleave
from keras_sbn.datasets.tfds import list_tfds, require_in_tfds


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
    layout: str | None = None,
    data_format: str | None = None,
    bit_depth: int | None = None,
) -> Dataset:
    """Loads one data set by name. The images of a split may take at most 16 GiB.

    Args:
        name: Without `data`: "cifar10", "cifar100" (its contexts are the superclasses), "mnist"
            or "svhn", which tensorflow-datasets downloads. With `data`: any name.
        data: A folder that holds `<name>.npz` or an image folder `<name>/`.
        image_size: A side, or `(height, width)`, to stretch the images to. By default arrays
            keep their size, and an image folder gets its median size, at most 256 a side.
        channels: 1 for grey or 3 for RGB. By default RGB if any image is.
        classes: The names of the classes to keep, numbered in this order. By default all.
        max_train: Keep only so many training rows. They are the first ones, unless those lack or
            skew a class or context, as in a sorted file; then they are a fixed sample.
        max_test: The same for the test rows.
        test_fraction: The share held out of an image folder that has no test folder.
        layout: What each level of an image folder stands for, such as `"split/context/class"`.
            The words are `class`, `context` (or `domain`) and `split`. `*` is any folder, a last
            `**` is any number of them, and any other word is a folder's own name. In place of
            `split`, `"day1|day2"` names the training and the test folder. Without it the
            folder must hold a folder for each class, or train and test folders that do.
        data_format: How an `.npz` file stores its images, `"channels_last"` or
            `"channels_first"`. By default they must look channels-last. The result is always
            channels-last.
        bit_depth: How many bits the values in 16-bit image files use, such as 12. By default all
            16, and a set whose values all fit in 14 is refused.

    Example:
        ```python
        import numpy as np

        from keras_sbn import datasets

        x, y = np.zeros((6, 28, 28), "uint8"), np.arange(6) % 2
        np.savez("scans.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])

        scans = datasets.load("scans", ".", image_size=32, channels=3)
        assert scans.x_train.shape == (6, 32, 32, 3)
        ```
    """
    limits = max_train, max_test
    options = Options(
        image_size, channels, classes, *limits, test_fraction, layout, data_format, bit_depth
    )
    if not isinstance(name, str) or not name:
        raise ValueError(
            f"`name` must be the name of one set; `load_domains` takes several. Received: {name!r}"
        )
    return _read([_list(_locate(name, data), options)], options)[0]


def load_images(folder: str | os.PathLike, **options: Any) -> Dataset:
    """Loads a folder of images, whose subfolders name the classes, contexts and splits.

    Sizes, formats, colour modes and bit depths may be mixed. Hidden files and files that are not
    images are ignored, and a corrupt image is an error that names it. `layout` and the other
    options are those of `load`.

    Example:
        ```python
        from pathlib import Path

        from PIL import Image

        from keras_sbn import datasets

        for place in ("lab/images/ant", "lab/images/bee", "park/images/ant"):
            Path("photos", place).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (40, 30)).save(Path("photos", place, "1.png"))

        photos = datasets.load_images("photos", layout="context/images/class", image_size=32)
        assert photos.context_names == ("lab", "park") and photos.class_names == ("ant", "bee")
        ```
    """
    checked = Options(**options)
    return _read([_list(_check_folder("folder", folder), checked)], checked)[0]


def load_domains(
    names: Sequence[str], data: str | os.PathLike | None = None, **options: Any
) -> Dataset:
    """Joins several sets into one, with `names[k]` as context k and classes matched by name.

    Each name is looked up as in `load`, whose options these are. `max_train` and `max_test` apply
    to each domain. Images get the largest size and channel count among the domains by default.
    The domains' rows are interleaved evenly, so a prefix holds each in its share.

    Domains whose classes are spelled or numbered differently are refused, such as one labelled 0
    to 9 beside one labelled 1 to 10. If such numbers do mean the same, list them in `classes`.

    Example:
        ```python
        import numpy as np

        from keras_sbn import datasets

        for name, side in (("north", 8), ("south", 12)):
            x, y = np.zeros((6, side, side), "uint8"), np.arange(6) % 2
            np.savez(f"{name}.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])

        both = datasets.load_domains(["north", "south"], ".")
        assert both.x_train.shape == (12, 12, 12, 1) and both.context_names == ("north", "south")
        ```
    """
    checked, names = Options(**options), check_names("names", names)
    sources = [_locate(name, data) for name in names]
    listings = {name: _list(source, checked) for name, source in zip(names, sources, strict=True)}
    class_checks.require_one_task({name: one.class_names for name, one in listings.items()})
    if checked.classes is None:
        used = {name: one.classes_of(*SPLITS) for name, one in listings.items()}
        class_checks.require_one_numbering(used)
    domains = _read(list(listings.values()), checked)

    fields: dict = {"class_names": domains[0].class_names, "context_names": names}
    for split in SPLITS:
        counts = [len(getattr(domain, f"y_{split}")) for domain in domains]
        context = np.repeat(np.arange(len(names)), counts)
        order = interleave(context, offset=0.5)
        fields[f"context_{split}"] = context[order]
        for field in (f"x_{split}", f"y_{split}"):
            fields[field] = np.concatenate([getattr(domain, field) for domain in domains])[order]
    return Dataset(**fields)


def _check_folder(argument: str, folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser()
    if folder == "" or not path.is_dir():
        kind = NotADirectoryError if path.is_file() else FileNotFoundError
        raise kind(f"`{argument}` must be a folder that exists. Received: {os.fspath(folder)!r}")
    return path


def _locate(name: str, data: str | os.PathLike | None) -> Path | str:
    """An `.npz` file or an image folder, or else a name in tensorflow-datasets."""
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
        f"Received: {folder}, which holds {present}. `load_images` reads a folder's own images."
    )


def _list(source: Path | str, options: Options) -> Listing:
    if isinstance(source, str):
        return list_tfds(source)
    listing = list_image_folder(source, options) if source.is_dir() else list_npz(source, options)
    if options.classes is None:
        class_checks.require_same_classes(source, *map(listing.classes_of, SPLITS))
    return listing


def _read(listings: list[Listing], options: Options) -> list[Dataset]:
    """Reads the rows asked for, and gives all the sets the same classes and image shape."""
    present = tuple(dict.fromkeys(name for one in listings for name in one.class_names))
    classes = options.classes or present
    require_known("classes", classes, present)
    sets: list[dict] = []
    for one in listings:
        y = {split: positions(one.class_names, classes)[one.y[split]] for split in SPLITS}
        rows = {s: choose_rows(y[s], one.context[s], options.limits[s]) for s in SPLITS}
        fields: dict = {"class_names": classes, "context_names": one.context_names}
        for split, images in one.read(rows).items():
            fields[f"x_{split}"], fields[f"y_{split}"] = images, y[split][rows[split]]
            fields[f"context_{split}"] = one.context[split][rows[split]]
        sets.append(fields)

    height, width, depth = np.max([fields["x_train"].shape[1:] for fields in sets], axis=0).tolist()
    size, channels = options.size or (height, width), options.channels or depth
    for one, fields in zip(listings, sets, strict=True):
        for key in ("x_train", "x_test"):
            require_room(one.source, (len(fields[key]), *size, channels))
            fields[key] = resize(fields[key], size, channels)
    return [Dataset(**fields) for fields in sets]
