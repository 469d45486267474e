"""A user's classifier as AdaMatch calls it: images and a context in, logits out."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_sbn.contexts.id_input import Contexts, context_layers, may_hold_ids
from keras_sbn.graph.finding import sublayers
from keras_sbn.ops import Tensor
from keras_sbn.statistics.labels import gives_logits


def check_classifier(classifier: Any) -> int:
    """Raises unless AdaMatch can train `classifier`. Returns its number of classes."""
    if not isinstance(classifier, keras.Model) or not getattr(classifier, "inputs", None):
        raise ValueError(
            "`classifier` must be a Functional model, or a Sequential one that starts with a "
            "`keras.Input`. Wrap a subclassed one as `keras.Model(inputs, model(inputs))`. "
            f"Received: classifier={classifier!r}"
        )
    inputs = [tuple(x.shape) for x in classifier.inputs]
    if len(inputs) > 2 or (len(inputs) == 2 and sum(map(may_hold_ids, classifier.inputs)) != 1):
        raise ValueError(
            "`classifier` must take one input, or that and context ids of shape (N,) or (N, 1). "
            f"Received: inputs of shapes {inputs}"
        )
    outputs = [tuple(y.shape) for y in classifier.outputs]
    if len(outputs) != 1 or len(outputs[0]) != 2 or (outputs[0][1] or 0) < 2:
        raise ValueError(
            "`classifier` must have one output of shape (N, classes), with at least two classes. "
            f"Received: outputs of shapes {outputs}"
        )
    return outputs[0][1]


def takes_context(classifier: keras.Model) -> bool:
    return len(classifier.inputs) == 2


def shape_of_rows(classifier: keras.Model) -> tuple[int | None, ...]:
    """That of the input which is not the ids."""
    inputs = [x for x in classifier.inputs if not may_hold_ids(x)] or classifier.inputs
    return tuple(inputs[0].shape)


def keeps_contexts_apart(classifier: keras.Model, *, contexts_differ: bool) -> bool:
    """Whether some rows' outputs in training are the same with and without the other rows.

    Dropout and batch statistics show as state, so there must be none besides SBN's.
    """
    layers = context_layers(classifier) if contexts_differ and takes_context(classifier) else []
    harmless = {id(weight) for layer in layers for weight in layer.weights}
    return all(id(variable) in harmless for variable in classifier.non_trainable_variables)


def computes_in_float16(classifier: keras.Model) -> bool:
    return any(layer.dtype_policy.name == "mixed_float16" for layer in sublayers(classifier))


def pack(classifier: keras.Model, images: Tensor, context: Tensor) -> Any:
    """The classifier's inputs, in its own structure."""
    if isinstance(classifier, keras.Sequential):
        return images
    if not takes_context(classifier):
        return tree.pack_sequence_as(classifier.input, [images])
    (ids,) = filter(may_hold_ids, classifier.inputs)
    contexts = Contexts(classifier.input, ids, [], classifier, ())
    return contexts.feed(images, ops.cast(context, ids.dtype))


def to_logits(outputs: Any, is_softmax: bool) -> Tensor:
    """The output in float32, and its logarithm if it is a softmax."""
    (output,) = tree.flatten(outputs)
    least = 1e-7 if ops.dtype(output) == "float16" else 1e-30  # The gradient divides by it.
    output = ops.cast(output, "float32")
    return ops.log(ops.maximum(output, least)) if is_softmax else output


def ends_in_softmax(classifier: keras.Model) -> bool:
    """Reads the last layer if it is a stock one, and otherwise tries the model on noise."""
    if (is_logits := gives_logits(classifier, None)) is not None:
        last = getattr(classifier.layers[-1], "activation", None)
        return not is_logits and last is not keras.activations.sigmoid
    shape = shape_of_rows(classifier)
    noise = np.random.default_rng(0).uniform(size=(2, *(size or 32 for size in shape[1:])))
    inputs = pack(classifier, ops.convert_to_tensor(noise, "float32"), ops.zeros((2,), "int32"))
    output = ops.convert_to_numpy(to_logits(call_aside(classifier, inputs, False), False))
    return bool((output >= 0).all() and np.allclose(output.sum(axis=1), 1, atol=0.02))


def call_aside(
    classifier: keras.Model, inputs: Any, training: bool, weights: Sequence[Tensor] | None = None
) -> Any:
    """A call that changes no weight, optionally with other values for `classifier.weights`."""
    own = {id(weight) for weight in classifier.weights}
    swapped = (
        {} if weights is None else dict(zip(map(id, classifier.weights), weights, strict=True))
    )
    trainable, state = (
        [swapped.get(id(variable), variable) for variable in group]
        for group in (classifier.trainable_variables, classifier.non_trainable_variables)
    )
    outputs, after = classifier.stateless_call(trainable, state, inputs, training=training)
    if training:  # Seeds move on, so that the next pass draws anew.
        for variable, value in zip(classifier.non_trainable_variables, after, strict=True):
            if id(variable) not in own:
                variable.assign(value)
    return outputs
