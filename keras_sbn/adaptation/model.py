"""A model that owns its contexts, from training to production."""

import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation import adapting, saving
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.report import Report
from keras_sbn.adaptation.takeover import take_over
from keras_sbn.adaptation.trainer import ContextTrainer
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.contexts.table import Table


@keras.saving.register_keras_serializable(package="keras_sbn")
class ContextModel(ContextTrainer):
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
        if isinstance(network, Table):  # from a config: the network is already ours
            knowledge = Knowledge(network)
        else:
            self._check_network(network)
            knowledge = take_over(network, contexts, layer_args)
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

    def encode(self, context: Any) -> Any:
        """The int32 id of a name, or an array of ids for many. None gives the pooled context's."""
        return self.context_table.encode(context)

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
        self.settle()
        return self._apply(adapting.adapt(self._knowledge, x, context, y), context)

    def update(self, x: Any, context: Any) -> Report | dict[Name, Report]:
        """As `adapt`, for a stream: takes its next rows, in the order in which they came.

        It keeps up to 128 recent rows in memory, and never in a file. On a long stream it measures
        them again only every so many rows, to bound the cost. A context that has statistics and no
        such rows, as after loading, goes on from those statistics.
        """
        self.settle()
        changes = adapting.update(self._knowledge, self._windows, x, context)
        return self._apply(changes, context)

    def remove(self, context: Any) -> None:
        """Forgets a context, or several. The others keep their ids and their predictions."""
        self.settle()
        names = check_named(read_names(context)[0])
        self.encode(names)
        self.context_table.commit(self, dict.fromkeys(names))

    def get_context(self, context: Name) -> dict[str, np.ndarray]:
        """All that the model keeps for one context, as a few small arrays for `set_context`."""
        self.settle()
        return self.context_table.read(self.context_table.id_of(_one_name(context)))

    def set_context(self, context: Name, state: Mapping[str, Any]) -> None:
        """Adds or overwrites a context with what `get_context` gave on a copy of this model."""
        self.settle()
        self.context_table.commit(self, {_one_name(context): self.context_table.check(state)})

    def export(
        self, filepath: str | os.PathLike, format: str = "tf_saved_model", *args: Any, **kwargs: Any
    ) -> None:
        """Exports `network`, which takes `[x, ids]`. An ONNX file also gets the contexts' names."""
        self.settle()
        self.network.export(filepath, format, *args, **kwargs)
        if format == "onnx":
            saving.add_onnx_names(self.context_table, filepath)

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

    def save_own_variables(self, store: Any) -> None:
        self.settle()
        saving.save(self._knowledge, store)

    def load_own_variables(self, store: Any) -> None:
        saving.load(self._knowledge, self, store)
        self._windows.clear()

    def get_config(self) -> dict[str, Any]:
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


def _one_name(context: Any) -> Name:
    names, index = read_names(context)
    if index.ndim:
        raise ValueError(f"`context` must be one name. Received: context={context!r:.80}")
    return check_named(names)[0]
