"""Data with known clusters, and a float64 reading of the nearest centroid."""

import numpy as np
import pytest

CENTRES = np.array([[0, 0, 0, 0], [9, 0, 9, 0], [0, 9, 0, -9]], "float32")


def blobs(sizes=(32, 20, 12), seed=0):
    """Rows sorted by their true cluster, and that cluster."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 4))
    return (CENTRES[labels] + noise).astype("float32"), labels


def nearest(rows, centroids):
    rows = np.asarray(rows, "float64").reshape(len(rows), 1, -1)
    return np.square(rows - centroids).sum(-1).argmin(-1)


def assert_finds_clusters(centroids, shares, rows, labels, atol=1e-4, share_atol=1e-6):
    """The centroids are the true clusters' means, and the shares their sizes, in some order."""
    means = np.stack([rows[labels == k].mean(0, dtype="float64") for k in np.unique(labels)])
    order = nearest(means, centroids)
    assert sorted(order) == list(range(len(centroids)))
    np.testing.assert_allclose(np.asarray(centroids)[order], means, atol=atol)
    sizes = np.unique(labels, return_counts=True)[1]
    np.testing.assert_allclose(np.asarray(shares)[order], sizes / len(labels), atol=share_atol)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On data this small, scikit-learn's threads spend their time waiting for each other."""
    pytest.importorskip("sklearn.cluster")
    with pytest.importorskip("threadpoolctl").threadpool_limits(1):
        yield
