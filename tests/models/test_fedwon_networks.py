import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import WSConv2D, models

pytestmark = pytest.mark.one_backend

SMALL = {
    "digits_cnn": {"filters": (4, 4, 4), "units": (4, 4)},
    "alexnet": {"filters": (4, 4, 4, 4, 4), "units": (4, 4)},
}
NORMS = {
    "bn": layers.BatchNormalization,
    "gn": layers.GroupNormalization,
    "ln": layers.LayerNormalization,
    "ws": WSConv2D,
}


def kernels(model):
    return [tuple(w.shape) for w in model.weights if w.name == "kernel"]


def test_the_default_shapes_are_the_published_ones():
    with keras.StatelessScope(initialize_variables=False):
        digits, alexnet = models.digits_cnn(), models.alexnet()
        assert kernels(digits) == [
            (5, 5, 3, 64), (5, 5, 64, 64), (5, 5, 64, 128), (6272, 2048), (2048, 512), (512, 10),
        ]  # fmt: skip
        assert kernels(alexnet) == [
            (11, 11, 3, 64), (5, 5, 64, 192), (3, 3, 192, 384), (3, 3, 384, 256), (3, 3, 256, 256),
            (256 * 6 * 6, 4096), (4096, 4096), (4096, 10),
        ]  # fmt: skip


@pytest.mark.parametrize("normalization", NORMS)
@pytest.mark.parametrize("name", SMALL)
def test_every_layer_but_the_last_is_normalized(name, normalization):
    def count(**options):
        model = getattr(models, name)((9, 9, 3), 5, normalization=normalization, **options)
        assert model(np.ones((1, 9, 9, 3), "float32"), training=True).shape == (1, 5)
        return [type(x) for x in model.layers if type(x) in NORMS.values()]

    convolutions, dense = len(SMALL[name]["filters"]), 0 if normalization == "ws" else 2
    assert count(**SMALL[name]) == [NORMS[normalization]] * (convolutions + dense)
    assert len(count(**SMALL[name], normalize_dense=False, dropout=0.5)) == convolutions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": (4, 4)}, r"`filters` must hold 3 widths.*\(4, 4\)"),
        ({"dropout": 1}, "`dropout` must be at least 0 and below 1"),
        ({"normalization": "in"}, "needs `normalize_dense=False`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        models.digits_cnn((8, 8, 1), **SMALL["digits_cnn"] | options)
