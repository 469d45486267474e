"""Each backend's own primitives against the portable ones."""

import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from keras_sbn.ops import backend
from keras_sbn.ops.backends import portable
from keras_sbn.ops.moments import Moments, finite_samples
from tests.layers.sbn.cases import ids, normal
from tests.running import BACKEND, MODES, gradients, in_mode, to_numpy, to_tensors


def assert_same(function, point, mode):
    def both(point):
        return [
            [function(module, *point), *gradients(lambda *a, m=module: function(m, *a), point)]
            for module in (backend, portable)
        ]

    for found, wanted in zip(*to_numpy(in_mode(both, mode)(to_tensors(point))), strict=True):
        assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)


modes = pytest.mark.parametrize("mode", MODES[:1] if BACKEND == "torch" else MODES[-1:])


@modes
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 5, 2), -1), ((3, 2, 4, 5), 1), ((3, 4, 2, 1, 3), 2), ((3, 7, 6, 2), -1), ((3, 2, 40), 1)],
)
def test_passes_over_x(mode, shape, axis):
    """The last two shapes are long, since JAX sums a few positions in another way."""

    def function(module, x, scale, shift):
        mean, variance = module.position_moments(x, axis)
        apply = getattr(module, "scale_and_shift_to_train", module.scale_and_shift)
        y = apply(x, scale / ops.sqrt(variance), shift - mean, axis)
        return ops.sum(ops.sin(module.scale_and_shift(y, shift, scale, axis)))

    assert_same(function, [normal(shape), normal((3, 2), 1), normal((3, 2), 2)], mode)


@modes
def test_pooling_by_id(mode):
    def function(module, rows):
        sums = module.segment_sum(rows * rows, to_tensors(ids(0, 3, 2, 0)), 3)
        return ops.sum(ops.sin(module.gather(sums, to_tensors(ids(2, 0, 0, 1)))) * rows)

    assert_same(function, [normal((4, 2))], mode)


def test_finite_samples():
    rows = to_tensors(np.array([[1, 2], [np.nan, 0], [0, -np.inf], [1e30, 0]], "float32"))
    assert to_numpy(finite_samples(Moments(None, rows, None))).tolist() == [1, 0, 0, 0]
    found = finite_samples(Moments(None, ops.ones_like(rows), ops.abs(rows)))
    assert to_numpy(found).tolist() == [1, 0, 0, 1]
