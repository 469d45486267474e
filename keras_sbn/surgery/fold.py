"""From this package's layers back to stock Keras layers."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops, tree

from keras_sbn.arguments import is_integer
from keras_sbn.contexts.custom_layers import ScopedBatchNormalization, WithContext
from keras_sbn.contexts.id_input import context_of, find_id_inputs, find_readers, in_use
from keras_sbn.contexts.rewriting import ContextRewriter
from keras_sbn.contexts.table import table_of
from keras_sbn.graph.copying import copy_model, custom_objects
from keras_sbn.graph.edited import Edited, Removed
from keras_sbn.graph.finding import check_not_overridden, describe, find_layers
from keras_sbn.graph.inlining import inline, origin
from keras_sbn.graph.opening import hidden_layers
from keras_sbn.graph.rewriter import Draft
from keras_sbn.graph.steps import Graph, Step, is_graph, needed
from keras_sbn.layers.augmentation.base import Augmentation
from keras_sbn.layers.context_head import ContextHead
from keras_sbn.layers.folded_batch_normalization import FoldedBatchNormalization
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.position_embedding import PositionEmbedding
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.layers.weight_standardization import WeightStandardized
from keras_sbn.runtime.host import assign, copy_weights, to_host
from keras_sbn.surgery.norm_config import shared_config

SBN = SupervisedBatchNormalization
# Inside a custom layer these stay: they compute nothing that depends on the context.
_INSIDE = (Edited, Removed, FoldedBatchNormalization, KMeansAssignment, PositionEmbedding)


def fold(model: keras.Model, context: int | str | None = None) -> keras.Model:
    """Returns a copy of `model` that predicts the same for one context, with Keras's own layers.

    Each SBN becomes a `BatchNormalization` with the statistics of `context`, and the context
    input or assignment is gone. Other layers that read the context get it as a constant. Each
    weight-standardized convolution becomes a plain one, and a context's own classifier goes into
    the last `Dense` layer. The copy loads without this package, unless a custom layer in it now
    holds another kind of layer than its constructor makes.

    Args:
        model: A built model, or a `ContextModel`. It is left as it was.
        context: The id of a context that the model has seen, which is required if it has
            several. For a `ContextModel` it is a name, and None is the pooled context.

    Returns:
        A new, uncompiled model that shares no weights with `model`.

    Raises:
        ValueError: If `context` is missing, out of range or unseen, or a layer cannot be reached
            or has no stock equivalent.

    Example:
        ```python
        import keras

        import keras_sbn

        model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
        converted = keras_sbn.convert(model, 3)
        keras_sbn.fold(converted, context=2).save("context_2.keras")
        ```
    """
    if table_of(model) is not None:
        if np.ndim(ids := model.encode(context)):
            raise ValueError(f"Argument `context` must be one name. Received: context={context!r}")
        model.context_table.settle()
        return fold(model.network, int(ids))
    found = find_layers(model, (SBN, WeightStandardized, PositionEmbedding))
    norms = in_use([x for x in found if isinstance(x, SBN)])
    heads = find_layers(model, ContextHead)
    k = _check_context(context, [*norms, *heads], model)
    hidden = hidden_layers(model)
    with custom_objects(model):
        replacements: dict[Any, Any] = {old: _stock_layer(old, old in hidden) for old in found}
    replacements.update(dict.fromkeys(find_layers(model, Augmentation)))  # idle at inference

    graph = inline(model)
    for step in graph.steps:
        if step.operation in heads:
            dense = next(x.operation for x in graph.steps if x.outputs[0] is step.inputs[1])
            replacements[step.operation] = _stock_dense(dense, step.operation, k)
        is_assignment = isinstance(step.operation, KMeansAssignment)
        if is_assignment and find_readers(graph, step.outputs[0]).layers:
            replacements[step.operation] = _constant(k, (), "int32")
    sources = _context_inputs(graph)
    rewriter = _Folder(replacements, for_inference=True)
    if not is_graph(model) and (isinstance(model, WithContext) or not sources):
        folded = rewriter.rewrite(model)
    else:
        draft = rewriter.edit(model)
        _fix_inputs(draft, sources, k)
        folded = rewriter.finish(draft)

    for old in found:
        if old in norms:
            _seed_norm(old, replacements[old], k)
        elif isinstance(old, WeightStandardized) and old.built:
            copy_weights(old, replacements[old])
            assign(replacements[old].kernel, to_host(old.standardized_kernel()))
    _check_stock(folded)
    return folded


class _Folder(ContextRewriter):
    def adapt_input(self, old: Any, new: Any, x: Any, mask: Any, extra: Any) -> tuple[Any, Any]:
        if isinstance(old, ContextHead):  # The shared Dense layer is then read by nothing.
            return x[0], None
        return super().adapt_input(old, new, x, mask, extra)


def _context_inputs(graph: Graph) -> set[int]:
    """The positions of the inputs that are the context of some SBN layer."""
    readers = [s for s in graph.steps if isinstance(s.operation, SBN | WithContext)]
    sources = {id(origin(graph, context_of(step))) for step in readers}
    sources.update(id(found.ids) for found in find_id_inputs(graph))
    return {i for i, x in enumerate(tree.flatten(graph.inputs)) if id(x) in sources}


def _check_context(context: Any, norms: list[SBN | ContextHead], model: keras.Model) -> int:
    if context is not None and not norms:
        raise ValueError(
            f"Argument `context` must be None, because {describe(model)} has no SBN layer. "
            f"Received: context={context!r}"
        )
    if context is None and all(layer.num_contexts == 1 for layer in norms):
        context = 0
    for layer in norms:
        seen = list(range(layer.num_contexts))
        if isinstance(layer, SBN):
            seen = np.flatnonzero(layer.samples_seen.numpy() > 0).tolist() if layer.built else []
        if not is_integer(context) or context not in seen:
            raise ValueError(
                f"Argument `context` is required to be an id from 0 to {layer.num_contexts - 1} "
                f"that training or `recalibrate` has seen. Layer '{layer.name}' has statistics "
                f"only for contexts {seen}. Received: context={context!r}"
            )
    return int(context)


def _stock_layer(old: layers.Layer, is_hidden: bool) -> Callable[..., Any]:
    if isinstance(old, PositionEmbedding):
        return _stock_positions(old)
    if isinstance(old, WeightStandardized):
        check_not_overridden(old, WeightStandardized)
        return old.stock_class.from_config(old.stock_config())
    is_scoped = isinstance(old, ScopedBatchNormalization)
    check_not_overridden(old, ScopedBatchNormalization if is_scoped else SBN)
    config = shared_config(old, layers.BatchNormalization)
    config["scale"] = old.scale or old.prior_scaling  # The prior's factor goes into gamma.
    is_given_pairs = is_hidden and not is_scoped
    return (FoldedBatchNormalization if is_given_pairs else layers.BatchNormalization)(**config)


def _seed_norm(old: SBN, new: layers.BatchNormalization, context: int) -> None:
    for weight in new.weights:
        if (source := getattr(old, weight.name)) is not None:
            assign(weight, source.numpy()[context] if source.ndim == 2 else source.numpy())
            weight.trainable = source.trainable
    if old.prior_scaling:
        gamma = new.gamma.numpy() if old.scale else np.ones(new.gamma.shape)
        assign(new.gamma, gamma / np.sqrt(old.priors.numpy()[context]))


def _stock_dense(dense: layers.Dense, head: ContextHead, context: int) -> Callable[..., Any]:
    """One layer with the logits of both, or a copy of `dense` if the context has no classifier."""
    trust, kernel, bias = (to_host(x)[context] for x in (head.trust, head.kernel, head.bias))
    if not (trust or kernel.any() or bias.any()):
        new = copy_model(dense)
    elif dense.quantization_mode is not None:
        raise ValueError(f"Layer {describe(dense)} is quantized. Fold first, and then quantize.")
    else:
        config = {key: x for key, x in dense.get_config().items() if not key.startswith("lora")}
        with custom_objects(dense):
            new = layers.Dense.from_config(config | {"use_bias": True})
        new.build((None, len(kernel)))
        assign(new.kernel, (1 - trust) * to_host(dense.kernel) + kernel)
        assign(new.bias, (1 - trust) * (to_host(dense.bias) if dense.use_bias else 0) + bias)
    new.activation, new.activity_regularizer = head.activation, head.activity_regularizer
    return lambda features: new(features)  # A layer would be given the head's `trainable`.


def _stock_positions(old: PositionEmbedding) -> Callable[[KerasTensor], KerasTensor]:
    positions, channels = old.embeddings.shape
    options = {"dtype": old.dtype_policy, "trainable": old.trainable}
    table = layers.Embedding(positions, channels, name=f"{old.name}_table", **options)
    table.build()
    table.set_weights(old.get_weights())
    add = layers.Add(name=old.name, **options)

    def add_positions(x: KerasTensor) -> KerasTensor:
        ids = ops.zeros_like(x[:, :, 0], dtype="int32") + np.arange(positions, dtype="int32")
        return add([x, table(ids)])

    return add_positions


def _constant(context: int, shape: tuple[int, ...], dtype: str) -> Callable[..., KerasTensor]:
    """A function that gives `context`, as ids or memberships, for each row of any tensor."""

    def for_rows_of(x: KerasTensor) -> KerasTensor:
        column = x[(slice(None), *[0] * (len(x.shape) - 1))]
        ids = ops.zeros_like(column, dtype="int32") + context
        if shape not in [(), (1,)]:
            return ops.one_hot(ids, shape[0], dtype=dtype)
        return ops.cast(ops.expand_dims(ids, 1) if shape else ids, dtype)

    return for_rows_of


def _fix_inputs(draft: Draft, positions: set[int], context: int) -> None:
    """Feeds `context` to the steps that still read the inputs at these positions."""
    graph = draft.graph
    _, read = needed(graph.steps, graph.outputs)
    inputs = {i: x for i, x in enumerate(tree.flatten(graph.inputs)) if id(x) in read}
    data = [x for i, x in inputs.items() if i not in positions and x.name not in graph.optional]
    for i, x in inputs.items():
        if i in positions and data:
            constant = _constant(context, x.shape[1:], x.dtype)
            graph.steps.insert(0, Step(constant, (data[0],), {}, [x]))


def _check_stock(model: keras.Model) -> None:
    hidden = hidden_layers(model)
    ours = [
        describe(x)
        for x in find_layers(model, layers.Layer)
        if type(x).__module__.partition(".")[0] == "keras_sbn"
        if not isinstance(x, _INSIDE if x in hidden else Edited)
    ]
    if ours:
        raise ValueError(
            "Argument `model` cannot be folded, because stock Keras has no equivalent of: "
            f"{', '.join(ours)}"
        )
