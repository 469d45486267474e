import keras
import numpy as np
import pytest

from tests.surgery.networks import (
    IDS,
    Recalibrate,
    assert_close,
    assert_statistics,
    assert_weights_equal,
    bn_mlp,
    chain,
    population_by_numpy,
    rows,
    sbn_mlp,
)

X, Y = rows(4) * 3 + 2, rows(4, seed=1)
DATA = [X, IDS]


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.1, **options), "mse")
    return model


@pytest.mark.parametrize("use_ema", [False, True])
def test_training_ends_with_the_populations_statistics_under_the_final_weights(use_ema, capsys):
    model = compiled(sbn_mlp(), use_ema=use_ema, ema_momentum=0.5)
    model.fit(DATA, Y, batch_size=6, epochs=2, callbacks=[Recalibrate(DATA)], verbose=0)
    assert_statistics(model, population_by_numpy(model, X, np.eye(3)[IDS]))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("before_validation", [False, True])
def test_validation_scores_the_recalibrated_model_only_if_asked(before_validation):
    model = compiled(sbn_mlp())
    callback = Recalibrate(DATA, before_validation=before_validation)
    history = model.fit(
        DATA, Y, epochs=2, validation_data=(DATA, Y), callbacks=[callback], verbose=0
    ).history
    final = model.evaluate(DATA, Y, verbose=0)
    assert (history["val_loss"][-1] == pytest.approx(final, rel=1e-5)) == before_validation

    weights = model.get_weights()
    callback = Recalibrate([X + 9, IDS], before_validation=True)
    model.evaluate(DATA, Y, callbacks=[callback], verbose=0)
    assert_weights_equal(model, weights)


def test_mistakes_are_reported_before_training():
    with pytest.raises(ValueError, match="cannot be a generator"):
        Recalibrate(iter([DATA]))
    with pytest.raises(ValueError, match="has none"):
        compiled(chain(keras.layers.Dense(4))).fit(X, Y, callbacks=[Recalibrate(X)], verbose=0)
    model = compiled(sbn_mlp())
    weights = model.get_weights()
    with pytest.raises(ValueError, match="must hold the inputs"):
        model.fit(DATA, Y, callbacks=[Recalibrate(X)], verbose=0)
    with pytest.raises(ValueError, match="0 to 2"):
        model.fit(DATA, Y, callbacks=[Recalibrate([X, IDS + 1])], verbose=0)
    assert_weights_equal(model, weights)


def test_a_plain_bn_model_is_recalibrated():
    model = compiled(bn_mlp())
    model.fit(X, Y, callbacks=[Recalibrate(X)], verbose=0)
    kernel, bias = model.get_layer("dense").get_weights()
    assert_close(model.get_layer("norm").moving_variance.numpy(), (X @ kernel + bias).var(0), 1e-4)
