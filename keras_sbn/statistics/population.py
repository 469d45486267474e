"""Exact per-context statistics of one layer's input, gathered batch by batch."""

from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sbn.layers.sbn.context import MEMBERSHIP_TOLERANCE, UNKNOWN
from keras_sbn.layers.sbn.context_checks import context_rule
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.runtime.host import assign

# A BN layer counts as one with a single context.
Norm: TypeAlias = SupervisedBatchNormalization | keras.layers.BatchNormalization


def check_ids(name: str, num_contexts: int, ids: np.ndarray) -> None:
    """Raises unless every one of `ids` is a context of the layer `name`, or unknown."""
    # Python compares exactly, whatever the dtype.
    for value in (ids.ravel() if ids.dtype == object else np.unique(ids)).tolist():
        if not isinstance(value, int | float) or not UNKNOWN <= value < num_contexts or value % 1:
            raise ValueError(f"{context_rule(name, num_contexts, soft=False)} Received: {value!r}")


class Population:
    """Merges per-sample moments in float64, by the pairwise update of Chan, Golub and LeVeque."""

    def __init__(self, layer: Norm) -> None:
        self._name = layer.name
        num_contexts, channels = (1, *layer.moving_mean.shape)[-2:]
        self.rows = np.zeros(num_contexts)
        self.values = np.zeros(num_contexts)
        self.mean = np.zeros((num_contexts, channels))
        self._squares = np.zeros((num_contexts, channels))
        self.rows_not_finite = np.zeros(num_contexts)

    @property
    def variance(self) -> np.ndarray:
        return self._squares / np.where(self.values > 0, self.values, 1)[:, None]

    def add(
        self, count: np.ndarray, mean: np.ndarray, variance: np.ndarray, context: np.ndarray
    ) -> None:
        """Takes each row's number of values (N, 1), its moments (N, C), and its context."""
        rows, contexts, shares = self._memberships(context, len(mean))
        finite = (np.isfinite(mean).all(axis=1) & np.isfinite(variance).all(axis=1))[rows]
        np.add.at(self.rows_not_finite, contexts[~finite], shares[~finite])
        kept = finite & (count[rows, 0] > 0)
        for k in np.unique(contexts[kept]):
            own = kept & (contexts == k)
            weights, means = shares[own] * count[rows[own], 0], mean[rows[own]]
            centre = weights @ means / weights.sum()
            squares = weights @ (variance[rows[own]] + (means - centre) ** 2)
            self._pool(k, shares[own].sum(), weights.sum(), centre, squares)

    def store(self, layer: Norm) -> None:
        """Gives `layer` these statistics, for each context that had rows."""
        present = self.rows > 0
        pairs = [(layer.moving_mean, self.mean), (layer.moving_variance, self.variance)]
        if isinstance(layer, SupervisedBatchNormalization):
            pairs.append((layer.samples_seen, self.rows))
        elif getattr(layer, "renorm", False):  # Training derives the variance from the deviation.
            pairs.append((layer.moving_stddev, np.sqrt(self.variance + layer.epsilon)))
        for weight, measured in pairs:
            value = np.array(weight.numpy()).reshape(measured.shape)
            value[present] = measured[present]
            assign(weight, value.reshape(weight.shape))

    def pool(
        self,
        ids: np.ndarray,
        rows: np.ndarray,
        values: np.ndarray,
        mean: np.ndarray,
        variance: np.ndarray,
    ) -> None:
        """Takes the moments of whole groups. Those that have any values must differ in `ids`."""
        own = values > 0
        squares = variance[own].astype("float64") * values[own, None]
        self._pool(ids[own], rows[own], values[own], mean[own], squares)

    def merge(self, other: "Population") -> None:
        """Takes the rows that `other` has gathered."""
        self.rows_not_finite += other.rows_not_finite
        self.pool(np.arange(len(self.rows)), other.rows, other.values, other.mean, other.variance)

    def _pool(self, k: Any, rows: Any, values: Any, mean: np.ndarray, squares: np.ndarray) -> None:
        shift = mean - self.mean[k]
        share = (values / (self.values[k] + values))[..., None]
        self._squares[k] += squares + shift**2 * self.values[k, None] * share
        self.mean[k] += shift * share
        self.values[k] += values
        self.rows[k] += rows

    def _memberships(self, context: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
        """Checks `context`, and lists each row, context and share where the share is not 0."""
        num_contexts = len(self.rows)
        if context.shape in [(size,), (size, 1)]:
            ids = context.reshape(size)
            check_ids(self._name, num_contexts, ids)
            rows = np.flatnonzero(ids != UNKNOWN)
            return rows, ids[rows].astype("int64"), np.ones(len(rows))
        if context.shape != (size, num_contexts):
            raise ValueError(
                f"Layer '{self._name}' takes a context of shape ({size},), ({size}, 1) or "
                f"({size}, {num_contexts}) for {size} rows. Received: shape {context.shape}"
            )
        context = context.astype("float64")
        good = (context >= 0).all(axis=1) & (abs(context.sum(axis=1) - 1) <= MEMBERSHIP_TOLERANCE)
        if not good.all():
            rule = context_rule(self._name, num_contexts, soft=True)
            raise ValueError(f"{rule} Received: {context[~good][0]}")
        return *np.nonzero(context), context[context > 0]
