"""The settings that one kind of normalization layer hands on to another."""

import inspect
from typing import Any

from keras.layers import Layer

from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization


def shared_config(layer: Layer, kind: type[Layer]) -> dict[str, Any]:
    """The part of a normalization layer's config that both `kind` and SBN take."""
    names = set(inspect.signature(kind.__init__).parameters)
    names &= set(inspect.signature(SupervisedBatchNormalization.__init__).parameters)
    names |= {"name", "trainable", "activity_regularizer"}
    # None stands for each kind's own default.
    given = {key: value for key, value in layer.get_config().items() if value is not None}
    config = {key: value for key, value in given.items() if key in names}
    return config | {"dtype": layer.dtype_policy}
