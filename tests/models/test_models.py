import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import erf, softmax

from keras_sbn import (
    KMeansAssignment,
    MixtureNormalization,
    ModeNormalization,
    SupervisedBatchNormalization,
    WSConv2D,
)
from keras_sbn.models import cifar_cnn, vit

to_numpy = ops.convert_to_numpy
X = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype("float32")
NORMS = {
    "bn": keras.layers.BatchNormalization,
    "ln": keras.layers.LayerNormalization,
    "in": keras.layers.GroupNormalization,
    "gn": keras.layers.GroupNormalization,
    "mn": MixtureNormalization,
    "moden": ModeNormalization,
    "sbn": SupervisedBatchNormalization,
    "ws": keras.layers.LayerNormalization,  # in the ViT; the CNN has none
}


def small_cnn(input_shape=(8, 8, 3), **options):
    return cifar_cnn(input_shape, **{"num_classes": 5, "filters": (8, 8), **options})


def small_vit(input_shape=(8, 8, 3), **options):
    sizes = {"patch_size": 4, "width": 8, "depth": 1, "key_dim": 2, "head_units": (8,)}
    return vit(input_shape, **{"num_classes": 5, **sizes, **options})


@pytest.fixture
def shapes_only():
    """Weights made in the test get no values: the default ViT has 22 million."""
    with keras.StatelessScope(initialize_variables=False):
        yield
    keras.utils.clear_session(free_memory=False)  # or the next scope would initialize them


def layers_of(model, kind):
    return [layer for layer in model.layers if isinstance(layer, kind)]


@pytest.mark.parametrize("normalization", NORMS)
@pytest.mark.parametrize("build", [small_cnn, small_vit])
def test_has_its_norms_and_reloads(build, normalization, tmp_path):
    model = build(normalization=normalization, num_contexts=2, momentum=0.5)
    norms = layers_of(model, tuple(NORMS.values()))
    count = 3 if build is small_vit else 0 if normalization == "ws" else 2
    assert [type(norm) for norm in norms] == count * [NORMS[normalization]]
    assert all(getattr(norm, "momentum", 0.5) == 0.5 for norm in norms)
    assert {getattr(norm, "groups", None) for norm in norms} <= {
        {"in": 8, "gn": 4}.get(normalization)
    }
    convs = layers_of(model, keras.layers.Conv2D)
    assert {isinstance(conv, WSConv2D) for conv in convs} == {normalization == "ws"}

    inputs = [X, np.array([0, 1, 1, 0], "int32")] if normalization == "sbn" else X
    rng = np.random.default_rng(0)  # every weight changes, so that losing any would show
    model.set_weights([w + rng.uniform(0.01, 0.1, w.shape) for w in model.get_weights()])
    expected = to_numpy(model(inputs))
    assert expected.shape == (4, 5) and np.isfinite(expected).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(to_numpy(loaded(inputs)), expected)


def test_default_cnn_is_the_papers(shapes_only):
    model = cifar_cnn()
    kernels = [tuple(conv.kernel.shape) for conv in layers_of(model, keras.layers.Conv2D)]
    assert kernels == [(5, 5, 3, 64), (5, 5, 64, 128), (5, 5, 128, 128), (5, 5, 128, 256)]
    sides = [relu.output.shape[1] for relu in layers_of(model, keras.layers.ReLU)]
    assert sides == [32, 16, 8, 4]
    assert model.output_shape == (None, 10)


def test_default_vit_is_the_papers(shapes_only):
    def dense(inputs, outputs):
        return (inputs + 1) * outputs

    block = 2 * 128 + 3 * dense(64, 256) + dense(256, 64) + dense(64, 128) + dense(128, 64)
    head = 128 + dense(144 * 64, 2048) + dense(2048, 1024) + dense(1024, 100)
    assert vit().count_params() == dense(6 * 6 * 3, 64) + 144 * 64 + 8 * block + head


def test_vit_matches_numpy():
    model = small_vit()
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(0, 0.5, w.shape) for w in model.weights])

    def weights(name):
        return model.get_layer(name).get_weights()

    def norm(x, name):
        gamma, beta = weights(name)
        return gamma * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1)[..., None] + 1e-6) + beta

    def gelu_dense(x, name):
        x = x @ weights(name)[0] + weights(name)[1]
        return x * (1 + erf(x / np.sqrt(2))) / 2

    patches = X.reshape(4, 2, 4, 2, 4, 3).swapaxes(2, 3).reshape(4, 4, 48)
    kernel, bias = weights("patches")
    x = patches @ kernel.reshape(48, 8) + bias + weights("positions")[0]
    w, tokens = weights("block_1_attention"), norm(x, "block_1_norm_1")
    q, k, v = (np.einsum("ntc,chd->nthd", tokens, w[i]) + w[i + 1] for i in (0, 2, 4))
    attention = softmax(np.einsum("nthd,nshd->nhts", q, k) / np.sqrt(2), axis=-1)
    x = x + np.einsum("nhts,nshd,hdc->ntc", attention, v, w[6]) + w[7]
    x = x + gelu_dense(gelu_dense(norm(x, "block_1_norm_2"), "block_1_dense_1"), "block_1_dense_2")
    x = gelu_dense(norm(x, "head_norm").reshape(4, -1), "head_dense_1")
    expected = x @ weights("logits")[0] + weights("logits")[1]
    np.testing.assert_allclose(to_numpy(model(X)), expected, atol=1e-4)


@pytest.mark.parametrize("build", [small_cnn, small_vit])
def test_assignment_sees_the_images_before_preprocessing(build):
    assignment = KMeansAssignment(2)
    model = build(
        (16, 16, 3),
        normalization="sbn",
        assignment=assignment,
        preprocessing=keras.layers.AveragePooling2D(2),
        normalization_args={"prior_scaling": False},
    )
    assert model.input_shape == assignment.input.shape == (None, 16, 16, 3)
    for norm in layers_of(model, SupervisedBatchNormalization):
        assert norm.input[1] is assignment.output
        assert (norm.num_contexts, norm.prior_scaling) == (2, False)


def test_default_counts_are_the_papers(shapes_only):
    assert small_cnn(normalization="mn").get_layer("norm_1").num_components == 5
    assert small_cnn(normalization="moden").get_layer("norm_1").num_modes == 3


def test_channels_are_last_whatever_the_global_format():
    keras.config.set_image_data_format("channels_first")
    assert small_cnn((None, None, 3))(X).shape == small_vit()(X).shape == (4, 5)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (small_cnn, {"normalization": "batch"}, "`normalization` must be one of bn, ln.*'batch'"),
        (small_cnn, {"normalization": "sbn"}, "`num_contexts` must be a positive integer.*None"),
        (small_cnn, {"assignment": KMeansAssignment(2)}, "`assignment`.*normalization='bn'"),
        (
            small_cnn,
            {"normalization": "sbn", "assignment": KMeansAssignment(2), "num_contexts": 3},
            "`num_contexts` must be that of `assignment`, 2.*=3",
        ),
        (small_cnn, {"input_shape": (8, 8)}, r"`input_shape` must be.*\(8, 8\)"),
        (small_cnn, {"filters": ()}, "`filters` must be a non-empty list"),
        (small_cnn, {"num_classes": 0}, "`num_classes` must be a positive integer"),
        (small_vit, {"input_shape": (None, None, 3)}, "`input_shape` must be"),
        (small_vit, {"patch_size": 9}, "`patch_size` must fit.*8 x 8.*=9"),
        (small_vit, {"head_units": 8}, "`head_units` must be a list"),
    ],
)
def test_bad_arguments(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)
