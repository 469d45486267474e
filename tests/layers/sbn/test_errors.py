"""Bad arguments and inputs."""

import keras
import numpy as np
import pytest

from keras_sbn import SupervisedBatchNormalization
from tests.layers.sbn.cases import ids, normal
from tests.running import gradients, only_on, to_numpy, to_tensors

X, IDS = normal((4, 5)), ids(0, 1, 2, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("num_contexts", v) for v in (0, 2.5, True, "3")),
        *(("axis", v) for v in (0, [1, 2])),
        *(("momentum", v) for v in (-0.1, 1.5, np.nan)),
        *(("epsilon", v) for v in (-1, np.inf)),
        ("min_samples", 0),
        *(("priors", v) for v in ([1, 2], [1, 0, 2], [1, -1, 2], [1, np.nan, 2], [1, np.inf, 2])),
        *(("priors", v) for v in ("abc", {0: 1}, [[1, 2, 3]], [1e-60, 1, 1])),
    ],
)
@pytest.mark.one_backend
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*Received: {name}="):
        SupervisedBatchNormalization(**{"num_contexts": 3, name: value})


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X, r"\[x, context\].*shape \(4, 5\)"),
        ([X], r"\[x, context\]"),
        ([IDS, X], r"swapped.*x.shape=\(4,\)"),
        ([IDS[:, None], X], "swapped"),
        ([IDS[:, None], X[:, :3]], "swapped"),
        ([X, IDS[:3]], r"same batch size.*\(4, 5\).*\(3,\)"),
        ([X, IDS[:1]], "same batch size"),
        ([X, 1], r"shape \(N,\)"),
        ([X, np.ones((4, 2), "f") / 2], r"\(N, 3\) for memberships.*\(4, 2\)"),
        ([X, np.array(list("abca"))], "OrdinalEncoder.*unknown_value=-1"),
        ([X, np.array(list("abca"), object)], "OrdinalEncoder"),
        ([X, list("abca")], "OrdinalEncoder"),
        ([X, np.array([0, 2**32, 0, 0])], "0 to 2.*4294967296 in row 1"),
        ([X, np.array([0, 1 + 1e-9, 0, 0])], "whole numbers"),
        ([X, np.array([0, 255, 0, 0], "uint8")], "0 to 2.*255"),
    ],
)
@pytest.mark.one_backend
def test_bad_inputs(inputs, message, built):
    layer = SupervisedBatchNormalization(3, name="norm")
    if built:
        layer([X, IDS])
    with pytest.raises(ValueError, match=f"(?s)(?=.*'norm').*{message}"):
        layer(inputs)


@pytest.mark.one_backend
def test_bad_inputs_fail_while_the_model_is_being_built():
    x, context = keras.Input((4, 5)), keras.Input((), dtype="int32")
    for inputs, arguments, message in [
        (x, {}, "x, context"),
        ([context, x], {}, "swapped"),
        ([x, keras.Input((), dtype="string")], {}, "OrdinalEncoder"),
        ([x, context], {"axis": -3}, "other than the batch's, but is -3"),
        ([x, context], {"axis": 3}, "other than the batch's, but is 3"),
        ([keras.Input((4, None)), context], {}, "fixed size"),
    ]:
        with pytest.raises(ValueError, match=message):
            SupervisedBatchNormalization(3, **arguments)(inputs)
    with pytest.raises(ValueError, match="x, context"):
        keras.Sequential([x, SupervisedBatchNormalization(3)])


@pytest.mark.one_backend
def test_a_built_layer_refuses_other_channels_and_a_misfit_mask():
    layer = SupervisedBatchNormalization(3)
    layer([X, IDS])
    with pytest.raises(ValueError, match=r"5 channels.*\(4, 1\)"):
        layer([X[:, :1], IDS])
    with pytest.raises(ValueError, match=r"mask.shape=\(4, 5\)"):
        layer([X, IDS], mask=X > 0)


def test_plain_lists_booleans_and_unsigned_ids_are_ids():
    layer = SupervisedBatchNormalization(2)
    flags = np.array([True, False, True, False])
    forms = [flags.astype("int32"), flags, flags.astype("uint8"), [1, 0, 1, 0]]
    outputs = [to_numpy(layer([X, context], training=True)) for context in forms]
    assert all(np.allclose(y, outputs[0], rtol=0, atol=1e-5) for y in outputs)


@only_on("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_unequal_free_batch_sizes(jit_compile):
    import tensorflow as tf

    layer = SupervisedBatchNormalization(3)
    layer([X, IDS])
    specs = [tf.TensorSpec((None, 5)), tf.TensorSpec((None,), "int32")]
    run = tf.function(lambda *inputs: layer(inputs), specs, jit_compile=jit_compile)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"same batch size|reshape"):
        run(X, IDS[:1])


def test_bad_memberships_are_named_while_gradients_are_taken():
    layer, soft = SupervisedBatchNormalization(3), to_tensors(np.ones((4, 3), "float32"))
    layer([X, IDS])
    with pytest.raises(ValueError, match=r"Received: \[1. 1. 1.\] in row 0"):
        gradients(lambda soft: keras.ops.sum(layer([X, soft])), [soft])


@only_on("torch")
def test_the_ones_that_keras_infers_shapes_with_are_not_checked():
    layer = SupervisedBatchNormalization(1)
    layer([X, IDS * 0])
    with keras.SymbolicScope():
        assert layer([X, np.ones(4, "int32")]).shape == X.shape
