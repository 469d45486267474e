"""The door for a model with named contexts: its rows are read, checked and counted here."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from keras_sbn.contexts.table import Table
from keras_sbn.layers.sbn.context import UNKNOWN
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import count_rows, take_rows, to_host
from keras_sbn.statistics.labels import as_arrays


class Batch(NamedTuple):
    """Checked rows on the host. `x` is a flat list of the inputs other than the ids."""

    x: list[Any]
    y: Any
    ids: np.ndarray


# Gives the same rows whenever it is called.
Reader = Callable[[], Iterator[Batch]]


def read_rows(
    table: Table, x: Any, y: Any, context: Any, arguments: tuple[str, str] = ("x", "context")
) -> Batch:
    """Arrays with their names in `context`, or as `[x, ids]`. Unknown rows get the pooled id."""
    if context is None and table.contexts.has_ids(x):
        x, ids = table.contexts.split(x)
        flat = table.contexts.check(x, arguments[0])
        ids = _check_ids(table, to_host(ids))
    else:
        flat = table.contexts.check(x, arguments[0])
        ids = table.encode(context, count_rows(flat, arguments[0]), arguments[1])
    count_rows(rows := Batch(flat, as_arrays(y), ids), f"{arguments[0]}, y, ids")
    return rows


def read_batch(table: Table, batch: Any, argument: str = "x") -> Batch:
    """One batch `([x, ids], y)` of a data set."""
    inputs, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    return read_rows(table, [*table.contexts.split(inputs)], y, None, (argument, "context"))


def read_parts(table: Table, x: Any, y: Any = None) -> Iterator[tuple[list[Any], Any]]:
    """Arrays, or a data set without ids, as `(x, y)` a batch at a time."""
    if streaming.is_data_set(x):
        for batch in streaming.whole_batches(x, "x"):
            inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(batch)
            if count_rows(inputs, "x"):
                yield table.contexts.check(inputs), as_arrays(targets)
        return
    # A part at a time, so that an array on disk need not fit in memory.
    flat, y = table.contexts.check(x, on_host=False), as_arrays(y)
    for start in range(0, count_rows((flat, y), "x, y"), 1024):
        part, targets = take_rows((flat, y), slice(start, start + 1024))
        yield table.contexts.check(part), targets


def finite_rows(x: list[Any]) -> np.ndarray:
    """Which rows hold no NaN, no inf, and nothing that the network's floats would turn into inf."""
    finite = np.ones(count_rows(x, "x"), bool)
    largest = np.finfo("float64" if keras.config.floatx() == "float64" else "float32").max
    for values in tree.flatten(x):
        if values is not None and values.dtype.kind == "f":
            finite &= (abs(values) <= largest).reshape(len(values), -1).all(axis=1)
    return finite


def _check_ids(table: Table, ids: np.ndarray) -> np.ndarray:
    known = {UNKNOWN, table.pooled}
    odd = [
        k
        for k in dict.fromkeys(ids.ravel().tolist())
        if k not in known and not (k in range(len(table.names)) and table.names[int(k)] is not None)
    ]
    if odd or ids.shape[1:] not in [(), (1,)]:
        raise ValueError(
            "The last input must hold one id per row, from `model.encode`; names go in `context=`. "
            f"Received: shape {ids.shape}" + "".join(f", with {k!r}" for k in odd[:1])
        )
    return np.where(ids == UNKNOWN, table.pooled, ids).ravel().astype("int32")
