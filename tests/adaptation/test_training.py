"""`ContextModel` with all that Keras's `fit`, `evaluate` and `predict` take."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_sbn
from keras_sbn import ContextBatches, ContextModel
from keras_sbn.runtime.host import to_host
from tests.adaptation import cases
from tests.adaptation.cases import NAMES, NEW_X, NEW_Y, WHO, X, Y, predict, snapshot


def assert_settled(model, x=X, who=WHO):
    """Both layers' statistics are those of a NumPy reading of the network as it is now."""
    first, hidden, second = (model.network.get_layer(n) for n in ("first", "hidden", "second"))
    for name in [*np.unique(who), None]:
        rows, k = (x if name is None else x[who == name]).astype("float64"), model.encode(name)
        z = (rows - rows.mean(0)) / np.sqrt(rows.var(0) + first.epsilon)
        inner = (z * first.gamma.numpy() + first.beta.numpy()) @ to_host(hidden.kernel)
        for layer, values in ((first, rows), (second, inner)):
            assert_allclose(layer.moving_mean.numpy()[k], values.mean(0), atol=1e-4)
            assert_allclose(layer.moving_variance.numpy()[k], values.var(0), rtol=1e-3)


def test_it_starts_as_the_network_and_leaves_that_alone():
    base = cases.network()
    base.set_weights([np.random.uniform(0.5, 2, w.shape) for w in base.weights])
    model = ContextModel(base, np.array([30, 10]))
    assert (model.contexts, model.encode([10, None, 30]).tolist()) == ([30, 10], [1, 2, 0])
    found = model.predict(X[:3], context=[10, None, 30], verbose=0)
    assert_allclose(found, base.predict_on_batch(X[:3]), rtol=1e-5)
    assert not {id(w) for w in base.weights} & {id(w) for w in model.weights}


def test_fit_settles_the_statistics_and_evaluate_reports_by_context():
    model = cases.trained()
    assert_settled(model)
    assert model.rows_seen == dict.fromkeys(NAMES, 96)
    who = [*WHO[:192], *[None] * 96]
    found = model.evaluate(X[:288], Y[:288], 96, 0, context=who, by_context=True)
    assert list(found) == ["ann", "bo", None]
    for i, name in enumerate(found):
        rows = slice(96 * i, 96 * i + 96)
        expected = cases.accuracy(model, X[rows], Y[rows], name)
        assert found[name]["accuracy"] == pytest.approx(expected)
        assert expected > 0.8


def test_validation_checkpoints_and_early_stopping_see_settled_statistics(tmp_path):
    model = cases.compiled(names=[*NAMES, "absent"])
    stopping = callbacks.EarlyStopping("val_loss", mode="max", restore_best_weights=True)
    saving = callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    validation = {"validation_data": (X[:128], Y[:128]), "validation_context": WHO[:128]}
    history = model.fit(X, Y, 128, 5, 0, [stopping, saving], context=WHO, **validation).history
    assert len(history["loss"]) < 5
    loss, _ = model.evaluate(X[:128], Y[:128], 128, 0, context=WHO[:128])
    assert loss == pytest.approx(history["val_loss"][0], rel=1e-5)
    assert_array_equal(cases.first_layer(model, "absent"), cases.first_layer(model, None))
    saved = keras.saving.load_model(tmp_path / "1.keras")
    assert_settled(saved)
    assert saved.adapt(NEW_X, "new") == model.adapt(NEW_X, "new")


def test_a_run_resumed_from_a_backup_ends_as_an_unbroken_one(tmp_path):
    def stop(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    base, backup = cases.network(), lambda: callbacks.BackupAndRestore(tmp_path / "backup")
    whole, broken = cases.compiled(base), cases.compiled(base)
    start = whole.get_weights()
    whole.fit(X, Y, 128, 4, 0, context=WHO, seed=3)
    with pytest.raises(KeyboardInterrupt):
        stopping = callbacks.LambdaCallback(on_epoch_begin=stop)
        broken.fit(X, Y, 128, 4, 0, [backup(), stopping], context=WHO, seed=3)
    broken.set_weights(start)
    broken.fit(X, Y, 128, 4, 0, [backup()], context=WHO, seed=3)
    assert_allclose(predict(broken, X, WHO), predict(whole, X, WHO), atol=1e-4)


def test_weights_and_a_validation_split():
    base, found = cases.network(), []
    for weights in ({"class_weight": {0: 0.0, 1: 1.0, 2: 1.0}}, {"sample_weight": (Y > 0) * 1.0}):
        model = cases.compiled(base)
        model.fit(X, Y, 96, 8, 0, context=WHO, validation_split=0.25, seed=0, **weights)
        found.append(predict(model, X, WHO))
    assert_allclose(*found, atol=1e-4)
    assert (found[0].argmax(axis=1) == 0).mean() < 0.1
    first = np.arange(384) % 96 < 72
    assert_settled(model, X[first], WHO[first])
    assert model.rows_seen == dict.fromkeys(NAMES, 72)


@pytest.mark.parametrize("kind", ["ContextBatches", "generator", "own"])
def test_data_sets(kind):
    model = cases.compiled()
    order = np.random.default_rng(0).permutation(384)
    x, ids, y = X[order], model.encode(WHO[order]), Y[order]
    data = ContextBatches(x, y, ids, 128)
    if kind == "generator":
        data = (((x[i : i + 128], ids[i : i + 128]), y[i : i + 128]) for i in (0, 128, 256))
    elif kind == "own" and keras.backend.backend() == "torch":
        from torch.utils.data import DataLoader

        data = DataLoader(list(zip(zip(x, ids, strict=True), y, strict=True)), 128)
    elif kind == "own":
        tf = pytest.importorskip("tensorflow")
        data = tf.data.Dataset.from_tensor_slices(((x, ids), y)).batch(128).repeat()
    model.fit(data, steps_per_epoch=3, shuffle=False, verbose=0)
    assert_settled(model)
    assert model.network.get_layer("first").samples_seen.numpy()[model.encode(None)] == 384
    assert len(model.adapt(NEW_X, "new").class_mix) == 3


def test_frozen_layers_keep_their_statistics():
    base = cases.network()
    base.get_layer("first").trainable = False
    model = cases.compiled(base)
    before = model.network.get_layer("first").get_weights()
    model.fit(X, Y, 128, verbose=0, context=WHO)
    for found, expected in zip(model.network.get_layer("first").get_weights(), before, strict=True):
        assert_array_equal(found, expected)
    assert np.ptp(model.network.get_layer("second").moving_mean.numpy()[:4], axis=0).min() > 0


def test_dict_inputs_from_pandas_and_a_regression():
    pandas = pytest.importorskip("pandas")
    inputs = {name: keras.Input((1,), name=name) for name in ("age", "dose")}
    x = layers.BatchNormalization(name="first")(layers.Concatenate()(list(inputs.values())))
    model = cases.compiled(keras.Model(inputs, layers.Dense(1)(x)), [5, 3], "mse")
    table = pandas.DataFrame({"dose": X[:, 1], "age": X[:, 0], "site": [3, 5] * 192})
    table.index = table.index[::-1]
    columns = {name: table[name] for name in inputs}
    model.fit(columns, table["dose"], 128, verbose=0, context=table["site"])
    assert_allclose(cases.first_layer(model, 3)[0], X[::2, :2].mean(axis=0), atol=1e-5)
    assert model.adapt(table, "new").class_mix is None
    found = model.predict(table, 384, 0, context=table["site"].astype("Int64"))
    direct = model.network(
        {**{n: X[:, [i]] for i, n in enumerate(inputs)}, "context": model.encode([3, 5] * 192)}
    )
    assert_allclose(found, keras.ops.convert_to_numpy(direct), atol=1e-5)
    with pytest.raises(ValueError, match="missing value"):
        model.predict(table, context=table["site"].astype("Int64").shift())


def test_masked_steps_count_for_nothing_in_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    steps = keras.Input((None, 6))
    x = layers.BatchNormalization(name="first")(layers.Masking()(steps))
    model = cases.compiled(keras.Model(steps, layers.Dense(3)(layers.GlobalAveragePooling1D()(x))))
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    model.fit(np.stack([X, 0 * X], axis=1), Y, 128, verbose=0, context=WHO)
    assert_allclose(cases.first_layer(model, "bo"), [X[96:192].mean(0), X[96:192].var(0)], 2e-3)
    model.adapt(NEW_X[:, None], "short")
    model.adapt(np.stack([NEW_X, 0 * NEW_X], axis=1), "padded")
    assert_allclose(cases.first_layer(model, "padded"), cases.first_layer(model, "short"), 1e-3)


def test_a_network_with_sbn_layers_keeps_its_ids_and_gains_a_pooled_context():
    ids, x = keras.Input((1,), name="site"), keras.Input((6,))
    norm = keras_sbn.SupervisedBatchNormalization(4, priors=[1, 2, 3, 4], name="first")
    base = keras.Model([ids, x], layers.Dense(3)(norm([x, ids])))
    numbers = np.repeat(np.arange(4), 96)
    keras_sbn.recalibrate(base, [numbers, X], verbose=0)
    model = ContextModel(base, NAMES)
    assert_allclose(predict(model, X, WHO), base.predict_on_batch([numbers, X]), atol=1e-5)
    assert_allclose(cases.first_layer(model, None), [X.mean(0), X.var(0)], atol=1e-4)
    before = snapshot(model)
    model.set_reference(X, Y, WHO)
    assert snapshot(model) == before
    assert model.adapt(NEW_X, "new", NEW_Y).class_mix == pytest.approx([1 / 3] * 3)
