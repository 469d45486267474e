"""Checks that a custom layer does with its new sublayers just what it did with the old."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
from keras.layers import Layer

from keras_sbn.graph.finding import describe, may_grow, sublayers, uncompiled_methods
from keras_sbn.graph.inputs import made_up, same_values
from keras_sbn.runtime import internals
from keras_sbn.runtime.interception import intercept

_ROWS = 2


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
        old, x = olds.get(layer, layer), keras.tree.flatten(inputs)[0]
        is_pair = takes_pairs.setdefault(old, keras.tree.is_nested(inputs))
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
