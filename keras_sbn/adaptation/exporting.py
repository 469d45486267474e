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

from keras_sbn.adaptation.profile import PROFILE_NAME, ProfileNetwork
from keras_sbn.contexts.states import lineage_of, version_of
from keras_sbn.contexts.table import Table
from keras_sbn.extras import import_extra


def export(
    table: Table, path: str | os.PathLike, format: str, profile_input: bool, **options: Any
) -> None:
    network = ProfileNetwork(table) if profile_input else table.network
    if profile_input and options.get("input_signature") is None:
        options["input_signature"] = network.input_signature()
    network.export(path, format, **options)
    if format != "onnx":
        return
    onnx = import_extra("onnx", "onnx")
    graph = onnx.load(os.fspath(path), load_external_data=False)
    if profile_input:
        _name_version_check(graph.graph)
        facts = {"version": version_of(table), "lineage": lineage_of(table), "size": network.size}
    else:
        facts = _contexts(table, [x.name for x in graph.graph.input])
    key = "keras_sbn.profile" if profile_input else "keras_sbn.contexts"
    graph.metadata_props.add(key=key, value=json.dumps(facts))
    onnx.save(graph, os.fspath(path))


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
    place = [x is ids for x in keras.tree.flatten(table.contexts.inputs)].index(True)
    return {
        "format": 1,
        "names": table.names,
        "rows": table.rows.tolist(),
        "pooled": table.pooled,
        "stale": table.stale_names,
        "input": ids.name if ids.name in inputs else inputs[place],
    }
