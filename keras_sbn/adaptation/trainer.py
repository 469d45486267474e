"""The Keras side of `ContextModel`: calling, fitting, evaluating and predicting by context."""

import inspect
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.utils import pack_x_y_sample_weight, unpack_x_y_sample_weight

from keras_sbn.adaptation import training_data
from keras_sbn.adaptation.adapting import Windows
from keras_sbn.adaptation.batches import ContextBatches
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.referencing import measure_reference
from keras_sbn.adaptation.settling import Settling
from keras_sbn.arguments import is_integer
from keras_sbn.ops import Tensor
from keras_sbn.runtime.host import count_rows, take_rows
from keras_sbn.runtime.streaming import is_data_set, is_one_shot
from keras_sbn.statistics.labels import as_arrays, check_targets
from keras_sbn.statistics.rows import Batch, Reader, read_rows


class ContextTrainer(keras.Model):
    """Keras's methods, taking names in `context=`."""

    def __init__(self, knowledge: Knowledge, name: str | None) -> None:
        # `compile` reads the model's own policy to decide on loss scaling.
        super().__init__(name=name, dtype=knowledge.table.network.dtype_policy, autocast=False)
        self.network, self.context_table = knowledge.table.network, knowledge.table
        self._knowledge, self._windows = knowledge, Windows()
        self.context_table.on_change = self._windows.put
        self.built = True

    @property
    def output_names(self) -> list[str] | None:
        """Those of `network`, by which `compile` matches losses, metrics and targets to outputs."""
        return getattr(self.network, "output_names", None)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        x, ids = self.context_table.contexts.split(inputs)
        if training:
            ids = _with_pooled_share(ids, self.context_table.pooled)
        return self.network(self.context_table.contexts.feed(x, ids), training=training)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        *args: Any,
        context: Any = None,
        validation_context: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`, on `ContextBatches`. A `batch_size` of 128 or more works best.

        Before each validation and checkpoint, and at the end, the statistics are measured on the
        training rows, since moving averages lag. The reference is taken too. Frozen layers keep
        their statistics. A context without rows predicts as the pooled one until it has some.

        Args:
            x: Arrays or a table. A data set of `([x, ids], y)` keeps its own batches, and is read
                again for the statistics, so it should be shuffled.
            y: The targets, if `x` is not a data set.
            *args: As in Keras.
            context: The name of each row's context.
            validation_context: The same for `validation_data`. None is unknown.
            seed: For the batches. None draws it from NumPy's global generator.
            **kwargs: As in Keras. Rows are regrouped in every epoch, even with `shuffle=False`,
                which only makes `seed` 0 by default.
        """
        options, table = self._options(keras.Model.fit, args, kwargs, context), self.context_table
        if (data := options.get("validation_data")) is None and validation_context is not None:
            raise ValueError(
                "`validation_context` names the rows of `validation_data`, which is None."
            )
        if data is not None and (not is_data_set(data) or validation_context is not None):
            inputs, targets, weights = unpack_x_y_sample_weight(data)
            rows = self._rows(inputs, targets, validation_context, "validation_context")
            options["validation_data"] = pack_x_y_sample_weight(
                [*rows.x, rows.ids], rows.y, weights
            )
        batches = None
        if is_one_shot(x) and context is None:
            x, read = training_data.tap(table, x)
        elif is_data_set(x) and context is None:
            read = self._reader(x, y, context, options.get("steps_per_epoch"))
        else:
            if context is None and not table.contexts.has_ids(x):
                warnings.warn(
                    "`fit` was given no `context`, so it trains only the pooled one.", stacklevel=2
                )
            rows = self._rows(x, y, context)
            x, y = training_data.make_batches(rows, table.pooled, seed, options), None
            batches, read = x, training_data.read_arrays(Batch(x.x, x.y, x.ids))
        settling = Settling(self._knowledge, read, getattr(self, "loss", None))
        options["callbacks"] = settling.around(
            keras.tree.flatten(options.get("callbacks") or []), batches
        )
        self._windows.clear()
        try:
            table.is_fitting = True
            history = super().fit(x, y, **options)
        finally:
            table.is_fitting = False
        settling.warn_of_absent_contexts()
        return history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        *args: Any,
        context: Any = None,
        by_context: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Keras's `evaluate`. With `by_context`, a dict of the loss and metrics for each name."""
        options = self._options(keras.Model.evaluate, args, kwargs, context)
        if is_data_set(x) and context is None and not by_context:
            return super().evaluate(x, y, **options)
        x, y, ids = self._rows(x, y, context)
        if not by_context:
            return super().evaluate([*x, ids], y, **options)
        data = ([*x, ids], y, as_arrays(options.pop("sample_weight", None)))
        count_rows(data, "x, y, sample_weight")
        found = {}
        for k in np.unique(ids).tolist():
            part, targets, weights = take_rows(data, np.flatnonzero(ids == k))
            found[self.context_table.names[k]] = super().evaluate(
                part, targets, **options | {"sample_weight": weights, "return_dict": True}
            )
        return found

    def predict(self, x: Any, *args: Any, context: Any = None, **kwargs: Any) -> Any:
        """Keras's `predict`, for rows of these contexts."""
        options = self._options(keras.Model.predict, args, kwargs, context)
        if not is_data_set(x) or context is not None:
            rows = self._rows(x, None, context)
            x = [*rows.x, rows.ids]
        return super().predict(x, **options)

    def set_reference(self, x: Any, y: Any = None, context: Any = None) -> None:
        """Shows a network trained elsewhere its training data, for `adapt` to compare with.

        No statistics change. `fit` does this by itself. Without `y`, `adapt` cannot allow for the
        class mix. The arguments are those of `fit`.
        """
        read, loss = self._reader(x, y, context), getattr(self, "loss", None)
        if (reference := measure_reference(self._knowledge.passes, read(), loss)) is None:
            raise ValueError("`x` must hold a row without NaN or inf. Received: none")
        self._knowledge.reference = reference

    def _rows(self, x: Any, y: Any, context: Any, argument: str = "context") -> Batch:
        rows = read_rows(self.context_table, x, y, context, ("x", argument))
        inputs = self.context_table.contexts.inputs
        check_targets(rows.y, self.network, inputs, getattr(self, "loss", None))
        return rows

    def _reader(self, x: Any, y: Any, context: Any, steps: int | None = None) -> Reader:
        if isinstance(x, ContextBatches) and context is None:
            x, y = [x.x, x.ids], x.y
        if is_data_set(x) and context is None:
            return training_data.read_data_set(self.context_table, x, steps)
        return training_data.read_arrays(self._rows(x, y, context))

    def _options(
        self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> dict[str, Any]:
        """The arguments of Keras's `method` from `batch_size` on, as keywords."""
        # `adapt` takes the context by position, but here Keras has `batch_size` in that place.
        first = args[0] if args and context is None else None
        if first is not None and (not is_integer(first) or first in self.context_table.ids):
            raise TypeError(
                f"The argument {first!r:.60} could be `batch_size` or a context's name. Give it as "
                "`batch_size=` or as `context=`."
            )
        names = [name for name in inspect.signature(method).parameters if name != "y"][2:]
        return dict(**dict(zip(names, args, strict=False)), **kwargs)


def _with_pooled_share(ids: Tensor, pooled: int) -> Tensor:
    is_pooled = ops.equal(ids, pooled)
    is_fourth = ops.equal(ops.cumsum(ops.ones_like(ids, "int32"), axis=0) % 4, 0)
    return ops.where(is_fourth & ~ops.any(is_pooled), ops.full_like(ids, pooled), ids)
