"""Turns a user's network into one with named contexts, a pooled one and spare slots."""

from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.contexts.id_input import SBN, build_contexts, context_layers
from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.contexts.resizing import resize
from keras_sbn.contexts.table import Table, table_of
from keras_sbn.graph.copying import copy_model
from keras_sbn.runtime.host import assign, to_host
from keras_sbn.surgery.convert import convert

_LEAST_SPARE = 8


def take_over(network: Any, contexts: Any, layer_args: dict[str, Any]) -> Knowledge:
    """A copy of `network` in which the names have ids from 0, and the pooled context the next."""
    names = _check_contexts(contexts)
    if not isinstance(network, keras.Model):
        raise TypeError(f"`network` must be a Keras model. Received: network={network!r:.80}")
    if table_of(network) is not None:
        raise TypeError("`network` is a ContextModel already. `adapt` adds contexts to it.")
    pooled, spare = len(names), max(_LEAST_SPARE, len(names) // 2)
    has_sbn = bool(context_layers(network))
    if has_sbn and layer_args:
        raise ValueError(
            f"`network` already has SBN layers, which keep their settings, so {sorted(layer_args)} "
            "cannot be given."
        )
    copy = copy_model(network) if has_sbn else convert(network, max(pooled, 1), **layer_args)
    found = build_contexts(copy)
    if has_sbn and found.size != pooled:
        raise ValueError(
            f"`contexts` must name each of the network's {found.size} contexts, in the order of "
            f"their ids. Received: {pooled} names"
        )
    differ = [bool(np.ptp(to_host(x.moving_mean), axis=0).any()) for x in found.layers]
    resize(found.layers, [*range(pooled), *[None] * (1 + spare)])
    knowledge = Knowledge(Table(copy, found, [*names, *[None] * (1 + spare)], pooled))
    if any(differ):
        knowledge.by_context[:] = [layer.trainable for layer in found.layers]
        knowledge.by_context &= differ
        knowledge.table.rows[:] = np.max(
            [to_host(layer.samples_seen) for layer in found.layers], axis=0
        )
    for layer in found.layers:
        _pool(layer, pooled)
    return knowledge


def _check_contexts(contexts: Any) -> list[Name]:
    names, index = read_names(contexts, argument="contexts")
    if not index.ndim:
        raise TypeError(
            "`contexts` must be a list of names, such as `np.unique(subject)`. "
            f"Received: contexts={contexts!r}"
        )
    if len(names) < len(index):
        raise ValueError(
            "`contexts` must hold each name once; `np.unique` gives that. Received: "
            f"{names[np.bincount(index).argmax()]!r} is repeated"
        )
    return check_named(names, "contexts")


def _pool(layer: SBN, pooled: int) -> None:
    """Gives the pooled context, and each unseen one, the statistics of all rows together."""
    mean, variance, seen = (
        to_host(weight).astype("float64")
        for weight in (layer.moving_mean, layer.moving_variance, layer.samples_seen)
    )
    shares = seen / seen.sum() if seen.any() else np.full(len(seen), 1 / len(seen))
    centre = shares @ mean
    spread = shares @ (variance + (mean - centre) ** 2)
    mean[seen == 0], variance[seen == 0] = centre, spread
    seen[: pooled + 1] = seen[: pooled + 1].clip(min=1)
    for weight, value in zip(
        (layer.moving_mean, layer.moving_variance, layer.samples_seen),
        (mean, variance, seen),
        strict=True,
    ):
        assign(weight, value)
