"""A round's metrics and validation scores, and the callbacks that see them."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

from keras_sbn.federated import Client, Simulation
from tests.federated.cases import assert_weights, clients, compiled, data


def sites():
    return {
        "a": Client(*data(0, rows=6), validation_data=data(3, rows=4)),
        "b": Client(*data(1, rows=8), validation_data=data(4, rows=2)),
        "c": Client(*data(2, rows=2)),
    }


def errors(model, sets):
    kernel, bias = model.get_weights()
    return np.concatenate([x @ kernel + bias - y for x, y in sets])


def test_the_metrics_cover_every_row_and_validation_follows_the_average():
    model, group = compiled(), sites()
    rmse = keras.metrics.RootMeanSquaredError(name="rmse")  # It is no mean over the batches.
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae", rmse])
    run = Simulation(model, group, "fedavg", rounds=2, batch_size=4)
    run.run(until=1, validation_freq=2)
    (record,) = run.history
    each = [errors(model, [(client.x, client.y)]) for client in group.values()]
    assert record["mae"] == pytest.approx(np.abs(np.concatenate(each)).mean(), rel=1e-5)
    expected = np.average([np.sqrt(np.mean(e**2)) for e in each], weights=[6, 8, 2])
    assert record["rmse"] == pytest.approx(expected, rel=1e-5) and "val_loss" not in record

    model.optimizer.learning_rate = 0.05
    run.run(validation_freq=2)
    found = errors(model, [group[name].validation_data for name in "ab"])
    assert run.history[1]["val_loss"] == pytest.approx(np.mean(found**2), rel=1e-5)
    assert run.history[1]["validation"]["b"]["mae"] == pytest.approx(np.abs(found[4:]).mean(), 1e-5)
    assert run.history[1]["validation"] == run.evaluate()


def test_keras_callbacks_schedule_log_save_and_stop_at_the_best_round(tmp_path):
    def start(checkpoint=None):
        model = compiled(layers.BatchNormalization(momentum=0.5))
        return model, Simulation(model, sites(), "fedbn", rounds=9, checkpoint=checkpoint)

    model, run = start(tmp_path / "run")
    run.run(
        callbacks=[
            callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch == 0 else 30.0),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
            callbacks.EarlyStopping(restore_best_weights=True),
        ]
    )
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["val_loss"]) for row in rows] == [x["val_loss"] for x in run.history]
    assert len(rows) == 2

    first, once = start()
    once.run(until=1)
    for found in (model, keras.saving.load_model(tmp_path / "best.keras")):
        assert_weights(found.get_weights(), first.get_weights())
    for each in (run, start(tmp_path / "run")[1]):
        assert_weights(each.model_for("b").get_weights(), once.model_for("b").get_weights())


@pytest.mark.one_backend
def test_a_callback_that_needs_the_optimizers_state_is_refused():
    run = Simulation(compiled(), clients("a"), "fedavg", rounds=1)
    with pytest.raises(ValueError, match="must not hold a SwapEMAWeights"):
        run.run(callbacks=[callbacks.SwapEMAWeights(swap_on_epoch=True)])


def test_each_clients_model_is_its_own_and_is_compiled():
    model, group = compiled(layers.BatchNormalization(momentum=0.0)), sites()
    model.compile("sgd", "mse", metrics=[lambda y, found: ops.max(y - found, axis=-1)])
    run = Simulation(model, group, "fedbn", rounds=1)
    run.run()
    a, _ = run.model_for("a"), run.model_for("b")
    means = [client.x.mean(0) for client in group.values()]
    np.testing.assert_allclose(a.get_weights()[2], means[0], atol=1e-6)
    np.testing.assert_allclose(model.get_weights()[2], np.mean(means, axis=0), atol=1e-6)
    scores = a.evaluate(*group["a"].validation_data, verbose=0, return_dict=True)
    assert scores == pytest.approx(run.history[0]["validation"]["a"]) and len(scores) == 2
