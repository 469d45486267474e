"""Batches of arrays in a given order, or in a new, seeded one for every epoch.

Keras 3.16 shuffles arrays in the same way under every seed, and on TensorFlow in every epoch too.
A network can then learn the statistics of its batches, which distorts a comparison of norms.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_sbn.runtime.host import count_rows, take_rows


class OrderedBatches(keras.utils.PyDataset):
    """One epoch that goes through each of `orders` in turn. Pass `shuffle=False` to `fit`.

    `data` is `(x,)`, `(x, y)` or `(x, y, sample_weight)`. An order is an array of row numbers.
    """

    def __init__(
        self, data: tuple[Any, ...], batch_size: int, orders: Sequence[np.ndarray]
    ) -> None:
        super().__init__()
        self.data, self.batch_size = data, batch_size
        self.batches = [rows for order in orders for rows in self._cut(order)]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return take_rows(self.data, self.batches[index])

    def _cut(self, order: np.ndarray) -> list[np.ndarray]:
        return np.split(order, range(self.batch_size, len(order), self.batch_size))


class ShuffledBatches(OrderedBatches):
    """All rows of `data` once in every epoch. Pass `shuffle=False` to `fit`."""

    def __init__(self, data: tuple[Any, ...], batch_size: int, seed: int) -> None:
        self.rows, self.rng = count_rows(data, "data"), np.random.default_rng(seed)
        data = keras.tree.lists_to_tuples(data)  # tf.data takes no lists.
        super().__init__(data, batch_size, [self.rng.permutation(self.rows)])

    def on_epoch_end(self) -> None:
        self.batches = self._cut(self.rng.permutation(self.rows))
