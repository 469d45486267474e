"""Reads the contexts that k-means gives to rows."""

from typing import Any

import keras
import numpy as np

from keras_sbn.graph.finding import describe, find_layers
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import to_host
from keras_sbn.runtime.interception import StopCall, around, scratch_weights


def predict_clusters(
    model: keras.Model, x: Any, *, name: str | None = None, batch_size: int = streaming.BATCH_SIZE
) -> np.ndarray:
    """Returns the id that the `KMeansAssignment` in `model`, at any depth, gives each row of `x`.

    Args:
        model: A model with a fitted assignment. It runs only as far as that layer's first call.
        x: The model's inputs, in any form that `model.predict` takes.
        name: The assignment's name, if the model has several.
        batch_size: Rows per batch when `x` is arrays.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import KMeansAssignment, convert, predict_clusters

        x, assignment = np.array([[0.0], [0.1], [5.0]]), KMeansAssignment(2)
        assignment.adapt(x, seed=0)
        network = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
        first, second, third = predict_clusters(convert(network, 2, assignment), x)
        assert first == second != third
        ```
    """
    assignments = find_layers(model, KMeansAssignment)
    chosen = [layer for layer in assignments if name in (None, layer.name)]
    if len(chosen) != 1:
        raise ValueError(
            f"Model {describe(model)} must hold one `KMeansAssignment`, or `name` must choose one. "
            f"It holds {[layer.name for layer in assignments]}. Received: {name=}"
        )
    ids = []

    def note(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> None:
        ids.append(to_host(call(*args, **kwargs)))
        raise StopCall

    x = streaming.without_targets(x, model)
    with around(chosen, note), scratch_weights(model):
        for batch in streaming.batches(x, batch_size=batch_size, argument="x"):
            try:
                streaming.infer(model, batch)
            except StopCall:
                continue
            raise ValueError(f"Model {describe(model)} does not call '{chosen[0].name}' on `x`.")
    return np.concatenate(ids)
