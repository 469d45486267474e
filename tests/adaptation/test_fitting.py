"""The step on blocks, and statistics that are right whenever `fit`'s weights are read."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_sbn
from keras_sbn import ContextBatches, ContextModel
from keras_sbn.adaptation import stand_ins
from tests.adaptation import cases
from tests.adaptation.cases import NAMES, NEW_X, NEW_Y, WHO, X, Y, first_layer, predict
from tests.adaptation.test_training import assert_settled

one_backend = pytest.mark.one_backend


@pytest.mark.parametrize("own", [pytest.param([0, 1, 2], marks=one_backend), [0, 1, 1]])
def test_a_step_on_blocks_has_the_loss_and_gradients_of_the_general_one(own, monkeypatch):
    norm = keras_sbn.SupervisedBatchNormalization
    x, ids = keras.Input((3, 2)), keras.Input((1,))
    z = norm(3, axis=1, priors=[1, 2, 3], per_context_affine=True)([x, ids])
    z = norm(3, prior_scaling=False, scale=False)([layers.Dense(4, "tanh")(z), ids])
    z = norm(3, center=False)([layers.Flatten()(z), ids])
    network = keras.Model([x, ids], layers.Dense(3)(z))
    random = np.random.default_rng(0)
    for weight in network.trainable_weights:
        weight.assign(random.uniform(-1, 1, weight.shape))
    keras_sbn.recalibrate(network, [X.reshape(-1, 3, 2), Y], verbose=0)
    fast, general = (ContextModel(network, range(3)) for _ in "12")
    who = [*np.repeat(own, 16).tolist(), *[None] * 16]
    batches = ContextBatches(
        X[:64].reshape(-1, 3, 2), Y[:64], fast.encode(who), 64, pooled_id=fast.encode(None)
    )
    batch, calls, normalize = batches[0], [], stand_ins.normalize_blocks
    monkeypatch.setattr(stand_ins, "normalize_blocks", lambda *a: calls.append(1) or normalize(*a))
    for model in (fast, general):
        model.compile(keras.optimizers.SGD(1.0), cases.LOSS)
    expected = general.train_on_batch(*batch)
    assert not calls
    assert fast.fit(batches, shuffle=False, verbose=0).history["loss"] == pytest.approx(
        [expected], rel=1e-5
    )
    assert len(calls) >= 3
    for found, weight in zip(fast.trainable_weights, general.trainable_weights, strict=True):
        # Of a table by context, the rows in the batch: `fit` carries the others over.
        rows = [*own, 3] if id(found) in map(id, fast.context_table.weights.values()) else ...
        assert_allclose(found.numpy()[rows], weight.numpy()[rows], rtol=1e-4, atol=1e-4)
    if keras.backend.backend() == "tensorflow":  # It is slow to trace, and keeps no old traces.
        return
    # Rows in another order must not meet that step.
    shuffled = keras.tree.map_structure(lambda a: np.roll(a, 5, axis=0), batch)
    losses = [model.reset_metrics() or model.train_on_batch(*shuffled) for model in (fast, general)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_every_way_to_read_the_model_in_a_callback_finds_it_settled(tmp_path):
    model = cases.compiled()
    model.compile(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.5), cases.LOSS)
    ids = model.encode(WHO)
    readers = [
        lambda: model.get_weights(),
        lambda: model.get_context("bo"),
        lambda: model.rows_seen,
        lambda: model([X, ids]),
        lambda: model.settle(),
        lambda: model.save_weights(tmp_path / "batch.weights.h5"),
    ]
    if keras.backend.backend() == "torch":  # The others would compile for these.
        readers += [
            lambda: model.predict(X, batch_size=384, verbose=0),
            lambda: model.predict_on_batch([X, ids]),
            lambda: keras_sbn.fold(model, "ann"),
        ]

    def read(*_, **__):
        if readers:
            readers.pop()()
            assert_settled(model)

    def save(*_):
        model.save_weights(tmp_path / "epoch.weights.h5")
        assert_settled(model)

    reading = callbacks.LambdaCallback(on_train_batch_end=read, on_epoch_end=save)
    swapping = callbacks.SwapEMAWeights(swap_on_epoch=True)
    model.fit(X, Y, 128, 3, 0, [swapping, reading], context=WHO)
    assert not readers
    restored = cases.compiled()
    restored.compile(keras.optimizers.SGD(0.3, use_ema=True), cases.LOSS)
    restored.optimizer.build(restored.trainable_variables)
    restored.load_weights(tmp_path / "batch.weights.h5")
    assert_settled(restored)
    assert restored.adapt(NEW_X, "new").class_mix is not None


@one_backend
def test_a_run_that_diverges_ends_as_a_plain_model_does():
    model = cases.compiled()
    model.compile(keras.optimizers.SGD(1e38), cases.LOSS)
    assert np.isnan(model.fit(X, Y, 128, 2, 0, context=WHO).history["loss"][-1])


@one_backend
def test_an_interrupted_fit_is_settled_by_the_next_reader():
    def stop(*_):
        raise KeyboardInterrupt

    model = cases.compiled()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, 128, 1, 0, [callbacks.LambdaCallback(on_epoch_end=stop)], context=WHO)
    predict(model, X, WHO)
    assert_settled(model)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="It compiles nothing.")
def test_weights_that_are_added_later_are_measured_with():
    model = cases.compiled()
    model.fit(X, Y, 128, verbose=0, context=WHO)
    model.network.get_layer("hidden").enable_lora(2)
    model.compile(keras.optimizers.Adam(0.1), cases.LOSS)
    model.fit(X, Y, 128, verbose=0, context=WHO)
    assert_settled(model)


@one_backend
def test_a_norm_behind_a_shared_one_is_measured_on_its_real_input():
    inputs, shared = [keras.Input((6,)), keras.Input((6,))], layers.BatchNormalization()
    joined = layers.Concatenate()([shared(x) for x in inputs])
    outputs = layers.Dense(3)(layers.BatchNormalization(name="first")(joined))
    model = cases.compiled(keras.Model(inputs, outputs))
    model.fit([X, X + 3], Y, 128, verbose=0, context=WHO)
    gamma, beta = model.network.get_layer(shared.name).get_weights()[:2]
    both = np.stack([X[:96], X[:96] + 3])
    fed = (both - both.mean((0, 1))) / np.sqrt(both.var((0, 1)) + 1e-3) * gamma + beta
    assert_allclose(first_layer(model, "ann")[0], fed.mean(1).ravel(), atol=1e-4)


@one_backend
def test_a_layer_that_is_called_for_inference_keeps_its_statistics():
    z = layers.BatchNormalization(name="first")(x := keras.Input((6,)))
    base = keras.Model(x, z, name="base")

    class Top(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.base, self.norm = base, layers.BatchNormalization()

        def call(self, x, training=None):
            return self.norm(self.base(x, training=False), training=training)

    model = cases.compiled(keras.Sequential([keras.Input((6,)), Top(), layers.Dense(3)]))
    model.fit(X, Y, 128, verbose=0, context=WHO)
    means = [model.get_context("ann")[f"{i}/moving_mean"] for i in (0, 1)]
    assert sorted(bool(mean.any()) for mean in means) == [False, True]


@one_backend
def test_calls_follow_the_batch_size_and_steps_per_epoch_sets_that():
    sizes = []

    class Note(layers.Identity):
        def call(self, x, training=None):
            sizes.append((bool(training), x.shape[0] or 0))
            return x

    model = cases.compiled(keras.Sequential([keras.Input((6,)), Note(), *cases.network().layers]))
    model.fit(X, Y, 4, steps_per_epoch=1, verbose=0, context=WHO)
    assert max(size for _, size in sizes) <= 32
    assert_allclose(first_layer(model, "bo"), [X[96:192].mean(0), X[96:192].var(0)], atol=1e-4)
    sizes.clear()
    model.fit(X, Y, steps_per_epoch=2, verbose=0, context=WHO)
    assert [size for training, size in sizes if training] == [192, 192]


def test_a_bad_id_gives_no_plausible_answer_in_compiled_code():
    stack = [layers.BatchNormalization(), layers.GlobalMaxPooling1D(), layers.Dense(2)]
    model = ContextModel(keras.Sequential([keras.Input((3, 2)), *stack]), NAMES)
    x, ids = X[[0, 0, 1]].reshape(3, 3, 2), np.array([-1, model.encode(None), 99], "int32")
    try:
        found = model.predict_on_batch([x, ids])
    except Exception as error:  # Each backend has its own type.
        assert "model.encode" in str(error) or "whole numbers" in str(error)
    else:
        assert_array_equal(found[0], found[1])
        assert np.isnan(found).all(axis=1).tolist() == [False, False, True]


@one_backend
def test_a_context_of_a_few_rows_and_the_id_minus_one_are_pooled():
    model = cases.compiled(names=[*NAMES, "rare"])
    model.fit(X, Y, 128, verbose=0, context=[*WHO[:-1], "rare"])
    pooled = predict(model, X, None)
    assert_array_equal(predict(model, X, "rare"), pooled)
    assert_array_equal(model.predict_on_batch([X, np.full(384, -1)]), pooled)


@one_backend
def test_training_on_one_context_leaves_the_others_alone_or_is_refused():
    model = cases.compiled(per_context_affine=True)
    model.fit(X, Y, 128, verbose=0, context=WHO)
    model.adapt(NEW_X, "new")
    with pytest.raises(ValueError, match="trained on several contexts"):
        model.fit(NEW_X, NEW_Y, context="new")
    for layer in model.network.layers:
        layer.trainable = isinstance(layer, keras_sbn.SupervisedBatchNormalization)
    model.compile("sgd", cases.LOSS)
    others = [None, "ann", "bo"] * 32
    before = predict(model, NEW_X, others), predict(model, NEW_X, "new"), model.adapt(X, "again")
    model.fit(NEW_X, NEW_Y, context="new", verbose=0)
    assert_allclose(predict(model, NEW_X, others), before[0], atol=1e-5)
    assert not np.allclose(predict(model, NEW_X, "new"), before[1], atol=1e-3)
    assert model.adapt(X, "again") == before[2]


def test_scores_by_context_are_those_of_evaluate():
    z = layers.BatchNormalization()(inputs := keras.Input((6,)))
    penalties = {"activity_regularizer": "l2", "kernel_regularizer": "l2"}
    outputs = {"a": layers.Dense(3, **penalties)(z), "b": layers.Dense(1, "sigmoid")(z)}
    model = ContextModel(keras.Model(inputs, outputs), NAMES)
    model.compile(
        loss={"a": cases.LOSS, "b": "binary_crossentropy"},
        metrics={"a": ["accuracy"]},
        weighted_metrics={"b": [keras.metrics.AUC(name="auc")]},
    )
    y, weights = {"a": Y, "b": 1.0 * (Y[:, None] > 0)}, 1 + X[:, 0] ** 2
    options = {"verbose": 0, "return_dict": True}
    found = model.evaluate(X, y, 44, sample_weight=weights, context=WHO, by_context=True, **options)
    x, y, weights = keras.tree.map_structure(lambda a: a[96:192], (X, y, weights))
    expected = model.evaluate(x, y, 96, sample_weight=weights, context="bo", **options)
    assert found["bo"] == pytest.approx(expected, rel=1e-5)


@one_backend
def test_what_would_be_dropped_or_broken_is_refused():
    class OwnLoss(keras.Sequential):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    with pytest.raises(ValueError, match="own `compute_loss`"):
        ContextModel(OwnLoss([keras.Input((6,)), layers.BatchNormalization()]), NAMES)
    stack = [layers.BatchNormalization(), layers.GRU(2, stateful=True)]
    with pytest.raises(ValueError, match="is stateful"):
        ContextModel(keras.Sequential([keras.Input((3, 2), batch_size=8), *stack]), NAMES)
