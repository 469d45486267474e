"""A model that owns its contexts, from training to production."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sbn.adaptation import adapting, saving, training_data
from keras_sbn.adaptation.batches import ContextBatches
from keras_sbn.adaptation.inputs import Inputs
from keras_sbn.adaptation.referencing import measure_reference
from keras_sbn.adaptation.report import Report
from keras_sbn.adaptation.settling import Settling
from keras_sbn.adaptation.slots import Slots
from keras_sbn.adaptation.takeover import take_over
from keras_sbn.arguments import is_integer
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.contexts.names import Name, NamedContexts, Names, check_named, read_names
from keras_sbn.ops import Tensor
from keras_sbn.runtime.host import count_rows, take_rows
from keras_sbn.runtime.streaming import is_data_set, is_one_shot
from keras_sbn.statistics.labels import as_arrays, check_targets


@keras.saving.register_keras_serializable(package="keras_sbn")
class ContextModel(NamedContexts):
    """A model that trains by context, and adapts to a new one from unlabelled rows.

    A context is a subject, site or sensor, with its own normalization statistics. Beside the named
    contexts there is a pooled one. It stands for an unknown context, and adapting starts from it.

    Names go in `context=`: one for all rows, or one per row. None is unknown. Ids go in the inputs:
    called directly, or given a data set, the model takes `[x, ids]`, with ids from `encode`.

    `adapt`, `update` and `remove` change no other context's predictions. If one of them fails or is
    interrupted, the model is as it was. Like any Keras model, it is for one thread at a time.

    Args:
        network: A built model with `BatchNormalization`, which is converted as `convert` does, or
            one whose SBN layers read an id input. It is left as it was.
        contexts: The names of the training contexts, as strings or integers. They get the ids from
            0, in this order.
        name: The model's name.
        **layer_args: Arguments of `convert` and of the new layers, such as `per_context_affine`.

    Call arguments:
        inputs: `[x, ids]`. For a network with several inputs, a list with the ids last, or a dict
            with them under "context".
        training: Whether to use each context's statistics in the batch. If such a batch has no row
            of the pooled context, every fourth row becomes one.

    Example:
        ```python
        import numpy as np
        import keras_sbn

        x, y = np.random.normal(size=(96, 24, 8)), np.arange(96) % 2
        subject = np.repeat(["ann", "bo", "cy"], 32)
        network = keras_sbn.models.sensor_cnn((24, 8), num_classes=2)
        model = keras_sbn.ContextModel(network, contexts=np.unique(subject))
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(x, y, context=subject, verbose=0)
        print(model.adapt(3 * x[:32], context="carl"))
        logits = model.predict(3 * x[32:], context="carl", verbose=0)
        ```

    Reference:
        - [Supervised Batch Normalization](https://arxiv.org/abs/2405.17027)
    """

    def __init__(
        self, network: keras.Model, contexts: Any, *, name: str | None = None, **layer_args: Any
    ) -> None:
        if isinstance(contexts, Names):  # from a config: the network is already ours
            slots = Slots(network, find_contexts(network), contexts)
        else:
            network, slots = take_over(network, contexts, layer_args)
        # `compile` reads the model's own policy to decide on loss scaling.
        super().__init__(name=name, dtype=network.dtype_policy, autocast=False)
        self.network = network
        self._slots = slots
        self._reader = Inputs(network, slots.passes.contexts)
        self._windows = adapting.Windows()
        self.built = True

    @property
    def contexts(self) -> list[Name]:
        """The names of the contexts, in the order of their ids."""
        return [name for name in self._slots.names.by_id if name is not None]

    @property
    def rows_seen(self) -> dict[Name, int]:
        """For each name, the rows that its statistics were measured on."""
        return {name: int(self._slots.rows[self._slots.names.ids[name]]) for name in self.contexts}

    @property
    def output_names(self) -> list[str] | None:
        """Those of `network`, by which `compile` matches losses, metrics and targets to outputs."""
        return getattr(self.network, "output_names", None)

    def encode(self, context: Any) -> Any:
        """The int32 id of a name, or an array of ids for many. None gives the pooled context's."""
        return self._slots.names.encode(context)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        x, ids = self._reader.split(inputs)
        if training:
            ids = _with_pooled_share(ids, self._slots.names.pooled)
        return self.network(self._slots.passes.contexts.feed(x, ids), training=training)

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
        self._check_positions(args, context)
        options = _by_name(keras.Model.fit, args, kwargs)
        if options.get("validation_data") is not None:
            options["validation_data"] = self._validation(
                options["validation_data"], validation_context
            )
        elif validation_context is not None:
            raise ValueError(
                "`validation_context` names the rows of `validation_data`, which is None."
            )
        names, batches = self._slots.names, None
        if is_one_shot(x) and context is None:
            x, read = training_data.tap(x, self._reader, names)
        elif is_data_set(x) and context is None:
            if isinstance(x, ContextBatches):
                self._check_targets(x.y)
            read = training_data.read_data_set(
                x, self._reader, names, options.get("steps_per_epoch")
            )
        else:
            if context is None and not self._reader.has_ids(x):
                warnings.warn(
                    "`fit` was given no `context`, so it trains only the pooled one.", stacklevel=2
                )
            *flat, ids = self._with_ids(x, context)
            self._check_targets(y)
            batches = training_data.make_batches(flat, y, ids, names.pooled, seed, options)
            x, y = batches, None
            read = training_data.read_arrays(x.x, x.y, x.ids, names.pooled)
        settling = Settling(self._slots, read, getattr(self, "loss", None))
        options["callbacks"] = settling.around(
            keras.tree.flatten(options.get("callbacks") or []), batches
        )
        self._windows = adapting.Windows()
        try:
            self._slots.is_fitting = True
            history = super().fit(x, y, **options)
        finally:
            self._slots.is_fitting = False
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
        self._check_positions(args, context)
        options = _by_name(keras.Model.evaluate, args, kwargs)
        if is_data_set(x) and context is None and not by_context:
            return super().evaluate(x, y, **options)
        inputs = self._with_ids(x, context)
        count_rows((inputs, y := as_arrays(y)), "x, y")
        self._check_targets(y)
        if not by_context:
            return super().evaluate(inputs, y, **options)
        data = (inputs, y, as_arrays(options.pop("sample_weight", None)))
        count_rows(data, "x, y, sample_weight")
        found = {}
        for k in np.unique(inputs[-1]).tolist():
            part, targets, weights = take_rows(data, np.flatnonzero(inputs[-1] == k))
            found[self._slots.names.by_id[k]] = super().evaluate(
                part, targets, **options | {"sample_weight": weights, "return_dict": True}
            )
        return found

    def predict(self, x: Any, *args: Any, context: Any = None, **kwargs: Any) -> Any:
        """Keras's `predict`, for rows of these contexts."""
        self._check_positions(args, context)
        if not is_data_set(x) or context is not None:
            x = self._with_ids(x, context)
        return super().predict(x, *args, **kwargs)

    def adapt(self, x: Any, context: Any, y: Any = None) -> Report | dict[Name, Report]:
        """Adds a context, or measures it afresh, from unlabelled rows. No gradient is taken.

        Rows with NaN or inf are left out, with a warning. Of very many rows it uses a random 1,024,
        or as few as 64 if they are large images.

        Args:
            x: The context's rows: arrays, a table, or a data set of rows without ids.
            context: Its name. With one name per row, many contexts are adapted at once.
            y: The rows' labels, if known. They only tell it the class mix.

        Returns:
            A report with the fields `rows`, `class_mix`, `shift` and `warnings`. With one name per
                row, a dict of reports by name.
        """
        return self._apply(adapting.adapt(self._slots, self._reader, x, context, y), context)

    def update(self, x: Any, context: Any) -> Report | dict[Name, Report]:
        """As `adapt`, for a stream: takes its next rows, in the order in which they came.

        It keeps up to 128 recent rows in memory, and never in a file. On a long stream it measures
        them again only every so many rows, to bound the cost. A context that has statistics and no
        such rows, as after loading, goes on from those statistics.
        """
        changes = adapting.update(self._slots, self._reader, self._windows, x, context)
        return self._apply(changes, context)

    def remove(self, context: Any) -> None:
        """Forgets a context, or several. The others keep their ids and their predictions."""
        names = check_named(read_names(context)[0])
        self.encode(names)
        self._slots.commit(self, dict.fromkeys(names))
        for name in names:
            self._windows.put(name, None)

    def set_reference(self, x: Any, y: Any = None, context: Any = None) -> None:
        """Shows a network trained elsewhere its training data, for `adapt` to compare with.

        No statistics change. `fit` does this by itself. Without `y`, `adapt` cannot allow for the
        class mix. The arguments are those of `fit`.
        """
        loss = getattr(self, "loss", None)
        if is_data_set(x) and context is None:
            read = training_data.read_data_set(x, self._reader, self._slots.names)
        else:
            *flat, ids = self._with_ids(x, context)
            count_rows((flat, y := as_arrays(y)), "x, y")
            self._check_targets(y)
            read = training_data.read_arrays(flat, y, ids, self._slots.names.pooled)
        if (reference := measure_reference(self._slots.passes, read(), loss)) is None:
            raise ValueError("`x` must hold a row without NaN or inf. Received: none")
        self._slots.reference = reference

    def get_context(self, context: Name) -> dict[str, np.ndarray]:
        """All that the model keeps for one context, as a few small arrays for `set_context`."""
        return self._slots.read(self._slots.names.id_of(_one_name(context)))

    def set_context(self, context: Name, state: Mapping[str, Any]) -> None:
        """Adds or overwrites a context with what `get_context` gave on a copy of this model."""
        name = _one_name(context)
        self._slots.commit(self, {name: self._slots.check(state)})
        self._windows.put(name, None)

    def mark_measured(self, rows: dict[int, int]) -> None:
        for k, count in rows.items():
            self._slots.rows[k] = count
            if (name := self._slots.names.by_id[k]) is not None:
                self._windows.put(name, None)

    def export(
        self, filepath: str | os.PathLike, format: str = "tf_saved_model", *args: Any, **kwargs: Any
    ) -> None:
        """Exports `network`, which takes `[x, ids]`. An ONNX file also gets the contexts' names."""
        self.network.export(filepath, format, *args, **kwargs)
        if format == "onnx":
            saving.add_onnx_names(self._slots, filepath)

    def _with_ids(self, x: Any, context: Any, argument: str = "context") -> list[Any]:
        """Checked arrays as a flat list, with the ids last."""
        if context is None and self._reader.has_ids(x) and not is_data_set(x):
            x, ids = self._reader.split(x)
            flat = self._reader.on_host(x)
            return [*flat, training_data.check_ids_in_use(self._slots.names, ids, flat)]
        flat = self._reader.on_host(x)
        return [*flat, self._slots.names.encode(context, count_rows(flat, "x"), argument)]

    def _check_targets(self, y: Any) -> None:
        inputs = self._slots.passes.contexts.inputs
        check_targets(y, self.network, inputs, getattr(self, "loss", None))

    def _check_positions(self, args: tuple[Any, ...], context: Any) -> None:
        """`adapt` takes the context by position, but here Keras has `batch_size` in that place."""
        if context is not None or not args or args[0] is None:
            return
        message = f"The argument {args[0]!r:.60} is taken as `batch_size`. Names go in `context=`."
        if not is_integer(args[0]):
            raise TypeError(message)
        if args[0] in self._slots.names.ids:
            warnings.warn(message, stacklevel=3)

    def _validation(self, data: Any, context: Any) -> Any:
        if is_data_set(data) and context is None:
            return data
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        inputs = self._with_ids(x, context, "validation_context")
        count_rows((inputs, y := as_arrays(y)), "validation_data")
        self._check_targets(y)
        return keras.utils.pack_x_y_sample_weight(inputs, y, weights)

    def _apply(self, changes: dict[Name, adapting.Change], context: Any) -> Any:
        self._slots.commit(self, {n: c.state for n, c in changes.items() if c.state is not None})
        for name, change in changes.items():
            self._windows.put(name, change.window)
            if change.window is not None:
                self._slots.rows[self._slots.names.ids[name]] = change.window.total
        reports = {name: change.report for name, change in changes.items()}
        return reports if read_names(context)[1].ndim else reports.popitem()[1]

    def save_own_variables(self, store: Any) -> None:
        saving.save(self._slots, store)

    def load_own_variables(self, store: Any) -> None:
        saving.load(self._slots, self, store)
        self._windows = adapting.Windows()

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "network": keras.saving.serialize_keras_object(self.network),
            "names": list(self._slots.names.by_id),
            "pooled": self._slots.names.pooled,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ContextModel":
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(network, Names(config["names"], config["pooled"]), name=config["name"])


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that follow `x` and `y`, as keywords."""
    names = list(inspect.signature(method).parameters)[3:]
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def _one_name(context: Any) -> Name:
    names, index = read_names(context)
    if index.ndim:
        raise ValueError(f"`context` must be one name. Received: context={context!r:.80}")
    return check_named(names)[0]


def _with_pooled_share(ids: Tensor, pooled: int) -> Tensor:
    is_pooled = ops.equal(ids, pooled)
    is_fourth = ops.equal(ops.cumsum(ops.ones_like(ids, "int32"), axis=0) % 4, 0)
    return ops.where(is_fourth & ~ops.any(is_pooled), ops.full_like(ids, pooled), ids)
