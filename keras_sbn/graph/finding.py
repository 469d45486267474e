"""Finds the layers to operate on."""

import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras.layers import Layer

from keras_sbn.graph.steps import is_graph
from keras_sbn.runtime import internals

_TRAINING_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")

Kinds = type[Layer] | tuple[type[Layer], ...]


def find_layers(model: keras.Model, kinds: Kinds) -> list[Any]:
    """Every layer of these kinds in `model`, at any depth, each once."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"Argument `model` must be a Keras model. Received: model={model!r}")
    if type(model).call is keras.Sequential.call and not model.built:
        raise ValueError(
            f"Argument `model` must be built, but {describe(model)} is not. "
            "Start it with a `keras.Input`, or call `model.build(input_shape)`."
        )
    holders = graph_layers(model) if is_graph(model) else [model]
    found = {id(x): x for holder in holders for x in [holder, *sublayers(holder)]}
    return [layer for layer in found.values() if isinstance(layer, kinds) and layer is not model]


def graph_layers(model: keras.Model) -> Iterator[Layer]:
    """The layers of `model`, with those of each nested graph in its place."""
    for layer in model.layers:
        if is_graph(layer):
            yield from graph_layers(layer)
        else:
            yield layer


def sublayers(layer: Layer) -> list[Layer]:
    """The layers that `layer` holds, at any depth, each before its own."""
    found = {id(layer): layer}

    # Keras has no public list of a layer's sublayers, so look through its attributes.
    def visit(value: Any) -> None:
        if isinstance(value, Layer):
            if id(value) not in found:
                found[id(value)] = value
                visit(vars(value))
        elif isinstance(value, Mapping | list | tuple | set):
            for item in value.values() if isinstance(value, Mapping) else value:
                visit(item)

    visit(vars(layer))
    return list(found.values())[1:]


def describe(layer: Any) -> str:
    return f"'{layer.name}' ({type(layer).__name__})"


def check_not_overridden(layer: Layer, base: type[Layer], advice: str = "") -> None:
    """Refuses a subclass whose own computation would be lost with the layer."""
    if type(layer).call is not base.call:
        raise ValueError(
            f"Layer {describe(layer)} overrides `{base.__name__}.call`, and replacing it would "
            f"lose what it adds. {advice}".strip()
        )


def own_methods(instance: Any) -> dict[str, Any]:
    """What the classes of `instance` define, down to the first that is Keras's own."""
    classes = itertools.takewhile(lambda cls: not is_stock(cls), type(instance).__mro__)
    return {name: x for cls in reversed(list(classes)) for name, x in vars(cls).items()}


def training_methods(model: Layer) -> list[str]:
    """The steps of `fit` and `evaluate` that `model`, or the model that it wraps, overrides."""
    parts = [model, getattr(model, "layer", model)]
    return [name for name in _TRAINING_METHODS if any(name in own_methods(x) for x in parts)]


def refuse_to_lose(model: Layer, methods: list[str]) -> None:
    if methods:
        raise ValueError(
            f"Model {describe(model)} has its own `{'` and `'.join(methods)}`, which the new model "
            "cannot take over. Start from a plain `keras.Model` that holds only the network, and "
            "call the result from your own class."
        )


def uncompiled_methods(layer: Layer) -> dict[str, Any]:
    """The methods of `layer` that are decorated with a backend's compiler, without it."""
    functions = {name: internals.uncompiled(x) for name, x in own_methods(layer).items()}
    return {name: types.MethodType(x, layer) for name, x in functions.items() if x is not None}


def may_grow(layer: Layer) -> bool:
    """Whether `layer` has yet to run a `build`, which may make weights and layers."""
    return not layer.built and type(layer).build is not Layer.build


def is_stock(code: type | types.FunctionType) -> bool:
    return code.__module__.partition(".")[0] == "keras"
