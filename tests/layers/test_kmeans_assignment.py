import tracemalloc

import keras
import numpy as np
import pytest
from keras import ops
from sklearn.cluster import KMeans

from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from tests.blobs import CENTRES, assert_finds_clusters, blobs, nearest, one_thread  # noqa: F401

X, LABELS = blobs()


def with_centroids(centroids, shape=None, **options):
    layer = KMeansAssignment(len(centroids), **options)
    layer.build((None, *(shape or centroids.shape[1:])))
    layer.set_weights([centroids, np.full(len(centroids), 1 / len(centroids))])
    return layer


def eager(layer, x):
    return ops.convert_to_numpy(layer(x))


def compiled(layer, x):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, layer(inputs))
    if keras.backend.backend() == "torch":
        # Tracing is what can go wrong here; generating code for it takes half a minute.
        layer.call = pytest.importorskip("torch").compile(layer.call, backend="aot_eager")
    else:
        model.compile(jit_compile=True)
    return model.predict_on_batch(x)


def graph(layer, x):
    return pytest.importorskip("tensorflow").function(layer)(x).numpy()


@pytest.mark.parametrize(
    ("run", "shape", "num_contexts", "dtype"),
    [
        (eager, (4,), 3, "float32"),
        (eager, (), 1, "float64"),
        (compiled, (16, 8, 3), 5, "uint8"),
        (compiled, (300,), 70, "float32"),
    ],
)
def test_gives_the_nearest_centroid(run, shape, num_contexts, dtype):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 255, (64, *shape)).astype(dtype)
    centroids = rng.uniform(0, 255, (num_contexts, x[0].size)).astype("float32")
    ids = run(with_centroids(centroids, shape or (1,)), x)
    assert ids.dtype == "int32"
    np.testing.assert_array_equal(ids, nearest(x, centroids))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_is_right_at_a_large_mean(policy):
    keras.config.set_dtype_policy(policy)
    # One cluster stays at the origin, so no single shift makes the numbers small.
    x = (X + np.where(LABELS > 0, 1e5, 0)[:, None]).astype("float32")
    layer = KMeansAssignment(3)
    layer.adapt(x, seed=0)
    centroids, shares = layer.get_weights()
    assert_finds_clusters(centroids, shares, x, LABELS, atol=0.01)
    np.testing.assert_array_equal(eager(layer, x), nearest(x, centroids))
    np.testing.assert_array_equal(compiled(layer, x), nearest(x, centroids))


@pytest.mark.parametrize("run", [eager, graph])
def test_raises_when_unfitted_or_fed_nan(run):
    run(keras.layers.Identity(), X)
    with pytest.raises(Exception, match=r"sites.* is not fitted.*KMeansContexts"):
        run(KMeansAssignment(3, name="sites"), X)
    with pytest.raises(Exception, match=r"sites.* must be fed finite features"):
        run(with_centroids(CENTRES, name="sites"), np.where(X[5, 2] == X, np.nan, X))


def test_compiled_code_emits_an_invalid_id_instead():
    np.testing.assert_array_equal(compiled(KMeansAssignment(3), X), -2)
    x = X.copy()
    x[[3, 40, 60], [0, 1, 3]] = np.nan, np.inf, -1e30
    expected = LABELS.copy()
    expected[[3, 40, 60]] = -2
    np.testing.assert_array_equal(compiled(with_centroids(CENTRES), x), expected)


def test_small_data_gets_scikit_learns_kmeans_with_several_starts():
    x = np.random.default_rng(0).normal(size=(256, 2, 2)).astype("float32")
    rows = x.reshape(256, 4).astype("float64")
    reference = KMeans(6, n_init=10, random_state=3).fit(rows)
    assert reference.inertia_ < KMeans(6, n_init=1, random_state=3).fit(rows).inertia_
    layer = KMeansAssignment(6)
    layer.adapt(x, seed=3)
    centroids, shares = layer.get_weights()
    np.testing.assert_allclose(centroids, reference.cluster_centers_, atol=1e-6)
    np.testing.assert_allclose(shares, np.bincount(reference.labels_) / 256, atol=1e-6)


def test_without_a_seed_follows_the_global_one():
    def centroids(global_seed):
        keras.utils.set_random_seed(global_seed)
        layer = KMeansAssignment(3)
        layer.adapt(X, sample_size=30)
        return layer.get_weights()[0]

    np.testing.assert_array_equal(centroids(1), centroids(1))
    assert not np.array_equal(centroids(1), centroids(2))


@pytest.mark.parametrize("one_shot", [False, True])
@pytest.mark.parametrize("order", ["sorted", "reversed", "shuffled"])
def test_long_data_clusters_well_in_any_order(order, one_shot):
    x, labels = blobs((4000, 992, 128))
    rows = {"sorted": x, "reversed": x[::-1], "shuffled": np.random.default_rng(0).permutation(x)}
    data = ((part, None) for part in np.split(rows[order], 80)) if one_shot else rows[order]
    layer = KMeansAssignment(3)
    layer.adapt(data, seed=0, sample_size=1024)
    # Data that can be read twice is counted exactly.
    assert_finds_clusters(*layer.get_weights(), x, labels, 0.6, 0.04 if one_shot else 1e-6)


def test_ten_times_the_rows_take_no_more_memory():
    def peak(num_batches):
        batch = np.tile(blobs((512, 256, 256))[0], 4)
        tracemalloc.start()
        KMeansAssignment(3).adapt((batch + i / 1000 for i in range(num_batches)), seed=0)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    peak(10)  # Imports and caches.
    assert peak(200) < 1.2 * peak(20)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (X[:2], {}, "num_contexts=3 and 2 distinct rows"),
        (np.tile([[0.0], [-0.0], [1.0]], (9, 4)), {}, "num_contexts=3 and 2 distinct rows"),
        (X, {"sample_size": 2}, "sample of its 64 rows; a larger `sample_size`"),
        (np.insert(np.tile(X, (3, 1)), 150, np.nan, 0), {}, "row 150 of `features` holds nan"),
        (np.insert(X, 7, -np.inf, 0), {}, "row 7 of `features` holds -inf"),
        (X * 1e20, {}, "squared distances.*must be finite"),
        (X * 1e-30, {}, "num_contexts=3 and 1 distinct rows"),
        (X[:0], {}, "`features` must hold at least one row"),
        (X.reshape(-1, 2, 2), {}, r"must have shape \(4,\).*\(2, 2\)"),
        ([X, X], {}, "`features` must be one array of numbers"),
        (X.astype(str), {}, "`features` must be one array of numbers"),
        (X, {"seed": -1}, "seed=-1"),
        (X, {"sample_size": 0.5}, "sample_size=0.5"),
    ],
)
def test_bad_features_leave_the_layer_as_it_was(features, options, message):
    layer = with_centroids(CENTRES)
    with pytest.raises(ValueError, match=message):
        layer.adapt(features, **options)
    np.testing.assert_array_equal(layer.get_weights()[0], CENTRES)


@pytest.mark.parametrize("num_contexts", [0, -1, 2.0, "2", True, None])
def test_bad_num_contexts(num_contexts):
    with pytest.raises(ValueError, match=f"`num_contexts` must be an integer.*{num_contexts}"):
        KMeansAssignment(num_contexts)


def test_bad_input_shapes():
    for inputs in (keras.Input((None, 3)), [keras.Input((3,)), keras.Input((3,))]):
        with pytest.raises(ValueError, match="one tensor whose sizes are fixed"):
            KMeansAssignment(2)(inputs)
    with pytest.raises(ValueError, match=r"expected shape=\(None, 4\)"):
        with_centroids(CENTRES)(np.tile(X, 2))


def test_an_empty_batch_has_no_ids():
    layer = KMeansAssignment(2)
    layer.adapt(np.eye(3, dtype="float32"), seed=0)
    assert tuple(layer(np.zeros((0, 3), "float32")).shape) == (0,)


def test_clustering_again_keeps_each_id():
    layer = with_centroids(CENTRES[[2, 0, 1]])
    for seed in range(3):
        layer.adapt(X + 0.1 * seed, seed=seed)
        np.testing.assert_array_equal(eager(layer, X), (LABELS + 1) % 3)
        np.testing.assert_allclose(layer.shares.numpy(), np.bincount((LABELS + 1) % 3) / len(X))
