"""First values of the gains, with which a network keeps its variance after losing its BN.

Without BN, a residual block doubles the variance. Brock et al., 2021 (arXiv 2101.08692) compute

    x + alpha * f(x / beta)

where beta is the expected deviation of x, so that the variance grows by only alpha^2 per block.
A branch of ReLUs passes a factor on, so alpha / beta goes into the gain of its last convolution.
"""

import inspect
import math
from dataclasses import dataclass, replace

import keras
from keras import layers, tree

from keras_sbn.graph.copying import copy_model
from keras_sbn.graph.edited import Removed
from keras_sbn.graph.finding import describe, sublayers
from keras_sbn.graph.inputs import input_specs
from keras_sbn.graph.steps import Graph, Step, is_graph, substitute, trace
from keras_sbn.layers.weight_standardization import WeightStandardized

ALPHA = 0.2
# Blocks of two convolutions each could multiply the deviation by 4 before this many are passed.
_MOST_UNSEEN = 8
_LINEAR = (Removed, layers.Identity, layers.Dropout, layers.ZeroPadding1D, layers.ZeroPadding2D)


@dataclass(frozen=True)
class _Signal:
    """What is known of a tensor before training."""

    passed: frozenset[WeightStandardized] = frozenset()
    # The convolutions that it has passed last.
    last: frozenset[WeightStandardized] = frozenset()
    variance: float = 1.0
    # Whether it is the output of convolutions, with no activation since.
    is_linear: bool = False


def set_first_gains(model: keras.Model, new: list[WeightStandardized]) -> None:
    """Lowers the gains of those `new` layers of `model` that end a branch or follow no ReLU."""
    # Following a custom layer runs its `call`, which may leave symbolic tensors in it.
    twin = copy_model(model)
    walk = _Walk()
    walk.through(Step(twin, (), {}, []), [])
    for layer, copy in zip(sublayers(model), sublayers(twin), strict=True):
        if layer in new and layer.gain is not None:
            first = 1 / layer.gamma if copy in walk.after_linear else float(layer.gain.numpy()[0])
            first *= walk.factors.get(copy, 1.0)
            layer.gain_initializer = keras.initializers.Constant(first)
            layer.gain.assign(layer.gain_initializer(layer.gain.shape, layer.gain.dtype))


class _Walk:
    """Follows the signal from a model's inputs to its outputs."""

    def __init__(self) -> None:
        self.factors: dict[WeightStandardized, float] = {}
        self.after_linear: set[WeightStandardized] = set()

    def through(self, step: Step, inputs: list[_Signal]) -> _Signal:
        operation, signal = step.operation, _joined(inputs)
        if isinstance(operation, WeightStandardized):
            if signal.is_linear:
                self.after_linear.add(operation)
            own = frozenset([operation])
            is_linear = operation.activation is keras.activations.linear
            return _Signal(signal.passed | own, own, signal.variance, is_linear)
        if type(operation).__name__ == "Add" and len(inputs) > 1:  # The layer, or `+`.
            return self._add(inputs)
        may_add = isinstance(operation, layers.Layer) and (sublayers(operation) or inputs[1:])
        if may_add and (graph := _open(step)):
            starts = tree.flatten(graph.inputs)
            given = inputs if len(inputs) == len(starts) else [signal] * len(starts)
            signals = dict(zip(map(id, starts), given, strict=True))
            for inner in graph.steps:
                result = self.through(inner, [signals[id(x)] for x in inner.inputs])
                signals |= dict.fromkeys(map(id, inner.outputs), result)
            return _joined([signals[id(x)] for x in tree.flatten(graph.outputs)])
        return signal if isinstance(operation, _LINEAR) else replace(signal, is_linear=False)

    def _add(self, inputs: list[_Signal]) -> _Signal:
        """The input that has passed the fewest convolutions is the shortcut."""
        shortcut, *branches = sorted(inputs, key=lambda signal: len(signal.passed))
        variance = shortcut.variance
        for branch in branches:
            ends = branch.last - shortcut.passed
            variance += ALPHA**2 if ends else 0.0
            for layer in ends:
                self.factors.setdefault(layer, ALPHA / math.sqrt(branch.variance))
        return replace(_joined(inputs), last=shortcut.last, variance=variance)


def _joined(signals: list[_Signal]) -> _Signal:
    return _Signal(
        frozenset().union(*(signal.passed for signal in signals)),
        frozenset().union(*(signal.last for signal in signals)),
        max((signal.variance for signal in signals), default=1.0),
        bool(signals) and all(signal.is_linear for signal in signals),
    )


def _open(step: Step) -> Graph | None:
    """The steps inside a model or a custom layer, or None if they are few and cannot be seen."""
    layer = step.operation
    if is_graph(layer):
        return trace(layer)
    try:
        if step.args or step.kwargs:
            inputs = [
                keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in tree.flatten(layer.input)
            ]
            values = dict(zip(map(id, step.inputs), inputs, strict=True))
            args, kwargs = substitute((step.args, step.kwargs), values)
        else:
            inputs = input_specs(layer)
            args, kwargs = (inputs,), {}
        kwargs.pop("training", None)
        call = inspect.signature(layer.call).bind_partial(*args, **kwargs)
        if "training" in call.signature.parameters:
            call.arguments["training"] = False
        return trace(keras.Model(inputs, layer.call(*call.args, **call.kwargs)))
    except Exception as error:  # Each backend has its own errors for a symbolic tensor.
        if sum(isinstance(x, WeightStandardized) for x in sublayers(layer)) <= _MOST_UNSEEN:
            return None
        raise ValueError(
            f"The `call` of {describe(layer)} cannot be followed on symbolic tensors, so its "
            "residual branches, if it has any, cannot be scaled down. Write it with `keras.ops`, "
            "or give `to_norm_free` a `gain_initializer` and set the gains yourself."
        ) from error
