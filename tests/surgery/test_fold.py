import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import WSConv2D
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.position_embedding import PositionEmbedding
from keras_sbn.surgery.convert import convert
from keras_sbn.surgery.fold import fold
from tests.surgery.networks import (
    IDS,
    SBN,
    assert_close,
    assert_independent,
    assert_weights_equal,
    bn_mlp,
    chain,
    of_kind,
    reloaded,
    rows,
    run,
    sbn_mlp,
    scramble,
)

X = rows(4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_context_affine": True},
        {"scale": False, "center": False},
        {"scale": False, "prior_scaling": False},
    ],
)
def test_each_context_folds_to_its_own_predictions(options):
    model = sbn_mlp(priors=[1, 2, 5], **options)
    weights = model.get_weights()
    for k in range(3):
        folded = fold(model, k)
        assert_close(run(folded, X), run(model, [X, IDS * 0 + k]))
    assert isinstance(folded.input, keras.KerasTensor)
    assert_independent(folded, model)
    assert_weights_equal(model, weights)


def test_one_context_needs_no_argument():
    model = bn_mlp()
    assert_close(run(fold(convert(model, 1)), X), run(model, X))


@pytest.mark.parametrize("lora", [False, True])
def test_ws_conv2d_becomes_conv2d(lora):
    conv = WSConv2D(4, 3, strides=2, groups=2, activation="relu", gamma=1.7)
    model = scramble(keras.Sequential([keras.Input((4, 4, 4)), conv]))
    if lora:
        conv.enable_lora(2, b_initializer="he_uniform")
    folded = fold(model)
    assert [type(layer) for layer in folded.layers] == [layers.Conv2D]
    assert_close(run(folded, rows(4, 4, 4)), run(model, rows(4, 4, 4)))


@pytest.mark.parametrize(
    ("shape", "dtype", "value"),
    [((), "int32", 2), ((1,), "float32", [2]), ((3,), "float32", [0, 0, 1])],
)
def test_other_readers_of_the_context_get_a_constant(shape, dtype, value, tmp_path):
    x, context = keras.Input((4,)), keras.Input(shape, dtype=dtype)
    offset = layers.Dense(4)(context) if shape else layers.Embedding(3, 4)(context)
    inner = keras.Model([context, x], SBN(3)([x, context]) + offset)
    x, context = keras.Input((4,)), keras.Input(shape, dtype=dtype)
    model = scramble(keras.Model([x, context], inner([context, x])))
    expected = run(model, [X, np.array([value] * 12, dtype)])
    assert_close(run(reloaded(fold(model, 2), tmp_path), X), expected)


@pytest.mark.parametrize("by_kmeans", [False, True])
def test_other_readers_get_a_constant_when_the_sbn_reads_reshaped_ids(by_kmeans):
    x = keras.Input((4,))
    ids = KMeansAssignment(3)(x) if by_kmeans else keras.Input((), dtype="int32")
    norm, table = SBN(3), layers.Embedding(3, 4)
    y = norm([x, keras.ops.expand_dims(ids, 1)]) + table(ids)
    model = scramble(keras.Model(x if by_kmeans else [x, ids], y))
    expected = run(norm, [X, np.full(12, 2, "int32")]) + table.get_weights()[0][2]
    assert_close(run(fold(model, 2), X), expected)


def test_single_frozen_weights_stay_frozen():
    model = sbn_mlp(depth=1)
    model.get_layer("norm0").gamma.trainable = False
    assert [w.name for w in fold(model, 0).trainable_weights] == ["kernel", "bias", "beta"]
    convolution = WSConv2D(2, 2)
    model = chain(convolution, shape=(2, 2, 2))
    convolution.kernel.trainable = False
    assert [w.name for w in fold(model).trainable_weights] == ["bias"]


def test_a_learned_gate_goes_with_its_input():
    x, hint = keras.Input((4,), name="x"), keras.Input((4,), name="hint")
    norm = SBN(3)
    y = norm([x, layers.Dense(3, activation="softmax")(hint)])
    folded = fold(scramble(keras.Model({"x": x, "hint": hint}, y)), 1)
    assert list(folded.input) == ["x"]
    assert not of_kind(folded, layers.Dense)
    assert_close(run(folded, {"x": X}), run(norm, [X, IDS * 0 + 1]))


LOAD = """
import sys
import keras
import numpy as np

model = keras.saving.load_model("model.keras")
np.save("y.npy", keras.ops.convert_to_numpy(model(np.load("x.npy"))))
sys.exit("keras_sbn" in sys.modules)
"""


def test_the_result_loads_in_a_process_that_never_imports_this_package(tmp_path):
    x = rows(4, 4, 4)
    assignment = KMeansAssignment(3)
    assignment.adapt(x, seed=0)
    images = keras.Input((4, 4, 4))
    context = assignment(images)
    y = PositionEmbedding()(layers.Reshape((16, 4))(WSConv2D(4, 1)(images)))
    y = layers.GlobalAveragePooling1D()(SBN(3)([y, context]) ** 2)
    model = scramble(keras.Model(images, y + layers.Embedding(3, 4)(context)))
    model.compile("adam", "mse")
    ids = run(assignment, x)
    k = int(ids[0])

    fold(model, k).save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "y.npy")[ids == k], run(model, x)[ids == k])


@pytest.mark.parametrize("context", [3, -1, 1.0, True, "usps"])
def test_a_bad_context(context):
    with pytest.raises(ValueError, match=f"from 0 to 2.*context={context!r}"):
        fold(sbn_mlp(), context)


def test_a_missing_unseen_or_needless_context():
    model = sbn_mlp()
    with pytest.raises(ValueError, match="`context` is required"):
        fold(model)
    model.get_layer("norm1").samples_seen.assign([5.0, 0.0, 5.0])
    with pytest.raises(ValueError, match=r"'norm1' has statistics only for contexts \[0, 2\]"):
        fold(model, 1)
    with pytest.raises(ValueError, match="has no SBN layer"):
        fold(bn_mlp(), 0)


def test_a_layer_without_a_stock_equivalent_is_named():
    with pytest.raises(ValueError, match="no equivalent of: 'clusters'"):
        fold(chain(KMeansAssignment(3, name="clusters")))
