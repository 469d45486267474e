"""Reads what users pass as `x`: arrays, tables and data sets, with or without ids."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_sbn.contexts.id_input import Contexts
from keras_sbn.graph.steps import is_graph
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import count_rows, map_arrays, take_rows, to_host
from keras_sbn.runtime.streaming import is_data_set
from keras_sbn.statistics.source import check_shapes

# Arrays are read this many rows at a time, so a memory-mapped file need not fit in memory.
_READ_ROWS = 1024


class Inputs:
    """Inside this package, `x` is a flat list of the network's inputs other than the ids."""

    def __init__(self, network: keras.Model, contexts: Contexts) -> None:
        self._specs = contexts.data_inputs
        self._count = len(tree.flatten(self._specs))
        self._id_key = contexts.ids.name
        if isinstance(contexts.inputs, dict):
            self._id_key = next(iter(contexts.inputs.keys() - self._specs.keys()), self._id_key)
        # A subclassed network knows only the shapes of its first batch, which others need not have.
        self._is_graph = is_graph(network)
        layers = [x for x in network.layers if isinstance(x, keras.layers.InputLayer)]
        self._optional = {layer.name for layer in layers if layer.get_config().get("optional")}

    def has_ids(self, x: Any) -> bool:
        """Whether `x` is a data set, or arrays `[x, ids]`."""
        if isinstance(x, dict):
            return self._id_key in x
        if isinstance(x, list | tuple):
            return len(tree.flatten(x)) == self._count + 1 and all(map(_is_array, tree.flatten(x)))
        return is_data_set(x)

    def split(self, inputs: Any) -> tuple[Any, Any]:
        """The `x` and the ids of `[x, ids]`, `[a, b, ids]` or a dict with a key for the ids."""
        if isinstance(inputs, dict) and self._id_key in inputs:
            return {k: x for k, x in inputs.items() if k != self._id_key}, inputs[self._id_key]
        if isinstance(inputs, list | tuple) and len(inputs) > 1:
            x = inputs[0] if len(inputs) == 2 else list(inputs[:-1])
            if isinstance(x, dict) or len(tree.flatten(x)) == self._count:
                return x, inputs[-1]
        raise ValueError(
            "Called directly, or given a data set, a ContextModel takes `[x, ids]`, with ids from "
            f"`model.encode(names)`, or a dict with the key '{self._id_key}' for them. Received: "
            f"shapes {tree.map_structure(lambda x: str(getattr(x, 'shape', x))[:40], inputs)}"
        )

    def check(self, x: Any, argument: str = "x") -> list[Any]:
        """Arrays as a flat list, still in their own types. Raises unless the network takes them."""
        if isinstance(self._specs, dict) and hasattr(x, "columns"):
            x = {key: x[key] for key in self._specs if key in x}
        if is_data_set(x):
            raise ValueError(
                f"A data set as `{argument}` carries its own ids, as batches `([x, ids], y)`, so "
                f"names cannot be given with it. Received: a {type(x).__name__}"
            )
        if x is None or not all(map(_is_array, tree.flatten(x))):
            raise TypeError(
                f"`{argument}` must be an array, a table, or a list or dict of arrays. "
                f"Received: {argument}={x!r:.80}"
            )
        flat = check_shapes(self._specs, x, argument, self._optional, not self._is_graph)
        if not count_rows(flat, argument):
            raise ValueError(f"`{argument}` must hold at least one row. Received: none")
        return flat

    def on_host(self, x: Any, argument: str = "x") -> list[Any]:
        """As `check`, as NumPy arrays."""
        flat = map_arrays(to_host, self.check(x, argument))
        for spec, values in zip(tree.flatten(self._specs), flat, strict=True):
            if values is not None and values.dtype.kind in "OSU" and spec.dtype != "string":
                odd = next((v for v in values.flat if not isinstance(v, int | float)), None)
                raise ValueError(f"`{argument}` must hold numbers. Received: the value {odd!r:.80}")
        return flat

    def parts(self, x: Any) -> Iterator[list[Any]]:
        """Arrays, or a data set without ids, a batch at a time."""
        if is_data_set(x):
            yield from map(self.on_host, streaming.batches(x, argument="x"))
            return
        flat = self.check(x)
        for start in range(0, count_rows(flat, "x"), _READ_ROWS):
            yield self.on_host(take_rows(flat, slice(start, start + _READ_ROWS)))


def finite_rows(x: list[Any]) -> np.ndarray:
    """Which rows hold no NaN, no inf, and nothing that the network's floats would turn into inf."""
    finite = np.ones(count_rows(x, "x"), bool)
    largest = np.finfo("float64" if keras.config.floatx() == "float64" else "float32").max
    for values in x:
        if values is not None and values.dtype.kind == "f":
            finite &= (abs(values) <= largest).reshape(len(values), -1).all(axis=1)
    return finite


def _is_array(x: Any) -> bool:
    return x is None or bool(getattr(x, "shape", ()))
