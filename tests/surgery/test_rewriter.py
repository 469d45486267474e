"""The shapes of model that users bring, each taken through `convert`, saving and `fold`."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.layers import BatchNormalization as BN

from keras_sbn.surgery.convert import convert
from keras_sbn.surgery.fold import fold
from tests.surgery.networks import (
    IDS,
    SBN,
    Block,
    all_layers,
    assert_close,
    assert_independent,
    assert_weights_equal,
    bn_mlp,
    chain,
    of_kind,
    recalibrate,
    reloaded,
    rows,
    run,
    scramble,
)

X, Z = rows(4), rows(4, seed=1)
TOKENS = np.random.default_rng(0).integers(1, 6, (12, 5)) * (np.arange(5) <= IDS[:, None] + 1)


def sequential():
    return keras.Sequential([keras.Input((4,)), layers.Dense(4), BN(), layers.Dense(4)]), X


def sequential_built_by_a_call():
    model = keras.Sequential([layers.Dense(4), BN()])
    model(X[:5])
    return model, X


def nested_three_deep():
    backbone = chain(layers.Dense(4), keras.Sequential([layers.Dense(4), BN()]), BN())
    head = keras.Sequential([layers.Dense(4)])
    return keras.Sequential([keras.Input((4,)), backbone, head]), X


def siamese():
    a, b = keras.Input((4,)), keras.Input((4,))
    tower, norm = bn_mlp(), BN()
    return keras.Model([a, b], norm(tower(a)) - norm(tower(b))), [X, Z]


def shared_across_levels():
    dense, norm = layers.Dense(4), BN()
    inner = chain(dense, norm)
    a, b = keras.Input((4,)), keras.Input((4,))
    return keras.Model([a, b], [chain(inner)(a) + inner(b), norm(dense(b))]), [X, Z]


def dicts_in_and_out():
    inputs = {"zeta": keras.Input((4,), name="zeta"), "alpha": keras.Input((4,), name="alpha")}
    y = BN(name="norm")(inputs["zeta"] * 2 + inputs["alpha"])
    outputs = {"y": y, "head": layers.Dense(4, name="head")(y)}
    return keras.Model(inputs, outputs), {"zeta": X, "alpha": Z}


def nested_dicts():
    inner, _ = dicts_in_and_out()
    a, b = keras.Input((4,)), keras.Input((4,))
    outputs = inner({"zeta": a, "alpha": b})
    return keras.Model((a, b), [outputs["y"], layers.Dense(4)(outputs["head"])]), (X, Z)


def operations():
    x = keras.Input((4,))
    left, right = ops.split(BN()(x), 2, axis=1)
    y = ops.concatenate([ops.sin(left) * np.float32(3), ops.flip(right[:, :2], 1)], axis=-1)
    return keras.Model(x, ops.where(y > 0, BN()(inputs=y), -y)), X


def implicit_mask():
    tokens = keras.Input((5,), dtype="int32")
    x = BN()(layers.Embedding(6, 4, mask_zero=True)(tokens))
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x)), TOKENS.astype("int32")


def explicit_mask():
    tokens = keras.Input((5,), dtype="int32")
    x = BN()(layers.Embedding(6, 4)(tokens), mask=ops.not_equal(tokens, 0))
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x)), TOKENS.astype("int32")


def mask_into_nested():
    inner = chain(BN(), layers.GlobalAveragePooling1D(), shape=(5, 4))
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(6, 4)(tokens)
    return keras.Model(tokens, inner(x, mask=ops.not_equal(tokens, 0))), TOKENS.astype("int32")


def channels_first():
    return chain(BN(axis=1, center=False), BN(scale=False), shape=(5, 4)), rows(5, 4)


def adapted_preprocessing():
    normalization = layers.Normalization()
    normalization.adapt(X * 3 + 5)
    return chain(normalization, BN()), X


MODELS = [
    sequential,
    sequential_built_by_a_call,
    nested_three_deep,
    siamese,
    shared_across_levels,
    dicts_in_and_out,
    nested_dicts,
    operations,
    implicit_mask,
    explicit_mask,
    mask_into_nested,
    channels_first,
    adapted_preprocessing,
]


def with_context(inputs, ids=IDS):
    if isinstance(inputs, dict):
        return {**inputs, "context": ids}
    return [*keras.tree.flatten(inputs), ids]


@pytest.mark.parametrize("make", MODELS)
def test_convert_and_fold_keep_predictions_names_and_sharing(make, tmp_path):
    model, x = make()
    expected, weights = run(scramble(model), x), model.get_weights()
    config = model.to_json()

    converted = convert(model, 3)
    assert_close(run(converted, with_context(x)), expected)
    assert [n.name for n in of_kind(converted, SBN)] == [n.name for n in of_kind(model, BN)]
    assert not of_kind(converted, BN)
    assert len(converted.trainable_weights) == len(model.trainable_weights)
    assert_independent(converted, model)
    if not isinstance(model, keras.Sequential):
        assert converted.output_names == model.output_names

    def round_trip(result):
        # Keras cannot reload a layer that is shared across levels, even in the original model.
        return result if make is shared_across_levels else reloaded(result, tmp_path)

    loaded = round_trip(converted)
    assert_close(run(loaded, with_context(x)), expected)

    folded = fold(loaded, 1)
    x = list(x) if isinstance(x, tuple) else x
    assert_close(run(folded, x), expected)
    assert [i.name for i in folded.inputs] == [i.name for i in loaded.inputs if i.name != "context"]
    assert_close(run(round_trip(folded), x), expected)

    assert_weights_equal(model, weights)
    assert model.to_json() == config


@pytest.mark.one_backend
@pytest.mark.parametrize("make", MODELS)
def test_with_one_context_training_and_recalibration_agree_with_bn(make):
    """At momentum 0, one training call of the whole data leaves BN with the population's."""
    model, x = make()
    for layer in of_kind(scramble(model), BN):
        layer.momentum = 0.0
    data = with_context(x, IDS * 0)
    converted, recalibrated = convert(model, 1), convert(model, 1)
    assert_close(run(converted, data, training=True), run(model, x, training=True), 1e-4)
    if make not in (siamese, shared_across_levels):
        recalibrate(recalibrated, data, batch_size=6, verbose=0)
        for new, old in zip(of_kind(recalibrated, SBN), of_kind(model, BN), strict=True):
            assert_close(new.moving_mean.numpy()[0], old.moving_mean.numpy(), 1e-4)
            assert_close(new.moving_variance.numpy()[0], old.moving_variance.numpy(), 1e-4)


def test_a_nested_model_without_bn_keeps_its_class_and_its_one_input():
    model, _ = nested_three_deep()
    head = convert(model, 3).get_layer(model.layers[-1].name)
    assert isinstance(head, keras.Sequential)
    assert head is not model.layers[-1]


def test_frozen_flags_are_kept_at_every_level():
    backbone = chain(layers.Dense(4, name="thawed"), BN(name="inner"), name="backbone")
    backbone.trainable = False
    backbone.get_layer("thawed").trainable = True
    block = Block(layers.Dense(4), name="block")
    model = chain(backbone, block, BN(trainable=False, name="frozen"), BN(name="free"))
    block.weights[0].trainable = False

    def flags(m):
        real = [x for x in all_layers(m) if not isinstance(x, layers.InputLayer)]
        return {x.name: x.trainable for x in real}, [w.name for w in m.trainable_weights]

    converted = convert(model, 3)
    assert flags(converted) == flags(fold(converted, 0)) == flags(model)
    assert not converted.get_layer("backbone").trainable


@pytest.mark.parametrize("nested", [False, True])
def test_a_call_with_training_false_is_kept(nested):
    x = keras.Input((4,))
    model = scramble(keras.Model(x, (bn_mlp() if nested else BN())(x, training=False)))
    converted = convert(model, 3)
    folded = fold(converted, 0)
    # Keras 3.15 lets the outer `training` win, so compare with what the original does.
    expected = run(model, X, training=True)
    assert_close(run(converted, [X, IDS * 0], training=True), expected)
    assert_close(run(folded, X, training=True), expected)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_is_kept_whatever_the_global_policy(policy):
    keras.config.set_dtype_policy(policy)
    model = chain(bn_mlp(), BN(), layers.Dense(4, dtype="float32"))
    keras.config.set_dtype_policy("float32")
    converted = convert(model, 3)
    folded = fold(converted, 2)
    policies = {x.name: x.dtype_policy.name for x in all_layers(model) if x.weights}
    for result in (converted, folded):
        assert result.dtype_policy.name == policy
        assert {x.name: x.dtype_policy.name for x in all_layers(result) if x.weights} == policies
    assert_close(run(converted, [X, IDS]), run(model, X), 3e-2)
    assert_close(run(folded, X), run(model, X))
    recalibrate(converted, [X, IDS], verbose=0)
    assert {w.dtype for w in converted.weights} == {"float32"}


def test_unregistered_custom_objects_are_copied():
    def squash(x):
        return ops.tanh(x) / 2

    class Shrink(keras.regularizers.Regularizer):
        def __call__(self, x):
            return ops.sum(ops.abs(x))

        def get_config(self):
            return {}

    class Late(layers.Layer):
        def build(self, input_shape):
            self.dense = layers.Dense(4)

        def call(self, x):
            return self.dense(x)

        def compute_output_shape(self, input_shape):
            return input_shape

    model = chain(
        layers.Dense(4, activation=squash),
        layers.Lambda(lambda x: ops.square(x)),
        Block(Block(layers.Dense(4))),
        Late(),
        BN(gamma_regularizer=Shrink()),
    )
    expected = run(model, X)
    converted = convert(model, 3)
    assert_close(run(converted, [X, IDS]), expected)
    assert_close(run(fold(converted, 0), X), expected)
    assert_independent(converted, model)
    assert_close(ops.convert_to_numpy(converted.losses[0]), ops.convert_to_numpy(model.losses[0]))


def test_layers_that_hold_layers_are_copied_whole():
    hidden = keras.Sequential([layers.Dense(4), layers.Dropout(0.5)])
    recurrent = layers.Bidirectional(layers.GRU(2))
    model = chain(
        Block(hidden), layers.TimeDistributed(layers.Dense(4)), recurrent, BN(), shape=(5, 4)
    )
    expected = run(model, rows(5, 4))
    converted = convert(model, 3)
    assert_close(run(converted, [rows(5, 4), IDS]), expected)
    assert_independent(converted, model)


def test_lora_factors_are_copied_unmerged():
    model = bn_mlp()
    dense = model.get_layer("dense")
    dense.enable_lora(2, b_initializer="ones")
    converted = convert(model, 3)
    assert_weights_equal(converted.get_layer("dense"), dense.get_weights())
    assert len(converted.trainable_weights) == len(model.trainable_weights)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="lookups need TensorFlow")
def test_an_adapted_vocabulary_is_copied():
    lookup = layers.StringLookup(output_mode="one_hot")
    lookup.adapt(["a", "b", "b", "c"])
    word = keras.Input((), dtype="string")
    model = scramble(keras.Model(word, BN()(ops.cast(lookup(word), "float32"))))
    words = np.array(["a", "b", "c", "d"] * 3)
    assert_close(run(convert(model, 3), [words, IDS]), run(model, words))


def test_a_functional_subclass_and_a_compiled_model_are_read_by_their_graph():
    class Backbone(keras.Model):
        def __init__(self, width):
            x = keras.Input((4,))
            super().__init__(inputs=x, outputs=BN()(layers.Dense(width)(x)))

    model = scramble(Backbone(4))
    model.compile("sgd", lambda y, p: ops.abs(y - p))
    assert_close(run(convert(model, 3), [X, IDS]), run(model, X))


def test_an_optional_input_stays_optional():
    class AddIfGiven(layers.Layer):
        def call(self, x, extra):
            return x if extra is None else x + extra

    x, extra = keras.Input((4,), name="x"), keras.Input((4,), optional=True, name="extra")
    model = scramble(keras.Model({"x": x, "extra": extra}, BN()(AddIfGiven()(x, extra))))
    converted = convert(model, 3)
    assert converted.get_layer("extra").optional
    recalibrate(converted, {"x": X, "extra": None, "context": IDS}, verbose=0)
    assert_close(of_kind(converted, SBN)[0].moving_mean.numpy()[1], X[IDS == 1].mean(0))


def test_a_clash_with_the_name_context_is_resolved():
    model = chain(layers.Dense(4, name="context"), BN())
    assert_close(run(convert(model, 3), {"x": X, "context_1": IDS}), run(model, X))
    outer = convert(chain(model), 3)
    assert outer.inputs[-1].name == "context"
    assert_close(run(outer, [X, IDS]), run(model, X))
