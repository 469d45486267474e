"""The user's model: what `compare` requires of it, and its copies."""

import collections
from typing import Any

import keras
import numpy as np
from keras.layers import BatchNormalization, LayerNormalization

from keras_sbn.graph.copying import copy_model
from keras_sbn.graph.finding import describe, find_layers
from keras_sbn.graph.inputs import input_specs
from keras_sbn.graph.steps import is_graph
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.optimizers.copying import copy_optimizer
from keras_sbn.runtime.host import to_host
from keras_sbn.surgery.convert import convert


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
    return int(np.prod(shapes[0][1:]))


def norm_to_replace(model: keras.Model, frozen_will_do: bool) -> type[keras.Layer]:
    """BatchNormalization if `model` has any that SBN can replace, or else LayerNormalization."""
    for kind in (BatchNormalization, LayerNormalization):
        adaptable = frozen_will_do and kind is BatchNormalization
        if any(layer.trainable or adaptable for layer in find_layers(model, kind)):
            convert(model, 2, replace=kind)  # What it refuses should fail before any training.
            return kind
    frozen = find_layers(model, (BatchNormalization, LayerNormalization))
    raise ValueError(
        "`model` must have a trainable BatchNormalization or LayerNormalization for SBN to "
        f"replace, but {describe(model)} has {'only frozen ones' if frozen else 'none'}."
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


def compile_like(model: keras.Model, copy: keras.Model) -> None:
    """Gives `copy` the loss and the metrics of `model`, and an optimizer with the same recipe."""
    originals = _weights_by_name(model)
    pairs = [(originals[key], w) for key, w in _weights_by_name(copy).items() if key in originals]
    optimizer = copy_optimizer(model.optimizer, pairs)
    config = model.get_compile_config()
    metrics = {}
    for key in ("metrics", "weighted_metrics"):
        try:
            metrics[key] = keras.saving.deserialize_keras_object(config[key])
        except (TypeError, ValueError):  # An unregistered metric; only a callback would miss it.
            continue
    copy.compile(
        optimizer,
        model.loss,
        loss_weights=config["loss_weights"],
        run_eagerly=model.run_eagerly,
        steps_per_execution=model.steps_per_execution,
        jit_compile=model.jit_compile,
        **metrics,
    )


def _weights_by_name(model: keras.Model) -> dict[tuple[Any, ...], keras.Variable]:
    """A copy keeps the names of a weight and its layer, but not the path that leads to them."""
    times: collections.Counter[tuple[str, ...]] = collections.Counter()
    found = {}
    for weight in model.trainable_weights:
        name = tuple(weight.path.split("/")[-2:])
        found[name, times[name]] = weight  # Nested models may each have a layer of one name.
        times[name] += 1
    return found


def diverged(model: keras.Model) -> bool:
    """Whether training left NaN or inf in a weight. There is nothing to measure then."""
    floats = (w for w in model.weights if keras.backend.is_float_dtype(w.dtype))
    return not all(np.isfinite(to_host(weight)).all() for weight in floats)
