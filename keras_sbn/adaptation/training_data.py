"""The rows that `fit` trains on: checked, batched, and readable again for measuring."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.batches import ContextBatches
from keras_sbn.adaptation.forward_pass import most_rows, values_per_row
from keras_sbn.adaptation.inputs import Inputs
from keras_sbn.adaptation.measuring import Batch
from keras_sbn.contexts.names import Names
from keras_sbn.layers.sbn.context import UNKNOWN
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import count_rows, map_arrays, take_rows, to_host
from keras_sbn.statistics.labels import as_arrays

# A generator cannot be read again, so its last batches are kept, up to this many input values.
_KEPT_VALUES = 2**25

Reader = Callable[[], Iterator[Batch]]


def check_ids_in_use(names: Names, ids: Any, x: list[Any]) -> np.ndarray:
    """`ids` as an int32 vector. Raises on one that belongs to no context."""
    ids = to_host(ids)
    count_rows((x, ids), "x, ids")
    odd = ids[~np.isin(ids, [UNKNOWN, names.pooled, *names.ids.values()])]
    if odd.size or ids.size != len(ids):
        raise ValueError(
            "The last input must hold one id per row, from `model.encode`; names go in `context=`. "
            f"Received: shape {ids.shape}" + "".join(f", with {v!r}" for v in odd[:1].tolist())
        )
    return ids.ravel().astype("int32")


def make_batches(
    x: list[Any], y: Any, ids: np.ndarray, pooled: int, seed: int | None, options: dict[str, Any]
) -> ContextBatches:
    """Takes over those of the `options` of `fit` that Keras applies only to arrays."""
    data = (x, as_arrays(y), ids, as_arrays(options.pop("sample_weight", None)))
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


def read_arrays(x: list[Any], y: Any, ids: np.ndarray, pooled: int) -> Reader:
    """Reads the rows context by context, each in a fixed random order."""
    ids = np.where(ids == UNKNOWN, pooled, ids)
    order = np.random.default_rng(0).permutation(len(ids))
    order = order[np.argsort(ids[order], kind="stable")]

    def read() -> Iterator[Batch]:
        for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            for part in np.array_split(rows, -(-len(rows) // most_rows(x))):
                yield take_rows(Batch(x, y, ids), part)

    return read


def read_data_set(data: Any, inputs: Inputs, names: Names, steps: int | None = None) -> Reader:
    """Reads batches `([x, ids], y)`; from an endless data set, `steps` of them."""
    unpack = functools.partial(_unpack, inputs, names)
    if isinstance(data, ContextBatches):
        return read_arrays(*unpack(([data.x, data.ids], data.y)), names.pooled)
    return lambda: map(unpack, streaming.whole_batches(data, steps))


def tap(data: Iterator[Any], inputs: Inputs, names: Names) -> tuple[Iterator[Any], Reader]:
    """A generator with the same batches as `data`, and a reader of the last that it has given."""
    kept: list[Batch] = []

    def keeping() -> Iterator[Any]:
        for batch in data:
            kept.append(rows := _unpack(inputs, names, batch))
            del kept[: -max(_KEPT_VALUES // (values_per_row(rows.x) * len(rows.ids)), 1)]
            yield batch

    return keeping(), lambda: iter(list(kept))


def _unpack(inputs: Inputs, names: Names, batch: Any) -> Batch:
    given, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    x, ids = inputs.split(given)
    x = inputs.on_host(x)
    ids = check_ids_in_use(names, ids, x)
    return Batch(x, map_arrays(to_host, y), np.where(ids == UNKNOWN, names.pooled, ids))
