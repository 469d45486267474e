import keras
import numpy as np
import pytest
from keras import layers
from keras.layers import BatchNormalization as BN

from keras_sbn import WSConv1D, WSConv2D, WSConv3D, WSDepthwiseConv2D
from keras_sbn.graph.finding import find_layers
from keras_sbn.layers.weight_standardization import WeightStandardized
from keras_sbn.surgery.to_norm_free import to_norm_free
from tests.surgery.networks import (
    assert_close,
    assert_independent,
    assert_weights_equal,
    chain,
    of_kind,
    reloaded,
    rows,
    run,
    sbn_mlp,
    scramble,
)

SHAPE = (4, 4, 4)
X = rows(*SHAPE)


def test_the_result_is_the_standardized_network_without_bn(tmp_path):
    conv = layers.Conv2D(4, 1, activation="relu", name="conv")
    model = scramble(keras.Sequential([keras.Input(SHAPE), conv, BN(), layers.Dense(4)]))
    weights = model.get_weights()
    result = to_norm_free(model, gamma=1.7)

    assert isinstance(result, keras.Sequential)
    assert [type(layer) for layer in result.layers] == [WSConv2D, layers.Dense]
    kernel = weights[0][0, 0]
    kernel = 1.7 * (kernel - kernel.mean(0)) / np.sqrt(4 * kernel.var(0))
    expected = np.maximum(X @ kernel + weights[1], 0) @ weights[-2] + weights[-1]
    assert_close(run(reloaded(result, tmp_path), X), expected)
    assert_weights_equal(model, weights)
    assert_independent(result, model)


def test_nested_shared_and_frozen_layers_and_output_names():
    conv = layers.Conv2D(4, 3, padding="same", groups=2, use_bias=False, trainable=False)
    model = chain(chain(conv, BN(), shape=SHAPE), conv, BN(name="out"), shape=SHAPE)
    result = to_norm_free(model, use_bias=True)
    (new,) = of_kind(result, layers.Conv2D)
    assert isinstance(new, WSConv2D)
    assert (new.groups, new.use_bias, result.trainable_weights) == (2, True, [])
    assert not of_kind(result, BN)
    assert result.output_names == ["out"]
    assert_close(run(result, X), run(new, run(new, X)))


def test_a_convolution_that_would_lose_its_bn_and_cannot_be_standardized_is_refused():
    model = chain(
        layers.DepthwiseConv2D(1, name="direct"),
        BN(),
        layers.SeparableConv2D(4, 1, name="never_normalized"),
        layers.Conv2D(4, 1, name="standardized"),
        BN(),
        layers.Conv2DTranspose(4, 1, name="far"),
        layers.ReLU(),
        chain(BN(), shape=SHAPE),
        shape=SHAPE,
    )
    with pytest.raises(ValueError, match=r"standardized: 'far' .Conv2DTranspose.\. Write"):
        to_norm_free(model)
    result = to_norm_free(model, all_convolutions=True)
    assert [layer.name for layer in of_kind(result, WeightStandardized)] == [
        "direct",
        "standardized",
    ]


def test_a_filter_of_one_weight_still_passes_its_input_on():
    model = chain(layers.Conv2D(3, 1), BN(), layers.Conv2D(2, 1), shape=(4, 4, 1))
    result = to_norm_free(model)
    assert run(result, X[..., :1]).std(axis=0).min() > 0.01


@pytest.mark.parametrize(
    ("kind", "args", "shape"),
    [
        (WSConv1D, (4, 2), (4, 4)),
        (WSConv3D, (4, 2), (2, 2, 2, 4)),
        (WSDepthwiseConv2D, (2,), SHAPE),
    ],
)
def test_other_kinds_are_replaced_unless_that_is_turned_off(kind, args, shape):
    conv = kind.stock_class(*args, use_bias=False, name="conv")
    model = chain(conv, BN(), shape=shape)
    assert type(to_norm_free(model, all_convolutions=False).get_layer("conv")) is kind.stock_class
    assert type(to_norm_free(chain(conv, shape=shape)).get_layer("conv")) is kind
    result = to_norm_free(model, use_bias=True, kernel_regularizer="l2")
    new = result.get_layer("conv")
    assert type(new) is kind and new.use_bias and len(result.losses) == 1
    assert_close(new.kernel.numpy(), conv.kernel.numpy())


def test_errors():
    with pytest.raises(ValueError, match="has no BatchNormalization, and no convolution"):
        to_norm_free(chain(layers.Dense(4)))
    with pytest.raises(ValueError, match="`fold` first"):
        to_norm_free(sbn_mlp())
    model = chain(layers.Conv2D(4, 1), shape=SHAPE)
    with pytest.raises(ValueError, match=r"cannot be given: \['filters'\]"):
        to_norm_free(model, filters=8)
    with pytest.raises(ValueError, match="gamma=-1"):
        to_norm_free(model, gamma=-1)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_argument_trainable_overrides_the_convolutions(trainable):
    model = chain(layers.Conv2D(2, 2, trainable=not trainable), shape=(2, 2, 2))
    result = to_norm_free(model, trainable=trainable)
    assert [weight.trainable for weight in result.weights] == [trainable] * 3


class Block(layers.Layer):
    def __init__(self, activation=keras.ops.relu, **kwargs):
        super().__init__(**kwargs)
        self.activation = activation
        self.convolutions = [layers.Conv2D(32, 1) for _ in range(2)]
        self.norms = [BN(), BN()]

    def build(self, shape):
        for layer in (*self.convolutions, *self.norms):
            layer.build(shape)

    def call(self, x, training=None):
        y = x
        for conv, norm in zip(self.convolutions, self.norms, strict=True):
            y = conv(self.activation(norm(y, training=training)))
        return x + y


class Stack(keras.Model):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.one_backend
@pytest.mark.parametrize("form", ["graph", "custom layers", "subclass"])
def test_residual_blocks_add_to_the_variance_as_in_brock_et_al(form):
    x = np.random.default_rng(0).normal(size=(8, 8, 8, 32)).astype("float32")
    blocks = [Block() for _ in range(6)]
    if form == "subclass":
        model = Stack(blocks)
        model(x)
    else:
        y = inputs = keras.Input(x.shape[1:])
        for block in blocks:
            y = block.call(y) if form == "graph" else block(y)
        model = keras.Model(inputs, y)
    result = to_norm_free(model)
    gains = np.array([x.gain.numpy()[0] / 1.71286 for x in find_layers(result, WSConv2D)])
    assert_close(gains[::2], np.ones(6), 1e-4)
    assert_close(gains[1::2], 0.2 / np.sqrt(1 + 0.04 * np.arange(6)), 1e-4)
    assert run(result, x).var() == pytest.approx(1 + 6 * 0.04, rel=0.1)


@pytest.mark.one_backend
def test_a_projection_keeps_its_gain_and_only_a_relu_needs_making_up_for():
    inputs = keras.Input(SHAPE)
    x = layers.ReLU()(inputs)
    y = layers.ReLU()(BN()(layers.Conv2D(8, 1, name="first")(x)))
    y = BN()(layers.Conv2D(8, 1, name="last")(y))
    y = layers.Add()([y, BN()(layers.Conv2D(8, 1, name="projection")(x))])
    result = to_norm_free(keras.Model(inputs, layers.Conv2D(8, 1, name="linear")(y)))
    gains = {layer.name: layer.gain.numpy()[0] for layer in find_layers(result, WSConv2D)}
    expected = {"first": 1.713, "last": 0.2 * 1.713, "projection": 1.713, "linear": 1}
    assert gains == pytest.approx(expected, abs=1e-3)


@pytest.mark.one_backend
def test_a_deep_network_whose_branches_cannot_be_seen_is_refused():
    class Opaque(Stack):
        def call(self, x):
            return super().call(x * float(keras.ops.convert_to_numpy(x).max() < np.inf))

        def compute_output_shape(self, shape):
            return shape

    model = Opaque([Block() for _ in range(5)])
    model(np.ones((1, 1, 1, 32), "float32"))
    with pytest.raises(ValueError, match=r"cannot be followed.*`gain_initializer`"):
        to_norm_free(model)
    result = to_norm_free(model, gain_initializer="ones")
    assert {layer.gain.numpy()[0] for layer in find_layers(result, WSConv2D)} == {1}
