"""`recalibrate`, its callback and the plot, given a `ContextModel`."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import ContextModel, Recalibrate, add_context, plot_contexts, recalibrate
from tests.surgery.networks import SBN, assert_close, assert_weights_equal, chain, of_kind, rows

NAMES = np.array(["ann", "bo", "cy"] * 20)
X = rows(4, count=60) + np.arange(60, dtype="float32")[:, None] % 3


def named(**first):
    norms = layers.BatchNormalization(**first), layers.BatchNormalization()
    return ContextModel(chain(norms[0], layers.Activation("tanh"), norms[1]), ["cy", "bo", "ann"])


def assert_measured(model, name, x):
    first, second = of_kind(model.network, SBN)
    gamma, beta = first.get_weights()[:2]
    fed = np.tanh((x - x.mean(0)) / np.sqrt(x.var(0) + first.epsilon) * gamma + beta)
    assert_close(second.moving_mean.numpy()[model.encode(name)], fed.mean(0), 1e-4)
    assert_close(second.moving_variance.numpy()[model.encode(name)], fed.var(0), 1e-4)


@pytest.mark.parametrize("form", ["names", "ids", "dict"])
def test_each_name_gets_its_rows_and_the_pooled_context_all(form):
    model, names = named(), [*NAMES[:-3], None, None, None]
    data = {"names": X, "ids": [X, model.encode(names)]}
    data["dict"] = {"x": X, "context": model.encode(names)}
    context = names if form == "names" else None
    recalibrate(model, data[form], context=context, batch_size=30, check_rows=False, verbose=0)
    assert_measured(model, "bo", X[1:-3:3])
    assert_measured(model, None, X)
    assert model.rows_seen == dict.fromkeys(model.contexts, 19)


def test_the_rows_of_one_name_change_no_other_context():
    model = named()
    before = model.predict(X, context=[None, "ann"] * 30, verbose=0)
    recalibrate(model, X, context="bo", verbose=0)
    assert_measured(model, "bo", X)
    assert_close(model.predict(X, context=[None, "ann"] * 30, verbose=0), before, 0)


def test_the_callback_has_the_last_word_in_fit():
    model = named()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, 0 * X, context=NAMES, verbose=0, callbacks=[Recalibrate(2 * X, context=NAMES)])
    assert_measured(model, "ann", 2 * X[::3])


@pytest.mark.one_backend
def test_a_broken_row_is_counted_once():
    x = np.concatenate([X, X[:1] * np.nan])
    with pytest.warns(UserWarning, match="^1 rows of `data`"):
        recalibrate(named(), x, context=[*NAMES, "bo"], verbose=0)


@pytest.mark.one_backend
def test_frozen_layers_keep_their_statistics():
    model = named(trainable=False)
    frozen = of_kind(model.network, SBN)[0]
    weights = frozen.get_weights()
    recalibrate(model, X, context=NAMES, verbose=0)
    assert_weights_equal(frozen, weights)
    model.trainable = False
    with pytest.raises(ValueError, match=r"is frozen.*adapt"):
        recalibrate(model, X, context=NAMES)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("data", "context", "message"),
    [
        (X, "bob", "no context named 'bob'"),
        (X, NAMES[:5], "one for each of the 60 rows"),
        (X, None, "come from `model.encode"),
        ([X, NAMES], None, "names go in `context=`"),
        ([X, np.full(60, 9)], None, "with 9"),
        (X[:, :2], NAMES, "must hold the inputs"),
    ],
)
def test_bad_names_and_rows_change_nothing(data, context, message):
    model = named()
    weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        recalibrate(model, data, context=context, verbose=0)
    assert_weights_equal(model, weights)


@pytest.mark.one_backend
def test_names_and_ids_are_not_mixed_up():
    model = named()
    with pytest.raises(TypeError, match=r"model\.adapt"):
        add_context(model, X)
    with pytest.raises(ValueError, match="has only ids"):
        recalibrate(model.network, X, context=NAMES)


@pytest.mark.one_backend
def test_the_plot_shows_the_names_and_no_spare_slot():
    pyplot = pytest.importorskip("matplotlib.pyplot")

    def shown(**options):
        figure = plot_contexts(model, **options)
        pyplot.close(figure)
        axes = next(axes for axes in figure.axes if axes.get_label() == "distance")
        labels = [label.get_text() for label in axes.get_xticklabels()]
        return dict(zip(labels, axes.images[0].get_array()[0].tolist(), strict=True))

    model = named()
    recalibrate(model, X, context=NAMES, verbose=0)
    model.remove("cy")
    distances = shown()
    a, pooled = X[::3], X[NAMES != "cy"]
    gap = (a.mean(0) - pooled.mean(0)) ** 2 + (a.std(0) - pooled.std(0)) ** 2
    assert list(distances) == ["bo", "ann"]
    assert distances["ann"] == pytest.approx(np.sqrt(np.mean(gap / pooled.var(0))), rel=1e-2)
    assert shown(context="ann") == {"ann": distances["ann"]}
