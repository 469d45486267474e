"""The rows that `fit` trains on: checked, batched, and readable again for measuring."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.batches import ContextBatches
from keras_sbn.adaptation.forward_pass import most_rows, values_per_row
from keras_sbn.contexts.table import Table
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import count_rows, take_rows
from keras_sbn.statistics.labels import as_arrays
from keras_sbn.statistics.rows import Batch, Reader, read_batch

# A generator cannot be read again, so its last batches are kept, up to this many input values.
_KEPT_VALUES = 2**25


def make_batches(
    given: Batch, pooled: int, seed: int | None, options: dict[str, Any]
) -> ContextBatches:
    """Takes over those of the `options` of `fit` that Keras applies only to arrays."""
    data = (*given, as_arrays(options.pop("sample_weight", None)))
    rows = count_rows(data, "x, y, context, sample_weight")
    if data[3] is not None and options.get("class_weight") is not None:
        raise ValueError("Give `class_weight` or `sample_weight`, not both.")
    share = options.pop("validation_split", 0)
    if share and options.get("validation_data") is None:
        if not 0 < (split := int(rows * (1 - share))) < rows:
            raise ValueError(
                f"`validation_split` must leave some of the {rows} rows for training and some for "
                f"validation. Received: validation_split={share}"
            )
        held, targets, held_ids, weights = take_rows(data, slice(split, None))
        pack = keras.utils.pack_x_y_sample_weight
        options["validation_data"] = pack([*held, held_ids], targets, weights)
        data = take_rows(data, slice(split))
    size = options.pop("batch_size", None)
    size = 32 if size is None else size
    options["validation_batch_size"] = options.get("validation_batch_size") or size
    if not options.get("shuffle", True) and seed is None:
        seed = 0
    options["shuffle"] = False
    return ContextBatches(*data[:3], size, pooled_id=pooled, sample_weight=data[3], seed=seed)


def read_arrays(given: Batch) -> Reader:
    """Reads the rows context by context, each in a fixed random order."""
    x, _, ids = given
    order = np.random.default_rng(0).permutation(len(ids))
    order = order[np.argsort(ids[order], kind="stable")]

    def read() -> Iterator[Batch]:
        for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            for part in np.array_split(rows, -(-len(rows) // most_rows(x))):
                yield take_rows(given, part)

    return read


def read_data_set(table: Table, data: Any, steps: int | None) -> Reader:
    """Reads batches `([x, ids], y)`: all of them, or `steps` if their number is unknown."""
    with contextlib.suppress(TypeError, NotImplementedError):
        steps = len(data)
    return lambda: (read_batch(table, batch) for batch in streaming.whole_batches(data, "x", steps))


def tap(table: Table, data: Iterator[Any]) -> tuple[Iterator[Any], Reader]:
    """A generator with the same batches as `data`, and a reader of the last that it has given."""
    kept: list[Batch] = []

    def keeping() -> Iterator[Any]:
        for batch in data:
            kept.append(rows := read_batch(table, batch))
            del kept[: -max(_KEPT_VALUES // (values_per_row(rows.x) * len(rows.ids)), 1)]
            yield batch

    return keeping(), lambda: iter(list(kept))
