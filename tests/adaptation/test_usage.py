"""`ContextModel` on networks, data and callbacks that are less plain than a classifier's arrays."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from keras_sbn import ContextBatches, ContextModel
from tests.adaptation import cases
from tests.adaptation.cases import LOSS, NAMES, NEW_X, WHO, X, Y, first_layer, snapshot

STEPS = X[:, None] + np.random.default_rng(0).normal(size=(len(X), 4, 6)).astype("float32")


def tagger():
    norm = layers.BatchNormalization(name="first")
    return keras.Sequential([keras.Input((None, 6)), norm, layers.Dense(3)])


def test_batches_of_sequences_may_differ_in_length():
    model = cases.compiled(tagger())
    parts = [(STEPS[i::2, :n], WHO[i::2], Y[i::2, None].repeat(n, 1)) for i, n in enumerate([2, 4])]
    model.fit((((x, model.encode(who)), y) for x, who, y in parts * 2), verbose=0)
    for name in ["bo", None]:
        rows = np.vstack([x[(who == name) | (not name)].reshape(-1, 6) for x, who, _ in parts])
        assert_allclose(first_layer(model, name), [rows.mean(0), rows.var(0)], atol=1e-3)

    model.update(STEPS[:8], "stream")
    state = snapshot(model)
    with pytest.raises(ValueError, match=r"one shape.*\(2, 6\).*after.*\(4, 6\)"):
        model.update(STEPS[:8, :2], "stream")
    with pytest.raises(ValueError, match="one shape"):
        model.adapt((x for x, _, _ in parts), "new")
    assert snapshot(model) == state


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(3)

    def call(self, x):
        return self.head(self.norm(x))


@pytest.mark.one_backend
@pytest.mark.parametrize("kind", ["steps", "list", "dict", "subclassed", "batches"])
def test_labels_out_of_range_are_refused_for_any_output(kind):
    x, y, context, loss = X, Y + 1, WHO, LOSS
    if kind == "steps":
        network, x, y = tagger(), STEPS, y[:, None].repeat(4, 1)
    elif kind == "subclassed":
        (network := Subclassed())(X)
    elif kind == "batches":
        network, x, y, context = None, ContextBatches(X, y, Y), None, None
    else:
        z = layers.BatchNormalization()(inputs := keras.Input((6,)))
        outputs = [layers.Dense(9, name="size")(z), layers.Dense(3, name="label")(z)]
        y, loss = {"size": Y + 5, "label": y}, [LOSS, LOSS]
        if kind == "dict":
            outputs, loss = dict(zip(y, outputs, strict=True)), dict.fromkeys(y, LOSS)
        network = keras.Model(inputs, outputs)
    with pytest.raises(ValueError, match=r"labels from 0 to 2.*3 in row 2"):
        cases.compiled(network, loss=loss).fit(x, y, context=context, verbose=0)


@pytest.mark.one_backend
def test_ignored_labels_and_a_list_of_labels_are_accepted():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    y = np.stack([Y, Y, Y, 0 * Y - 1], axis=1)
    assert np.isfinite(cases.compiled(tagger(), loss=loss).evaluate(STEPS, y, verbose=0)).all()
    model = cases.compiled(loss=loss)
    assert np.isfinite(model.evaluate(X, Y - 1, verbose=0)).all()
    assert model.evaluate(X, Y.tolist(), verbose=0) == model.evaluate(X, Y, verbose=0)


def test_a_callback_that_adapts_keeps_its_context_and_thaws_nothing():
    network = cases.network()
    network.get_layer("first").trainable = False
    model = cases.compiled(network)
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch or model.adapt(NEW_X, "new")
    )
    model.fit(X, Y, batch_size=128, context=WHO, callbacks=[watch], epochs=2, verbose=0)
    assert model.stale_contexts == ["new"]
    assert model.rows_seen["new"] == len(NEW_X)
    assert_array_equal(first_layer(model, "ann"), [np.zeros(6), np.ones(6)])


@pytest.mark.one_backend
def test_a_callback_cannot_double_the_slots():
    model = cases.compiled()
    grow = keras.callbacks.LambdaCallback(on_train_begin=lambda _: model.adapt(X[:9], range(9)))
    with pytest.warns(match="no reference"), pytest.raises(ValueError, match="while `fit` runs"):
        model.fit(X, Y, context=WHO, callbacks=[grow], verbose=0)
    assert model.contexts == NAMES


@pytest.mark.one_backend
def test_a_stream_outlives_a_call_without_a_finite_row():
    model = cases.trained()
    model.update(NEW_X[:20], "stream")
    state = snapshot(model)
    with pytest.warns(UserWarning, match="1 rows of `x` hold NaN"):
        assert model.update(NEW_X[:1] * np.nan, "stream").rows == 20
    with pytest.raises(ValueError, match="Every row"):
        model.update(NEW_X[:1] * np.nan, "other")
    assert snapshot(model) == state


@pytest.mark.one_backend
def test_a_name_in_the_place_of_the_batch_size_is_pointed_out():
    model = cases.trained()
    model.adapt(NEW_X, 32)
    with pytest.raises(TypeError, match="'ann' could be `batch_size`"):
        model.predict(X, "ann")
    with pytest.raises(TypeError, match="32 could be `batch_size`"):
        model.predict(X, 32, verbose=0)


@pytest.mark.one_backend
def test_a_context_model_is_not_wrapped_again():
    with pytest.raises(TypeError, match="ContextModel already"):
        ContextModel(cases.trained(), NAMES)


@pytest.mark.one_backend
def test_losses_metrics_and_targets_find_their_outputs_by_name():
    z = layers.BatchNormalization()(inputs := keras.Input((6,)))
    network = keras.Model(inputs, [layers.Dense(1, name="z")(z), layers.Dense(1, name="a")(z)])
    results = []
    for model in (network, ContextModel(network, NAMES)):
        model.compile(loss={"a": "mae", "z": "mse"}, metrics={"a": ["mse"]}, run_eagerly=True)
        y = {"a": X[:8, :1], "z": X[:8, 1:2]}
        results.append(model.evaluate(X[:8], y, verbose=0, return_dict=True))
    assert results[1] == pytest.approx(results[0], rel=1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only it has string tensors.")
def test_text_inputs():
    words = layers.TextVectorization(output_sequence_length=2, vocabulary=list("abc"))
    steps = [words, layers.Embedding(5, 4), layers.BatchNormalization(), layers.Flatten()]
    network = keras.Sequential([keras.Input((), dtype="string"), *steps, layers.Dense(3)])
    model, text = cases.compiled(network), np.array(["a b", "b c", "c a"], object)[Y]
    model.fit(text, Y, batch_size=128, epochs=8, context=WHO, verbose=0)
    model.adapt(text[:30], "new")
    assert model.evaluate(text, Y, context="new", verbose=0)[1] == 1
