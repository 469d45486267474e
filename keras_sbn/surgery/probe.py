"""A model that runs as far as some SBN layers and reports what they are fed."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor, tree
from keras.layers import Layer

from keras_sbn.layers.context_checks import align_mask
from keras_sbn.ops import Tensor
from keras_sbn.ops.moments import sample_moments
from keras_sbn.surgery.graph import Graph, Step, match, needed, replay
from keras_sbn.surgery.inlining import Entry, origin


class _Moments(Layer):
    """A layer, so that Keras hands it the mask that it would hand the SBN."""

    def __init__(self, axis: int, name: str) -> None:
        super().__init__(autocast=False, name=name)
        self.axis = axis
        self.supports_masking = True
        self.built = True

    def call(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        return tuple(sample_moments(x, self.axis, align_mask(self.name, mask, x, self.axis)))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None


class Probe(keras.Model):
    """Outputs `[count, mean, variance, context]` for each of `calls`, steps of a flat `graph`.

    It runs the model's own layers, or their `stand_ins`, and adds nothing to their graphs.
    """

    def __init__(self, graph: Graph, calls: Sequence[Step], stand_ins: dict[Layer, Layer]) -> None:
        super().__init__(autocast=False, name="probe")
        inputs = tree.flatten(graph.inputs)
        # The inputs before their cast, which would turn a fractional id into a whole one.
        raw = {id(x): KerasTensor(x.shape) for x in inputs}
        steps = [Step(Entry(x.dtype, len(x.shape)), (raw[id(x)],), {}, [x]) for x in inputs]
        steps += graph.steps
        outputs = []
        for call in calls:
            (x, context), options = call.split()
            moments = [KerasTensor(()) for _ in range(3)]
            mask = tree.flatten(options.get("mask"))[0]
            measure = _Moments(call.operation.axis, call.operation.name)
            steps.append(Step(measure, (x,), {"mask": mask}, moments))
            outputs.append([*moments, raw.get(id(origin(graph, context)), context)])
        steps = [_for_inference(step, stand_ins) for step in needed(steps, outputs)[0]]

        def run(given: Any) -> Any:
            values = _check_inputs(graph, given)
            return replay(steps, list(raw.values()), values, outputs)

        # A closure, because Keras would wrap and track these structures as attributes.
        self._run = run
        self._tracked = [step.operation for step in steps if isinstance(step.operation, Layer)]
        self.inputs = tuple(inputs)
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(inputs)


def _for_inference(step: Step, stand_ins: dict[Layer, Layer]) -> Step:
    """The step with its stand-in, and without a `training=True` fixed in the graph."""
    args, kwargs = step.args, step.kwargs
    if isinstance(step.operation, Layer):
        first, options = step.split()
        if options.get("training"):
            args, kwargs = (first,), options | {"training": False}
    return Step(stand_ins.get(step.operation, step.operation), args, kwargs, step.outputs)


def _check_inputs(graph: Graph, given: Any) -> list[Tensor | None]:
    """Orders a batch like the graph's flat inputs, and checks it against them."""
    flat, values = tree.flatten(graph.inputs), match(graph.inputs, given)
    as_many = isinstance(given, dict) or len(tree.flatten(given)) == len(flat)
    if not as_many or not all(
        x.name in graph.optional if value is None else _fits(x, value)
        for x, value in zip(flat, values, strict=True)
    ):
        expected = {x.name: (None, *x.shape[1:]) for x in flat}
        received = tree.map_structure(lambda x: None if x is None else str(tuple(x.shape)), given)
        raise ValueError(
            f"The data must hold the inputs {expected}. Received: a batch of shapes {received}"
        )
    return values


def _fits(x: KerasTensor, value: Tensor) -> bool:
    expected, shape = tuple(x.shape[1:]), tuple(value.shape[1:])
    return any(
        len(a) == len(b) and all(m in (None, n) for m, n in zip(a, b, strict=True))
        for a, b in [(expected, shape), ((*expected, 1), shape), (expected, (*shape, 1))]
    )
