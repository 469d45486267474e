"""A model's graph as a plain list of calls, read through Keras's public API."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, tree


@dataclass(eq=False)
class Step:
    """One call. Its symbolic tensors only label edges: their shapes mean nothing."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[KerasTensor]

    @property
    def inputs(self) -> list[KerasTensor]:
        return tensors_in((self.args, self.kwargs))

    def split(self) -> tuple[Any, dict[str, Any]]:
        """A layer's first argument, and its other arguments by name."""
        names = list(inspect.signature(self.operation.call).parameters)
        arguments = dict(zip(names, self.args, strict=False)) | self.kwargs
        return arguments.pop(names[0]), arguments


@dataclass(eq=False)
class Graph:
    """Steps in the order they run, between structures of inputs and outputs."""

    inputs: Any
    steps: list[Step]
    outputs: Any
    # The names of the inputs that may be None.
    optional: set[str]


class _StandIn(keras.Operation):
    """Takes an operation's place while tracing, so that the real one gains no call."""

    def compute_output_spec(self, inputs: list[KerasTensor], count: int) -> list[KerasTensor]:
        return [KerasTensor(()) for _ in range(count)]


def is_graph(layer: Any) -> bool:
    """Whether `layer` is a model that computes exactly what its graph of layers says."""
    if isinstance(layer, keras.Sequential):
        return type(layer).call is keras.Sequential.call and hasattr(layer, "inputs")
    if isinstance(layer, keras.Model) and isinstance(layer, keras.Function):
        functional: Any = next(c for c in type(layer).__mro__ if keras.Function in c.__bases__)
        return type(layer).call is functional.call
    return False


def new_inputs(model: keras.Model) -> Any:
    """New `keras.Input`s like those of a model that has a graph, in their structure."""
    inputs = inputs_of(model)
    layers = {id(x.output): x for x in keras.Model(inputs, model.outputs).layers}
    return tree.map_structure(lambda x: keras.Input(**layers[id(x)].get_config()), inputs)


def inputs_of(model: keras.Model) -> Any:
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def trace(model: keras.Model) -> Graph:
    """Lists the calls of one level of `model`, from new copies of its inputs."""
    # A plain, uncompiled model over the same graph: `clone_model` would rebuild a subclass
    # and recompile, and either can fail.
    if isinstance(model, keras.Sequential):
        structure = model.compute_output_spec(model.inputs[0])
        plain = keras.Model(model.inputs[0], tree.pack_sequence_as(structure, model.outputs))
    else:
        plain = keras.Model(model.input, model.output)
    inputs = new_inputs(plain)
    steps = []

    def record(operation: keras.Operation, /, *args: Any, **kwargs: Any) -> list[KerasTensor]:
        outputs = _StandIn()(tensors_in((args, kwargs)), len(tree.flatten(operation.output)))
        steps.append(Step(operation, args, kwargs, outputs))
        return outputs

    traced = keras.models.clone_model(
        plain, inputs, clone_function=lambda operation: operation, call_function=record
    )
    return Graph(inputs, steps, traced.output, optional_inputs(plain))


def optional_inputs(model: keras.Model) -> set[str]:
    return {x.name for x in model.layers if isinstance(x, keras.layers.InputLayer) and x.optional}


def tensors_in(structure: Any) -> list[KerasTensor]:
    return [x for x in tree.flatten(structure) if isinstance(x, KerasTensor)]


def substitute(structure: Any, values: dict[int, Any]) -> Any:
    """Puts `values`, keyed by `id`, in the place of the symbolic tensors."""
    return tree.map_structure(
        lambda x: values[id(x)] if isinstance(x, KerasTensor) else x, structure
    )


def needed(
    steps: Sequence[Step], outputs: Any, follow: Callable[[Step], bool] = lambda step: True
) -> tuple[list[Step], set[int]]:
    """The steps, and the `id`s of the tensors, that `outputs` depend on.

    The search includes a step for which `follow` is false, but goes no further back from it.
    """
    tensors = {id(x) for x in tensors_in(outputs)}
    kept = []
    for step in reversed(steps):
        if any(id(x) in tensors for x in step.outputs):
            kept.append(step)
            if follow(step):
                tensors.update(id(x) for x in step.inputs)
    return kept[::-1], tensors


def replay(
    steps: Iterable[Step],
    inputs: Any,
    values: Any,
    outputs: Any,
    call: Callable[..., Any] = lambda operation, /, *args, **kwargs: operation(*args, **kwargs),
) -> Any:
    """Computes `outputs` from symbolic or real `values` of `inputs`."""
    known = dict(zip(map(id, tree.flatten(inputs)), tree.flatten(values), strict=True))
    for step in steps:
        args, kwargs = substitute((step.args, step.kwargs), known)
        results = tree.flatten(call(step.operation, *args, **kwargs))
        known.update(zip(map(id, step.outputs), results, strict=False))
    return substitute(outputs, known)


def match(inputs: Any, given: Any) -> list[Any]:
    """Orders what a model is called with, or the masks of that, like its flat `inputs`."""
    flat = tree.flatten(inputs)
    if given is None:
        return [None] * len(flat)
    if isinstance(given, dict):
        if isinstance(inputs, dict):
            return [x for key in _keys(inputs) for x in match(inputs[key], given.get(key))]
        return [given.get(x.name) for x in flat]
    return (tree.flatten(given) + [None] * len(flat))[: len(flat)]


def _keys(inputs: dict[str, Any]) -> list[str]:
    return tree.flatten(type(inputs)((key, key) for key in inputs))


def free_input(graph: Graph, name: str) -> KerasTensor:
    """A new input of one integer a row. It is numbered if `graph` already uses `name`."""
    inputs = tree.flatten(graph.inputs)
    taken = {x.name for x in inputs} | {step.operation.name for step in graph.steps}
    taken.update(graph.inputs if isinstance(graph.inputs, dict) else ())
    names = [name, *(f"{name}_{i + 1}" for i in range(len(taken)))]
    name = next(name for name in names if name not in taken)
    return keras.Input(batch_shape=inputs[0].shape[:1], dtype="int32", name=name)


def with_input(inputs: Any, extra: KerasTensor) -> Any:
    """`inputs` with one more at the end; a dict gains a key."""
    if isinstance(inputs, dict):
        return {**inputs, extra.name: extra}
    return [*inputs, extra] if isinstance(inputs, list | tuple) else [inputs, extra]


def without_inputs(inputs: Any, dropped: set[int]) -> Any:
    """`inputs` less those whose `id` is in `dropped`; a list left with one is unwrapped."""

    def stays(part: Any) -> bool:
        return any(id(x) not in dropped for x in tree.flatten(part))

    if not any(id(x) in dropped for x in tree.flatten(inputs)):
        return inputs
    if isinstance(inputs, dict):
        return {key: without_inputs(x, dropped) for key, x in inputs.items() if stays(x)}
    kept = [without_inputs(x, dropped) for x in inputs if stays(x)]
    return kept[0] if len(kept) == 1 else kept
