"""Turns a user's network into one with named contexts, a pooled one and spare slots."""

from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.extending import NoHeadError, extend, last_dense
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.arguments import is_integer
from keras_sbn.contexts.id_input import SBN, build_contexts, context_layers
from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.contexts.resizing import resize
from keras_sbn.contexts.table import Table, table_of
from keras_sbn.graph.copying import copy_model
from keras_sbn.graph.finding import find_layers
from keras_sbn.runtime.host import assign, to_host
from keras_sbn.surgery.convert import convert

_LEAST_SPARE = 8
_OF_INPUT_NORMS = {"momentum", "epsilon", "min_samples"}


def take_over(
    network: Any,
    contexts: Any,
    per_context_head: bool | None,
    input_axis: int | None,
    layer_args: dict[str, Any],
) -> Knowledge:
    """A copy of `network` in which the names have ids from 0, and the pooled context the next."""
    names = _check_contexts(contexts)
    if not isinstance(network, keras.Model):
        raise TypeError(f"`network` must be a Keras model. Received: network={network!r:.80}")
    if table_of(network) is not None:
        raise TypeError("`network` is a ContextModel already. `adapt` adds contexts to it.")
    if per_context_head not in (None, True, False):
        raise ValueError(
            "`per_context_head` must be None, True or False. "
            f"Received: per_context_head={per_context_head!r}"
        )
    if input_axis is not None and not is_integer(input_axis):
        raise ValueError(f"`input_axis` must be an integer. Received: input_axis={input_axis!r}")
    pooled, spare = len(names), max(_LEAST_SPARE, len(names) // 2)
    norm_args = {key: layer_args[key] for key in _OF_INPUT_NORMS & layer_args.keys()}
    if context_layers(network):
        copy = _copy(network, pooled, layer_args)
    elif find_layers(network, keras.layers.BatchNormalization) or (
        layer_args.keys() - (set() if input_axis is None else _OF_INPUT_NORMS)
    ):
        copy = convert(network, max(pooled, 1), **layer_args)
    else:
        copy = network
    dense = _dense_for_head(copy, per_context_head, copy is network and input_axis is None)
    if dense is not None or input_axis is not None:
        copy = extend(copy, max(pooled, 1), dense, input_axis, norm_args)
    found = build_contexts(copy)
    differ = [bool(np.ptp(to_host(x.moving_mean), axis=0).any()) for x in found.layers]
    resize(found.readers, [*range(pooled), *[None] * (1 + spare)])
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


def _copy(network: keras.Model, size: int, layer_args: dict[str, Any]) -> keras.Model:
    if layer_args:
        raise ValueError(
            f"`network` already has SBN layers, which keep their settings, so {sorted(layer_args)} "
            "cannot be given."
        )
    copy = copy_model(network)
    if (found := build_contexts(copy).size) != size:
        raise ValueError(
            f"`contexts` must name each of the network's {found} contexts, in the order of their "
            f"ids. Received: {size} names"
        )
    return copy


def _dense_for_head(
    network: keras.Model, wanted: bool | None, is_all_there_is: bool
) -> keras.layers.Dense | None:
    reason = "`per_context_head` is False"
    try:
        if wanted is None or wanted:
            return last_dense(network)
    except NoHeadError as error:
        reason = str(error)
    if wanted:
        raise ValueError(f"`per_context_head` cannot be True for this network, because {reason}.")
    if is_all_there_is:
        raise ValueError(
            "`network` has nothing to adapt. It has no BatchNormalization, and no classifier for "
            f"each context, because {reason}. `input_axis` normalizes its inputs per context."
        )
    return None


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
