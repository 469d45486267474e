"""A .keras file, run on the backend that KERAS_BACKEND names."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

# First, since it explains a missing backend. It also registers the package's layers.
import keras_sbn

# isort: split

import keras
import numpy as np
from keras import tree

from keras_sbn.contexts.custom_layers import WithContext
from keras_sbn.contexts.id_input import context_layers, find_contexts, find_readers, may_hold_ids
from keras_sbn.graph.finding import sublayers
from keras_sbn.graph.inlining import inline
from keras_sbn.runtime.compiling import compiled_inference
from keras_sbn.runtime.host import to_host
from keras_sbn_serve.contexts import UNKNOWN, Context, Contexts
from keras_sbn_serve.models import Arrays, Model, Spec, batch_sizes
from keras_sbn_serve.refusal import Refusal, show


def import_custom_objects(modules: Sequence[str]) -> None:
    """Imports these modules, from the working folder too, and shows Keras their layers."""
    if modules:
        sys.path.insert(0, "")
    for name in modules:
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            raise ImportError(
                "--import takes the name of a module that is installed or in the working folder, "
                f"without '.py'. Importing {name!r} failed: {error}"
            ) from error
        # A class that is not registered is found by its bare name.
        for kind in vars(module).values():
            is_saveable = isinstance(kind, type) and hasattr(kind, "from_config")
            if is_saveable and not kind.__module__.startswith("keras."):
                keras.saving.get_custom_objects()[keras.saving.get_registered_name(kind)] = kind


class KerasModel(Model):
    """Its `owner` is the file's `ContextModel`, or None for any other model."""

    def __init__(self, path: Path, batch_size: int) -> None:
        loaded = keras.saving.load_model(path, compile=False)
        self.owner: Any = loaded if isinstance(loaded, keras_sbn.ContextModel) else None
        network = loaded if self.owner is None else loaded.network
        self._structure = _input_structure(network)
        if stateful := [x.name for x in sublayers(network) if getattr(x, "stateful", False)]:
            raise ValueError(
                f"its layer '{stateful[0]}' is stateful, so each answer would depend on other "
                "clients' rows. Serve a copy with `stateful=False`."
            )
        tensors = {}
        for place, (keys, x) in enumerate(tree.flatten_with_path(self._structure)):
            name = f"input_{place}" if isinstance(network, WithContext) else x.name
            tensors["/".join(map(str, keys)) if keys and isinstance(keys[-1], str) else name] = x
        specs = {
            name: Spec(
                x.shape[1:], np.dtype({"bfloat16": "f", "string": "U"}.get(x.dtype, x.dtype))
            )
            for name, x in tensors.items()
        }
        declared = tree.flatten(self._structure)[0].shape[0]
        super().__init__(specs, self._run, batch_sizes(declared, batch_size))
        if self.owner is None:
            self._predict = network.predict_on_batch
            self._read_layers(network, tensors)
        else:
            # Unlike `predict_on_batch`, this follows the tables when a new context doubles them.
            self._predict = compiled_inference(network, lambda x: network(x, training=False))
            found = find_contexts(network)
            pairs = zip(tensors, tree.flatten(found.inputs), strict=True)
            self._ids_input = next(name for name, x in pairs if x is found.ids)
            self._data_structure = found.data_inputs
            self.has_profiles = True
            self.read_contexts()

    def _run(self, inputs: Arrays) -> Arrays:
        batch = tree.pack_sequence_as(self._structure, [inputs[name] for name in self.inputs])
        outputs = tree.flatten_with_path(self._predict(batch))
        return {"/".join(map(str, keys)): y for keys, y in outputs}

    def _read_layers(self, network: keras.Model, tensors: dict[str, Any]) -> None:
        """Finds the rows that each id has seen, and the inputs that take ids and memberships."""
        seen = [to_host(layer.samples_seen) for layer in context_layers(network)]
        self.rows_seen = [int(rows) for rows in min(seen, key=len, default=[])]
        if not seen or len(tensors) == 1:
            return
        graph = inline(network)
        flat = dict(zip(tensors, tree.flatten(graph.inputs), strict=True))
        for name, x in flat.items():
            if may_hold_ids(x) and (readers := find_readers(graph, x).layers):
                self.id_counts[name] = min(layer.num_contexts for layer in readers)
        # What a custom layer does with a vector cannot be seen, so only direct readers count.
        holders = {x for x in [network, *sublayers(network)] if context_layers(x)}
        direct = replace(graph, steps=[s for s in graph.steps if s.operation not in holders])
        vectors = {name: x for name, x in flat.items() if x.ndim == 2 and not may_hold_ids(x)}
        self.memberships = [name for name, x in vectors.items() if find_readers(direct, x).layers]
        if len(self.id_counts) == 1:
            (name,) = self.id_counts
            self.contexts = Contexts(name, [Context(i) for i in range(len(self.rows_seen))])

    def read_contexts(self) -> None:
        """Takes the names and their ids from `owner`, as they are now."""
        names, rows = self.owner.contexts, self.owner.rows_seen
        ids = self.owner.encode(names).tolist() if names else []
        stale = set(self.owner.stale_contexts)
        entries = [
            Context(i, name, int(rows[name]), name in stale)
            for i, name in zip(ids, names, strict=True)
        ]
        self.contexts = Contexts(self._ids_input, entries, int(self.owner.encode(None)))

    def profile(self, text: str) -> tuple[dict[str, Any], np.ndarray]:
        if self.owner is None or self.contexts is None:
            return super().profile(text)
        pooled = Context(self.contexts.unknown, rows=0) if text == str(UNKNOWN) else None
        if (entry := self.contexts.by_text.get(text, pooled)) is None:
            raise Refusal(f"There is no context named {show(text)}.", 404)
        try:
            vector = self.owner.profile(entry.name)
        except ValueError as error:
            raise Refusal(str(error)) from None
        return entry.describe() | {"version": self.owner.version}, vector

    def pack_data(self, inputs: Arrays) -> Any:
        """The inputs other than the ids, in the form that `owner.adapt` takes."""
        return tree.pack_sequence_as(self._data_structure, [inputs[k] for k in self.data_inputs])


def _input_structure(model: keras.Model) -> Any:
    """The symbolic inputs, nested as `model` takes them."""
    if isinstance(model, keras_sbn.AdaMatch):  # It takes the target domain's rows, without ids.
        inputs = model.classifier.inputs
        return next((x for x in inputs if not may_hold_ids(x)), inputs[0])
    if isinstance(model, WithContext):  # What `convert` makes of a subclassed model.
        return inline(model).inputs
    if not getattr(model, "inputs", None):
        raise ValueError(
            "it must be a ContextModel, an AdaMatch, or a Functional or built Sequential model, "
            "with known inputs."
        )
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input
