import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.surgery.convert import convert
from tests.surgery.networks import (
    IDS,
    SBN,
    assert_close,
    assert_statistics,
    assert_weights_equal,
    bn_mlp,
    chain,
    of_kind,
    population_by_numpy,
    recalibrate,
    rows,
    run,
    sbn_mlp,
    scramble,
)

X = rows(4) * (1 + IDS[:, None]).astype("float32") + IDS[:, None].astype("float32")
ONE_HOT = np.eye(3)[IDS]


class Batches(keras.utils.PyDataset):
    """Two batches with targets. It counts its reads, and can fail at one."""

    def __init__(self, fail_at=None, error=None):
        super().__init__()
        self.reads, self.fail_at, self.error = 0, fail_at, error

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == self.fail_at:
            raise self.error
        part = slice(6 * index, 6 * index + 6)
        return (X[part], IDS[part]), np.zeros(6)


@pytest.mark.parametrize("order", [np.arange(12), np.argsort(IDS), np.argsort(X[:, 0])])
@pytest.mark.parametrize("batch_size", [5, 128])
def test_a_deep_model_matches_numpy_in_any_order(order, batch_size):
    model = sbn_mlp(depth=4, priors=[1, 2, 5])
    trainable = [w.numpy() for w in model.trainable_weights]
    assert recalibrate(model, [X[order], IDS[order]], batch_size=batch_size, verbose=0) is None
    assert_statistics(model, population_by_numpy(model, X, ONE_HOT))
    assert_close([w.numpy() for w in model.trainable_weights], trainable, 0)
    assert_close(model.get_layer("norm3").priors.numpy(), np.array([1, 2, 5]) / 8)
    assert model.get_layer("norm3").samples_seen.numpy().tolist() == [4, 4, 4]


def test_compiled_predictions_use_the_new_statistics():
    model = sbn_mlp()
    before = model.predict([X, IDS], verbose=0)
    recalibrate(model, [X, IDS], verbose=0)
    after = model.predict([X, IDS], verbose=0)
    assert_close(after, run(model, [X, IDS]))
    assert not np.allclose(before, after)


def native_dataset():
    if keras.backend.backend() == "torch":
        import torch

        samples = [((x, k), 0) for x, k in zip(X, IDS, strict=True)]
        return torch.utils.data.DataLoader(samples, batch_size=6, shuffle=True)
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices(((X, IDS), IDS)).shuffle(12).batch(6)


@pytest.mark.parametrize(
    "make",
    [
        Batches,
        native_dataset,
        lambda: {"context": IDS, "x": X},
        lambda: (X, IDS[:, None].astype("float64")),
        lambda: ([X, IDS], np.zeros(12)),
        lambda: [X.astype(object), IDS.astype(object)],
        lambda: {"context": IDS, "x": X, "file": IDS.astype(str)},
    ],
)
def test_forms_of_data(make):
    model = sbn_mlp()
    recalibrate(model, make(), verbose=0)
    assert_statistics(model, population_by_numpy(model, X, ONE_HOT))


def test_data_that_fits_is_read_once_with_progress(capsys):
    data = Batches()
    recalibrate(sbn_mlp(depth=3), data)
    assert data.reads == len(data)
    assert "3/3" in capsys.readouterr().out


def test_max_samples_takes_the_first_rows():
    model = sbn_mlp()
    data = [np.concatenate([X, X + 50]), np.tile(IDS, 2)]
    recalibrate(model, data, 12, batch_size=5, verbose=0)
    assert_statistics(model, population_by_numpy(model, X, ONE_HOT))


def test_frozen_and_unseen_layers_are_included_and_forced_dropout_is_off():
    x, context = keras.Input((4,)), keras.Input((), dtype="int32")
    layer = SBN(3, trainable=False)
    model = keras.Model([x, context], layer([layers.Dropout(0.5)(x, training=True), context]))
    recalibrate(model, [X, IDS], verbose=0, include_frozen=True)
    assert_close(layer.moving_variance.numpy()[2], X[IDS == 2].var(0))
    assert layer.samples_seen.numpy().all()


def test_unknown_and_broken_rows_are_skipped_and_absent_contexts_untouched():
    model = sbn_mlp()
    x, ids = X.copy(), np.where(IDS == 1, -1, IDS)
    x[0, 0] = np.nan
    absent = [[w[1] for w in layer.get_weights()[2:]] for layer in of_kind(model, SBN)]
    with pytest.warns(UserWarning, match="1 rows of `data` hold or lead to NaN"):
        recalibrate(model, [x, ids], verbose=0)
    expected = population_by_numpy(model, X[1:], ONE_HOT[1:])
    for layer, (mean, variance), old in zip(of_kind(model, SBN), expected, absent, strict=True):
        assert_close(layer.moving_mean.numpy()[::2], mean[::2], 1e-4)
        assert_close(layer.moving_variance.numpy()[::2], variance[::2], 1e-4)
        assert_close([w[1] for w in layer.get_weights()[2:]], old, 0)


def test_soft_memberships_weight_the_rows():
    memberships = np.random.default_rng(0).dirichlet(np.ones(3), 12).astype("float32")
    model = sbn_mlp(context=keras.Input((3,)))
    recalibrate(model, [X, memberships], batch_size=5, verbose=0)
    assert_statistics(model, population_by_numpy(model, X, memberships))
    with pytest.raises(ValueError, match=r"'norm0'.*sum to 1"):
        recalibrate(model, [X, memberships * 2], verbose=0)


def test_variance_is_right_at_a_large_mean():
    model = convert(chain(layers.BatchNormalization(), shape=(5, 4)), 3)
    x = rows(5, 4) + np.float32(1e4)
    recalibrate(model, [x, IDS], batch_size=6, verbose=0)
    expected = np.stack([x[k == IDS].astype("float64").var((0, 1)) for k in range(3)])
    assert_close(of_kind(model, SBN)[0].moving_variance.numpy(), expected, 1e-3)


def test_kmeans_contexts_are_read_from_the_model():
    x = rows(4) + 20 * IDS[:, None].astype("float32")
    assignment = KMeansAssignment(3)
    assignment.adapt(x, seed=0)
    model = convert(chain(layers.BatchNormalization()), 3, assignment)
    recalibrate(model, x, verbose=0)
    assert_close(of_kind(model, SBN)[0].moving_mean.numpy(), assignment.centroids.numpy())


def test_a_shared_layer_pools_its_calls():
    a, b, context = keras.Input((4,)), keras.Input((4,)), keras.Input((), dtype="int32")
    shared, first = SBN(3), SBN(3, prior_scaling=False, epsilon=1e-9)
    outputs = [shared([a, context]), shared([first([b, context]), context])]
    recalibrate(keras.Model([a, b, context], outputs), [X, X + 7, IDS], verbose=0)
    part = X[IDS == 2]
    pooled = np.concatenate([part, (part - part.mean(0)) / part.std(0)])
    assert_close(shared.moving_mean.numpy()[2], pooled.mean(0), 1e-4)
    assert_close(shared.moving_variance.numpy()[2], pooled.var(0), 1e-4)


def test_a_shared_layer_that_feeds_itself_reaches_its_fixed_point():
    x, context = keras.Input((4,)), keras.Input((), dtype="int32")
    layer = SBN(3)
    middle = 5 * layer([x, context]) + 1
    model = scramble(keras.Model([x, context], [middle, layer([middle, context])]))
    recalibrate(model, [X, IDS], verbose=0)
    pooled = np.concatenate([X[IDS == 0], run(model, [X, IDS])[0][IDS == 0]])
    assert_close(layer.moving_mean.numpy()[0], pooled.mean(0), 2e-3)
    assert_close(layer.moving_variance.numpy()[0], pooled.var(0), 2e-3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interruption_in_the_last_pass_keeps_the_old_statistics(error):
    model = sbn_mlp(depth=3)
    weights, expected = model.get_weights(), run(model, [X, IDS])
    with pytest.raises(error):
        recalibrate(model, Batches(fail_at=8, error=error), verbose=0, cache_bytes=0)
    assert_weights_equal(model, weights)
    assert_close(run(model, [X, IDS]), expected, 0)


def test_an_interruption_while_writing_keeps_the_old_statistics(monkeypatch):
    model = sbn_mlp()
    weights, write, written = model.get_weights(), SBN.set_weights, []

    def write_then_interrupt(layer, values):
        write(layer, values)
        if layer is model.get_layer("norm1") and not written:
            written.append(layer)
            raise KeyboardInterrupt

    monkeypatch.setattr(SBN, "set_weights", write_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        recalibrate(model, [X, IDS], verbose=0)
    assert_weights_equal(model, weights)


@pytest.mark.parametrize("bad", [3, -2, 1.5, np.nan, 2**32 + 1, 1 + 1e-9, "north", None])
def test_a_bad_id_is_an_error_even_behind_an_integer_input(bad):
    model = convert(chain(bn_mlp()), 3)
    weights = model.get_weights()
    ids = np.array([*IDS[:-1].tolist(), bad])
    with pytest.raises(ValueError, match=r"'norm'.*0 to 2"):
        recalibrate(model, [X, ids], batch_size=6, verbose=0)
    assert_weights_equal(model, weights)


@pytest.mark.parametrize("bad", [1.5, 2**32 + 1])
def test_a_bad_id_is_an_error_behind_a_reshape_and_a_cast(bad):
    x, context = keras.Input((4,)), keras.Input((1,), dtype="int32")
    ids = keras.ops.cast(layers.Flatten()(context), "float32")
    model = keras.Model([x, context], SBN(3)([x, ids]))
    with pytest.raises(ValueError, match=f"0 to 2.*Received: {bad}$"):
        recalibrate(model, [X, np.array([*IDS[:-1].tolist(), bad])], verbose=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": iter([[X, IDS]])}, "`data` is read once for each layer"),
        ({"data": X}, "`data` must hold the inputs.*context"),
        ({"data": {"x": X}}, "must hold the inputs.*context"),
        ({"data": [IDS, X]}, "must hold the inputs"),
        ({"data": [X[:0], IDS[:0]]}, "at least one row"),
        ({"data": [X, IDS * 0 - 1]}, "must hold a row of a known context"),
        ({"data": [X, np.array([0] * 11 + [None])]}, "Received: None"),
        ({"max_samples": 0}, "max_samples=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"cache_bytes": -1}, "cache_bytes=-1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        recalibrate(sbn_mlp(), **{"data": [X, IDS], "verbose": 0, **arguments})


def test_a_model_with_nothing_to_measure_is_refused():
    with pytest.raises(ValueError, match="has none"):
        recalibrate(chain(layers.Dense(2)), X)
    x = keras.Input((4,))
    with pytest.raises(ValueError, match="given None"):
        recalibrate(keras.Model(x, SBN(3)([x, None])), X, verbose=0)
    with pytest.raises(ValueError, match="must be built"):
        recalibrate(keras.Sequential([layers.BatchNormalization()]), X)
    with pytest.raises(TypeError, match="must be a Keras model"):
        recalibrate("model.keras", X)
