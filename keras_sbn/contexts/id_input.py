"""Which input of a model holds context ids, how many contexts there are, and what reads them."""

import contextlib
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, ops, tree

from keras_sbn.contexts.custom_layers import WithContext, scoped_layers
from keras_sbn.graph.finding import describe, find_layers, sublayers
from keras_sbn.graph.inlining import Entry, inline
from keras_sbn.graph.inputs import made_up, same_values
from keras_sbn.graph.steps import Graph, Step, match, needed, replay, without_inputs
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.ops import Tensor
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import to_host
from keras_sbn.runtime.interception import watch

SBN = SupervisedBatchNormalization


class Readers(NamedTuple):
    """The layers that take `ids` as their context, and the operations that use them otherwise."""

    ids: KerasTensor
    layers: list[SBN]
    others: list[Any]


class Contexts(NamedTuple):
    """A model's one id input, and the layers that read it."""

    inputs: Any  # The structure of all the model's inputs.
    ids: KerasTensor
    layers: list[SBN]

    @property
    def size(self) -> int:
        return self.layers[0].num_contexts

    @property
    def data_inputs(self) -> Any:
        return without_inputs(self.inputs, {id(self.ids)})

    def feed(self, x: Any, ids: Any) -> Any:
        """The model's inputs, from its other inputs `x` and a vector of ids."""
        values = iter(match(self.data_inputs, x))
        ids = ids[:, None] if len(ids.shape) < len(self.ids.shape) else ids
        # Not `map_structure`, which on torch walks a dict in another order than `flatten`.
        flat = [ids if y is self.ids else next(values) for y in tree.flatten(self.inputs)]
        return tree.pack_sequence_as(self.inputs, flat)


def find_contexts(model: keras.Model) -> Contexts:
    """Raises unless SBN layers of one size, and nothing else, read ids from one input."""
    find_layers(model, SBN)
    return contexts_of(inline(model), model)


def build_contexts(model: keras.Model) -> Contexts:
    """As `find_contexts`, after building each layer that only a real call reaches."""
    found = find_contexts(model)
    if all(layer.built for layer in find_layers(model, SBN)):
        return found
    zeros = tree.map_structure(ops.zeros_like, made_up(found.inputs, 2))
    for training in (False, True):
        with contextlib.suppress(Exception), keras.StatelessScope():  # Zeros need not be valid.
            model(zeros, training=training)
    found = find_contexts(model)
    if not found.layers[0].built:
        raise ValueError(f"No norm in {describe(model)} has run yet. Call it on a batch first.")
    return found


def contexts_of(graph: Graph, model: keras.Model) -> Contexts:
    """As `find_contexts`, given the flat `graph` of `model`."""
    readers = {found.ids.name: found for found in find_id_inputs(graph)}
    if len(readers) != 1 or len(tree.flatten(graph.inputs)) == 1:
        raise ValueError(
            "Argument `model` must have, beside its data, exactly one id input, of shape (N,) or "
            f"(N, 1), that its SBN layers read. {describe(model)} has: {list(readers) or 'none'}. "
            "Contexts given by k-means or by memberships cannot be extended."
        )
    ((ids, layers, others),) = readers.values()
    if others:
        raise ValueError(
            f"Only SBN layers may read the id input '{ids.name}' of `model`, since no other layer "
            f"would know the new id. It is also read by: {', '.join(map(describe, others))}"
        )
    if len({layer.num_contexts for layer in layers}) > 1:
        raise ValueError(
            "The SBN layers of `model` must agree on `num_contexts`. "
            f"Received: { {layer.name: layer.num_contexts for layer in layers} }"
        )
    return Contexts(graph.inputs, ids, layers)


def context_layers(model: keras.Layer) -> list[SBN]:
    """The SBN layers at any depth, wherever their contexts come from."""
    return in_use([layer for layer in sublayers(model) if isinstance(layer, SBN)])


def in_use(layers: list[SBN]) -> list[SBN]:
    """Leaves out those that were never called when others were, such as an unused shortcut's."""
    return [layer for layer in layers if layer.built] or layers


def context_of(step: Step) -> KerasTensor | None:
    """What a call of an SBN layer, or of a `WithContext`, is given as its context."""
    if isinstance(step.operation, WithContext):
        return step.operation.split_extra(step.split()[0])[1]
    return step.split()[0][1]


def may_hold_ids(x: KerasTensor) -> bool:
    return tuple(x.shape[1:]) in [(), (1,)]


def find_id_inputs(graph: Graph) -> list[Readers]:
    """The inputs with one value a row that some SBN layer takes as its context."""
    found = [find_readers(graph, x) for x in tree.flatten(graph.inputs) if may_hold_ids(x)]
    return [readers for readers in found if readers.layers]


def find_readers(graph: Graph, ids: KerasTensor) -> Readers:
    """Follows `ids` into nested models and custom layers, and through casts and reshapes."""
    carriers = {id(ids)}
    layers: list[SBN] = []
    others = []
    holders = []
    for step in graph.steps:
        operation, fed = step.operation, [x for x in step.inputs if id(x) in carriers]
        if not fed:
            continue
        if _keeps_ids(operation):
            carriers.update(map(id, step.outputs))
        elif isinstance(operation, SBN) and id(context_of(step)) in carriers:
            layers.append(operation)
        elif isinstance(operation, WithContext) and [*map(id, fed)] == [id(context_of(step))]:
            layers += scoped_layers(operation.layer)
        elif isinstance(operation, keras.Layer) and context_layers(operation):
            holders.append(step)
        else:
            others.append(operation)
    for step in holders:
        readers, is_read_otherwise = _try_ids(graph, ids, step)
        layers += readers
        others += [step.operation] * (is_read_otherwise or not readers)
    return Readers(ids, in_use(list(dict.fromkeys(layers))), others)


def _try_ids(graph: Graph, ids: KerasTensor, step: Step) -> tuple[list[SBN], bool]:
    """Which SBN layers in a custom `call` are passed `ids`, and whether anything else reads them.

    Only running it can tell. If it does not run on made-up rows, all its SBN layers count.
    """
    layers = context_layers(step.operation)
    if all(x is not ids for x in tree.flatten(graph.inputs)):
        return layers, False
    passed = dict.fromkeys(layers, 0)

    def run(marks: np.ndarray) -> Any:
        marked = ops.reshape(ops.cast(marks, ids.dtype), (-1, *ids.shape[1:]))
        inputs = tree.map_structure(lambda x: marked if x is ids else x, graph.inputs)
        matched = set()

        def note(layer: SBN, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
            if context is not None and np.array_equal(to_host(context).ravel(), marks):
                matched.add(layer)
            return x

        steps, _ = needed(graph.steps, step.outputs)
        with keras.StatelessScope(), keras.SymbolicScope(), watch(note):
            outputs = replay(steps, graph.inputs, made_up(inputs, len(marks)), step.outputs)
        passed.update({layer: passed[layer] + 1 for layer in layers if layer in matched})
        return outputs

    marks = np.array([1, 0, 1, 1, 0], "int32") % min(layer.num_contexts for layer in layers)
    try:
        first, second = run(marks), run(0 * marks)
        readers = [layer for layer in layers if passed[layer] == 2]
        return readers, not same_values(first, second) and same_values(first, run(marks))
    except Exception:
        return layers, False


def _keeps_ids(operation: Any) -> bool:
    if isinstance(operation, keras.layers.Layer):
        reshaping = (keras.layers.Identity, keras.layers.Flatten, keras.layers.Reshape)
        return isinstance(operation, (Entry, *reshaping))
    return internals.keeps_values(operation)
