import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_sbn import predict_clusters
from keras_sbn.callbacks.kmeans_contexts import KMeansContexts
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization as SBN
from tests.blobs import assert_finds_clusters, blobs, nearest, one_thread  # noqa: F401

X, LABELS = blobs()
Y = X[:, :1]
UNIFORM = np.full(3, 1 / 3, "float32")


def value(weight):
    return ops.convert_to_numpy(weight)


def simple_model(**options):
    inputs = keras.Input((4,))
    assignment, norm = KMeansAssignment(3, name="sites"), SBN(3, name="norm", **options)
    return (
        keras.Model(inputs, layers.Dense(1)(norm([inputs, assignment(inputs)]))),
        assignment,
        norm,
    )


def begin(model, data=X, **options):
    """What `fit` does before its first step."""
    callback = KMeansContexts(data, **{"seed": 0, **options})
    callback.set_model(model)
    callback.on_train_begin()


def assert_fitted(assignment, *users, rows=X, labels=LABELS):
    assert_finds_clusters(*assignment.get_weights(), rows, labels)
    for layer in users:
        np.testing.assert_array_equal(value(layer.priors), value(assignment.shares))


def assert_same_weights(model, weights):
    for now, then in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(now, then)


def test_fit_save_reload_and_resume(tmp_path):
    model, assignment, norm = simple_model()
    model.compile("sgd", "mse", jit_compile=keras.backend.backend() != "torch")
    model.fit(X, Y, verbose=0, callbacks=[KMeansContexts(X, seed=0)])
    assert_fitted(assignment, norm)
    # Training saw the new centroids from its first step.
    np.testing.assert_array_equal(value(norm.samples_seen), value(assignment.shares) * len(X))

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict_on_batch(X), model.predict_on_batch(X), atol=1e-6)
    np.testing.assert_array_equal(
        predict_clusters(loaded, X, batch_size=40), nearest(X, value(assignment.centroids))
    )
    begin(loaded, X[:40] + 5, seed=1)
    assert_same_weights(loaded, model.get_weights())


class Subclassed(keras.Model):
    def build(self, input_shape):
        self.assignment, self.norm = KMeansAssignment(3), SBN(3)

    def call(self, inputs):
        # Reading a value makes torch infer shapes with real tensors, before any callback runs.
        if keras.backend.backend() == "torch":
            float(inputs[0, 0])
        return self.norm([inputs, self.assignment(inputs)])


def test_fits_a_subclassed_model_that_is_not_built():
    model = Subclassed()
    model.compile("sgd", "mse")
    model.fit(X, X, verbose=0, callbacks=[KMeansContexts(X, seed=0)])
    assert_fitted(model.assignment, model.norm)


def test_reaches_nested_models_and_clusters_an_embedding():
    assignment, inner, outer = KMeansAssignment(3), SBN(3), SBN(3)
    embedding = layers.Dense(4, trainable=False)
    chooser = keras.Sequential([keras.Input((4,)), embedding, layers.Dropout(0.9), assignment])
    x, context = keras.Input((4,)), keras.Input((1,))
    block = keras.Model([x, context], inner([x, context]))
    inputs = keras.Input((4,))
    ids = chooser(inputs)
    model = keras.Model(inputs, outer([block([inputs, ids]), ops.one_hot(ids, 3)]))
    begin(model)
    assert_fitted(assignment, inner, outer, rows=X @ value(embedding.kernel))


def test_sets_only_the_priors_of_layers_that_take_its_ids_and_have_none():
    x, site = keras.Input((4,), name="x"), keras.Input((), dtype="int32", name="site")
    assignment = KMeansAssignment(3)
    ids = assignment(x)
    user, given, by_site, unknown, merged = SBN(3), SBN(3, priors=[1, 1, 1]), SBN(3), SBN(3), SBN(3)
    outputs = [user([x, ids]), given([x, ids]), by_site([x, site]), unknown([x, None])]
    model = keras.Model({"x": x, "site": site}, [*outputs, merged([x, ops.minimum(ids, 1)])])
    begin(model, {"x": X, "site": LABELS})
    assert_fitted(assignment, user)
    for layer in (given, by_site, unknown, merged):
        np.testing.assert_array_equal(value(layer.priors), UNIFORM)


def chained_model():
    """The second assignment is fed an output that depends on the first one's priors."""
    inputs = keras.Input((4,))
    parts = KMeansAssignment(3), SBN(3), KMeansAssignment(2), SBN(2)
    hidden = parts[1]([inputs, parts[0](inputs)])
    features = layers.Identity(name="features")(hidden)
    return keras.Model(inputs, parts[3]([hidden, parts[2](features)])), *parts


def test_fits_several_assignments_in_order():
    model, first, first_norm, second, second_norm = chained_model()
    begin(model)
    assert_fitted(first, first_norm)
    features = value(first_norm([X, first(X)]))
    ids = predict_clusters(model, X, name=second.name)
    np.testing.assert_array_equal(ids, nearest(features, value(second.centroids)))
    with pytest.raises(ValueError, match="`name` must choose one"):
        predict_clusters(model, X)
    assert_fitted(
        second, second_norm, rows=features, labels=nearest(features, value(second.centroids))
    )


def test_a_shared_assignment_clusters_all_that_it_is_fed():
    left, right, assignment, norm = (
        keras.Input((4,)),
        keras.Input((4,)),
        KMeansAssignment(3),
        SBN(3),
    )
    model = keras.Model([left, right], [norm([x, assignment(x)]) for x in (left, right)])
    begin(model, [X[:32], X[32:]])
    assert_fitted(assignment, norm)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.split(X, 2)[index], np.split(Y, 2)[index]


def tf_dataset():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(32)


def torch_loader():
    return pytest.importorskip("torch").utils.data.DataLoader(list(zip(X, Y, strict=True)), 32)


def generator():
    yield from Batches()


@pytest.mark.parametrize("data", [lambda: (X, Y), Batches, tf_dataset, torch_loader, generator])
def test_takes_every_form_of_data_and_can_be_used_twice(data):
    model, assignment, norm = simple_model()
    callback = KMeansContexts(data())
    callback.set_model(model)
    for _ in range(2):
        callback.on_train_begin()
        assert_fitted(assignment, norm)


def test_mixed_precision_does_not_round_the_features():
    keras.config.set_dtype_policy("mixed_bfloat16")
    model, assignment, _ = simple_model()
    begin(model, X + 1000)
    assert_finds_clusters(*assignment.get_weights(), X + 1000, LABELS, atol=1e-3)


def test_long_data_is_sampled_and_then_counted_exactly():
    x, labels = blobs((400, 80, 32))
    model, assignment, _ = simple_model()
    begin(model, x, sample_size=128, batch_size=64)
    assert_finds_clusters(*assignment.get_weights(), x, labels, atol=1)


@pytest.mark.parametrize("trained", [False, True])
def test_after_adapt_sets_priors_unless_that_would_change_a_trained_layer(trained):
    model, assignment, norm = simple_model()
    assignment.adapt(X, seed=0)
    norm.samples_seen.assign(np.full(3, float(trained)))
    begin(model, X[:40] + 5)
    assert_fitted(assignment)
    np.testing.assert_array_equal(
        value(norm.priors), UNIFORM if trained else value(assignment.shares)
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.where(X[50, 2] == X, np.nan, X), "row 50 of what `data` feeds to 'sites' holds nan"),
        (np.repeat(X[:2], 32, axis=0), "num_contexts=3 and 2 distinct rows"),
        (X[:0], "`data` must hold at least one row"),
        (X[:, :3], "expected shape"),
    ],
)
def test_bad_data_leaves_the_model_as_it_was(data, message):
    model, assignment, norm = simple_model()
    weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        begin(model, data)
    assert_same_weights(model, weights)
    begin(model)
    assert_fitted(assignment, norm)


def test_a_later_failure_undoes_an_earlier_assignment():
    model, _, first_norm, *_ = chained_model()
    first_norm.gamma.assign(np.zeros(4))
    weights = model.get_weights()
    with pytest.raises(ValueError, match="num_contexts=2 and 1 distinct rows"):
        begin(model)
    assert_same_weights(model, weights)


def test_bad_models():
    with pytest.raises(ValueError, match="needs a model that calls a `KMeansAssignment`"):
        begin(keras.Sequential([keras.Input((4,)), layers.Dense(1)]))
    inputs = keras.Input((4,))
    with pytest.raises(ValueError, match=r"`num_contexts` must be equal\. Received: 2 and 3"):
        begin(keras.Model(inputs, SBN(2)([inputs, KMeansAssignment(3)(inputs)])))
    with pytest.raises(ValueError, match=r"read once for each.*generator"):
        begin(chained_model()[0], generator())


@pytest.mark.parametrize("name", ["seed", "sample_size", "batch_size"])
def test_bad_options(name):
    with pytest.raises(ValueError, match=f"`{name}` must be an integer.*{name}=-1"):
        KMeansContexts(X, **{name: -1})
