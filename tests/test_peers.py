"""The peers of the benchmark are the methods that they claim to be, and see only their rows."""

import numpy as np
import pytest

from benchmarks import peers, protocol

pytestmark = pytest.mark.one_backend


def gestures():
    """A class is a louder channel, and each subject's electrodes have gains of their own."""
    rng, rows = np.random.default_rng(0), np.arange(6 * 60)
    subject, y = rows // 60, rows % 3
    gains = (1 + 2 * np.eye(3)[y]) * np.exp(1.5 * rng.normal(size=(6, 3)))[subject]
    x = gains[:, None] * rng.normal(size=(len(y), 32, 3))
    return protocol.Data(x, y, subject, rows // 30 % 2, subject)


def test_hudgins_features_of_a_known_window():
    (found,) = peers.hudgins(np.array([1.0, -1, -2, 2, 3]).reshape(1, 5, 1))
    np.testing.assert_allclose(found, [np.log(9 / 5), np.log(8 / 4), 2 / 4, 1 / 3], atol=1e-3)


def test_unmoved_means_give_the_shared_lda():
    data = gestures()
    shared = peers.lda().fit(features := peers.hudgins(data.x), data.y)
    predict = peers.moved_means(shared, features[:9], data.y[:9], share=0)
    np.testing.assert_array_equal(predict(features), shared.predict(features))


def test_recentring_and_own_labels_undo_a_new_subjects_gains():
    pytest.importorskip("pyriemann")
    found = peers.scores(*protocol.split(gestures(), 0), counts=(0, 5))
    assert list(found["own LDA"]) == [5] and list(found["own LDA"][5]) == [0, 3]
    for name, count in ("own LDA", 5), ("pyRiemann", 0), ("pyRiemann", 5):
        assert min(found[name][count].values()) > 90
    assert min(found["shared LDA"][0].values()) < 80
