"""The head and the input norms that a `ContextModel` adds to a network."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from keras_sbn import ContextModel, convert, fold
from keras_sbn.graph.finding import find_layers
from keras_sbn.layers.input_normalization import InputNormalization
from tests.adaptation.heads import X, add_user, run, run_as

NAMES = ["ann", "bo"]
SIGNALS = np.random.default_rng(1).normal(100, 20, size=(16, 5, 2)).astype("float32")


def chain(*stack, shape=(4,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def functional(function, shape=(4,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


def last(units=3, *args, **options):
    return layers.Dense(units, *args, name="last", bias_initializer="random_normal", **options)


def shares(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


# In each, the features of the last layer are the inputs.
ENDINGS = {
    "logits": (lambda: chain(last(use_bias=False)), np.array),
    "softmax": (lambda: chain(last(3, "softmax")), shares),
    "sigmoid layer": (
        lambda: chain(last(1), layers.Activation("sigmoid")),
        lambda z: 1 / (1 + np.exp(-z)),
    ),
    "softmax operation": (lambda: functional(lambda x: ops.softmax(last()(x))), shares),
    "nested": (lambda: chain(keras.Sequential([last()]), layers.Softmax()), shares),
}


@pytest.mark.parametrize(
    "ending",
    [x if x == "nested" else pytest.param(x, marks=pytest.mark.one_backend) for x in ENDINGS],
)
def test_a_context_has_its_own_classifier_through_saving_and_folding(ending, tmp_path):
    build, activation = ENDINGS[ending]
    network = build()
    model = ContextModel(network, NAMES)
    state = add_user(model, "carl")
    kernel, *bias = network.get_weights()
    own = X @ state["head/kernel"] + state["head/bias"]
    expected = activation((1 - state["head/trust"]) * (X @ kernel + sum(bias)) + own)

    assert_allclose(run_as(model, X, "carl"), expected, atol=1e-5)
    for name in ("ann", None):
        assert_allclose(run_as(model, X, name), run(network, X), atol=1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_allclose(loaded.predict(X, context="carl", verbose=0), expected, atol=1e-5)
    folded = fold(loaded, "carl")
    assert_allclose(run(folded, X), expected, atol=1e-5)
    assert [x.name for x in find_layers(folded, layers.Dense)] == ["last"]
    assert "keras_sbn" not in folded.to_json()


def test_training_and_unknown_rows_use_the_shared_layer_and_a_bad_id_gives_nan():
    network = chain(last())
    model = ContextModel(network, NAMES)
    add_user(model, "ann")
    ids = np.array([0, -1, 1, 99, -2, 0], "int32")
    found, shared = model.network.predict_on_batch([X, ids]), run(network, X)
    assert_allclose(found[1:3], shared[1:3], atol=1e-6)
    assert np.isnan(found[3:5]).all()
    assert_allclose(found[[0, 5]], run_as(model, X, "ann")[[0, 5]], atol=1e-6)
    assert_allclose(run(model.network, [X, 0 * ids], training=True), shared, atol=1e-6)


def test_the_loss_finds_the_output_by_its_old_name_and_is_as_stable_as_before():
    network = functional(lambda x: last(3, "softmax")(layers.BatchNormalization()(x)))
    model, y = ContextModel(network, NAMES), np.arange(6) % 3
    for each in (network, model):
        each.compile(loss={"last": "sparse_categorical_crossentropy"}, jit_compile=False)
    expected = network.test_on_batch(1e3 * X, y)
    assert_allclose(model.test_on_batch([1e3 * X, model.encode(["bo"] * 6)], y), expected, 1e-4)


def test_mixed_precision_keeps_the_tables_in_float32():
    network = chain(last(3, "softmax", dtype="mixed_float16"))
    model = ContextModel(network, NAMES)
    add_user(model, "carl")
    found = run_as(model, X, "carl")
    assert (found.dtype, model.get_context("carl")["head/kernel"].dtype) == ("float16", "float32")
    assert_allclose(found, run(fold(model, "carl"), X), atol=5e-3)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.dense = layers.BatchNormalization(), last()
        self(X)

    def call(self, x):
        return self.dense(self.norm(x))


def twice(x):
    dense = last(4)
    return dense(dense(layers.BatchNormalization()(x)))


def behind_a_norm(*stack, shape=(4,)):
    return chain(layers.BatchNormalization(), *stack, shape=shape)


HEADLESS = {
    "subclassed": Subclassed,
    "2 outputs": lambda: functional(lambda x: [y := layers.BatchNormalization()(x), last()(y)]),
    "comes from 'norm'": lambda: chain(last(), layers.BatchNormalization(name="norm")),
    "is shared": lambda: functional(twice),
    r"shape \(None, 5, 3\)": lambda: behind_a_norm(last(), shape=(5, 4)),
    r"\['sigmoid'\], is not one class": lambda: behind_a_norm(last(3, "sigmoid")),
    "relu": lambda: behind_a_norm(last(3, "relu")),
    "2049 features": lambda: behind_a_norm(last(), shape=(2049,)),
    "to 65 units": lambda: behind_a_norm(last(65), shape=(2048,)),
}


@pytest.mark.one_backend
@pytest.mark.parametrize("reason", HEADLESS)
def test_a_network_that_cannot_have_a_head_goes_without_or_is_told_why(reason):
    network = HEADLESS[reason]()
    assert "head/kernel" not in ContextModel(network, NAMES).get_context("ann")
    with pytest.raises(ValueError, match=f"cannot be True.*{reason}"):
        ContextModel(network, NAMES, per_context_head=True)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (lambda: chain(last()), {"per_context_head": False}, "nothing to adapt.*is False"),
        (lambda: chain(last(3, "tanh")), {}, "nothing to adapt.*tanh"),
        (lambda: chain(last()), {"per_context_head": "yes"}, "None, True or False"),
        (lambda: chain(last()), {"per_context_affine": True}, "no BatchNormalization"),
        (lambda: chain(last()), {"input_axis": 1.0}, "must be an integer"),
        (lambda: chain(last()), {"input_axis": 0}, "other than the batch's"),
        (lambda: chain(last()), {"input_axis": 2}, r"input_axis=2.*\(None, 4\)"),
        (lambda: chain(last(), dtype="int32"), {"input_axis": 1}, "holds floats.*int32"),
        (lambda: chain(layers.Embedding(3, 2)), {"input_axis": 1}, "no tokens"),
        (
            lambda: chain(layers.Reshape((2, 2)), layers.Masking(), layers.GRU(2)),
            {"input_axis": 1},
            "would change the padding",
        ),
    ],
)
def test_bad_options_are_named(network, options, message):
    with pytest.raises(ValueError, match=message):
        ContextModel(network(), NAMES, **options)


@pytest.mark.one_backend
@pytest.mark.parametrize("build", [Subclassed, lambda: behind_a_norm(last())])
@pytest.mark.parametrize("is_converted", [False, True])
def test_input_norms_join_the_norms_that_are_there(build, is_converted):
    network = build()
    model = ContextModel(convert(network, 2) if is_converted else network, NAMES, input_axis=-1)
    assert len(model.network.inputs) == 2
    assert_allclose(run_as(model, X, "bo"), run(network, X), atol=1e-6)
    state = model.get_context("bo")
    model.set_context("bo", state | {"0/moving_mean": np.full(4, 3), "0/moving_variance": [4] * 4})
    assert_allclose(run_as(model, 2 * X + 3, "bo"), run(network, X), atol=1e-5)
    assert_allclose(run(fold(model, "bo"), 2 * X + 3), run(network, X), atol=1e-5)


@pytest.mark.one_backend
def test_only_signals_are_normalized_and_padding_stays_masked():
    inputs = {
        "signal": keras.Input((5, 2), name="signal"),
        "token": keras.Input((1,), name="token"),
        "age": keras.Input((1,), dtype="int32", name="age"),
    }
    encoder = keras.Sequential([layers.Masking(), layers.Rescaling(0.01), layers.GRU(2)])
    parts = [encoder(inputs["signal"]), layers.Embedding(3, 2)(inputs["token"])[:, 0]]
    features = ops.concatenate([*parts, ops.cast(inputs["age"], "float32")], axis=1)
    network = keras.Model(inputs, last()(features))
    model = ContextModel(network, NAMES, input_axis=-1)
    (norm,) = find_layers(model.network, InputNormalization)

    real = (np.arange(5) < 3)[:, None].astype("float32")
    x = {"signal": SIGNALS * real, "token": np.arange(16)[:, None] % 3.0, "age": np.ones((16, 1))}
    assert_array_equal(run_as(model, x, "bo"), run(network, x))
    model.set_context("bo", model.get_context("bo") | {"0/moving_mean": [7, 7]})
    shifted = x | {"signal": (SIGNALS + 7) * real}
    assert_allclose(run_as(model, shifted, "bo"), run(network, x), atol=1e-5)

    model.set_reference(x, np.arange(16) % 3, "ann")
    assert_allclose(norm.beta.numpy(), SIGNALS[:, :3].mean((0, 1)), 1e-5)
    assert_allclose(norm.gamma.numpy(), SIGNALS[:, :3].std((0, 1)), 1e-5)
    assert_allclose(run_as(model, shifted, "bo"), run(network, x), atol=1e-4)


def test_training_takes_out_each_contexts_offset_and_keeps_the_networks_units():
    network = chain(layers.Rescaling(0.01), layers.Flatten(), last(), shape=(5, 2))
    model = ContextModel(network, NAMES, input_axis=-1)
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    x, who = np.concatenate([SIGNALS - 5, SIGNALS + 5]), np.repeat(NAMES, 16)
    model.fit(x, np.zeros((32, 3)), context=who, verbose=0)
    assert len(model.trainable_weights) == 2
    assert_allclose(run_as(model, x, None), run(network, x), atol=1e-3)
    assert_allclose(run_as(model, x[:16], "ann"), run_as(model, x[16:], "bo"), atol=1e-3)
