"""One client equals central `fit`, whatever the model's step and the kind of its inputs."""

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers, ops

from keras_sbn.federated import Client, Simulation
from keras_sbn.federated.epochs import as_rows, fit_rows
from tests.federated.cases import assert_weights, clients, compiled, data
from tests.running import BACKEND

X, Y = data(1, rows=6)


class Unpacking(keras.Sequential):
    """Its step takes the batch apart in the one way in which `fit` packs it."""

    def train_step(self, *args):
        *state, batch = args
        x, y = (batch, batch[:, :2]) if self.name == "bare" else batch
        return super().train_step(*state, (x / 2, y))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.square(y_pred if y is None else y_pred - y))


def unpacking(name, optimizer="sgd"):
    model = Unpacking([keras.Input((3,)), layers.Dense(2, kernel_initializer="ones")], name=name)
    model.compile(optimizer)
    return model


def assert_like_fit(make, x, y=None, rounds=1, epochs=2):
    central, model = make(), make()
    start = model.get_weights()
    central.fit(x, y, 4, epochs=rounds * epochs, shuffle=False, verbose=0)
    sites = {"only": Client(x, y, shuffle=False)}
    Simulation(model, sites, "fedavg", rounds=rounds, local_epochs=epochs, batch_size=4).run()
    assert not np.allclose(central.get_weights()[0], start[0])
    assert_weights(model.get_weights(), central.get_weights(), atol=1e-6)


@pytest.mark.parametrize(("name", "y"), [("bare", None), ("pair", Y)])
def test_a_custom_step_gets_the_batch_of_fit(name, y):
    assert_like_fit(lambda: unpacking(name), X, y)


def test_a_sparse_matrix():
    assert_like_fit(compiled, scipy.sparse.coo_matrix(np.maximum(X - 1, 0)), Y)


@pytest.mark.one_backend
def test_a_pandas_column_is_a_column():
    pandas = pytest.importorskip("pandas")

    def make():
        model = compiled()
        model.compile("sgd", lambda y, predicted: ops.square(y - predicted))
        return model

    table = pandas.DataFrame(X).astype({0: "float64", 1: "bool"})
    assert_like_fit(make, table, pandas.Series(Y[:, 0], index=range(9, 3, -1)))


def test_shuffled_epochs_are_one_fit():
    """With an average of the weights, which must not be applied between the epochs."""
    orders = [np.array([3, 1, 5, 0, 2, 4]), np.array([5, 2, 0, 4, 1, 3])]
    central, model = (unpacking("pair", keras.optimizers.SGD(0.1, use_ema=True)) for _ in "ab")
    rows = np.concatenate(orders)
    central.fit(X[rows], Y[rows], 3, shuffle=False, verbose=0)
    fit_rows(model, (X, Y, None), orders, 3, seed=0)
    assert_weights(model.get_weights(), central.get_weights(), atol=1e-6)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras has no sparse tensors on torch")
def test_the_backends_sparse_tensor_is_shuffled_by_rows():
    x, order = np.maximum(X - 1, 0), np.array([3, 1, 5, 0, 2, 4])
    if BACKEND == "jax":
        sparse = pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(x)
    else:
        sparse = pytest.importorskip("tensorflow").sparse.from_dense(x)
    models = compiled(), compiled()
    for model, rows in zip(models, (x, as_rows(sparse)), strict=True):
        fit_rows(model, (rows, Y, None), [order], 3, seed=0)
    assert_weights(*(model.get_weights() for model in models), atol=1e-6)


def accumulating():
    return compiled(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=3))


def test_accumulated_gradients_wait_for_the_next_round():
    with pytest.warns(UserWarning, match="fewer batches in a round than `gradient_accum"):
        assert_like_fit(accumulating, X, Y, rounds=5, epochs=1)


@pytest.mark.one_backend
@pytest.mark.filterwarnings("ignore:A client had fewer batches")
def test_accumulated_gradients_are_each_clients_own_and_are_saved(tmp_path):
    sites, options = clients("a", "b", shuffle=False), {"batch_size": 4, "rounds": 4}
    for until in (1, 2, 3, 4):
        run = Simulation(
            accumulating(), sites, "standalone", checkpoint=tmp_path / "run", **options
        )
        run.run(until=until)
    alone = accumulating()
    alone.fit(*data(1), 4, epochs=4, shuffle=False, verbose=0)
    assert_weights(run.model_for("b").get_weights(), alone.get_weights(), atol=1e-6)
