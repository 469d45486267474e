"""Layers with non-trivial weights, and the comparison with the NumPy reading."""

import numpy as np
from numpy.testing import assert_allclose

from keras_sbn import SupervisedBatchNormalization
from tests.reference import Reference


def normal(shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 1.5 + 0.5).astype("float32")


def ids(*values):
    return np.array(values, "int32")


def trained(shape, num_contexts=3, seen=None, **arguments):
    """A built layer with random weights. Its contexts lie close, so that posteriors are soft."""
    random = np.random.default_rng(1)
    arguments = {"momentum": 0.8, "priors": random.uniform(1, 3, num_contexts), **arguments}
    layer = SupervisedBatchNormalization(num_contexts, **arguments)
    layer.build([shape, shape[:1]])
    for weight, low, high in (
        (layer.gamma, 0.5, 1.5),
        (layer.beta, -1, 1),
        (layer.moving_mean, 0.2, 0.8),
        (layer.moving_variance, 1.8, 2.6),
    ):
        if weight is not None:
            weight.assign(random.uniform(low, high, weight.shape).astype(weight.dtype))
    layer.samples_seen.assign(np.full(num_contexts, 5.0) if seen is None else np.array(seen, "f"))
    return layer


def state(layer):
    return [
        np.array(w.numpy()) for w in (layer.moving_mean, layer.moving_variance, layer.samples_seen)
    ]


def check(layer, run, x, context, training, mask=None, tolerance=1e-4):
    """One call agrees with the reference in its output and in the state that it leaves."""
    expected, after = Reference.of(layer)(x, context, training, mask)
    y = run(x, context, mask)
    assert_allclose(y, expected, atol=tolerance, rtol=tolerance)
    for found, wanted in zip(state(layer), after, strict=True):
        assert_allclose(found, wanted, atol=1e-5, rtol=1e-4)
    return y
