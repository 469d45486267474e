"""A new optimizer with the settings of another, and a copy of a model compiled with it."""

import collections
import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import keras

from keras_sbn.optimizers.wrapper import OptimizerWrapper
from keras_sbn.runtime import internals


def compile_like(model: keras.Model, copy: keras.Model) -> None:
    """Gives `copy` the loss and the metrics of `model`, and a fresh optimizer like its own."""
    originals = _weights_by_name(model)
    pairs = [(originals[key], w) for key, w in _weights_by_name(copy).items() if key in originals]
    optimizer = None if model.optimizer is None else copy_optimizer(model.optimizer, pairs)
    # A subclass's own `compile` has other arguments, and the copy has what that has stored.
    keras.Model.compile(copy, **internals.compile_arguments(model) | {"optimizer": optimizer})


def copy_optimizer(old: Any, pairs: Iterable[tuple[keras.Variable, keras.Variable]]) -> Any:
    """An unbuilt copy of `old`. Each pair is one of its weights, and that weight's successor."""
    if (choose := internals.optimizer_chooser(old)) is not None:
        pairs = list(pairs)
        copy_once = functools.cache(lambda inner: copy_optimizer(inner, pairs))
        chosen = {id(after): copy_once(choose(before)) for before, after in pairs}
        return type(old)(lambda weight: chosen[id(weight)], old.loss_scale_factor, old.name)
    if hasattr(old, "inner_optimizer"):
        inner = copy_optimizer(old.inner_optimizer, pairs)
        with internals.patched(old.inner_optimizer, "get_config", dict):
            config = old.get_config() | {"inner_optimizer": inner}
        return (
            type(old).from_config(config)
            if isinstance(old, OptimizerWrapper)
            else type(old)(**config)
        )
    # A schedule is passed on as it is, since it may have no config.
    schedule = internals.schedule_of(old)
    with internals.patched(schedule, "get_config", dict) if schedule else contextlib.nullcontext():
        config = old.get_config()
    new = type(old).from_config(config | {"learning_rate": schedule or config["learning_rate"]})
    if exempt := [after for before, after in pairs if internals.is_exempt_from_decay(old, before)]:
        new.exclude_from_weight_decay(exempt)
    return new


def _weights_by_name(model: keras.Model) -> dict[tuple[Any, ...], keras.Variable]:
    """A copy keeps the names of a weight and its layer, but not the path that leads to them."""
    times: collections.Counter[tuple[str, ...]] = collections.Counter()
    found = {}
    for weight in model.trainable_weights:
        name = tuple(weight.path.split("/")[-2:])
        found[name, times[name]] = weight  # Nested models may each have a layer of one name.
        times[name] += 1
    return found
