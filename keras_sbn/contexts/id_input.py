"""Finds the input that holds a model's context ids, and splits, checks and feeds its inputs."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, ops, tree

from keras_sbn.contexts.custom_layers import WithContext, scoped_layers, split_ids
from keras_sbn.graph.finding import describe, find_layers, sublayers
from keras_sbn.graph.inlining import Entry, inline
from keras_sbn.graph.inputs import made_up, same_values
from keras_sbn.graph.steps import Graph, Step, is_graph, match, needed, replay, without_inputs
from keras_sbn.layers.context_head import ContextHead
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.ops import Tensor
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import count_rows, map_arrays, to_host
from keras_sbn.runtime.interception import watch
from keras_sbn.runtime.streaming import is_data_set

SBN = SupervisedBatchNormalization


class Readers(NamedTuple):
    """The layers that take `ids` as their context, and the operations that use them otherwise."""

    ids: KerasTensor
    layers: list[SBN]
    others: list[Any]
    head: ContextHead | None


class Contexts(NamedTuple):
    """A model's one id input, and the layers that read it."""

    inputs: Any  # The structure of all the model's inputs.
    ids: KerasTensor
    layers: list[SBN]
    model: keras.Model
    optional: Collection[str]  # The names of the inputs that may be None.
    head: ContextHead | None = None

    @property
    def readers(self) -> list[SBN | ContextHead]:
        """The layers with a row of weights per context. The head may be the only one."""
        return [*self.layers, *([] if self.head is None else [self.head])]

    @property
    def size(self) -> int:
        return self.readers[0].num_contexts

    @property
    def data_inputs(self) -> Any:
        return without_inputs(self.inputs, {id(self.ids)})

    @property
    def key(self) -> str:
        """That of the ids in a dict of inputs."""
        keys = self.inputs.keys() if isinstance(self.inputs, dict) else ()
        return next((key for key in keys if self.inputs[key] is self.ids), self.ids.name)

    def has_ids(self, x: Any) -> bool:
        """Whether the arrays `x` are `[x, ids]`, in any form that `split` takes."""
        if isinstance(x, dict):
            return self.key in x
        if not isinstance(x, list | tuple) or len(x) < 2 or not _are_arrays(x):
            return False
        return isinstance(x[0], dict) or len(tree.flatten(x)) == len(tree.flatten(self.inputs))

    def split(self, inputs: Any) -> tuple[Any, Any]:
        """The `x` and the ids of `[x, ids]`, `[a, b, ids]` or a dict with a key for the ids."""
        # `[a, b]` alone is refused, or `b` would be taken for the ids.
        is_short = isinstance(inputs, list | tuple) and not self.has_ids(inputs)
        return split_ids([inputs] if is_short else inputs, self.key, self.model.name)

    def check(self, x: Any, argument: str = "x", on_host: bool = True) -> list[Any]:
        """The inputs other than the ids, as a flat list of arrays. Raises unless they fit."""
        specs = self.data_inputs
        if isinstance(specs, dict) and hasattr(x, "columns"):
            x = {key: x[key] for key in specs if key in x}
        if is_data_set(x):
            raise ValueError(
                f"A data set as `{argument}` carries its own ids, as batches `([x, ids], y)`, so "
                f"names cannot be given with it. Received: a {type(x).__name__}"
            )
        if x is None or not _are_arrays(x):
            raise TypeError(
                f"`{argument}` must be an array, a table, or a list or dict of arrays. "
                f"Received: {argument}={x!r:.80}"
            )
        # A subclassed model knows only the shapes of its first batch, which others need not have.
        flat = check_shapes(specs, x, argument, self.optional, not is_graph(self.model))
        if not count_rows(flat, argument):
            raise ValueError(f"`{argument}` must hold at least one row. Received: none")
        if not on_host:
            return flat
        flat = map_arrays(to_host, flat)
        for spec, values in zip(tree.flatten(specs), flat, strict=True):
            if values is not None and values.dtype.kind in "OSU" and spec.dtype != "string":
                odd = next((v for v in values.flat if not isinstance(v, int | float)), None)
                raise ValueError(f"`{argument}` must hold numbers. Received: the value {odd!r:.80}")
        return flat

    def feed(self, x: Any, ids: Any) -> Any:
        """The model's inputs, from its other inputs `x` and a vector of ids."""
        values = iter(match(self.data_inputs, x))
        ids = ids[:, None] if len(ids.shape) < len(self.ids.shape) else ids
        # Not `map_structure`, which on torch walks a dict in another order than `flatten`.
        flat = [ids if y is self.ids else next(values) for y in tree.flatten(self.inputs)]
        return tree.pack_sequence_as(self.inputs, flat)


def check_shapes(
    inputs: Any, given: Any, argument: str, optional: Collection[str], count_only: bool = False
) -> list[np.ndarray | None]:
    """Orders a batch like the flat, symbolic `inputs`, or raises if it does not fit them."""
    flat, values = tree.flatten(inputs), match(inputs, given)
    as_many = isinstance(given, dict) or len(tree.flatten(given)) == len(flat)
    if not as_many or not all(
        x.name in optional if value is None else count_only or _fits(x, value)
        for x, value in zip(flat, values, strict=True)
    ):
        expected = {x.name: (None, *x.shape[1:]) for x in flat}
        received = tree.map_structure(lambda x: None if x is None else str(tuple(x.shape)), given)
        raise ValueError(
            f"Argument `{argument}` must hold the inputs {expected}. "
            f"Received: a batch of shapes {received}"
        )
    return values


def _fits(x: KerasTensor, value: np.ndarray) -> bool:
    expected, shape = tuple(x.shape[1:]), tuple(value.shape[1:])
    return any(
        len(a) == len(b) and all(m in (None, n) for m, n in zip(a, b, strict=True))
        for a, b in [(expected, shape), ((*expected, 1), shape), (expected, (*shape, 1))]
    )


def _are_arrays(x: Any) -> bool:
    return all(part is None or getattr(part, "shape", ()) for part in tree.flatten(x))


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
    if not found.readers[0].built:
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
    ((ids, layers, others, head),) = readers.values()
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
    return Contexts(graph.inputs, ids, layers, model, graph.optional, head)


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
    """The inputs with one value a row that an SBN layer or a head takes as its context."""
    found = [find_readers(graph, x) for x in tree.flatten(graph.inputs) if may_hold_ids(x)]
    return [readers for readers in found if readers.layers or readers.head]


def find_readers(graph: Graph, ids: KerasTensor) -> Readers:
    """Follows `ids` into nested models and custom layers, and through casts and reshapes."""
    carriers = {id(ids)}
    layers: list[SBN] = []
    others = []
    holders = []
    head = None
    for step in graph.steps:
        operation, fed = step.operation, [x for x in step.inputs if id(x) in carriers]
        if not fed:
            continue
        if _keeps_ids(operation):
            carriers.update(map(id, step.outputs))
        elif isinstance(operation, SBN) and id(context_of(step)) in carriers:
            layers.append(operation)
        elif isinstance(operation, ContextHead):
            head = operation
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
    return Readers(ids, in_use(list(dict.fromkeys(layers))), others, head)


@contextlib.contextmanager
def noting_contexts() -> Iterator[dict[SBN, list[np.ndarray]]]:
    """Within the block SBN layers pass `x` on, and the ids of each of their calls are noted."""
    given = defaultdict(list)

    def note(layer: SBN, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
        ids = np.empty(0) if context is None else to_host(context)
        given[layer].append(ids.ravel() if ids.shape[1:] in [(), (1,)] else ids.argmax(axis=1))
        return x

    with watch(note):
        yield given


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
        steps, _ = needed(graph.steps, step.outputs)
        with keras.StatelessScope(), keras.SymbolicScope(), noting_contexts() as given:
            outputs = replay(steps, graph.inputs, made_up(inputs, len(marks)), step.outputs)
        for layer in layers:
            passed[layer] += any(np.array_equal(found, marks) for found in given[layer])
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
