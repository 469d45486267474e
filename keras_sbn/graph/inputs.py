"""What a model takes: as symbolic tensors, and as made-up values to try it on."""

from typing import Any

import keras
import numpy as np
from keras import KerasTensor, ops, tree

from keras_sbn.graph.finding import describe
from keras_sbn.graph.steps import new_inputs

_FREE_SIZE = 32


def input_specs(model: keras.Model) -> Any:
    """New `keras.Input`s like those of any built model.

    A subclassed model remembers only the shapes of its first call, so its inputs are floats.
    """
    if isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "inputs"):
        return new_inputs(model)
    if (shapes := input_shapes(model)) is None:
        raise ValueError(
            f"Argument `model` must be built, but {describe(model)} is not. Call it on a batch."
        )

    def spec(shape: Any, name: str | None = None) -> Any:
        if isinstance(shape, dict):
            return {key: spec(part, key) for key, part in shape.items()}
        if any(tree.is_nested(part) for part in shape):
            return [spec(part) for part in shape]
        return keras.Input(tuple(shape[1:]), name=name)

    return spec(shapes)


def input_shapes(layer: keras.Layer) -> Any:
    """The shapes that `layer` was built for, or None."""
    if isinstance(layer, keras.Function):
        return tree.map_structure(lambda x: x.shape, layer.input)
    return (layer.get_build_config() or {}).get("input_shape")


def made_up(structure: Any, rows: int) -> Any:
    """`structure` with values for its symbolic tensors: noise, or zeros where ids may be meant."""
    rng = np.random.default_rng(0)

    def value(x: KerasTensor) -> Any:
        shape = [size or (_FREE_SIZE if axis else rows) for axis, size in enumerate(x.shape)]
        if "float" in x.dtype and shape[1:] not in ([], [1]):
            return ops.cast(rng.normal(size=shape).astype("float32"), x.dtype)
        return ops.full(shape, int(x.dtype == "bool"), x.dtype)

    return tree.map_structure(lambda x: value(x) if isinstance(x, KerasTensor) else x, structure)


def same_values(first: Any, second: Any) -> bool:
    """Whether two structures of tensors agree, up to the rounding of an accelerator."""
    a, b = (
        [ops.convert_to_numpy(ops.cast(x, "float32")) for x in tree.flatten(y) if ops.is_tensor(x)]
        for y in (first, second)
    )
    return [x.shape for x in a] == [x.shape for x in b] and all(
        np.allclose(x, y, rtol=1e-3, atol=1e-5, equal_nan=True) for x, y in zip(a, b, strict=True)
    )
