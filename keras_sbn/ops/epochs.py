"""One pass of training over arrays, by the route that costs the backend least."""

from typing import Any

import keras
import numpy as np


def train_in_order(model: keras.Model, data: tuple[Any, ...], batch_size: int) -> float:
    """Trains as `model.fit(*data, batch_size, shuffle=False)` does. Returns the mean loss.

    `data` is `(x, y, sample_weight)`; the last two may be None.
    """
    x, y, weight = data
    rows = len(keras.tree.flatten(x)[0])
    # Each `fit` on TensorFlow first traces a tf.data pipeline, which outlasts a short epoch.
    if keras.backend.backend() != "tensorflow":
        history = model.fit(x, y, batch_size, sample_weight=weight, shuffle=False, verbose=0)
        return float(history.history.get("loss", [np.nan])[-1])
    total = 0.0
    for start in range(0, rows, batch_size):
        batch = take_rows(data, slice(start, start + batch_size))
        logs = model.train_on_batch(*batch, return_dict=True)
        total += logs.get("loss", np.nan) * min(batch_size, rows - start)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return total / rows


def take_rows(data: Any, rows: Any) -> Any:
    """These rows of every array in a structure."""
    return keras.tree.map_structure(lambda a: None if a is None else a[rows], data)
