"""Runs a model on a batch in stages, and shows what its normalization layers are fed.

A Functional model runs a step at a time, so a batch can wait at any step and go on later. A custom
layer or a subclassed model is one step: a batch that stops inside it starts that step again.
"""

import contextlib
import functools
import inspect
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, ops, tree

from keras_sbn.contexts.id_input import check_shapes, find_id_inputs
from keras_sbn.graph.finding import describe, sublayers
from keras_sbn.graph.inlining import Entry, inline
from keras_sbn.graph.steps import Step, is_graph, needed, substitute
from keras_sbn.layers.sbn.context_checks import align_mask
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.ops import Tensor, backend
from keras_sbn.runtime import interception, streaming
from keras_sbn.runtime.host import map_arrays
from keras_sbn.statistics.population import Norm, check_ids

SBN = SupervisedBatchNormalization

# Takes a layer, its input, its context and a mask of the input's rank. It may raise `StopCall`.
Observer = Callable[[Norm, Tensor, Tensor, Tensor | None], None]

# About what Python and a backend spend on a tensor, whatever its size.
_TENSOR_OVERHEAD = 1024


class Cursor(NamedTuple):
    """A batch on its way: its next step, the tensors still needed, and the calls behind it."""

    step: int
    values: dict[int, Any]
    calls: Counter[Norm]


def size_of(structure: Any) -> int:
    """The bytes that the tensors in `structure` take. Narrow ones count as float32."""
    return sum(
        math.prod(x.shape) * (8 if "64" in str(x.dtype) else 4) + _TENSOR_OVERHEAD
        for x in tree.flatten(structure)
        if hasattr(x, "shape")
    )


class Route:
    """The steps of `model` that lead to `layers`. Batches run only inside `watching`."""

    def __init__(self, model: keras.Model, layers: Sequence[Norm]) -> None:
        self._layers = set(layers)
        self._parts = [model, *sublayers(model)]
        self._training_position = {x: _position_of_training(x) for x in self._parts}
        self._graph = inline(model) if is_graph(model) else None
        self._observe: Observer | None = None
        if self._graph is None:
            self._inputs = [KerasTensor(())]
            call = functools.partial(_call_on_arrays, model, training=False)
            self._steps = [Step(call, (self._inputs[0],), {}, [])]
            self._holders = set(self._steps)
        else:
            flat = tree.flatten(self._graph.inputs)
            self._inputs = [KerasTensor(()) for _ in flat]
            steps = [
                Step(_call_on_arrays, (Entry(x.dtype, len(x.shape)), given), {}, [x])
                for x, given in zip(flat, self._inputs, strict=True)
            ] + self._graph.steps
            self._holders = {step for step in steps if self._holds_layers(step.operation)}
            ends = [s.outputs for s in steps if s in self._holders or s.operation in self._layers]
            self._steps = needed(steps, ends)[0]
            self._readers = {id(found.ids): found.layers for found in find_id_inputs(self._graph)}
        self._last_use = {id(x): i for i, step in enumerate(self._steps) for x in step.inputs}

    def _holds_layers(self, operation: Any) -> bool:
        is_layer = isinstance(operation, keras.Layer)
        return is_layer and not self._layers.isdisjoint(sublayers(operation))

    @property
    def repeats_work(self) -> bool:
        """Whether a batch can stop inside a step."""
        return bool(self._holders)

    @property
    def takes_any_batch_size(self) -> bool:
        fixed = self._graph is not None and any(
            x.shape[0] is not None for x in tree.flatten(self._graph.inputs)
        )
        return not fixed and not any(getattr(x, "stateful", False) for x in self._parts)

    def start(self, batch: Any, argument: str) -> Cursor:
        """Checks a batch of NumPy arrays as far as the model's graph allows."""
        values = [batch]
        if self._graph is not None:
            values = check_shapes(self._graph.inputs, batch, argument, self._graph.optional)
            # As a tensor, a huge or fractional id may be cast to a valid one.
            for x, value in zip(tree.flatten(self._graph.inputs), values, strict=True):
                if id(x) in self._readers and value is not None:
                    strictest = min(self._readers[id(x)], key=lambda layer: layer.num_contexts)
                    check_ids(strictest.name, strictest.num_contexts, value)
        pairs = zip(map(id, self._inputs), values, strict=True)
        return Cursor(0, {key: x for key, x in pairs if key in self._last_use}, Counter())

    def run(self, cursor: Cursor, observe: Observer) -> Cursor:
        """Takes a batch on to the end, or to the step in which `observe` stops it.

        `cursor` can be run again only if it is a start: a layer may change what it is given.
        """
        values, calls = dict(cursor.values), cursor.calls.copy()
        pending: list[Norm] = []
        failures: list[Exception] = []

        def count(layer: Norm, x: Tensor, context: Tensor, mask: Tensor | None) -> None:
            pending.append(layer)
            try:
                _check_concrete(layer, x)
                observe(layer, x, context, mask)
            except Exception as error:  # Each enclosing layer would rewrite its message.
                failures.append(error)
                raise interception.StopCall from None

        self._observe = count
        try:
            for index, step in enumerate(self._steps[cursor.step :], cursor.step):
                try:
                    self._take(index, step, values)
                except interception.StopCall:
                    if failures:
                        raise failures[0] from None
                    return Cursor(index, values, calls)
                calls.update(pending)
                pending.clear()
        finally:
            self._observe = None
        return Cursor(len(self._steps), {}, calls)

    def _take(self, index: int, step: Step, values: dict[int, Any]) -> None:
        given = values
        if step in self._holders and self._graph is not None:
            # The step may run again, and `x += y` or attention would have changed its input.
            given = {id(x): _Copy.of(values[id(x)]) for x in step.inputs}
        args, kwargs = substitute((step.args, step.kwargs), given)
        results = tree.flatten(step.operation(*args, **kwargs))
        values.update(zip(map(id, step.outputs), results, strict=False))
        for x in step.inputs + step.outputs:
            if self._last_use.get(id(x), index) == index:
                values.pop(id(x), None)

    def peak_bytes(self, cursor: Cursor) -> int:
        """The most memory that the outputs of layers take at one time while a batch runs."""
        alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        peak = 0

        def track(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal peak
            outputs = call(*args, **kwargs)
            alive.update({id(x): x for x in tree.flatten(outputs) if ops.is_tensor(x)})
            peak = max(peak, size_of([x for x in alive.values() if backend.is_concrete(x)]))
            return outputs

        with interception.around(self._parts, track):
            self.run(cursor, lambda *_: None)
        return peak

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """In this thread, every layer runs in inference mode, and `run` sees the norms' inputs."""
        with interception.around(self._parts, self._call), interception.watch(self._normalize):
            yield

    def _call(self, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # None would not do: a wrapped torch module takes it for training.
        if "training" in kwargs or len(args) <= self._training_position[layer]:
            kwargs["training"] = False
        if self._observe and layer in self._layers and not isinstance(layer, SBN):
            x = args[0] if args else kwargs["inputs"]
            mask = align_mask(layer.name, kwargs.get("mask"), x, layer.axis)
            self._observe(layer, x, np.zeros(x.shape[0] or 0, "int32"), mask)
        return call(*args, **kwargs)

    def _normalize(
        self, layer: SBN, x: Tensor, context: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        if self._observe and layer in self._layers and context is not None:
            self._observe(layer, x, context, mask)
        if mask is not None:
            mask = ops.squeeze(mask, -1 if mask.shape[-1] == 1 else layer.axis)
        with interception.watch(None):
            return SBN.call(layer, [x, context], training=False, mask=mask)


class _Copy(keras.Layer):
    """A layer, so that Keras gives the copy the mask of the original."""

    def __init__(self) -> None:
        super().__init__(autocast=False, name="copy")
        self.supports_masking = True
        self.built = True

    def call(self, x: Tensor) -> Tensor:
        return ops.copy(x)

    @classmethod
    def of(cls, x: Any) -> Any:
        return cls()(x) if ops.is_tensor(x) and keras.backend.is_float_dtype(x.dtype) else x


def _position_of_training(layer: keras.Layer) -> int:
    """How many arguments of `call` come before `training`, or -1 if it has none of that name."""
    names = list(inspect.signature(layer.call).parameters)
    if "training" not in names:
        return -1
    is_keyword = (
        inspect.signature(layer.call).parameters["training"].kind is inspect.Parameter.KEYWORD_ONLY
    )
    return sys.maxsize if is_keyword else names.index("training")


def _call_on_arrays(layer: keras.Layer, arrays: Any, **kwargs: Any) -> Any:
    return layer(map_arrays(streaming.to_tensor, arrays), **kwargs)


def _check_concrete(layer: Norm, x: Tensor) -> None:
    if not backend.is_concrete(x):
        raise ValueError(
            f"Layer {describe(layer)} cannot be measured, because it runs inside traced code, "
            "such as an RNN's loop, `ops.scan` or a compiled function."
        )
