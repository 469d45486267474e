"""Adds to a network the layers that `per_context_head` and `input_axis` ask for."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, activations, layers, tree

from keras_sbn.contexts.custom_layers import CONTEXT_NAME
from keras_sbn.contexts.id_input import find_id_inputs
from keras_sbn.graph.copying import copy_model
from keras_sbn.graph.finding import describe
from keras_sbn.graph.inlining import Entry, inline, origin
from keras_sbn.graph.inputs import input_shapes
from keras_sbn.graph.opening import hidden_layers
from keras_sbn.graph.rewriter import Draft, Rewriter
from keras_sbn.graph.steps import Graph, Step, is_graph, needed, substitute
from keras_sbn.layers.context_head import ContextHead
from keras_sbn.layers.input_normalization import InputNormalization
from keras_sbn.runtime.host import assign

# A context keeps two values for each weight of the Dense layer, so about 1 MB at these limits.
MOST_FEATURES = 2048
MOST_WEIGHTS = 2**17

_LOOKUPS = (layers.Embedding, layers.IntegerLookup, layers.CategoryEncoding, layers.Hashing)


class NoHeadError(ValueError):
    """Says why a network cannot have a classifier for each context."""


@keras.saving.register_keras_serializable(package="keras_sbn")
class Sequential(keras.Model):
    """What a nested `keras.Sequential` becomes when its last layer needs the ids.

    It is a Functional model. A weights file holds a nested model under the name of its class, so
    this name lets files that were saved without a head load into a model that has one.
    """


def extend(
    network: keras.Model,
    size: int,
    dense: layers.Dense | None,
    axis: int | None,
    norm_args: dict[str, Any],
) -> keras.Model:
    """A copy of `network` with a head behind `dense`, and input norms along `axis`, unless None.

    Both have `size` contexts. They read the network's id input, which is added if it has none.
    """
    graph = inline(network)
    inputs, found = tree.flatten(graph.inputs), find_id_inputs(graph)
    replacements: dict[Any, Callable[..., Any]] = {}
    if dense is not None:
        replacements[dense] = functools.partial(_with_head, dense, size)
    norms = {}
    for x in [] if axis is None else _signals(graph, axis, [readers.ids for readers in found]):
        norm = InputNormalization(size, axis=axis, name=f"{x.name}_by_context", **norm_args)
        norm.build([x.shape, (None,)])
        assign(norm.samples_seen, np.ones(size))
        if (masking := _masking_of(graph, x)) is None:
            norms[_place(inputs, x)] = norm
        else:
            replacements[masking] = functools.partial(_behind, masking, norm)

    rewriter = _Extender(replacements)
    draft = rewriter.edit(network)
    new_inputs = tree.flatten(draft.graph.inputs)
    for place, norm in norms.items():
        _insert(draft, new_inputs[place], norm)
    if found:
        ids = new_inputs[_place(inputs, found[0].ids)]
        draft.graph.steps.insert(0, Step(lambda x: x, (ids,), {}, [draft.extra]))
    return rewriter.finish(draft)


def last_dense(network: keras.Model) -> layers.Dense:
    """The layer that gives the logits of the one output. Raises `NoHeadError` if there is none."""
    if not is_graph(network):
        raise NoHeadError("it is a subclassed model, whose last layer cannot be seen")
    graph = inline(network)
    x, *others = tree.flatten(graph.outputs)
    if others:
        raise NoHeadError(f"it has {1 + len(others)} outputs")
    makers = {id(y): step for step in graph.steps for y in step.outputs}
    functions = []
    while (step := makers.get(id(x))) and (function := _function_of(step.operation)):
        functions += [function] * (function != "linear")
        if isinstance(dense := step.operation, layers.Dense):
            break
        x = step.inputs[0]
    else:
        source = describe(step.operation) if step else "an input"
        raise NoHeadError(f"its output comes from {source}, not from a plain Dense layer")
    features, shape = input_shapes(dense)[-1], tuple(network.outputs[0].shape)
    if dense in hidden_layers(network) or [s.operation for s in graph.steps].count(dense) > 1:
        raise NoHeadError(f"{describe(dense)} is shared, or lies inside a subclassed model")
    if len(shape) != 2 or functions not in ([], ["sigmoid" if dense.units == 1 else "softmax"]):
        raise NoHeadError(
            f"its output, of shape {shape} after {functions[::-1] or 'no activation'}, is not one "
            "class per row"
        )
    if features > MOST_FEATURES or features * dense.units > MOST_WEIGHTS:
        raise NoHeadError(
            f"{describe(dense)} maps {features} features to {dense.units} units, and the limits "
            f"are {MOST_FEATURES} features and {MOST_WEIGHTS} weights"
        )
    return dense


def _function_of(operation: Any) -> str | None:
    """The name of what an activation or a Dense layer ends with. None for other operations."""
    if type(operation).call in (layers.Activation.call, layers.Dense.call):
        return getattr(operation.activation, "__name__", repr(operation.activation))
    if isinstance(operation, layers.Identity | Entry):
        return "linear"
    # The classes behind `keras.ops.softmax` and `sigmoid` are not public.
    name = type(operation).__name__.lower()
    is_last_axis = getattr(operation, "axis", -1) in (-1, 1, [-1], [1])
    return name if name in ("softmax", "sigmoid") and is_last_axis else None


def _with_head(dense: layers.Dense, size: int, inputs: list[KerasTensor]) -> KerasTensor:
    features, ids = inputs
    shared = copy_model(dense)
    shared.activation, shared.activity_regularizer = activations.linear, None
    # The layer's own policy may be a quantized one.
    head = ContextHead(
        size,
        dense.name,
        dense.activation,
        name=f"{dense.name}_by_context",
        dtype=f"{'mixed_' * (dense.compute_dtype != dense.dtype)}{dense.compute_dtype}",
        activity_regularizer=dense.activity_regularizer,
    )
    return head([features, shared(features), ids])


def _signals(graph: Graph, axis: int, ids: list[KerasTensor]) -> list[KerasTensor]:
    """The inputs that hold measurements along `axis`. Keras makes tokens floats by default too."""
    lookups = [step for step in graph.steps if isinstance(step.operation, _LOOKUPS)]
    tokens = {id(origin(graph, step.inputs[0])) for step in lookups} | set(map(id, ids))
    inputs = tree.flatten(graph.inputs)
    found = [
        x
        for x in inputs
        if "float" in x.dtype and id(x) not in tokens and x.name not in graph.optional
        if 0 < abs(axis) < x.ndim and x.shape[axis] is not None
    ]
    if not found:
        raise ValueError(
            "`input_axis` must be an axis of fixed size, other than the batch's, of an input that "
            f"holds floats and no tokens. Received: input_axis={axis}, for the inputs "
            f"{ {x.name: (x.dtype, x.shape) for x in inputs} }"
        )
    return found


def _masking_of(graph: Graph, x: KerasTensor) -> layers.Masking | None:
    """The layer that looks for padding in `x`, which it would not find behind a norm."""
    maskings = [step for step in graph.steps if isinstance(step.operation, layers.Masking)]
    readers = [step for step in maskings if id(x) in needed(graph.steps, step.outputs)[1]]
    if not readers:
        return None
    masking = readers[0].operation
    is_alone = len(readers) == [step.operation for step in maskings].count(masking) == 1
    if not is_alone or origin(graph, readers[0].inputs[0]) is not x:
        raise ValueError(
            f"`input_axis` would change the padding that {describe(masking)} looks for. Give the "
            f"input '{x.name}' one `Masking` layer of its own, as its first layer."
        )
    return masking


def _behind(layer: layers.Layer, norm: layers.Layer, inputs: list[KerasTensor]) -> KerasTensor:
    return norm([copy_model(layer)(inputs[0]), inputs[1]])


def _insert(draft: Draft, x: KerasTensor, norm: layers.Layer) -> None:
    """Gives every reader of the input `x` its normalized values instead."""
    graph, normalized = draft.graph, KerasTensor(())
    tensors = [*tree.flatten(graph.inputs), *(y for step in graph.steps for y in step.outputs)]
    renamed = {id(y): y for y in [*tensors, draft.extra]} | {id(x): normalized}
    for step in graph.steps:
        if type(step.operation).__name__ not in ("Equal", "NotEqual"):  # These look for padding.
            step.args, step.kwargs = substitute((step.args, step.kwargs), renamed)
    graph.steps.insert(0, Step(norm, ([x, draft.extra],), {}, [normalized]))


def _place(inputs: list[KerasTensor], x: KerasTensor) -> int:
    return list(map(id, inputs)).index(id(x))


class _Extender(Rewriter):
    """Calls each replacement on `[x, ids]`."""

    extra_name = CONTEXT_NAME

    def adapt_input(self, old: Any, new: Any, x: Any, mask: Any, extra: Any) -> tuple[Any, Any]:
        return [x, extra], mask

    def edit(self, model: keras.Model) -> Draft:
        self._outermost = model
        return super().edit(model)

    def _build(self, draft: Draft) -> keras.Model:
        model = super()._build(draft)
        is_changed = isinstance(draft.model, keras.Sequential) != isinstance(
            model, keras.Sequential
        )
        if not is_changed or draft.model is self._outermost:
            return model
        named = Sequential(model.input, model.output, name=model.name, trainable=model.trainable)
        named.dtype_policy = model.dtype_policy
        named.activity_regularizer = model.activity_regularizer
        return named
