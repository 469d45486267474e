"""The folds and rows on which every method is measured on new contexts.

Each of three folds holds out every third subject, or sensor. A held-out context gives rows of its
first session, and is scored on its later ones.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

FOLDS, STEPS, BATCH_SIZE = 3, 900, 128


class Data(NamedTuple):
    """Rows in recorded order. Contexts with the same `owner` are held out together."""

    x: np.ndarray
    y: np.ndarray
    context: np.ndarray
    session: np.ndarray
    owner: np.ndarray

    def where(self, rows: np.ndarray) -> "Data":
        return Data(*(values[rows] for values in self))


def load(path: Path) -> Data:
    """A file of signals, with each channel standardized once over all rows."""
    with np.load(path) as file:
        x = file["x"].astype("float32")
        owner = next(file[key] for key in ("subject", "sensor", "context") if key in file)
        x = (x - x.mean((0, 1), "float64")) / x.std((0, 1), "float64")
        y, context, session = (file[key].astype("int32") for key in ("y", "context", "session"))
    return Data(x.astype("float32"), y, context, session, owner)


def split(data: Data, fold: int) -> tuple[Data, Data]:
    """The training rows of a fold, and the held-out ones."""
    is_held_out = np.isin(data.owner, np.unique(data.owner)[fold::FOLDS])
    return data.where(~is_held_out), data.where(is_held_out)


def new_contexts(held_out: Data) -> Iterator[tuple[int, Data, Data]]:
    """Each context that has both, with its first session and its later rows."""
    for name in np.unique(held_out.context).tolist():
        own = held_out.where(held_out.context == name)
        if own.session.min() == 0 < own.session.max():
            yield name, own.where(own.session == 0), own.where(own.session > 0)


def labelled(first: Data, count: int) -> Data:
    """The first `count` rows of each class, and no others."""
    rows = [np.flatnonzero(first.y == label)[:count] for label in np.unique(first.y)]
    return first.where(np.sort(np.concatenate(rows)))


def epochs(data: Data, steps: int = STEPS) -> int:
    """The whole number of epochs that comes nearest to `steps`."""
    return max(round(steps * BATCH_SIZE / len(data.y)), 1)


def compiled(model: keras.Model, data: Data, steps: int = STEPS) -> keras.Model:
    """`model`, with the one training recipe that all networks get."""
    total = epochs(data, steps) * -(-len(data.y) // BATCH_SIZE)
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(5e-3, total), 1e-2)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
