"""Checks the clients' updates, and averages them one at a time."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_sbn.arguments import is_integer
from keras_sbn.federated.history import Logs, Scores, mean_logs
from keras_sbn.federated.weights import Arrays, Weights, mismatch, non_finite
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization

# A count beyond this is taken for an overflow or a mix-up: it would drown every other client.
MAX_SAMPLES = 10**9


@dataclass
class Update:
    """What a client sends back. Nothing in it is trusted until `Average.add` has taken it."""

    weights: Arrays
    num_samples: Any
    loss: float | None  # None if the model's step reports none
    # For each SBN layer with shared weights per context, the rows that each context was given.
    context_rows: Arrays = field(default_factory=dict)
    metrics: Logs = field(default_factory=dict)


class Average:
    """The mean of the usable updates, weighted by their sample counts. It holds only their sum.

    Args:
        current: The weights that the clients started from.
        counters: For the keys that have a row per context, the key of the `samples_seen` by whose
            growth each row is weighted instead. `samples_seen` itself is summed.
    """

    def __init__(self, current: Arrays, counters: dict[str, str]) -> None:
        self._current = current
        self._tables = {
            key: _TableAverage(current[key], counter)
            for key, counter in counters.items()
            if key != counter
        }
        self._rows: Arrays = {
            counter: np.zeros(len(current[key])) for key, counter in counters.items()
        }
        self._sums: Arrays = {k: np.zeros(v.shape) for k, v in current.items() if k not in counters}
        self._samples = 0
        self._scores: list[Scores] = []

    def add(self, update: Update) -> str | None:
        """Adds `update`, or returns why it cannot be used."""
        if fault := self._fault(update):
            return fault
        count = int(update.num_samples)
        for key, total in self._sums.items():
            total += np.multiply(update.weights[key], count, dtype="float64")
        for key, table in self._tables.items():
            table.add(update.weights[key], update.context_rows[table.counter], count)
        for key, total in self._rows.items():
            total += update.context_rows[key]
        self._samples += count
        loss = {} if update.loss is None else {"loss": update.loss}
        self._scores.append((update.metrics | loss, count))
        return None

    def weights(self) -> Arrays:
        means = {key: total / self._samples for key, total in self._sums.items()}
        means |= {key: table.mean() for key, table in self._tables.items()}
        means |= {k: self._current[k] + n for k, n in self._rows.items() if k in self._current}
        return {
            key: np.asarray(means[key] if old.dtype.kind == "f" else np.rint(means[key]), old.dtype)
            for key, old in self._current.items()
        }

    def logs(self) -> Logs:
        return mean_logs(self._scores)

    def _fault(self, update: Update) -> str | None:
        count = update.num_samples
        if not is_integer(count, 1, MAX_SAMPLES):
            return f"its sample count must be an integer, 1 to {MAX_SAMPLES:,}, not {count!r:.40}"
        if fault := mismatch(update.weights, self._current):
            return fault
        for key, value in self._current.items():
            if update.weights[key].dtype != value.dtype:
                return f"weight '{key}' has dtype {update.weights[key].dtype}, not {value.dtype}"
        if fault := non_finite(update.weights):
            return fault
        if fault := mismatch(update.context_rows, self._rows):
            return f"among its counts of rows per context, {fault}"
        for key, rows in update.context_rows.items():
            if rows.dtype.kind != "f" or not ((rows >= 0) & (rows <= MAX_SAMPLES)).all():
                return f"its rows per context for '{key}' must be numbers, 0 to {MAX_SAMPLES:,}"
        # The weights can be finite all the same: this is how compiled SBN reports a bad id.
        if update.loss is not None and not math.isfinite(update.loss):
            return "its training loss is NaN or inf"
        return None


def mean_of_local(weights: Weights, server: Arrays, local: dict[str, Arrays]) -> Arrays:
    """The clients' local weights, each client counting once, and each context by its rows."""
    initial = {key: server[key] for key in next(iter(local.values()), ()) if key in server}
    counters = counter_keys(weights, list(initial))
    average = Average(initial, counters)
    for name, state in local.items():
        own = {key: state[key] for key in initial}
        if fault := average.add(Update(own, 1, None, rows_added(counters, initial, own))):
            raise ValueError(f"The local weights of client '{name}' cannot be used: {fault}.")
    return average.weights()


def counter_keys(weights: Weights, keys: list[str]) -> dict[str, str]:
    """For each of `keys` that has a row per context, the key of its layer's `samples_seen`."""
    key_of = {id(variable): key for key, variable in weights.variables.items()}
    counters: dict[str, str] = {}
    for layer in dict.fromkeys(weights.layers.values()):
        if isinstance(layer, SupervisedBatchNormalization):
            tables = [layer.moving_mean, layer.moving_variance, layer.samples_seen]
            tables += [layer.gamma, layer.beta] if layer.per_context_affine else []
            counter = key_of[id(layer.samples_seen)]
            counters |= {key_of[id(table)]: counter for table in tables if table is not None}
    return {key: counters[key] for key in keys if key in counters}


def rows_added(counters: dict[str, str], before: Arrays, after: Arrays) -> Arrays:
    """How far each `samples_seen` has grown."""
    return {
        key: np.maximum(after[key].astype("float64") - before[key], 0)
        for key in dict.fromkeys(counters.values())
    }


class _TableAverage:
    """The mean of a `(contexts, channels)` weight, each row over the clients that had its context.

    A layer with fixed statistics counts no rows, though its gamma and beta may learn. So where
    nobody counted any, the clients that changed the row are weighted by their sample counts.
    """

    def __init__(self, current: np.ndarray, counter: str) -> None:
        self._current, self.counter = current, counter
        # By rows, and by change.
        self._sums = np.zeros((2, *current.shape))
        self._shares = np.zeros((2, len(current), 1))

    def add(self, table: np.ndarray, rows: np.ndarray, num_samples: int) -> None:
        changed = (table != self._current).any(axis=1)
        shares = np.stack([rows, changed * num_samples], dtype="float64")[..., None]
        self._sums += shares * table
        self._shares += shares

    def mean(self) -> np.ndarray:
        mean = self._current.astype("float64")
        for total, share in zip(self._sums[::-1], self._shares[::-1], strict=True):
            np.divide(total, share, out=mean, where=share > 0)
        return mean
