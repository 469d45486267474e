"""Trial runs on made-up rows, for what only a layer's `call` knows."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import KerasTensor, tree
from keras.layers import Layer

from keras_sbn.graph.copying import Copier
from keras_sbn.graph.finding import describe, is_stock, may_grow, sublayers, uncompiled_methods
from keras_sbn.graph.inputs import input_specs, made_up, same_values
from keras_sbn.graph.steps import is_graph
from keras_sbn.runtime import internals
from keras_sbn.runtime.interception import around, intercept

_ROWS = 2
_FREE_SIZE = 32  # Even, so it is never taken for the batch size.


def check_copy(
    holder: Layer, copy: Layer, replaced: Mapping[Layer, Layer], args: Any, kwargs: Any
) -> None:
    """Raises unless `copy` gives the outputs of `holder` when each new layer answers as the old.

    That finds a `call` that reads the weights or tests the class of a replaced layer. `args` and
    `kwargs` are symbolic. A holder that does not run on made-up values is not checked.
    """
    if any(map(may_grow, [holder, *sublayers(holder)])):
        return  # Running it would build the original.
    olds = {new: old for old, new in replaced.items()}
    takes_pairs: dict[Layer, bool] = {}

    def as_old(layer: Layer, inputs: Any) -> Any:
        # Of an old layer and its replacement, one may take `[x, extra]` and the other `x` alone.
        old, x = olds.get(layer, layer), tree.flatten(inputs)[0]
        is_pair = takes_pairs.setdefault(old, tree.is_nested(inputs))
        return type(old).call(old, [x, None] if is_pair else x)

    def run(layer: Layer) -> Any:
        positional, named = made_up((args, {**kwargs, "training": False}), _ROWS)
        with contextlib.ExitStack() as stack:
            for part in [layer, *sublayers(layer)]:
                for name, method in uncompiled_methods(part).items():
                    stack.enter_context(internals.patched(part, name, method))
            with intercept([*replaced, *olds], as_old), keras.SymbolicScope():
                return layer(*positional, **named)

    try:
        expected = run(holder)
    except Exception:
        return
    problem = (
        f"Layer {describe(holder)} behaves differently once "
        f"{', '.join(map(describe, replaced))} inside it is replaced. Its `call` must only call "
        "that layer, and not read its weights or test its class."
    )
    try:
        found = run(copy)
    except Exception as error:
        raise ValueError(problem) from error
    # One that draws random numbers of its own does not even agree with itself.
    if not same_values(found, expected) and same_values(run(holder), expected):
        raise ValueError(problem)


def without_batch_axis(model: keras.Model, layers: Sequence[Layer]) -> list[Layer]:
    """Those of `layers` whose input's first axis is not the batch axis of `model`.

    The model is traced for a batch size that no other axis of its inputs has. One that cannot be
    traced for that size is not checked.
    """
    if _has_only_stock_layers(model) or not model.built:
        return []
    moved: dict[Layer, bool] = {}

    def note(layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tree.flatten([args, kwargs.get("inputs")])[0].shape[0] not in (rows, None):
            moved[watched[layer]] = True
        return call(*args, **kwargs)

    def with_sizes(x: KerasTensor) -> KerasTensor:
        return KerasTensor((rows, *(size or _FREE_SIZE for size in x.shape[1:])), x.dtype)

    # Tracing would build in the original what only a call reaches.
    is_built = all(layer.built for layer in sublayers(model))
    copy = (lambda layer: layer) if is_built else Copier(model)
    traced, watched = copy(model), {copy(layer): layer for layer in layers}
    with contextlib.suppress(Exception), around(list(watched), note):
        inputs = input_specs(model)
        sizes = {size for x in tree.flatten(inputs) for size in x.shape}
        rows = next(size for size in itertools.count(11, 2) if size not in sizes)
        _Traced(traced).compute_output_spec(tree.map_structure(with_sizes, inputs))
    return list(moved)


class _Traced(keras.Operation):
    """Has no rule for its shapes, so Keras traces the real `call` of `model`, without values."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="traced")
        self.call = model


def _has_only_stock_layers(model: Layer) -> bool:
    """Keras's layers keep the batch axis first. Its operations, and users' code, need not."""
    if is_graph(model):
        operations = model.layers if isinstance(model, keras.Sequential) else model.operations
        return all(isinstance(x, Layer) and _has_only_stock_layers(x) for x in operations)
    parts = [model, *sublayers(model)]
    return all(is_stock(type(x)) and not isinstance(x, keras.layers.Lambda) for x in parts)
