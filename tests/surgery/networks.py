"""Small models with non-trivial weights, and ways to compare them."""

import functools

import keras
import numpy as np
from keras import layers

import keras_sbn
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization as SBN

ROWS = 12
IDS = np.arange(ROWS, dtype="int32") % 3

# The arithmetic is tested on fewer rows than these accept by default.
add_context = functools.partial(keras_sbn.add_context, check_rows=False)
recalibrate = functools.partial(keras_sbn.recalibrate, check_rows=False)
Recalibrate = functools.partial(keras_sbn.Recalibrate, check_rows=False)


def rows(*shape, seed=0, count=ROWS):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype("float32")


def all_layers(model):
    found = {}
    for layer in model.layers:
        found.update(
            dict.fromkeys(all_layers(layer) if isinstance(layer, keras.Model) else [layer])
        )
    return list(found)


def of_kind(model, kind):
    return [layer for layer in all_layers(model) if isinstance(layer, kind)]


def scramble(model, seed=0):
    """Gives every normalization layer weights unlike its initial ones, and marks contexts seen."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance", "gain", "samples_seen"):
            weight.assign(rng.uniform(0.6, 1.4, weight.shape).astype("float32"))
        elif weight.name in ("beta", "moving_mean", "bias"):
            weight.assign(rng.normal(0, 0.3, weight.shape).astype("float32"))
    return model


def run(model, inputs, **kwargs):
    outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs), **kwargs)
    return keras.tree.map_structure(
        lambda y: keras.ops.convert_to_numpy(keras.ops.cast(y, "float32")), outputs
    )


def assert_close(actual, expected, tolerance=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    for a, b in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)


def assert_weights_equal(model, weights):
    for actual, expected in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(actual, expected)


def assert_independent(first, second):
    assert not set(map(id, first.variables)) & set(map(id, second.variables))


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def chain(*stack, shape=(4,), **kwargs):
    """A Functional model that applies `stack` in order."""
    x = inputs = keras.Input(shape, name="x")
    for layer in stack:
        x = layer(x)
    return scramble(keras.Model(inputs, x, **kwargs))


def bn_mlp(**bn_args):
    return chain(
        layers.Dense(4, name="dense"),
        layers.BatchNormalization(name="norm", **bn_args),
        layers.Dense(4, activation="tanh", name="out"),
    )


def sbn_mlp(depth=2, context=None, **sbn_args):
    """`depth` times: dense, SBN with three contexts, tanh, dropout."""
    x = inputs = keras.Input((4,), name="x")
    context = keras.Input((), dtype="int32", name="context") if context is None else context
    for i in range(depth):
        x = SBN(3, name=f"norm{i}", **sbn_args)([layers.Dense(4, name=f"dense{i}")(x), context])
        x = layers.Dropout(0.5)(layers.Activation("tanh")(x))
    return scramble(keras.Model([inputs, context], x))


def population_by_numpy(model, x, memberships):
    """What the layers of `sbn_mlp` should hold after seeing `x`: (mean, variance) for each."""
    x, result = x.astype("float64"), []
    share = memberships / memberships.sum(0)
    for i in range(len(of_kind(model, SBN))):
        norm = model.get_layer(f"norm{i}")
        kernel, bias = model.get_layer(f"dense{i}").get_weights()
        x = x @ kernel + bias
        mean = share.T @ x
        variance = np.einsum("nk,nkc->kc", share, (x[:, None] - mean) ** 2)
        result.append((mean, variance))
        scale = (variance + norm.epsilon) ** -0.5 / np.sqrt(norm.priors.numpy())[:, None]
        y = (x[:, None] - mean) * scale * norm.gamma.numpy() + norm.beta.numpy()
        x = np.tanh(np.einsum("nk,nkc->nc", memberships, y))
    return result


def assert_statistics(model, expected, tolerance=1e-4):
    for layer, (mean, variance) in zip(of_kind(model, SBN), expected, strict=True):
        assert_close(layer.moving_mean.numpy(), mean, tolerance)
        assert_close(layer.moving_variance.numpy(), variance, tolerance)


class Block(layers.Layer):
    """A custom layer around another, which it leaves to its first call to build."""

    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.parts = {"inner": [inner]}

    def call(self, x):
        return self.parts["inner"][0](x)

    def get_config(self):
        inner = keras.saving.serialize_keras_object(self.parts["inner"][0])
        return {**super().get_config(), "inner": inner}

    @classmethod
    def from_config(cls, config):
        return cls(**{**config, "inner": keras.saving.deserialize_keras_object(config["inner"])})
