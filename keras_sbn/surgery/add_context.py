"""Extends a trained model to one more context, from unlabelled data."""

from typing import Any

import keras
import numpy as np

from keras_sbn.contexts.custom_layers import ScopedBatchNormalization
from keras_sbn.contexts.id_input import build_contexts, find_contexts
from keras_sbn.contexts.resizing import resize
from keras_sbn.contexts.rewriting import ContextRewriter
from keras_sbn.contexts.table import table_of
from keras_sbn.graph.copying import Copier, copy_model
from keras_sbn.graph.opening import hidden_layers
from keras_sbn.runtime.host import assign, count_rows
from keras_sbn.runtime.streaming import BATCH_SIZE
from keras_sbn.statistics.recalibration import Recalibration, measurable
from keras_sbn.statistics.source import CACHE_BYTES, Source, without_targets


def add_context(
    model: keras.Model,
    x: Any,
    *,
    max_samples: int | None = None,
    batch_size: int = BATCH_SIZE,
    verbose: int = 1,
    include_frozen: bool = False,
    check_rows: bool = True,
    cache_bytes: int = CACHE_BYTES,
) -> keras.Model:
    """Returns a copy of `model` with one more context, whose statistics are measured on `x`.

    The new context gets the next id, and is measured as by `recalibrate`, in this process alone.
    Its prior, and its gamma and beta if each context has its own, are the mean of the old ones.
    The old priors stay, so predictions for the old contexts do not change. Those for unknown rows
    do, since they now weigh the new context too.

    Frozen layers are not measured, and give the new context the mean of the old ones. It refuses
    fewer than 20 rows, and a class mix that the model's predictions show to be skewed.
    `ContextModel.adapt` handles all three.

    Args:
        model: A model whose SBN layers, at any depth, read ids from one input. Nothing else may
            read it: an `Embedding` would have no row for the new id. It is left as it was.
        x: Unlabelled rows of the new context: the model's inputs without the ids, in any form
            that `model.predict` takes except a generator.
        max_samples: Reads only this many rows, the first ones. None reads all.
        batch_size: Rows per batch when `x` is arrays.
        verbose: 0 is silent, 1 shows a progress bar, 2 prints one line at the end.
        include_frozen: Whether to measure frozen layers too. That can cost tens of points if their
            statistics come from other data, as a pretrained backbone's do.
        check_rows: False accepts any rows. Use it when you know that their classes are in the
            shares that training had.
        cache_bytes: The memory for keeping inputs and activations from one layer to the next.

    Raises:
        ValueError: If `model` has no id input, as with contexts from k-means or memberships,
            if all its norms are frozen, or if `x` has too few rows or a skewed class mix.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import SupervisedBatchNormalization, add_context

        inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
        model = keras.Model(inputs, SupervisedBatchNormalization(2)(inputs))
        x_new = np.random.normal(5, size=(64, 4))
        extended = add_context(model, x_new, verbose=0)
        extended.predict([x_new, np.full(64, 2)], verbose=0)
        ```
    """

    def with_new_id(batch: Any) -> list[Any]:
        ids = np.full(count_rows(batch, "x"), old.size, "int32")
        return [old.feed(old.check(batch), ids)]

    if table_of(model) is not None:
        raise TypeError(
            "A `ContextModel` gains a context by name, in place: call `model.adapt(x, name)`."
        )
    old = find_contexts(model)
    rows = without_targets(x, old)
    source = Source("x", rows, max_samples, batch_size, cache_bytes, complete=with_new_id)
    extended = copy_model(model)
    found = build_contexts(extended)
    layers = found.layers
    # Loading would make these at their old size, unless the file has them as replacements.
    hidden = hidden_layers(extended).intersection(layers)
    by_hand = {x: Copier(x)(x) for x in hidden if not isinstance(x, ScopedBatchNormalization)}
    resize([by_hand.get(layer, layer) for layer in found.readers], [*range(old.size), None])
    if by_hand:
        extended = ContextRewriter(by_hand).rewrite(extended)
        layers = find_contexts(extended).layers
    for layer in layers:  # One that is not measured keeps the mean of the old contexts.
        assign(layer.samples_seen, [*layer.samples_seen.numpy()[:-1], 1])
    measured = measurable(model, layers, include_frozen)
    Recalibration(extended, measured, source).run(verbose, check_rows)
    return extended
