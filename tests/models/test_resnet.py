from itertools import pairwise

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_sbn import WSConv2D
from keras_sbn.models import wide_resnet
from tests.models.test_models import NORMS, X, layers_of

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("normalization", NORMS)
def test_has_its_norms(normalization):
    model = wide_resnet(
        (8, 8, 3), 5, normalization=normalization, num_contexts=2, depth=10, width=1
    )
    norms = [type(norm) for norm in layers_of(model, tuple(NORMS.values()))]
    assert norms == ([] if normalization == "ws" else [NORMS[normalization]] * 7)
    convs = layers_of(model, layers.Conv2D)
    assert {isinstance(conv, WSConv2D) for conv in convs} == {normalization == "ws"}


def test_the_default_is_wrn_28_2():
    widths = [16, *[32] * 4, *[64] * 4, *[128] * 4]
    blocks = pairwise(widths)
    expected = sum(9 * a * b + 9 * b * b + (a != b) * a * b + 2 * (a + b) for a, b in blocks)
    model = wide_resnet()
    trainable = sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert trainable == 27 * 16 + expected + 2 * 128 + 129 * 10 == 1_467_610
    assert model.get_layer("last_relu").output.shape == (None, 8, 8, 128)


def test_decay_and_saving(tmp_path):
    model = wide_resnet(
        (8, 8, 3), normalization="sbn", num_contexts=2, depth=10, width=1, kernel_decay=0.1
    )
    inputs = [X, np.array([0, 1, 1, 0], "int32")]
    model(inputs, training=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(*(m.predict(inputs, verbose=0) for m in (model, loaded)))
    squares = sum(np.sum(w.numpy() ** 2) for w in model.weights if w.name == "kernel")
    assert ops.convert_to_numpy(sum(loaded.losses)) == pytest.approx(0.05 * squares, rel=1e-4)


def test_without_norms_a_deep_network_keeps_its_scale():
    model = wide_resnet((16, 16, 3), normalization="ws", depth=40, width=1)
    probe = keras.Model(model.input, model.get_layer("block_3_6_add").output)
    x = np.random.default_rng(0).normal(size=(4, 16, 16, 3))
    assert 0.3 < probe.predict(x, verbose=0).std() < 3


def test_depth_is_checked():
    with pytest.raises(ValueError, match=r"6n \+ 4.*depth=20"):
        wide_resnet(depth=20)
