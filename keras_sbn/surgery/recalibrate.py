"""Replaces moving statistics with those of a whole data set."""

from typing import Any

import keras

from keras_sbn.runtime.streaming import BATCH_SIZE
from keras_sbn.statistics.recalibration import plan
from keras_sbn.statistics.source import CACHE_BYTES, Source


def recalibrate(
    model: keras.Model,
    data: Any,
    max_samples: int | None = None,
    *,
    context: Any = None,
    batch_size: int = BATCH_SIZE,
    verbose: int = 1,
    include_frozen: bool = False,
    check_rows: bool = True,
    cache_bytes: int = CACHE_BYTES,
) -> None:
    """Sets, in place, the statistics of each context present in `data` to those of its rows.

    This removes the lag of a moving average and the bias of small batches. It needs no labels and
    no gradients, and the order of the rows does not matter. Each layer gets the exact mean and
    biased variance of what it is fed at inference, and `samples_seen` becomes the number of rows.
    Other contexts, the priors and all trainable weights stay. If it fails or is interrupted, the
    model keeps its old statistics.

    Dropout and augmentation are off, even where the model calls them with `training=True`. Unknown
    rows (-1) and masked positions are skipped, and so, with a warning, are rows that hold NaN or
    inf. Soft memberships weight the rows. The calls of a shared layer are pooled; if one feeds
    another, passes repeat until the statistics move by less than 1e-4, or 50 times with a warning.
    What follows a stateful RNN is not measured exactly.

    Under torch DDP, or JAX with several processes, call it in every process, each with its own
    shard. All get the statistics of the whole, and an error in one is raised in all.

    Frozen layers are left alone. It refuses fewer than 20 rows of a context, and a class mix that
    the model's predictions show to be skewed. `ContextModel.adapt` handles all three.

    Args:
        model: A `ContextModel`, or a built model with SBN layers at any depth, in custom layers and
            subclassed models too. If it has none, its `BatchNormalization` layers are measured.
        data: The model's inputs, contexts included, in any form that `model.predict` takes
            except a generator. Targets in it are ignored.
        max_samples: Reads only this many rows, the first ones. None reads all.
        context: For a `ContextModel`, one name for all rows or one per row. `data` then holds no
            ids. The pooled context is measured on all rows, unless they have a single name.
        batch_size: Rows per batch when `data` is arrays. It affects memory, not the result.
        verbose: 0 is silent, 1 shows a progress bar, 2 prints one line at the end.
        include_frozen: Whether to measure frozen layers too. That can cost tens of points if their
            statistics come from other data, as a pretrained backbone's do.
        check_rows: False accepts any rows. Use it when you know that their classes are in the
            shares that training had. The check reads `data` twice more, and predicts a sample.
        cache_bytes: The memory, beyond one batch's, for keeping inputs and activations from one
            layer to the next. While they fit, the cost is that of a few `predict`s. Each layer at
            which they do not costs one more pass over `data`, as far as the next layer.

    Raises:
        ValueError: If `model` has no layer to measure, or `data` has a bad id, too few known
            rows or a skewed class mix.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import SupervisedBatchNormalization, recalibrate

        inputs = [keras.Input((1,)), keras.Input((), dtype="int32")]
        norm = SupervisedBatchNormalization(2)
        model = keras.Model(inputs, norm(inputs))
        site = np.arange(100) % 2
        recalibrate(model, [5.0 * site[:, None], site], verbose=0)
        print(norm.moving_mean.numpy().ravel())  # [0. 5.]
        ```
    """
    source = Source("data", data, max_samples, batch_size, cache_bytes, sharded=True)
    plan(model, source, context, include_frozen).run(verbose, check_rows)
