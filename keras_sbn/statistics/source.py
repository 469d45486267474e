"""The data that statistics are measured on, as batches for a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_sbn.arguments import check_count, check_integer
from keras_sbn.contexts.id_input import Contexts
from keras_sbn.contexts.table import Table
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import take_rows
from keras_sbn.statistics.rows import read_rows

CACHE_BYTES = 2**29


@dataclass(frozen=True)
class Source:
    """The data to measure on and how to read it.

    Attributes:
        argument: The caller's name for `data`.
        cache_bytes: The memory for inputs and activations that are kept between layers.
        sharded: Whether the other processes of a job hold the rest of the data.
        complete: Turns a batch of `data` into the batches that the model is called on.
    """

    argument: str
    data: Any
    max_samples: int | None = None
    batch_size: int = streaming.BATCH_SIZE
    cache_bytes: int = CACHE_BYTES
    sharded: bool = False
    complete: Callable[[Any], list[Any]] | None = None

    def __post_init__(self) -> None:
        if streaming.is_one_shot(self.data):
            raise ValueError(
                f"Argument `{self.argument}` is read once for each layer if it is too large to "
                "keep, so it cannot be a generator or iterator: pass arrays, a `tf.data.Dataset`, "
                f"a `PyDataset` or a `DataLoader`. Received: {self.argument}={self.data!r}"
            )
        check_count("batch_size", self.batch_size)
        check_integer("cache_bytes", self.cache_bytes, 0)
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples)

    def batches(self, model: keras.Model) -> Iterator[Any]:
        """The inputs of `model`, a batch at a time, as NumPy arrays."""
        for batch in streaming.batches(
            self.data if self.complete else streaming.without_targets(self.data, model),
            batch_size=self.batch_size,
            max_samples=self.max_samples,
            argument=self.argument,
        ):
            yield from self.complete(batch) if self.complete else [batch]


def without_targets(data: Any, contexts: Contexts) -> Any:
    """The `x` of arrays `(x, y)`, where `x` alone fills the inputs other than the ids."""
    return streaming.without_targets(
        data, SimpleNamespace(inputs=tree.flatten(contexts.data_inputs))
    )


def by_name(table: Table, source: Source, context: Any) -> Source:
    """Feeds the network each row under its own id, and once more under the pooled one."""
    ids = table.encode(context)
    # One context's rows are no sample of all the contexts.
    pools = np.ptp(ids) > 0 or table.pooled in np.ravel(ids) or len(table.ids) == 1
    data = without_targets(source.data, table.contexts)
    if context is None:
        data = streaming.without_targets(source.data, table.network)
    elif np.ndim(ids):
        rows = read_rows(table, data, None, context, ("data", "context"))
        data, context = [*rows.x, rows.ids], None

    def complete(batch: Any) -> list[Any]:
        batch = batch if context is not None else [*table.contexts.split(batch)]
        x, _, ids = read_rows(table, batch, None, context, ("data", "context"))
        named = np.flatnonzero(ids != table.pooled)
        parts = [take_rows((x, ids), named)] * bool(named.size)
        parts += [(x, np.full_like(ids, table.pooled))] * bool(pools)
        return [table.contexts.feed(*part) for part in parts]

    return replace(source, data=data, complete=complete)
