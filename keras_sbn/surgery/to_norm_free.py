"""FedWon's recipe (Zhuang and Lyu): no BN, and convolutions with standardized weights."""

from typing import Any

import keras
from keras import layers

from keras_sbn.graph.copying import custom_objects
from keras_sbn.graph.finding import check_not_overridden, describe, find_layers, sublayers
from keras_sbn.graph.inlining import inline, is_weightless
from keras_sbn.graph.rewriter import Rewriter
from keras_sbn.graph.steps import is_graph, needed
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.layers.weight_standardization import (
    WeightStandardized,
    WSConv1D,
    WSConv2D,
    WSConv3D,
    WSDepthwiseConv2D,
)
from keras_sbn.runtime.host import copy_weights
from keras_sbn.surgery.first_gains import set_first_gains

_STANDARDIZED = {x.stock_class: x for x in (WSConv1D, WSConv2D, WSConv3D, WSDepthwiseConv2D)}
_FIXED = {"name", "filters", "kernel_size", "groups", "depth_multiplier", "lora_rank"}
_CONVOLUTIONS = tuple(kind for name, kind in vars(layers).items() if "Conv" in name)


def to_norm_free(
    model: keras.Model, *, all_convolutions: bool | None = None, **conv_args: Any
) -> keras.Model:
    """Returns a copy of `model` without BN, and with standardized convolutions such as `WSConv2D`.

    Kernels, biases and all other weights are copied, but the copy computes another function and
    must be trained. Unless a `gain_initializer` is given, the gains start so that ReLUs and
    residual blocks about keep the variance. A BN that is an output becomes an `Identity`, which
    keeps the output's name.

    Args:
        model: A built model without SBN layers. It is left as it was.
        all_convolutions: True replaces `Conv1D`, `Conv2D`, `Conv3D` and `DepthwiseConv2D`, and
            False only `Conv2D`. Either leaves the other kinds, and subclasses, as they are. None
            refuses a model in which one of those would lose its BN. Otherwise it means True,
            except for a network of `Conv2D` layers in which no other kind has a BN.
        **conv_args: Arguments of the new layers, which override those taken from the old ones. A
            convolution before a BN often has no bias, and `use_bias=True` adds one.

    Raises:
        ValueError: If there is nothing to change, or a layer cannot be reached or replaced.

    Example:
        ```python
        import keras_sbn

        network = keras_sbn.models.sensor_cnn((24, 8), num_classes=6)
        result = keras_sbn.to_norm_free(network, use_bias=True)
        assert isinstance(result.get_layer("conv_1"), keras_sbn.WSConv1D)
        ```
    """
    if supervised := find_layers(model, SupervisedBatchNormalization):
        raise ValueError(
            f"Argument `model` must hold no SBN layer, but has {describe(supervised[0])}. "
            "Pass it through `fold` first."
        )
    norms = find_layers(model, layers.BatchNormalization)
    convolutions = to_standardize(model, all_convolutions)
    if not norms and not convolutions:
        raise ValueError(
            f"Argument `model` must hold a layer to replace, but {describe(model)} has no "
            f"BatchNormalization, and no convolution to standardize with {all_convolutions=}."
        )
    if fixed := conv_args.keys() & _FIXED:
        raise ValueError(
            "Each new layer takes the name and the kernel of the one it replaces, so these "
            f"arguments cannot be given: {sorted(fixed)}"
        )
    for norm in norms:
        check_not_overridden(norm, layers.BatchNormalization)

    standardized = {old: _standardized(old, conv_args) for old in convolutions}
    result = Rewriter(dict.fromkeys(norms) | standardized).rewrite(model)
    for old, new in standardized.items():
        copy_weights(old, new)
        if "trainable" in conv_args:
            new.trainable = conv_args["trainable"]
    if standardized and "gain_initializer" not in conv_args:
        set_first_gains(result, list(standardized.values()))
    return result


def to_standardize(model: keras.Model, all_convolutions: bool | None) -> list[layers.Layer]:
    """The convolutions that `to_norm_free` replaces."""
    if not isinstance(all_convolutions, bool | None):
        raise ValueError(
            f"`all_convolutions` must be a bool or None. Received: {all_convolutions=}"
        )
    found = [x for x in find_layers(model, _CONVOLUTIONS) if not isinstance(x, WeightStandardized)]
    if all_convolutions is None:
        others = [x for x in _normalized(model) if x in found and type(x) is not layers.Conv2D]
        if bare := [x for x in others if type(x) not in _STANDARDIZED]:
            raise ValueError(
                "These convolutions would lose their BatchNormalization, and cannot be "
                f"standardized: {', '.join(map(describe, bare))}. Write them with other layers, or "
                "pass `all_convolutions=True` to convert the model all the same."
            )
        all_convolutions = bool(others) or not find_layers(model, layers.Conv2D)
    kinds = _STANDARDIZED if all_convolutions else [layers.Conv2D]
    return [x for x in found if type(x) in kinds]


def _standardized(old: layers.Layer, conv_args: dict[str, Any]) -> WeightStandardized:
    if isinstance(old, layers.DepthwiseConv2D):  # it has `depthwise_regularizer` and the like
        conv_args = {key.replace("kernel_", "depthwise_"): x for key, x in conv_args.items()}
    else:
        conv_args = {key: x for key, x in conv_args.items() if not key.startswith("depthwise_")}
    with custom_objects(old):
        config = old.get_config() | {"dtype": old.dtype_policy} | conv_args
        return _STANDARDIZED[type(old)](**config)


def _normalized(model: keras.Model) -> list[layers.Layer]:
    """The layers that feed a BN, directly or through weightless steps.

    The order of calls within a custom layer is unknown, so it stands for all that it holds.
    """
    if not find_layers(model, layers.BatchNormalization):
        return []
    if not is_graph(model):
        return sublayers(model)

    def parts(operation: Any) -> list[Any]:
        return [operation, *sublayers(operation)] if isinstance(operation, layers.Layer) else []

    steps = inline(model).steps
    norms = [
        step
        for step in steps
        if any(isinstance(x, layers.BatchNormalization) for x in parts(step.operation))
    ]
    feeding = needed(steps, [step.inputs for step in norms], is_weightless)[0]
    return list(dict.fromkeys(x for step in [*feeding, *norms] for x in parts(step.operation)))
