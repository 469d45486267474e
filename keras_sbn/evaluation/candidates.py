"""The user's model: what `compare` requires of it, and its copies."""

from typing import Any

import keras
import numpy as np
from keras.layers import BatchNormalization, LayerNormalization

from keras_sbn.graph.copying import copy_model
from keras_sbn.graph.finding import describe, find_layers
from keras_sbn.graph.inputs import input_specs
from keras_sbn.graph.steps import is_graph
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.runtime.host import to_host


def check_model(model: keras.Model) -> int:
    """Raises unless `model` is compiled and has one row of outputs per row. Returns its width."""
    if find_layers(model, SupervisedBatchNormalization):
        raise ValueError(
            f"`model` must be the version with BN, but {describe(model)} already has SBN layers."
        )
    outputs = model.outputs if is_graph(model) else model.compute_output_spec(input_specs(model))
    shapes = [tuple(output.shape) for output in keras.tree.flatten(outputs)]
    if len(shapes) != 1 or len(shapes[0]) not in (1, 2) or None in shapes[0][1:]:
        raise ValueError(
            "`model` must have one output, of shape (N, classes), (N, targets) or (N, 1). "
            f"Received: outputs of shapes {shapes}"
        )
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise ValueError(
                f"`model` must train by Keras's own step, because its copies do, but "
                f"{describe(model)} overrides `{method}`."
            )
    if not model.compiled or model.optimizer is None or model.loss is None:
        raise ValueError(
            "`model` must be compiled with an optimizer and a loss, which its copies train with."
        )
    # The callbacks that change the rate also log it.
    rates = getattr(getattr(model, "history", None), "history", {}).get("learning_rate")
    now = float(to_host(model.optimizer.learning_rate)) if rates else 0
    if rates and model.optimizer.iterations.numpy() and not np.isclose(rates[0], now):
        raise ValueError(
            f"A callback took the learning rate of `model` from {rates[0]:g} to {now:g}, which its "
            "copies would start from. Compile it anew first."
        )
    return int(np.prod(shapes[0][1:]))


def conversion(model: keras.Model, new_contexts: bool, input_axis: int | None) -> dict[str, Any]:
    """The arguments with which `convert`, or a `ContextModel`, finds something to normalize.

    That is BatchNormalization if there is any, or else the inputs, or else LayerNormalization.
    """
    if any(x.trainable or new_contexts for x in find_layers(model, BatchNormalization)):
        return {}
    if input_axis is not None:
        return {"input_axis": input_axis}
    if any(layer.trainable for layer in find_layers(model, LayerNormalization)):
        return {"replace": LayerNormalization}
    frozen = find_layers(model, (BatchNormalization, LayerNormalization))
    raise ValueError(
        "`model` must have a trainable BatchNormalization or LayerNormalization for SBN to "
        f"replace, but {describe(model)} has {'only frozen ones' if frozen else 'none'}."
        + " Pass `input_axis` to normalize its inputs instead."
        * new_contexts
    )


def plain_copy(model: keras.Model, reinitialize: bool) -> keras.Model:
    """An uncompiled copy. With `reinitialize`, what training would change starts afresh."""
    copy = copy_model(model, fresh=reinitialize)
    for layer in find_layers(copy, BatchNormalization):
        if reinitialize and layer.trainable:
            shape = layer.moving_mean.shape
            layer.moving_mean.assign(layer.moving_mean_initializer(shape))
            layer.moving_variance.assign(layer.moving_variance_initializer(shape))
    return copy


def diverged(model: keras.Model) -> bool:
    """Whether training left NaN or inf in a weight. There is nothing to measure then."""
    floats = (w for w in model.weights if keras.backend.is_float_dtype(w.dtype))
    return not all(np.isfinite(to_host(weight)).all() for weight in floats)
