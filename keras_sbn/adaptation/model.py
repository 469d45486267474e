"""A model that owns its contexts, from training to production."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation import adapting, exporting, saving
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.profile import profile_of
from keras_sbn.adaptation.report import Report
from keras_sbn.adaptation.takeover import take_over
from keras_sbn.adaptation.trainer import ContextTrainer
from keras_sbn.contexts import states
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.contexts.table import Table
from keras_sbn.runtime import internals

# Where a state tree holds what `saving` describes, among its non-trainable variables.
_TREE_KEY = "keras_sbn_contexts"
_NO_LEGACY = (
    "Keras's legacy HDF5 format has no room for a ContextModel's contexts. Use a `.keras` or a "
    "`.weights.h5` file."
)


@keras.saving.register_keras_serializable(package="keras_sbn")
class ContextModel(ContextTrainer):
    """A model that trains by context, and adapts to a new one, with or without labels.

    A context is a subject, site or sensor, with its own normalization statistics and, once it is
    adapted, its own classifier. Beside the named contexts there is a pooled one. It stands for an
    unknown context, and adapting starts from it.

    Names go in `context=`: one for all rows, or one per row. None is unknown. Ids go in the inputs:
    called directly, or given a data set, the model takes `[x, ids]`, with ids from `encode`.

    `adapt`, `update` and `remove` change no other context's predictions. If one of them fails or is
    interrupted, the model is as it was. Like any Keras model, it is for one thread at a time.

    Args:
        network: A built model, which is left as it was. Its `BatchNormalization` is converted as
            `convert` does, and SBN layers that read an id input are kept. With neither, it needs
            `per_context_head` or `input_axis` to apply.
        contexts: The names of the training contexts, as strings or integers. They get the ids from
            0, in this order.
        per_context_head: Whether `adapt` gives each context its own classifier. That needs a
            Sequential or Functional network whose one output is a `Dense` layer's, with one class
            per row; softmax or sigmoid may follow. The layer may have up to 2,048 features and
            131,072 weights, and a context keeps twice as many values. None is True where possible.
        input_axis: An axis of the inputs, such as -1, along which they are normalized per context.
            The added layer starts as the identity, and comes after an input's `Masking`. Inputs
            that lack the axis, hold no floats, or go to an `Embedding` are left as they are.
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
        self,
        network: keras.Model,
        contexts: Any,
        *,
        per_context_head: bool | None = None,
        input_axis: int | None = None,
        name: str | None = None,
        **layer_args: Any,
    ) -> None:
        if isinstance(network, Table):  # from a config: the network is already ours
            knowledge = Knowledge(network)
        else:
            self._check_network(network)
            knowledge = take_over(network, contexts, per_context_head, input_axis, layer_args)
        super().__init__(knowledge, name)

    @property
    def contexts(self) -> list[Name]:
        """The names of the contexts, in the order of their ids."""
        return [name for name in self.context_table.names if name is not None]

    @property
    def rows_seen(self) -> dict[Name, int]:
        """For each name, the rows that its statistics were measured on."""
        self.settle()
        table = self.context_table
        return {name: int(table.rows[table.ids[name]]) for name in self.contexts}

    @property
    def stale_contexts(self) -> list[Name]:
        """The names that were carried over to newer weights, until they are adapted again."""
        self.settle()
        return self.context_table.stale_names

    @property
    def lineage(self) -> str:
        """16 hex digits that tell this model from any that was trained apart from it.

        They stay through saving and further training, and `load_weights` brings the file's.
        """
        self.settle()
        return states.lineage_of(self.context_table)

    @property
    def version(self) -> str:
        """16 hex digits that change with the weights that all contexts share."""
        self.settle()
        return states.version_of(self.context_table)

    @property
    def output_names(self) -> list[str] | None:
        """Those that the network was given with: a head goes by the name of its `Dense` layer."""
        names, head = super().output_names, self.context_table.head
        return [head.dense_name] if head is not None and names == [head.name] else names

    def encode(self, context: Any) -> Any:
        """The int32 id of a name, or an array of ids for many. None gives the pooled context's."""
        return self.context_table.encode(context)

    def adapt(self, x: Any, context: Any, y: Any = None) -> Report | dict[Name, Report]:
        """Adds a context, or finds its statistics and classifier afresh. No gradient is taken.

        Unlabelled rows with NaN or inf are left out, with a warning. Of very many rows it uses a
        random 1,024 with a label and as many without, or fewer if they are large images.

        Args:
            x: The context's rows: arrays, a table, or a data set of `x` or `(x, y)` without ids.
            context: Its name. With one name per row, many contexts are adapted at once.
            y: The rows' labels, if any are known. -1 marks a row without one.

        Returns:
            A report with the fields `rows`, `class_mix`, `shift`, `confidence`, `usual_confidence`,
                `label_accuracy` and `warnings`. With one name per row, a dict of reports by name.
        """
        self.settle()
        return self._apply(adapting.adapt(self._knowledge, x, context, y), context)

    def update(self, x: Any, context: Any, y: Any = None) -> Report | dict[Name, Report]:
        """As `adapt`, for a stream: takes its next rows, in the order in which they came.

        It keeps up to 128 recent rows in memory, and never in a file. On a long stream it measures
        them again only every so many rows, to bound the cost. A context that has statistics and no
        such rows, as after loading, goes on from those statistics. What labels have shown is kept
        for good, also in a file, until `adapt` starts afresh.
        """
        self.settle()
        changes = adapting.update(self._knowledge, self._windows, x, context, y)
        return self._apply(changes, context)

    def remove(self, context: Any) -> None:
        """Forgets a context, or several. The others keep their ids and their predictions."""
        self.settle()
        self.context_table.remove(check_named(read_names(context)[0]))

    def get_context(self, context: Name) -> dict[str, np.ndarray]:
        """All that the model keeps for one context, as a few small arrays for `set_context`."""
        self.settle()
        table = self.context_table
        return states.get_states(table, [table.id_of(check_named([_one_name(context)])[0])])[0]

    def set_context(self, context: Name, state: Mapping[str, Any]) -> None:
        """Adds or overwrites a context with what `get_context` gave on a model of this lineage.

        If that model's weights were other than these, the state is carried over, as `fit` does,
        and the context is stale. A state from another lineage is refused.
        """
        self.set_contexts({check_named([_one_name(context)])[0]: state})

    def set_contexts(self, by_name: Mapping[Name, Mapping[str, Any]]) -> None:
        """As `set_context` for many contexts, and far faster. On an error, none of them is set."""
        self.settle()
        names = check_named(read_names(list(by_name))[0])
        if named := dict(zip(names, by_name.values(), strict=True)):
            self.context_table.write(self, names, states.read_states(self.context_table, named))

    def profile(self, context: Name | None = None) -> np.ndarray:
        """A context's scales, shifts and classifier as one float32 vector. None is the pooled one.

        A file from `export(profile_input=True)` takes it, if both come from the same `version`.
        """
        self.settle()
        return profile_of(self.context_table, self.context_table.id_of(_one_name(context)))

    def export(
        self,
        filepath: str | os.PathLike,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        profile_input: bool = False,
        **kwargs: Any,
    ) -> None:
        """Exports `network`, which takes `[x, ids]`. An ONNX file also gets the contexts' names.

        With `profile_input`, the file takes `[x, profile]` instead, with one `profile` for all rows
        of a call, and holds nothing of any context. It refuses a profile of another `version`.
        The other arguments are Keras's.
        """
        self.settle()
        kwargs |= {"verbose": verbose, "input_signature": input_signature}
        exporting.export(self.context_table, filepath, format, profile_input, **kwargs)

    def _apply(self, changes: dict[Name, adapting.Change], context: Any) -> Any:
        self.context_table.commit(
            self, {n: c.state for n, c in changes.items() if c.state is not None}
        )
        for name, change in changes.items():
            self._windows.put(name, change.window)
            if change.window is not None:
                self.context_table.rows[self.context_table.ids[name]] = change.window.total
        reports = {name: change.report for name, change in changes.items()}
        return reports if read_names(context)[1].ndim else reports.popitem()[1]

    def save(self, filepath: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        _check_not_legacy(filepath)
        return super().save(filepath, *args, **kwargs)

    def load_weights(self, filepath: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Keras's, with the contexts and the lineage. If it fails, the model is as it was."""
        _check_not_legacy(filepath)
        with self._loading():
            super().load_weights(filepath, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        self.settle()
        for key, value in saving.to_arrays(self._knowledge).items():
            store[key] = value

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        saving.load(self._knowledge, self, {key: store[key] for key in keys})

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        self.settle()
        state = super().get_state_tree(value_format)
        state["non_trainable_variables"][_TREE_KEY] = saving.to_arrays(self._knowledge)
        return state

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        with self._loading():
            if (variables := state_tree.get("non_trainable_variables")) is not None:
                # Keras skips a path that it does not know, which would leave names on wrong rows.
                paths = {"/".join(path) for path, _ in keras.tree.flatten_with_path(variables)}
                own = [x.path for x in self.context_table.weights.values() if not x.trainable]
                missing = [path for path in [*own, f"{_TREE_KEY}/header"] if path not in paths]
                if missing:
                    raise ValueError(
                        f"`state_tree` lacks '{missing[0]}'. It must come from a ContextModel "
                        "whose layers have the same names."
                    )
                saving.load(self._knowledge, self, variables[_TREE_KEY])
            super().set_state_tree(state_tree)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        if not self.context_table.is_fitting:
            self.settle()  # An interrupted `fit` would otherwise measure the loaded weights.
        with saving.whole_or_not_at_all(self._knowledge, self):
            yield
        self._windows.clear()

    def get_config(self) -> dict[str, Any]:
        if internals.is_saving_legacy_h5():  # as `keras.saving.save_model` may be
            raise ValueError(_NO_LEGACY)
        return {
            "name": self.name,
            "network": keras.saving.serialize_keras_object(self.network),
            "names": list(self.context_table.names),
            "pooled": self.context_table.pooled,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ContextModel":
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        table = Table(network, find_contexts(network), config["names"], config["pooled"])
        return cls(table, None, name=config["name"])


def _one_name(context: Any) -> Name | None:
    names, index = read_names(context)
    if index.ndim:
        raise ValueError(f"`context` must be one name. Received: context={context!r:.80}")
    return names[0]


def _check_not_legacy(path: str | os.PathLike) -> None:
    if str(path).endswith((".h5", ".hdf5")) and not str(path).endswith(".weights.h5"):
        raise ValueError(_NO_LEGACY)
