"""What a file holds of a `ContextModel` beside its network. No row of data is ever among it.

Format 1 keeps these arrays as the model's own entry in the weights file, so that they travel with
`save` and `save_weights` alike. `tests/saved/context_model_1.keras` pins it.

    header        UTF-8 JSON as bytes: "format", "names" and "rows" by id, "pooled", "by_context"
                  by layer, and "from_logits", which is null if there is no reference
    shares, mean, variance, scatter, usual_variance, contrasts
                  the fields of the `Reference`, if there is one

An ONNX export has the first four keys of the header, and the name of its id "input", as JSON under
the metadata key "keras_sbn.contexts".
"""

import json
import os
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.reference import Reference
from keras_sbn.contexts.table import Table
from keras_sbn.extras import import_extra

FORMAT = 1
_ARRAYS = ("shares", "mean", "variance", "scatter", "usual_variance", "contrasts")


def save(knowledge: Knowledge, store: Any) -> None:
    reference = knowledge.reference
    header = _describe(knowledge.table) | {
        "by_context": knowledge.by_context.tolist(),
        "from_logits": None if reference is None else reference.from_logits,
    }
    store["header"] = np.frombuffer(json.dumps(header).encode(), "uint8")
    for key in _ARRAYS * (reference is not None):
        store[key] = getattr(reference, key)


def load(knowledge: Knowledge, model: keras.Model, store: Any) -> None:
    """Keras calls this before it loads the layers, so their tables get the file's size in time."""
    if "header" not in store.keys():  # noqa: SIM118 (Keras's store is no mapping)
        raise ValueError(
            "The file is not a ContextModel's. A plain model's goes to `model.network`."
        )
    header = json.loads(np.asarray(store["header"]).tobytes())
    if header["format"] != FORMAT:
        raise ValueError(
            f"The file holds a ContextModel of format {header['format']}, and this version of "
            f"keras_sbn reads format {FORMAT}."
        )
    reference = None
    if header["from_logits"] is not None:
        arrays = {key: np.array(store[key]) for key in _ARRAYS}
        reference = Reference(**arrays, from_logits=header["from_logits"])
    fits = reference is None or reference.mean.shape[1] == len(knowledge.passes.epsilon)
    if not fits or len(header["by_context"]) != len(knowledge.table.contexts.layers):
        raise ValueError("The file holds a ContextModel with other normalization layers.")
    with knowledge.table.resized(model, len(header["names"])):
        knowledge.reference, knowledge.by_context = reference, np.array(header["by_context"])
    knowledge.table.rename(header["names"], header["pooled"])
    knowledge.table.rows = np.array(header["rows"])


def add_onnx_names(table: Table, path: str | os.PathLike) -> None:
    onnx = import_extra("onnx", "onnx")
    graph = onnx.load(os.fspath(path), load_external_data=False)
    contexts = table.contexts
    place = [x is contexts.ids for x in keras.tree.flatten(contexts.inputs)].index(True)
    inputs = [x.name for x in graph.graph.input]
    name = contexts.ids.name if contexts.ids.name in inputs else inputs[place]
    text = json.dumps(_describe(table) | {"input": name})
    graph.metadata_props.add(key="keras_sbn.contexts", value=text)
    onnx.save(graph, os.fspath(path))


def _describe(table: Table) -> dict[str, Any]:
    return dict(format=FORMAT, names=table.names, rows=table.rows.tolist(), pooled=table.pooled)
