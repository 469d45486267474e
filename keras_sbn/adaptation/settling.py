"""Settles the statistics and takes the reference, during and after `fit`."""

import itertools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.batches import ContextBatches
from keras_sbn.adaptation.forward_pass import most_rows, row_shapes
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.measuring import measure_statistics
from keras_sbn.adaptation.referencing import measure_reference
from keras_sbn.contexts.resizing import tables
from keras_sbn.runtime.host import assign, count_rows, take_rows, to_host
from keras_sbn.runtime.sampling import Sample
from keras_sbn.statistics.rows import Batch, Reader

# The pooled statistics are measured on this many passes' worth of rows, drawn from all contexts.
_POOLED_PASSES = 8


class Settling:
    """Measures the statistics and the reference whenever the weights have moved since it last did.

    A moving average lags the more, the rarer its context is in the batches.
    """

    def __init__(self, knowledge: Knowledge, read: Reader, loss: Any) -> None:
        self._knowledge, self._read, self._loss = knowledge, read, loss
        self._table = knowledge.table
        self._seen = self._rows_seen()
        self._trained = np.zeros(len(knowledge.table.contexts.layers), bool)
        self._settled: tuple[int, ...] = ()
        self._has_reference = False
        self._absent: list[Any] = []

    def around(self, callbacks: list[Any], data: ContextBatches | None) -> list[Any]:
        """`callbacks`, between one that runs before they save and one after they restore."""
        saves = any(isinstance(c, keras.callbacks.ModelCheckpoint) for c in callbacks)
        return [_First(self, data, saves), *callbacks, _Last(self)]

    def settle(self, model: keras.Model, with_reference: bool) -> None:
        knowledge = self._knowledge
        # A frozen layer, or one that is called with `training=False`, counts no rows.
        # A callback that adapts changes the counts too, so `trainable` is asked as well.
        self._trained |= (self._rows_seen() != self._seen) & [
            x.trainable for x in knowledge.table.contexts.layers
        ]
        if _mark(model) != self._settled:
            self._measure()
            # Measuring also sets the gamma and beta of contexts without rows.
            self._settled, self._has_reference = _mark(model), False
        if with_reference and not self._has_reference:
            knowledge.reference = measure_reference(knowledge.passes, self._read(), self._loss)
            self._has_reference = True

    def warn_of_absent_contexts(self) -> None:
        if self._absent and self._trained.any():
            warnings.warn(
                f"{len(self._absent)} contexts had no training rows, so their statistics are from "
                f"before the weights changed: {self._absent[:5]}. Call `adapt` on them again.",
                stacklevel=3,
            )

    def _rows_seen(self) -> np.ndarray:
        return np.array(
            [to_host(x.samples_seen).sum(dtype="float64") for x in self._table.contexts.layers]
        )

    def _measure(self) -> None:
        table, passes = self._table, self._knowledge.passes
        populations = measure_statistics(passes, self._with_pooled(), self._trained.tolist())
        rows = np.min([p.rows for p in populations if p.rows.any()] or [0 * table.rows], axis=0)
        named = np.array([name is not None for name in table.names])
        followers = (rows == 0) & (table.rows == 0)
        for population in itertools.compress(populations, self._trained):
            population.store()
            for weight in tables(population.layer):
                if len(weight.shape) == 2:  # The statistics, gamma and beta.
                    value = to_host(weight)
                    assign(weight, np.where(followers[:, None], value[table.pooled], value))
        table.mark_measured(rows)
        # With one context in training, the weights have seen no more than under plain BN.
        self._knowledge.by_context |= self._trained & (np.count_nonzero(rows[named]) > 1)
        self._absent = [table.names[k] for k in np.flatnonzero(named & (rows == 0) & ~followers)]

    def _with_pooled(self) -> Iterator[Batch]:
        """Each named row under its own id, and then a random sample of all under the pooled id."""
        pooled = self._table.pooled
        for _, batches in itertools.groupby(self._read(), lambda batch: row_shapes(batch.x)):
            sample = Sample(lambda x: _POOLED_PASSES * most_rows(x))
            for batch in batches:
                sample.add(batch.x)
                if (named := batch.ids != pooled).any():
                    yield take_rows(batch, np.flatnonzero(named))
            x = sample.rows()
            yield Batch(x, None, np.full(count_rows(x, "x"), pooled, "int32"))


def _mark(model: keras.Model) -> tuple[int, ...]:
    """Changes with a training step, and when a callback restores or swaps the weights."""
    sums = [zlib.crc32(to_host(weight).tobytes()) for weight in model.trainable_weights]
    return (*sums, int(to_host(model.optimizer.iterations)))


class _Last(keras.callbacks.Callback):
    def __init__(self, settling: Settling) -> None:
        super().__init__()
        self._settling = settling

    # On JAX, reading `self.model` is what brings the weights back from the training loop.
    def on_test_begin(self, logs: Any = None) -> None:
        self._settling.settle(self.model, with_reference=False)

    def on_train_end(self, logs: Any = None) -> None:
        self._settling.settle(self.model, with_reference=True)


class _First(keras.callbacks.Callback):
    def __init__(self, settling: Settling, data: ContextBatches | None, saves: bool) -> None:
        super().__init__()
        self._settling, self._data, self._saves = settling, data, saves

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # A run that resumes goes on with the batches of its epoch.
        if self._data is not None:
            self._data.epoch = epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._saves:
            self._settling.settle(self.model, with_reference=True)

    def on_train_end(self, logs: Any = None) -> None:
        self._settling.settle(self.model, with_reference=True)
