"""What Keras expects of any layer: a config, saving, shape inference and mixed precision.

Every exported or registered layer needs a row in `CASES`. Give each of its own arguments a value
other than the default there, so that a config that drops one fails.
"""

import inspect
import json
from dataclasses import dataclass, field

import keras
import numpy as np
import pytest
from keras import ops, tree
from numpy.testing import assert_allclose, assert_array_equal

import keras_sbn
from keras_sbn.contexts.custom_layers import ScopedBatchNormalization
from keras_sbn.graph.edited import Removed
from keras_sbn.layers.context_head import ContextHead
from keras_sbn.layers.folded_batch_normalization import FoldedBatchNormalization
from keras_sbn.layers.input_normalization import InputNormalization
from keras_sbn.layers.position_embedding import PositionEmbedding
from tests.running import to_numpy, to_tensors

AFFINE = {
    "momentum": 0.5,
    "epsilon": 0.01,
    "center": False,
    "gamma_regularizer": "l2",
    "gamma_constraint": "non_neg",
}
VIEW = {"seed": 3, "data_format": "channels_first"}


@dataclass
class Case:
    kind: type
    arguments: dict = field(default_factory=dict)
    shape: tuple = (6, 4, 4)
    free_axes: tuple = (0, 1)  # of `shape`: the sizes that a model may leave open
    context: bool = False  # whether it takes `[x, ids]`

    def inputs(self, rows=6):
        # Eighths are exact in half precision, so that every policy gets the same input.
        x = np.random.default_rng(0).integers(-16, 32, (rows, *self.shape)).astype("float32") / 8
        return [x, np.arange(rows, dtype="int32") % 3] if self.context else x

    def model(self, free=False):
        """A model of the one layer, with the same weights each time, none at its initial value."""
        shape = [None if free and i in self.free_axes else n for i, n in enumerate(self.shape)]
        inputs = keras.Input(shape)
        inputs = [inputs, keras.Input((), dtype="int32")] if self.context else inputs
        layer = self.kind(**self.arguments)
        model = keras.Model(inputs, layer(inputs))
        rng = np.random.default_rng(1)
        for weight in layer.weights:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape).astype("float32"))
        return model, layer


CASES = [
    Case(
        keras_sbn.SupervisedBatchNormalization,
        {"num_contexts": 3, "priors": [0.5, 0.25, 0.25], "prior_scaling": False, **AFFINE}
        | {"per_context_affine": True, "min_samples": 3, "axis": 1},
        free_axes=(1, 2),
        context=True,
    ),
    Case(keras_sbn.ModeNormalization, {"num_modes": 2, **AFFINE}),
    Case(keras_sbn.MixtureNormalization, {"num_components": 2, "em_steps": 1, **AFFINE}),
    Case(
        keras_sbn.WSConv2D,
        {"filters": 2, "kernel_size": (3, 3), "gamma": 1.7, "epsilon": 50.0, "use_gain": False}
        | {"groups": 2, "use_bias": False, "kernel_regularizer": "l2"},
    ),
    Case(
        keras_sbn.WSConv1D, {"filters": 2, "kernel_size": (3,), "padding": "causal"}, (6, 4), (0,)
    ),
    Case(keras_sbn.WSConv3D, {"filters": 2, "kernel_size": (2, 2, 2), "gamma": 1.7}, (3, 3, 2, 2)),
    Case(keras_sbn.WSDepthwiseConv2D, {"kernel_size": (3, 3), "depth_multiplier": 2}),
    Case(keras_sbn.KMeansAssignment, {"num_contexts": 3}, free_axes=()),
    Case(keras_sbn.RandomShift, {"max_shift": 2, **VIEW}, free_axes=(1, 2)),
    Case(
        keras_sbn.StrongAugmentation,
        dict.fromkeys(["geometry", "clutter", "blur", "color", "invert", "cutout"], 0.7)
        | {"value_range": (-2.0, 4.0), **VIEW},
        shape=(3, 6, 4),
        free_axes=(1, 2),
    ),
    Case(
        keras_sbn.SignalAugmentation,
        {"shift": 0.5, "gain": 0.1, "noise": 0.2, "mask": 0.4, **VIEW},
        shape=(3, 6),
        free_axes=(1,),
    ),
    Case(ScopedBatchNormalization, {"num_contexts": 3, **AFFINE}, context=True),
    Case(FoldedBatchNormalization, AFFINE),
    Case(Removed),
    Case(PositionEmbedding, shape=(5, 4), free_axes=()),
]
every_layer = pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind.__name__)


def call(model, inputs, training):
    y = model(to_tensors(inputs), training=training)
    return to_numpy(ops.cast(y, "float32"))


def test_every_layer_has_a_case():
    exported = [getattr(keras_sbn, name) for name in keras_sbn.__all__]
    registered = [v for k, v in keras.saving.get_custom_objects().items() if "keras_sbn>" in k]
    layers = {
        kind
        for kind in exported + registered
        if isinstance(kind, type) and issubclass(kind, keras.Layer)
        if not issubclass(kind, keras.Model)
    }
    # Only a ContextModel holds these two, and tests/adaptation runs them inside one.
    assert layers - {ContextHead, InputNormalization} == {case.kind for case in CASES}


@every_layer
def test_the_config_holds_every_argument(case):
    layer = case.kind(**case.arguments, name="mine", trainable=False, dtype="mixed_float16")
    config = layer.get_config()
    own = inspect.signature(case.kind.__init__).parameters.values()
    named = {p.name for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} - {"self"}
    assert named <= config.keys() or "__init__" not in vars(case.kind)
    for name, value in case.arguments.items():
        if name.endswith(("_regularizer", "_constraint")):
            assert config[name] is not None
        else:
            assert_array_equal(config[name], value, name)

    stored = json.dumps(keras.saving.serialize_keras_object(layer))
    copy = keras.saving.deserialize_keras_object(json.loads(stored))
    assert type(copy) is case.kind and copy.get_config() == config
    assert (copy.name, copy.trainable, copy.compute_dtype) == ("mine", False, "float16")


@every_layer
def test_a_saved_model_keeps_its_weights_and_predictions(case, tmp_path):
    model, layer = case.model(free=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[-1].get_config() == layer.get_config()
    for found, wanted in zip(loaded.weights, model.weights, strict=True):
        assert (found.name, found.trainable) == (wanted.name, wanted.trainable)
        assert_array_equal(found.numpy(), wanted.numpy())
    assert_allclose(
        loaded.predict_on_batch(case.inputs()), call(model, case.inputs(), False), atol=1e-5
    )


@every_layer
def test_the_inferred_shape_and_dtype_are_the_real_ones(case):
    (fixed, layer), (free, _) = case.model(), case.model(free=True)
    shapes = tree.map_structure(lambda x: x.shape, fixed.input)
    assert tuple(layer.compute_output_shape(shapes)) == fixed.output.shape
    for known, size in zip(free.output.shape, fixed.output.shape, strict=True):
        assert known in (None, size)
    for training in (False, True):
        y = free(to_tensors(case.inputs()), training=training)
        assert (tuple(y.shape), ops.dtype(y)) == ((6, *fixed.output.shape[1:]), fixed.output.dtype)


@every_layer
@pytest.mark.parametrize(("policy", "step"), [("mixed_float16", 2**-10), ("mixed_bfloat16", 2**-7)])
def test_mixed_precision_keeps_float32_weights_and_only_rounds(case, policy, step):
    full, _ = case.model()
    keras.config.set_dtype_policy(policy)
    half, layer = case.model()
    assert {weight.dtype for weight in layer.weights} <= {"float32"}
    assert half.output.dtype in (policy.removeprefix("mixed_"), "int32")
    for training in (False, True):
        expected = call(full, case.inputs(), training)
        found = call(half, case.inputs(), training)
        assert_allclose(found, expected, atol=2 * step * np.abs(expected).max())
    for found, wanted in zip(half.get_weights(), full.get_weights(), strict=True):
        assert_allclose(found, wanted, rtol=1e-5)
    assert ops.dtype(half(to_tensors(case.inputs()))) == half.output.dtype
