"""A context as one vector, and the network that takes such a vector in the place of ids.

A profile is, end to end and as float32: the 8 bytes of the model's version; each SBN layer's
scales, and then its shifts; and the head's trust, kernel (row by row) and bias, if there is one.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_sbn.contexts.id_input import SBN, find_contexts
from keras_sbn.contexts.resizing import resize
from keras_sbn.contexts.states import as_array, version_of
from keras_sbn.contexts.table import Table
from keras_sbn.graph.copying import copy_model
from keras_sbn.layers.context_head import ContextHead
from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.axes import spread
from keras_sbn.runtime.host import to_host
from keras_sbn.runtime.interception import around, watch

PROFILE_NAME = "profile"


def profile_of(table: Table, k: int) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in _parts(table, k)], dtype="float32")


def _parts(table: Table, k: int) -> list[np.ndarray]:
    state, parts = table.read(k), [as_array(version_of(table))]
    for i, layer in enumerate(table.contexts.layers):
        gamma, beta = (
            state.get(f"{i}/{name}", neutral if shared is None else to_host(shared))
            for name, shared, neutral in [("gamma", layer.gamma, 1), ("beta", layer.beta, 0)]
        )
        prior = state[f"{i}/priors"] if layer.prior_scaling else 1
        variance = state[f"{i}/moving_variance"].astype("float64")
        scale = gamma / np.sqrt((variance + layer.epsilon) * prior)
        parts += [scale, beta - state[f"{i}/moving_mean"] * scale]
    if table.head is not None:
        parts += [state["head/trust"][None], state["head/kernel"], state["head/bias"]]
    return parts


class ProfileNetwork(keras.Model):
    """The network of `table`, for export. It takes a profile, last or by name, and no ids."""

    def __init__(self, table: Table) -> None:
        super().__init__(name=table.network.name, autocast=False)
        self.network = copy_model(table.network)
        self._table = Table(self.network, find_contexts(self.network), [None], 0)
        # The contexts' rows are never read, but an exporter may write them all the same.
        resize(self._table.layers.values(), [table.pooled])
        parts = _parts(table, table.pooled)
        self._version = parts[0].astype("float32")
        self._shapes = [part.shape for part in parts]
        self.built = True

    @property
    def size(self) -> int:
        """The length of a profile."""
        return sum(map(math.prod, self._shapes))

    def call(self, inputs: Any) -> Any:
        contexts = self._table.contexts
        if isinstance(inputs, dict):
            x, profile = inputs, inputs[PROFILE_NAME]
        else:
            *x, profile = inputs
        ends = np.cumsum(list(map(math.prod, self._shapes)))[:-1].tolist()
        version, *parts = map(ops.reshape, ops.split(profile, ends), self._shapes)
        lines = {id(x): parts[2 * i : 2 * i + 2] for i, x in enumerate(contexts.layers)}

        def normalize(layer: SBN, x: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor | None:
            if id(layer) not in lines:  # Its contexts come from elsewhere.
                return None
            scale, shift = (
                spread(ops.cast(line[None], x.dtype), x, layer.axis) for line in lines[id(layer)]
            )
            return x * scale + shift

        def classify(head: ContextHead, _: Any, inputs: Any, **kwargs: Any) -> Tensor:
            rows = [ops.cast(part, head.kernel.dtype) for part in parts[-3:]]
            return head.activation(head.blend(*inputs[:2], *rows))

        rows = next(part for part in tree.flatten(x) if part is not profile)
        ids = ops.zeros(ops.shape(rows)[:1], contexts.ids.dtype)
        with watch(normalize), around(contexts.readers[len(contexts.layers) :], classify):
            outputs = self.network(contexts.feed(x, ids), training=False)
        alarm = _check_version(version, self._version)
        return tree.map_structure(
            lambda y: y + ops.cast(alarm, y.dtype) if "float" in ops.dtype(y) else y, outputs
        )


def _check_version(given: Tensor, version: np.ndarray) -> Tensor:
    """0 if the two agree. Otherwise a runtime raises on the look-up, or else gives NaN."""
    # Keras traces a torch model on ones, which must pass too.
    distances = [ops.sum(ops.abs(ops.subtract(given, x))) for x in (version, 1.0)]
    is_foreign = ops.reshape(ops.minimum(ops.minimum(*distances), 1.0), (1,))
    zero = backend.gather(ops.zeros((1,), "float32"), ops.cast(is_foreign, "int32"))
    return zero + ops.sqrt(-is_foreign)
