"""The record that every loader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

SPLITS = ("train", "test")
BySplit = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset:
    """Labelled images with a context each, in memory.

    Attributes:
        x_train: uint8 images, `(N, height, width, channels)`.
        y_train: int32 positions in `class_names`, `(N,)`.
        context_train: int32 positions in `context_names`, `(N,)`.
        x_test: The test images, of the same size.
        y_test: Their classes.
        context_test: Their contexts.
        class_names: The name of each class.
        context_names: The name of each context. A set without contexts has one, named after it.

    Example:
        ```python
        from keras_sbn import datasets

        digits = datasets.load_simulated_digits()
        pair = digits.select(["paper", "clean"])  # "paper" is now context 0
        assert isinstance(pair, datasets.Dataset) and pair.x_train.shape == (2400, 16, 16, 1)
        ```
    """

    x_train: np.ndarray
    y_train: np.ndarray
    context_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    context_test: np.ndarray
    class_names: tuple[str, ...]
    context_names: tuple[str, ...]

    def __post_init__(self) -> None:
        for field in ("class_names", "context_names"):
            object.__setattr__(self, field, check_names(field, getattr(self, field)))
        for split in SPLITS:
            x = _check_images(f"x_{split}", getattr(self, f"x_{split}"))
            object.__setattr__(self, f"x_{split}", x)
            for field, names in (
                (f"y_{split}", self.class_names),
                (f"context_{split}", self.context_names),
            ):
                ids = check_ids(field, getattr(self, field), len(x), len(names))
                object.__setattr__(self, field, ids)
        if self.x_train.shape[1:] != self.x_test.shape[1:]:
            raise ValueError(
                "`x_train` and `x_test` must hold images of one shape. "
                f"Received: {self.x_train.shape[1:]} and {self.x_test.shape[1:]}"
            )

    def __repr__(self) -> str:
        return (
            f"<Dataset: {len(self.x_train)} training and {len(self.x_test)} test images of shape "
            f"{self.x_train.shape[1:]}, {len(self.class_names)} classes, "
            f"contexts {self.context_names}>"
        )

    def select(self, contexts: str | Sequence[str]) -> "Dataset":
        """The rows of the named contexts, which are numbered anew from 0 in the order given."""
        names = check_names("contexts", [contexts] if isinstance(contexts, str) else contexts)
        require_known("contexts", names, self.context_names)
        new_ids = positions(self.context_names, names)
        fields: dict = {"context_names": names}
        for split in SPLITS:
            ids = new_ids[getattr(self, f"context_{split}")]
            fields[f"context_{split}"] = ids[ids >= 0]
            for field in (f"x_{split}", f"y_{split}"):
                fields[field] = getattr(self, field)[ids >= 0]
        return replace(self, **fields)


class Listing(NamedTuple):
    """A set whose labels and contexts are known. `read` gives the images of the given rows."""

    source: str
    class_names: Sequence[str]
    context_names: Sequence[str]
    y: BySplit
    context: BySplit
    read: Callable[[BySplit], BySplit]

    def classes_of(self, *splits: str) -> set[str]:
        """The names of the classes that have rows in these splits."""
        return {self.class_names[label] for split in splits for label in np.unique(self.y[split])}


def positions(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """Where each of `names` stands in `among`, or -1."""
    places = {name: place for place, name in enumerate(among)}
    return np.array([places.get(name, -1) for name in names])


def check_names(argument: str, names: Sequence[str]) -> tuple[str, ...]:
    """Returns `names` as a tuple of distinct strings."""
    checked = tuple(str(name) for name in names) if np.ndim(names) == 1 else ()
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(
            f"`{argument}` must be a list of one or more distinct names. Received: {names!r}"
        )
    return checked


def require_known(argument: str, names: Sequence[str], known: Sequence[str]) -> None:
    """Raises unless every one of `names` is in `known`."""
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"`{argument}` must be among {list(known)}. Received: {unknown}")


def _check_images(field: str, images: np.ndarray) -> np.ndarray:
    images = np.asarray(images)
    if images.dtype != np.uint8 or images.ndim != 4 or 0 in images.shape[1:]:
        raise ValueError(
            f"`{field}` must hold uint8 images, 0 to 255, of shape (N, height, width, channels). "
            f"Received: {images.dtype} of shape {images.shape}"
        )
    return images


def check_ids(field: str, ids: np.ndarray, rows: int, count: int) -> np.ndarray:
    ids = np.asarray(ids)
    if ids.shape != (rows,) or (rows and ids.dtype.kind not in "iu"):
        raise ValueError(
            f"`{field}` must hold one integer for each of the {rows} images. "
            f"Received: {ids.dtype} of shape {ids.shape}"
        )
    if rows and (ids.min() < 0 or ids.max() >= count):
        raise ValueError(
            f"`{field}` must lie between 0 and {count - 1}, since there are {count} names. "
            f"Received: values from {ids.min()} to {ids.max()}"
        )
    return ids.astype(np.int32, copy=False)
