"""One-hot labels, several sources, zipped data sets and signals."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import AdaMatch, DomainBatches, SignalAugmentation
from tests.adamatch import cases
from tests.adamatch.cases import classifier, domains, trainer
from tests.running import BACKEND, to_numpy

XS, YS, XT = domains()
IDS = np.arange(12) // 6
SIGNALS = np.random.default_rng(0).normal(size=(200, 40, 3)).astype("float32")


@pytest.mark.one_backend
def test_smoothed_one_hot_labels_count_as_they_are():
    model = trainer(classifier(None))
    kernel, labels = model.classifier.weights[0].numpy().copy(), 0.7 * np.eye(3)[YS] + 0.1
    logs = model.fit(DomainBatches(XS, labels, None, batch_size=12), verbose=0).history
    scores = [view(XS) @ kernel for view in (cases.weak, cases.strong)]
    loss = np.mean([-(labels * cases.log_softmax(s, axis=1)).sum(axis=1) for s in scores])
    assert logs["loss"] == pytest.approx([loss], rel=1e-5)
    assert logs["accuracy"] == pytest.approx([np.mean(scores[0].argmax(axis=1) == YS)])


def assert_each_domain_has_its_statistics(model):
    rows = [np.concatenate([cases.weak(x), cases.strong(x)]) for x in (XS[:6], XS[6:], XT)]
    norm = model.classifier.get_layer("norm")
    assert norm.samples_seen.numpy().tolist() == [12, 12, 40]
    # How far the first step moves them is the layer's affair.
    ratios = norm.moving_mean.numpy() / [x.mean(axis=0) for x in rows]
    np.testing.assert_allclose(ratios, ratios[0, 0], rtol=1e-3)


@pytest.mark.one_backend
def test_each_source_trains_its_own_context():
    batches = DomainBatches(XS, YS, XT, source_contexts=IDS, batch_size=12, target_batch_size=20)
    with pytest.raises(ValueError, match=r"ids \[0, 1\].*such as 2.*target_context=1"):
        trainer(classifier("sbn", contexts=3)).fit(batches)
    with pytest.raises(ValueError, match=r"num_contexts=2.*source_contexts=2"):
        trainer(classifier("sbn")).fit(DomainBatches(XS, YS, XT, source_contexts=2 * IDS))
    model = trainer(classifier("sbn", contexts=3), target_context=2)
    model.fit(batches, verbose=0)
    assert_each_domain_has_its_statistics(model)


def zipped(*sets):
    data = pytest.importorskip("tensorflow").data.Dataset
    return data.zip(tuple(data.from_tensor_slices(arrays).batch(20) for arrays in sets))


def test_zipped_sources_train_their_own_contexts():
    one_hot, unread = np.eye(3)[YS], np.full(20, 99)
    model = trainer(classifier("sbn", contexts=3), target_context=2)
    model.fit(zipped((XS[:6], one_hot[:6]), (XS[6:], one_hot[6:]), (XT, unread)), verbose=0)
    assert_each_domain_has_its_statistics(model)


def test_a_bad_zipped_set_is_refused():
    model = trainer(classifier())
    with pytest.raises(ValueError, match="one scale"):
        model.fit(zipped((XS, YS), 255 * XT))
    with pytest.raises(ValueError, match="rows of one shape"):
        model.fit(zipped((XS, IDS), YS))
    with pytest.raises(Exception, match="labels must be from 0 to 2"):
        model.fit(zipped((XS, YS + 1), XT))


def test_signals_have_default_views():
    network = keras.Sequential([keras.Input((40, 3)), layers.Flatten(), layers.Dense(2)])
    model = AdaMatch(network, 4)
    model.compile("sgd", jit_compile=BACKEND != "torch")
    batches = DomainBatches(SIGNALS[:8], np.arange(8) % 2, SIGNALS[8:], batch_size=4)
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()


@pytest.mark.one_backend
def test_each_change_to_a_signal_has_its_stated_size():
    x = 1000 + 50 * SIGNALS

    def only(**size):
        off = {"shift": 0, "gain": 0, "noise": 0, "mask": 0}
        return to_numpy(SignalAugmentation(**off | size, seed=0)(x))

    np.testing.assert_allclose(only(), x, rtol=1e-6)
    assert np.std(only(noise=0.2) - x) == pytest.approx(10, rel=0.05)
    gains = only(gain=0.3).std(axis=1) / x.std(axis=1)
    assert np.log(gains).std() == pytest.approx(0.3, rel=0.1)
    masked = (abs(only(mask=0.5) - x) > 1e-3).any(axis=2).sum(axis=1)
    assert 16 <= masked.max() <= 20 and masked.min() <= 1
    shifts = np.abs(only(shift=0.1)[:, 20:21] - x).sum(axis=2).argmin(axis=1) - 20
    assert set(shifts) == set(range(-4, 5))
