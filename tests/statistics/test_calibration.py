"""Measuring in models of every make, within a memory budget."""

import threading
from collections import Counter
from typing import ClassVar

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_sbn import convert
from keras_sbn.runtime.internals import is_inferring_shapes
from keras_sbn.statistics.route import Route, size_of
from tests.running import BACKEND
from tests.surgery.networks import (
    IDS,
    SBN,
    assert_close,
    assert_statistics,
    assert_weights_equal,
    bn_mlp,
    chain,
    population_by_numpy,
    recalibrate,
    rows,
    run,
    sbn_mlp,
    scramble,
)
from tests.surgery.test_recalibrate import ONE_HOT, Batches, X

BN = layers.BatchNormalization


class Count(layers.Layer):
    """Counts the rows that pass through it."""

    rows: ClassVar = Counter()

    def call(self, x):
        if isinstance(x.shape[0], int) and not is_inferring_shapes():
            self.rows[self.name] += x.shape[0]
        return x

    def compute_output_shape(self, shape):
        return shape


class Stack:
    """Runs the layers of an `sbn_mlp` in its own `call`, with dropout forced on."""

    def __init__(self, mlp):
        super().__init__()
        self.parts = {"all": [layer for layer in mlp.layers if layer.weights]}
        self.dropout, self.count = layers.Dropout(0.5), Count(name="stack")

    def call(self, inputs):
        x, context = inputs
        x = self.count(x)
        x += 1  # In place, on torch.
        x = x - 1
        for dense, norm in zip(self.parts["all"][::2], self.parts["all"][1::2], strict=True):
            x = self.dropout(ops.tanh(norm([dense(x), context], training=False)), training=True)
        return x


class StackLayer(Stack, layers.Layer):
    pass


class StackModel(Stack, keras.Model):
    pass


def in_a_layer(mlp):
    inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
    return keras.Model(inputs, StackLayer(mlp)(inputs))


def subclassed(mlp):
    model = StackModel(mlp)
    run(model, [X.copy(), IDS])
    return model


@pytest.mark.parametrize("wrap", [in_a_layer, subclassed])
@pytest.mark.parametrize(("cache_bytes", "passes"), [(2**20, 1.5), (10_000, 4.5), (0, 4)])
def test_layers_placed_by_hand_are_measured_in_one_pass_if_that_fits(wrap, cache_bytes, passes):
    mlp = sbn_mlp(depth=3)
    model = wrap(mlp)
    Count.rows.clear()
    recalibrate(model, [X, IDS], batch_size=6, verbose=0, cache_bytes=cache_bytes)
    assert_statistics(mlp, population_by_numpy(mlp, X, ONE_HOT))
    assert Count.rows["stack"] <= passes * len(X)


def test_no_step_of_a_graph_runs_twice_while_the_activations_fit():
    model = convert(chain(*(x for i in range(3) for x in (Count(name=f"c{i}"), BN()))), 3)
    Count.rows.clear()
    recalibrate(model, Batches(), verbose=0)
    assert Count.rows == dict.fromkeys(["c0", "c1", "c2"], len(X))


def test_only_layers_too_wide_for_the_budget_cost_another_pass(monkeypatch):
    def make():
        keras.utils.set_random_seed(0)
        stack = [x for width in (4, 2000, 4, 4) for x in (layers.Dense(width, "tanh"), BN())]
        return chain(Count(name="first"), *stack)

    expected, model, held = make(), make(), []
    run_route = Route.run

    def spy(route, cursor, observe):
        held.append(size_of(cursor.values))
        return run_route(route, cursor, observe)

    recalibrate(expected, X, verbose=0)
    monkeypatch.setattr(Route, "run", spy)
    Count.rows.clear()
    recalibrate(model, X, batch_size=4, verbose=0, cache_bytes=20_000)
    assert_close(model.get_weights(), expected.get_weights(), 1e-4)
    assert Count.rows["first"] == 2 * len(X)
    assert 3 * max(held) <= 20_000


def test_a_shuffled_data_set_too_large_to_keep_is_exact():
    class Shuffled(Batches):
        order = np.arange(12)

        def on_epoch_begin(self):
            self.order = np.roll(self.order, 5)

        def __getitem__(self, index):
            part = self.order[6 * index : 6 * index + 6]
            return ((X[part], IDS[part]),)

    model = sbn_mlp(depth=3)
    recalibrate(model, Shuffled(), verbose=0, cache_bytes=0)
    assert_statistics(model, population_by_numpy(model, X, ONE_HOT))


@pytest.mark.parametrize("batch_size", [6, 12])
def test_bn_gets_what_a_training_call_on_all_rows_gives_at_momentum_0(batch_size):
    def make():
        keras.utils.set_random_seed(0)
        masked = [layers.Masking(), BN(momentum=0.0), layers.Dense(3, "tanh"), BN(momentum=0.0)]
        return chain(*masked, shape=(5, 4))

    x = rows(5, 4) + 1
    x[::2, 3:] = 0
    expected, model = make(), make()
    run(expected, x, training=True)
    recalibrate(model, x, batch_size=batch_size, verbose=0)
    assert_close(model.get_weights(), expected.get_weights(), 1e-4)


def test_bn_stays_as_it_is_beside_sbn_and_frozen_layers_if_asked():
    x, context = keras.Input((4,)), keras.Input((), dtype="int32")
    plain, frozen, free = BN(), SBN(3, trainable=False), SBN(3)
    model = scramble(keras.Model([x, context], free([frozen([plain(x), context]), context])))
    before = plain.get_weights(), frozen.get_weights()
    recalibrate(model, [X, IDS], verbose=0, include_frozen=False)
    assert_weights_equal(plain, before[0])
    assert_weights_equal(frozen, before[1])
    assert free.samples_seen.numpy().tolist() == [4, 4, 4]


def test_a_layer_is_told_that_this_is_inference():
    class TrainsUnlessTold(layers.Layer):
        def call(self, *args, training=None):
            return args[0] if training is False else 0 * args[0]

    norm = BN()
    recalibrate(chain(TrainsUnlessTold(), norm), X, verbose=0)
    assert_close(norm.moving_mean.numpy(), X.mean(0))


def test_bn_in_time_distributed_pools_the_steps():
    norm, x = BN(), rows(3, 4) + np.arange(3, dtype="float32")[:, None]
    recalibrate(chain(layers.TimeDistributed(norm), shape=(3, 4)), x, batch_size=6, verbose=0)
    assert_close(norm.moving_variance.numpy(), x.var((0, 1)), 1e-4)


def test_a_deep_shared_encoder_gets_the_statistics_of_both_inputs():
    def make():
        keras.utils.set_random_seed(0)
        return chain(*(x for _ in range(5) for x in (layers.Dense(4, "tanh"), BN())))

    encoder, expected = make(), make()
    inputs = [keras.Input((4,)), keras.Input((4,))]
    recalibrate(keras.Model(inputs, [encoder(x) for x in inputs]), [X, 3 - X], verbose=0)
    recalibrate(expected, np.concatenate([X, 3 - X]), verbose=0)
    assert_close(encoder.get_weights(), expected.get_weights(), 1e-4)


def test_a_branch_that_only_some_batches_take_is_counted():
    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.rare, self.last = BN(epsilon=1e-9), BN()

        def call(self, x):
            return self.last(self.rare(x) if x.shape[0] == 4 else x)

    model = Branching()
    run(model, X[:4])
    recalibrate(model, X, batch_size=8, verbose=0, cache_bytes=0)
    fed = np.concatenate([X[:8], (X[8:] - X[8:].mean(0)) / X[8:].std(0)])
    assert_close(model.last.moving_mean.numpy(), fed.mean(0), 1e-4)


def test_another_thread_predicts_as_before_while_layers_are_measured():
    model, seen = bn_mlp(), []

    class Predicting(Batches):
        def __getitem__(self, index):
            thread = threading.Thread(target=lambda: seen.append(run(model, X)))
            thread.start()
            thread.join()
            return X[6 * index : 6 * index + 6]

    expected = run(model, X)
    recalibrate(model, Predicting(), verbose=0, cache_bytes=0)
    assert_close(seen, [expected] * len(seen), 0)
    assert not np.allclose(run(model, X), expected)


def test_layers_that_cannot_be_seen_are_named():
    class Scaled(BN):
        def call(self, x):
            return super().call(2 * x)

    with pytest.raises(ValueError, match=r"'scaled'.*overrides"):
        recalibrate(chain(Scaled(name="scaled")), X)


@pytest.mark.skipif(BACKEND != "jax", reason="the others run the loop eagerly")
def test_a_layer_inside_traced_code_is_named():
    class Mapped(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = BN(name="inner")
            self.norm.build((None, 4))

        def call(self, x):
            return ops.map(self.norm, x)

    with pytest.raises(ValueError, match=r"'inner'.*traced code"):
        recalibrate(chain(Mapped(), shape=(3, 4)), rows(3, 4), verbose=0)
