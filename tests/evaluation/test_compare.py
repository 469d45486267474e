import random

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import compare, convert
from keras_sbn.evaluation import candidates, cautions

one_backend = pytest.mark.one_backend
FIT = {"epochs": 3, "batch_size": 50, "seeds": 2, "folds": 2}
SITES = np.array(["north", "south"])


def network(outputs=2, activation="softmax", loss="sparse_categorical_crossentropy", norm=True):
    front = [layers.BatchNormalization(momentum=0.5)] if norm else []
    model = keras.Sequential([keras.Input((2,)), *front, layers.Dense(outputs, activation)])
    model.compile(keras.optimizers.Adam(0.2), loss, metrics=["accuracy"])
    return model


def sites(shift=0.0, signal=2.0, rates=(0.5, 0.5), rows=400):
    """The first feature tells the class, and the second site moves it by `shift`."""
    rng = np.random.default_rng(0)
    site = np.arange(rows) % 2
    y = (rng.uniform(size=rows) < np.take(rates, site)).astype(int)
    x = rng.normal(0, 0.5, (rows, 2)).astype("float32")
    x[:, 0] += signal * y + shift * site
    return x, y, site


def means(report):
    return {row["method"]: row["mean"] for row in report.rows}


def test_shifted_sites_call_for_sbn_and_the_model_is_left_alone(capsys):
    x, y, site = sites(shift=8)
    model = network()
    weights, state = model.get_weights(), random.getstate()
    report = compare(model, x, y, SITES[site], **FIT)
    assert report.choice == "sbn" and report.warnings == []
    assert means(report)["sbn"] > 93 and means(report)["bn"] < 80
    assert list(report.rows[0]["contexts"]) == ["north", "south"]
    assert "Use SBN" in str(report) and "6/6" in capsys.readouterr().err
    assert all(np.array_equal(a, b) for a, b in zip(weights, model.get_weights(), strict=True))
    assert model.optimizer.iterations.numpy() == 0 and random.getstate() == state


@one_backend
def test_meaningless_contexts_keep_bn(capsys):
    x, y, site = sites()
    model = network(1, None, keras.losses.BinaryCrossentropy(from_logits=True))
    report = compare(model, x, y, 2 * site, context_names=["a", "unused", "c"], verbose=0, **FIT)
    assert report.choice == "bn" and report.recommendation.startswith("Keep BN")
    assert list(report.rows[0]["contexts"]) == ["a", "c"] and means(report)["bn"] > 93
    assert capsys.readouterr() == ("", "")


@one_backend
def test_a_leak_is_credited_to_the_label_frequencies():
    x, y, site = sites(signal=0, rates=(0.05, 0.95))
    with pytest.warns(UserWarning, match="gives away much of the label"):
        report = compare(network(loss="categorical_crossentropy"), x, np.eye(2)[y], site, **FIT)
    assert report.choice == "bn+prior" and means(report)["bn"] < 65
    assert means(report)["bn+prior"] == pytest.approx(100 * np.mean(y == site), abs=0.6)


@one_backend
def test_dict_inputs_and_the_arguments_of_fit():
    x, y, site = sites(signal=0.5)
    parts = {"b": keras.Input((1,), name="b"), "a": keras.Input((1,), name="a")}
    normalized = layers.BatchNormalization(momentum=0.5)(layers.Concatenate()(list(parts.values())))
    model = keras.Model(parts, layers.Dense(1, "sigmoid")(normalized))
    model.compile(keras.optimizers.Adam(0.2), "binary_crossentropy", metrics=["accuracy"])
    stopping = keras.callbacks.EarlyStopping("val_accuracy", patience=8)
    # The weights hide class 1, so the copies learn it only if rows and weights come apart.
    report = compare(
        model, {"a": x[:, :1], "b": x[:, 1:]}, y, site, sample_weight=1.0 - y,
        validation_split=0.1, callbacks=[stopping], **{**FIT, "epochs": 8},
    )  # fmt: skip
    assert means(report)["sbn"] == pytest.approx(100 * np.mean(y == 0), abs=3)
    assert stopping.model is None


@one_backend
@pytest.mark.parametrize("reinitialize", [True, False])
def test_copies_start_alike_and_keep_what_is_not_trained(reinitialize):
    scaling, frozen = layers.Normalization(), layers.Dense(2, trainable=False)
    scaling.adapt(sites()[0])
    model = keras.Sequential([keras.Input((2,)), scaling, frozen, network()])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.layers[-1].layers[0].moving_mean.assign([5, 5])
    found = candidates.make_candidates(model, np.array([3, 1]), reinitialize)
    same = [
        np.array_equal(*w) for w in zip(model.get_weights(), found["bn"].get_weights(), strict=True)
    ]
    # All but the moving mean and the last kernel are either kept or at their constant start.
    assert same == [True] * 7 + [not reinitialize, True, not reinitialize, True]
    for copy in found.values():
        np.testing.assert_array_equal(copy.get_weights()[-2], found["bn"].get_weights()[-2])


@one_backend
def test_rare_contexts_short_runs_and_nan_are_reported():
    x, y, site = sites(rows=120)
    site[0], x[1] = 2, np.nan
    with pytest.warns(UserWarning) as caught:
        report = compare(network(), x, y, site, seeds=2, batch_size=120)
    assert set(report.warnings) <= {str(warning.message) for warning in caught}
    for text, expected in zip(report.warnings, ["2 (1)", "After 1 steps", "were NaN"], strict=True):
        assert expected in text


@one_backend
def test_copies_keep_the_optimizers_recipe():
    model = network()
    optimizer = keras.optimizers.AdamW(lambda: 0.25)
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    model.compile(optimizer, "sparse_categorical_crossentropy")
    copy = candidates.make_candidates(model, np.array([3, 1]), True)["sbn"]
    weights = copy.trainable_weights
    before = [weight.numpy().copy() for weight in weights]
    copy.optimizer.apply([keras.ops.zeros(weight.shape) for weight in weights], weights)
    np.testing.assert_array_equal(weights[0].numpy(), before[0])
    np.testing.assert_allclose(weights[2].numpy(), before[2] * (1 - 0.25 * 0.004), rtol=1e-5)


@one_backend
def test_a_rate_that_a_callback_has_lowered_is_reported():
    model, halving = network(), keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    model.fit(*sites(rows=10)[:2], epochs=2, callbacks=[halving], verbose=0)
    trained, lowered = cautions.about_model(model, reinitialize=False)
    assert "trained weights" in trained and "from 0.1 to 0.05" in lowered


@one_backend
@pytest.mark.filterwarnings("ignore:Very rare")
def test_bad_input():
    x, y, site = sites(rows=10)
    bare = keras.Sequential([keras.Input((2,)), layers.BatchNormalization()])
    rows = keras.Input((2,))
    inert = keras.Model(rows, network()(rows, training=False))
    inert.compile("sgd", "sparse_categorical_crossentropy")
    given = {"model": network(), "x": x, "y": y, "contexts": site}
    for changes, message in [
        ({"model": network(norm=False)}, "BatchNormalization.*has none"),
        ({"model": convert(network(), 2)}, "already has SBN"),
        ({"model": bare}, "must be compiled"),
        ({"y": y[:9]}, r"same number of rows.*x with 10, y of shape \(9,\)"),
        ({"contexts": site[:9]}, "same number of rows"),
        ({"contexts": ["one"] * 10}, r"at least two contexts.*\['one'\]"),
        ({"contexts": ["a", "b", np.nan, *"abababa"]}, "nan in row 2"),
        ({"contexts": site - 1}, "-1 in row 0"),
        ({"context_names": ["a"]}, "each id from 0 to 1"),
        ({"y": y + 0.5}, "from 0 to 1 or one-hot"),
        ({"x": iter([x])}, "must be an array"),
        ({"model": inert}, "training=False"),
        ({"callbacks": [keras.callbacks.CSVLogger("log.csv")]}, "write no files.*CSVLogger"),
        ({"seeds": 1}, "seeds=1"),
        ({"validation_data": (x, y)}, "validation_split"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compare(**{**given, **changes})
