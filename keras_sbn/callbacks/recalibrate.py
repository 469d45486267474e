"""Runs `recalibrate` during `fit`."""

import dataclasses
from typing import Any

import keras

from keras_sbn.runtime import processes
from keras_sbn.runtime.streaming import BATCH_SIZE
from keras_sbn.statistics.recalibration import Recalibration, plan
from keras_sbn.statistics.source import CACHE_BYTES, Source


class Recalibrate(keras.callbacks.Callback):
    """Sets each context's statistics to those of `data` when training ends, as `recalibrate` does.

    It checks the model and the first batch of `data` when training begins. Callbacks run in the
    order given, so list this one after any that changes weights, such as
    `EarlyStopping(restore_best_weights=True)`, and before any that saves the final model.

    A context with fewer than 20 rows keeps the statistics that training gave it, as long as another
    has enough. Otherwise this refuses what `recalibrate` does, and the trained weights stay.

    Args:
        data: The model's inputs, as in `recalibrate`. Use training rows, not validation rows.
        context: For a `ContextModel`, one name for all rows or one per row.
        before_validation: Whether to recalibrate before each validation too, so that its scores
            and the checkpoints made after it are those of a recalibrated model.
        max_samples: Reads only this many rows, the first ones. None reads all.
        batch_size: Rows per batch when `data` is arrays.
        include_frozen: Whether to measure frozen layers too. That can cost tens of points if their
            statistics come from other data, as a pretrained backbone's do.
        check_rows: False accepts any rows. Use it when you know that their classes are in the
            shares that training had.
        cache_bytes: The memory for keeping inputs and activations from one layer to the next.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import Recalibrate, SupervisedBatchNormalization

        inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
        model = keras.Model(inputs, SupervisedBatchNormalization(2)(inputs))
        model.compile("adam", "mse")
        x, site = np.random.normal(size=(64, 4)), np.arange(64) % 2
        model.fit([x, site], x, verbose=0, callbacks=[Recalibrate([x, site])])
        ```
    """

    def __init__(
        self,
        data: Any,
        *,
        context: Any = None,
        before_validation: bool = False,
        max_samples: int | None = None,
        batch_size: int = BATCH_SIZE,
        include_frozen: bool = False,
        check_rows: bool = True,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        super().__init__()
        self.data = data
        self.context = context
        self.before_validation = before_validation
        self.include_frozen = include_frozen
        self.check_rows = check_rows
        self._source = Source("data", data, max_samples, batch_size, cache_bytes, sharded=True)
        self._training = False

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        # A wrong model or wrong data should fail now, not after the last epoch.
        if self.model.built:  # TensorFlow builds a subclassed model in its first step.
            processes.gather(lambda: self._plan().check())
        self._training = True

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self._training and self.before_validation:
            self._run()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._training = False
        self._run()

    def _run(self) -> None:
        verbose = (self.params or {}).get("verbose", 0)
        self._plan().run(1 if verbose == "auto" else verbose, self.check_rows, keeps_rare=True)

    def _plan(self) -> Recalibration:
        source = dataclasses.replace(self._source, data=self.data)
        # On JAX, reading `self.model` is what brings the weights back from the training loop.
        return plan(self.model, source, self.context, self.include_frozen)
