"""`compare` on contexts that training also sees, and what it does with the user's model."""

import dataclasses
import random

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

from keras_sbn import AdaptiveGradientClipping, Recalibrate, compare, convert
from keras_sbn.evaluation import cautions
from keras_sbn.evaluation.study import Study
from keras_sbn.evaluation.training import Run
from keras_sbn.optimizers.copying import compile_like
from keras_sbn.statistics.labels import gives_logits
from tests.evaluation.cases import means, network, sites

one_backend = pytest.mark.one_backend
FIT = {"epochs": 3, "batch_size": 100, "seeds": 2, "folds": 2}
SITES = np.array(["north", "south"])


def first_run(model, **options):
    study = Study(model, *sites(rows=40), **options)
    return Run(study.setup, study.plan.splits[1][0], seed=1)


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
        validation_split=0.1, callbacks=[stopping], **{**FIT, "epochs": 4},
    )  # fmt: skip
    assert means(report)["sbn"] == pytest.approx(100 * np.mean(y == 0), abs=3)
    assert stopping.model is None


@pytest.mark.parametrize("reinitialize", [True, False])
def test_copies_start_alike_and_keep_what_is_not_trained(reinitialize):
    scaling, frozen = layers.Normalization(), layers.Dense(2, trainable=False)
    scaling.adapt(sites()[0])
    model = keras.Sequential([keras.Input((2,)), scaling, frozen, network()])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.layers[-1].layers[0].moving_mean.assign([5, 5])
    run = first_run(model, reinitialize=reinitialize)
    pairs = zip(model.get_weights(), run.plain_copy().get_weights(), strict=True)
    same = [np.array_equal(*pair) for pair in pairs]
    # All but the moving mean and the last kernel are either kept or at their constant start.
    assert same == [True] * 7 + [not reinitialize, True, not reinitialize, True]


@one_backend
def test_rare_contexts_and_nan_are_reported():
    x, y, site = sites(rows=120)
    site[0], x[1] = 2, np.nan
    with pytest.warns(UserWarning) as caught:
        report = compare(network(), x, y, site, seeds=2, batch_size=120)
    assert set(report.warnings) <= {str(warning.message) for warning in caught}
    for text, expected in zip(report.warnings, ["2 (1)", "were NaN"], strict=True):
        assert expected in text


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("wrapper", [None, "clipping", "multi"])
@one_backend
def test_copies_keep_the_optimizers_recipe(wrapper):
    model = network()
    optimizer = keras.optimizers.AdamW(lambda: 0.25)
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    if wrapper == "clipping":
        optimizer = keras.optimizers.LossScaleOptimizer(AdaptiveGradientClipping(optimizer))
    elif wrapper == "multi":
        by_path = {model.trainable_weights[k].path: optimizer for k in (0, 2)}
        others = keras.optimizers.SGD(1.0, weight_decay=0.5)
        optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(others, by_path))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    copy = convert(model, 2)
    compile_like(model, copy)
    weights = copy.trainable_weights
    before = [weight.numpy().copy() for weight in weights]
    optimizer = copy.optimizer.inner_optimizer if wrapper == "clipping" else copy.optimizer
    optimizer.apply([keras.ops.zeros(weight.shape) for weight in weights], weights)
    np.testing.assert_array_equal(weights[0].numpy(), before[0])
    np.testing.assert_allclose(weights[2].numpy(), before[2] * (1 - 0.25 * 0.004), rtol=1e-5)


@one_backend
def test_a_rate_that_a_callback_has_lowered_is_refused_and_trained_weights_are_reported():
    model, halving = network(), keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    model.fit(*sites(rows=10)[:2], epochs=2, callbacks=[halving], verbose=0)
    with pytest.raises(ValueError, match=r"from 0\.1 to 0\.05"):
        compare(model, *sites())
    assert "trained weights" in cautions.about_model(model, reinitialize=False)[0]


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
        ({"y": y[:9]}, r"same number of rows.*\(9,\)"),
        ({"contexts": site[:9]}, "each of the 10 rows"),
        ({"contexts": ["one"] * 10}, r"at least two contexts.*\['one'\]"),
        ({"contexts": ["a", "b", np.nan, *"abababa"]}, "missing value, in row 2"),
        ({"contexts": ["a", 1] * 5}, "all strings or all integers"),
        ({"context_names": ["a"]}, "a distinct name for each id"),
        ({"y": y + 0.5}, "from 0 to 1, as integers or one-hot"),
        ({"x": iter([x])}, "must be an array"),
        ({"model": inert}, "training=False"),
        ({"callbacks": [keras.callbacks.CSVLogger("log.csv")]}, "write no files.*CSVLogger"),
        ({"seeds": 1}, "seeds=1"),
        ({"validation_data": (x, y)}, "validation_split"),
        ({"validation_split": 0.99}, "on each side"),
        ({"model": network(1, None, "mse"), "y": y + 0.5}, "regression, pass a scorer"),
        ({"y": np.where(y, np.nan, 0)}, "nan in row 1"),
        ({"model": network(1, None, "mse"), "y": y * np.nan, "scoring": "r2"}, "must be finite"),
        ({"cv": 3}, r"GroupKFold\(3\).*cv=3"),
        ({"cv": GroupKFold}, "must be a scikit-learn splitter"),
        ({"cv": iter([])}, "no splits"),
        ({"cv": [([0, 1, 2], [2, 3])]}, "row 2 in both"),
        ({"cv": GroupKFold(3)}, "greater than the number of groups"),
        ({"cv": GroupKFold(2), "contexts": np.arange(10)}, "at least two rows"),
        ({"labels_per_class": 2}, "must hold out whole ones"),
        ({"cv": GroupKFold(2), "labels_per_class": 0}, "labels_per_class=0"),
        ({"cv": GroupKFold(2), "input_axis": -2}, "not that of its rows.*input_axis=-2"),
        ({"cv": GroupKFold(2), "model": network(norm=False)}, "Pass `input_axis`"),
        ({"scoring": "acuracy"}, "acuracy"),
        ({"scoring": ["accuracy", "f1"]}, "one scikit-learn scorer"),
        ({"scoring": accuracy_score}, "make_scorer"),
        (
            {"model": network(1, None, "mse"), "y": y + 0.5, "scoring": "accuracy"},
            "this is a regression",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compare(**{**given, **changes})


def test_every_epoch_has_other_batches_of_the_same_rows():
    class Fingerprints(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            found.append(round(float(self.model.layers[0].moving_mean.numpy()[0]), 4))

    found, model = [], network()
    model.layers[0].momentum = 0.0  # so that the moving mean is the last batch's
    run = first_run(model, epochs=2, batch_size=8, callbacks=[Fingerprints()])
    run.fit(run.plain_copy(), run.data.inputs)
    first, second = np.reshape(found, (2, 4))
    assert not set(first) & set(second)
    np.testing.assert_allclose(
        [first.mean(), second.mean()], run.data.x[run.split.train, 0].mean(), atol=1e-3
    )


@pytest.mark.filterwarnings("ignore:.*from_logits=True")
@one_backend
def test_a_sigmoid_under_from_logits_is_scored_as_keras_scores_it():
    x, y, _ = sites(rows=40)
    model = network(1, "sigmoid", keras.losses.BinaryCrossentropy(from_logits=True))
    model.layers[-1].set_weights([np.array([[1.0], [0]]), np.array([-1.0])])
    right = first_run(model).predict(model, x).argmax(axis=1) == y
    assert right.mean() == pytest.approx(model.evaluate(x, y, verbose=0)[1]) and right.mean() > 0.9


@one_backend
def test_the_last_layer_and_then_the_loss_say_what_the_outputs_are():
    logits = keras.losses.BinaryCrossentropy(from_logits=True)
    nested = keras.Sequential([keras.Input((1,)), layers.Activation("sigmoid"), layers.Flatten()])
    for tail, loss, expected in [
        (layers.Identity(), logits, True),
        (layers.Identity(), lambda y, p: keras.losses.binary_crossentropy(y, p, True), True),
        (layers.Identity(), "hinge", True),
        (layers.Identity(), "mse", False),
        (nested, logits, False),
        (layers.Lambda(keras.ops.sigmoid), logits, None),
    ]:
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1), tail])
        model.compile("sgd", loss)
        assert gives_logits(model, model.loss) is expected


@one_backend
def test_each_copy_is_measured_on_its_own_training_rows():
    x, _, site = sites(shift=8)
    model = network()
    model.layers[0].momentum = 0.999
    for callbacks in [], [Recalibrate([x + 100, site])]:
        run = first_run(model, callbacks=callbacks)
        run.fit(copy := run.plain_copy(), run.data.inputs)
        expected = run.data.x[run.split.train].mean(axis=0)
        np.testing.assert_allclose(copy.layers[0].moving_mean.numpy(), expected, atol=1e-5)


@one_backend
def test_a_regression_on_known_contexts_with_a_splitter():
    x, _, site = sites(signal=0)
    y = 2 * x[:, 1] + 6 * site
    options = {"cv": KFold(2, shuffle=True, random_state=0), "scoring": "neg_mean_absolute_error"}
    with pytest.warns(UserWarning, match="of the target's variance lies between"):
        report = compare(
            network(1, None, "mse"), x, y, site, seeds=1, epochs=8, batch_size=64, **options
        )
    # Blind to the site, the best guess is 3 off; its mean error gives that back.
    assert means(report)["bn"] == pytest.approx(-3, abs=0.3) and means(report)["bn+prior"] > -0.7
    errors = np.abs(report.predictions["bn"][0] - y)
    assert -errors[site == 1].mean() == pytest.approx(report.rows[0]["contexts"]["1"])
    assert "mean error" in report.recommendation or report.choice == "sbn-affine"
    assert str(report).startswith("neg_mean_absolute_error")


@one_backend
def test_layer_normalization_is_replaced_where_there_is_no_bn():
    x, y, site = sites(shift=8)
    model = keras.Sequential([keras.Input((2,)), layers.LayerNormalization(), layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.2), keras.losses.SparseCategoricalCrossentropy(True))
    report = compare(model, x, y, site, cv=StratifiedKFold(2), seeds=1, epochs=3, batch_size=50)
    assert report.choice == "sbn" and means(report)["sbn"] > 93
    assert "replace=keras.layers.LayerNormalization" in report.code


@one_backend
def test_a_splitter_that_holds_out_only_some_contexts_whole_is_reported():
    x, y, _ = sites(rows=300)
    study = Study(network(), x, y, np.repeat(["a", "b", "c"], 100), cv=KFold(2))
    assert not study.plan.new_contexts
    assert "without training or adapting on them: a, c." in study.early_warnings[0]


@one_backend
def test_a_seed_gives_its_own_initial_weights():
    run = first_run(network())
    first, again, other = (
        dataclasses.replace(run, seed=seed).plain_copy().get_weights()[-2] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
