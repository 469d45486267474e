"""FedWon's recipe (Zhuang and Lyu): no BN, and convolutions with standardized weights."""

import warnings
from typing import Any

import keras
from keras import layers

from keras_sbn.graph.copying import custom_objects
from keras_sbn.graph.finding import check_not_overridden, describe, find_layers, sublayers
from keras_sbn.graph.inlining import inline, is_weightless
from keras_sbn.graph.rewriter import Rewriter
from keras_sbn.graph.steps import is_graph, needed
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.layers.weight_standardization import WeightStandardized
from keras_sbn.layers.ws_conv1d import WSConv1D
from keras_sbn.layers.ws_conv2d import WSConv2D
from keras_sbn.layers.ws_conv3d import WSConv3D
from keras_sbn.layers.ws_depthwise_conv2d import WSDepthwiseConv2D
from keras_sbn.runtime.host import copy_weights

_STANDARDIZED = {x.stock_class: x for x in (WSConv1D, WSConv2D, WSConv3D, WSDepthwiseConv2D)}
_FIXED = {"name", "filters", "kernel_size", "groups", "depth_multiplier", "lora_rank"}
_CONVOLUTIONS = (
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
    layers.ConvLSTM1D,
    layers.ConvLSTM2D,
    layers.ConvLSTM3D,
)


def to_norm_free(
    model: keras.Model, *, all_convolutions: bool = False, **conv_args: Any
) -> keras.Model:
    """Returns a copy of `model` without BN, and with `WSConv2D` in the place of `Conv2D`.

    Kernels, biases and all other weights are copied, but the copy computes another function and
    must be trained. A convolution that loses its BN and is not replaced is named in a warning.
    Separable and transposed ones, `DepthwiseConv1D` and subclasses are never replaced. A BN that
    is an output becomes an `Identity`, which keeps the output's name.

    Args:
        model: A built model without SBN layers. It is left as it was.
        all_convolutions: Whether `Conv1D`, `Conv3D` and `DepthwiseConv2D` are replaced too, by
            `WSConv1D`, `WSConv3D` and `WSDepthwiseConv2D`.
        **conv_args: Arguments of the new layers, which override those taken from the old ones. A
            convolution before a BN often has no bias, and `use_bias=True` adds one.

    Raises:
        ValueError: If there is nothing to change, or a layer cannot be reached or replaced.

    Example:
        ```python
        import keras_sbn

        network = keras_sbn.models.sensor_cnn((24, 8), num_classes=6)
        result = keras_sbn.to_norm_free(network, all_convolutions=True, use_bias=True)
        assert isinstance(result.get_layer("conv_1"), keras_sbn.WSConv1D)
        ```
    """
    kinds = replaced_kinds(all_convolutions)
    if supervised := find_layers(model, SupervisedBatchNormalization):
        raise ValueError(
            f"Argument `model` must hold no SBN layer, but has {describe(supervised[0])}. "
            "Pass it through `fold` first."
        )
    found = find_layers(model, (layers.BatchNormalization, *kinds))
    norms = [x for x in found if isinstance(x, layers.BatchNormalization)]
    convolutions = [x for x in found if type(x) in kinds]
    if not norms and not convolutions:
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(
            f"Argument `model` must hold a layer to replace, but {describe(model)} has no "
            f"BatchNormalization or {names}. {option_advice(sublayers(model))}".strip()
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

    # With nothing standardized, every convolution is worth naming, wherever the BN stood.
    suspects = (_normalized(model) if convolutions else sublayers(model)) if norms else []
    bare = [x for x in suspects if isinstance(x, _CONVOLUTIONS) and x not in standardized]
    if bare := [x for x in bare if not isinstance(x, WeightStandardized)]:
        warnings.warn(
            f"{option_advice(bare)} These convolutions lose their BatchNormalization and are not "
            f"standardized: {', '.join(map(describe, bare))}.".strip(),
            stacklevel=2,
        )
    return result


def replaced_kinds(all_convolutions: bool) -> dict[type[layers.Layer], Any]:
    """Each Keras convolution that is replaced, and the class that takes its place."""
    if not isinstance(all_convolutions, bool):
        raise ValueError(f"`all_convolutions` must be True or False. Received: {all_convolutions=}")
    return _STANDARDIZED if all_convolutions else {layers.Conv2D: WSConv2D}


def option_advice(left: list[layers.Layer]) -> str:
    """A sentence that names the option, if it would replace any of the layers that were `left`."""
    names = [k.__name__ for k in _STANDARDIZED if k is not layers.Conv2D and k in map(type, left)]
    return f"Pass `all_convolutions=True` to standardize {', '.join(names)} too." if names else ""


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
