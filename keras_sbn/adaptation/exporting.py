"""Exports a `ContextModel`'s network, and tells an ONNX file about its contexts.

An ONNX file has JSON under one of two metadata keys:

    keras_sbn.contexts   "format" (1), "names" and "rows" by id, the "pooled" id, the "stale" names,
                         and the name of the "input" that takes the ids
    keras_sbn.profile    the model's "version" and "lineage", and the "size" of a profile
"""

import json
import os
from typing import Any

import keras
from keras import tree

from keras_sbn.adaptation.profile import PROFILE_NAME, ProfileNetwork
from keras_sbn.contexts.states import lineage_of, version_of
from keras_sbn.contexts.table import Table
from keras_sbn.extras import import_extra
from keras_sbn.graph.steps import is_graph


def export(
    table: Table, path: str | os.PathLike, format: str, profile_input: bool, **options: Any
) -> None:
    network = ProfileNetwork(table) if profile_input else table.network
    # Keras's own signature would take a profile's axis for a batch, and needs an earlier call.
    if options.get("input_signature") is None and profile_input:
        specs = _specs(table.contexts.data_inputs)
        profile = keras.InputSpec(shape=(network.size,), dtype="float32", name=PROFILE_NAME)
        is_dict = isinstance(specs, dict)
        specs = {**specs, PROFILE_NAME: profile} if is_dict else [*tree.flatten(specs), profile]
        options["input_signature"] = [specs]
    elif options.get("input_signature") is None and is_graph(network):
        options["input_signature"] = [_specs(network.input)]
    network.export(path, format, **options)
    if format != "onnx":
        return
    onnx = import_extra("onnx", "onnx")
    graph = onnx.load(os.fspath(path), load_external_data=False)
    if any(map(_is_invalid_pooling, graph.graph.node)):
        os.remove(path)
        raise ValueError(
            "jax2onnx turns Keras's max pooling into a node that onnxruntime refuses. Save the "
            "model, and export it on TensorFlow or torch."
        )
    if profile_input:
        _name_version_check(graph.graph)
        facts = {"version": version_of(table), "lineage": lineage_of(table), "size": network.size}
    else:
        facts = _contexts(table, [x.name for x in graph.graph.input])
    key = "keras_sbn.profile" if profile_input else "keras_sbn.contexts"
    graph.metadata_props.add(key=key, value=json.dumps(facts))
    onnx.save(graph, os.fspath(path))


def _specs(inputs: Any) -> Any:
    return tree.map_structure(
        lambda x: keras.InputSpec(shape=(None, *x.shape[1:]), dtype=x.dtype, name=x.name), inputs
    )


def _is_invalid_pooling(node: Any) -> bool:
    """Whether its window also spans the rows and the channels of images, which ONNX's may not."""
    return node.op_type == "MaxPool" and any(
        x.name == "kernel_shape" and len(x.ints) > 3 for x in node.attribute
    )


def _name_version_check(graph: Any) -> None:
    """onnxruntime's error gives only the name of the node that fails, so that must tell why."""
    of_profile, of_rows = {PROFILE_NAME}, {x.name for x in graph.input} - {PROFILE_NAME}
    for node in graph.node:
        for tensors in (of_profile, of_rows):
            tensors.update([] if tensors.isdisjoint(node.input) else node.output)
        if node.op_type == "Gather" and node.input[1] in of_profile - of_rows:
            node.name = "the profile is of another version or lineage than this model"


def _contexts(table: Table, inputs: list[str]) -> dict[str, Any]:
    ids = table.contexts.ids
    place = [x is ids for x in tree.flatten(table.contexts.inputs)].index(True)
    return {
        "format": 1,
        "names": table.names,
        "rows": table.rows.tolist(),
        "pooled": table.pooled,
        "stale": table.stale_names,
        "input": ids.name if ids.name in inputs else inputs[place],
    }
