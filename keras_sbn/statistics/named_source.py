"""Rows with names, as batches for the network of a `ContextModel`."""

from dataclasses import replace
from typing import Any

import numpy as np
from keras import tree

from keras_sbn.contexts.id_input import Contexts, find_contexts
from keras_sbn.contexts.names import NamedContexts
from keras_sbn.graph.steps import match
from keras_sbn.layers.sbn.context import UNKNOWN
from keras_sbn.runtime import streaming
from keras_sbn.runtime.host import count_rows, take_rows
from keras_sbn.statistics.source import Source, feed, without_targets


def by_name(model: NamedContexts, source: Source, context: Any) -> Source:
    """Feeds the network each row under its own id, and once more under the pooled one."""
    contexts, pooled = find_contexts(model.network), int(model.encode(None))
    allowed = [pooled, UNKNOWN, *model.encode(model.contexts).tolist()]
    single, pools = None, True
    if context is None:
        data = streaming.without_targets(source.data, model.network)
    else:
        data, encoded = without_targets(source.data, contexts), model.encode(context)
        distinct = np.unique(encoded)
        # One context's rows are no sample of all the contexts.
        pools = len(distinct) > 1 or pooled in distinct or len(model.contexts) == 1
        if np.ndim(encoded) == 0:
            single = encoded
        elif streaming.is_data_set(data):
            raise ValueError(
                "With a name per row in `context`, `data` must be arrays. A data set takes one "
                f"name, or yields `[x, model.encode(names)]`. Received: a {type(data).__name__}"
            )
        else:
            count_rows([data, encoded], "data` and `context")
            data = [data, encoded]

    def complete(batch: Any) -> list[Any]:
        if single is None:
            x, ids = _split(batch, contexts)
        else:
            x, ids = batch, np.full(count_rows(batch, "data"), single)
        if odd := [k for k in set(ids.tolist()) if k not in allowed]:
            raise ValueError(
                "The ids in `data` must come from `model.encode(names)`; names go in `context`. "
                f"Received: {odd[0]!r}"
            )
        named = np.flatnonzero((ids != pooled) & (ids != UNKNOWN))
        parts = [(take_rows(x, named), ids[named])] if named.size else []
        parts += [(x, np.full(len(ids), pooled))] if pools else []
        return [feed(model.network, contexts, x, ids.astype("int32"), "data") for x, ids in parts]

    return replace(source, data=data, complete=complete)


def _split(batch: Any, contexts: Contexts) -> tuple[Any, np.ndarray]:
    """The `x` and the ids of `[x, ids]`, `[a, b, ids]` or a dict with a key for the ids."""
    x, ids = batch, None
    if isinstance(batch, dict):
        pairs = zip(tree.flatten(contexts.inputs), match(contexts.inputs, batch), strict=True)
        ids = next(value for symbol, value in pairs if symbol is contexts.ids)
    elif isinstance(batch, list | tuple) and len(batch) > 1:
        x, ids = batch[0] if len(batch) == 2 else batch[:-1], batch[-1]
    if not isinstance(ids, np.ndarray) or ids.size != len(ids):
        raise ValueError(
            "For a `ContextModel`, give the rows' names as `context`, or let `data` hold "
            "`[x, ids]`, with ids from `model.encode(names)`."
        )
    return x, ids.ravel()
