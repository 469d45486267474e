import keras
import numpy as np
import pytest
from keras import ops

from keras_sbn import ModeNormalization, SupervisedBatchNormalization

to_numpy = ops.convert_to_numpy


def reference(x, gamma, beta, kernel, bias, mean, variance, training, momentum=0.9):
    """The output and the new state, one mode at a time, in float64. Channels are last."""
    rows = x.astype("float64").reshape(len(x), -1, x.shape[-1])
    odds = np.exp(rows.mean(1) @ kernel + bias)
    gates = odds / odds.sum(1, keepdims=True)
    y, mean, variance = 0, mean.copy(), variance.copy()
    for k, gate in enumerate(gates.T):
        m, v = mean[k].copy(), variance[k].copy()
        if training:
            m = np.average(rows.mean(1), axis=0, weights=gate)
            v = np.average(((rows - m) ** 2).mean(1), axis=0, weights=gate)
            rate = (1 - momentum) * min(1, gate.sum())
            mean[k] += rate * (m - mean[k])
            variance[k] += rate * (v - variance[k])
        y = y + gate[:, None, None] * (rows - m) / np.sqrt(v + 1e-3)
    return (gamma * y + beta).reshape(x.shape), mean, variance


def random_layer(shape, rng):
    layer = ModeNormalization(3, momentum=0.9)
    layer.build(shape)
    weights = [rng.normal(size=w.shape) for w in layer.weights]
    layer.set_weights([*weights[:-1], np.exp(weights[-1])])
    return layer


@pytest.mark.parametrize("shape", [(6, 4), (6, 3, 2, 4)])
@pytest.mark.parametrize("training", [True, False])
def test_matches_numpy(shape, training):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 2, shape).astype("float32")
    layer = random_layer(shape, rng)
    expected = reference(x, *layer.get_weights(), training)
    y = to_numpy(layer(x, training=training))
    for got, wanted in zip([y, *layer.get_weights()[-2:]], expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_gradients_to_the_gates_and_the_input_match_finite_differences():
    rng = np.random.default_rng(1)
    x, target = rng.normal(size=(2, 6, 5, 4)).astype("float32")
    layer = random_layer(x.shape, rng)
    dense = keras.layers.Dense(4, use_bias=False)
    model = keras.Sequential([keras.Input((5, 4)), dense, layer])
    before = [w.astype("float64") for w in model.get_weights()]
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(x, target)

    def loss(index, change):
        kernel, *weights = (w + change if i == index else w for i, w in enumerate(before))
        return np.mean((reference(x @ kernel, *weights, True)[0] - target) ** 2)

    for index, after in enumerate(model.get_weights()[:5]):
        direction = rng.normal(size=after.shape)
        slope = (loss(index, 1e-6 * direction) - loss(index, -1e-6 * direction)) / 2e-6
        assert np.sum((before[index] - after) * direction) == pytest.approx(slope, rel=2e-3)


def test_is_sbn_with_the_gates_as_memberships():
    x = np.random.default_rng(2).normal(size=(6, 3, 2, 4)).astype("float32")
    layer, sbn = ModeNormalization(3), SupervisedBatchNormalization(3, prior_scaling=False)
    y = layer(x, training=True)
    gates = ops.softmax(x.mean((1, 2)) @ to_numpy(layer.gate_kernel))
    expected = sbn([ops.convert_to_tensor(x), gates], training=True)
    np.testing.assert_allclose(to_numpy(y), to_numpy(expected), atol=1e-5)


def test_a_mode_that_no_row_enters_keeps_its_statistics():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(6, 3, 2, 4)).astype("float32")
    layer = random_layer(x.shape, rng)
    layer.gate_bias.assign([0.0, 0.0, -1000.0])
    before = layer.get_weights()
    assert np.isfinite(to_numpy(layer(x, training=True))).all()
    for old, new in zip(before[-2:], layer.get_weights()[-2:], strict=True):
        np.testing.assert_array_equal(new[2], old[2])
        assert (new[:2] != old[:2]).all()
