"""Gradients against finite differences of the NumPy reading."""

from dataclasses import replace

import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from tests.layers.sbn.cases import ids, normal, trained
from tests.reference import Reference
from tests.running import (
    BACKEND,
    MODES,
    finite_differences,
    gradients,
    in_mode,
    only_on,
    to_numpy,
    to_tensors,
)

# torch.compile meets gradients in the test of `fit`; JAX's eager ops are those that it compiles.
GRADIENT_MODES = {"torch": ["eager"], "jax": ["jit"]}.get(BACKEND, MODES)
KNOWN, MIXED = ids(0, 1, 0, 1, 0, 1), ids(0, -1, 0, 1, 0, 2)


def losses(layer, x, training, mask=None):
    """One non-linear loss of `(context, x, gamma, beta)`, by the layer and by the reference."""
    upstream, reference = normal(x.shape, 7), Reference.of(layer)
    fixed = to_tensors(layer.get_weights()[2:])

    def ours(context, x, gamma, beta):
        y, _ = layer.stateless_call(
            [gamma, beta], fixed, [x, context], training=training, mask=to_tensors(mask)
        )
        return ops.sum(ops.sin(y) * to_tensors(upstream))

    def theirs(context, moved, gamma, beta):
        y, _ = replace(reference, gamma=gamma, beta=beta)(moved, context, training, mask, x)
        return np.sum(np.sin(y) * upstream)

    return ours, theirs, [x, *layer.get_weights()[:2]]


def assert_all_close(found, wanted, tolerance=1e-3):
    for a, b in zip(to_numpy(list(found)), wanted, strict=True):
        assert_allclose(a, b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("mode", GRADIENT_MODES)
@pytest.mark.parametrize(
    ("shape", "arguments", "training", "masked"),
    [
        ((6, 2), {"per_context_affine": True}, True, False),
        ((6, 2, 2, 2), {"axis": 1}, True, False),
        ((6, 3, 2), {"per_context_affine": True}, True, True),
        ((6, 3, 2), {}, False, False),
    ],
)
def test_with_ids(mode, shape, arguments, training, masked):
    mask = normal(shape[:-1], 3) > -0.5 if masked else None
    ours, theirs, point = losses(trained(shape, **arguments), normal(shape), training, mask)
    run = in_mode(lambda context, point: gradients(lambda *a: ours(context, *a), point), mode)
    for context in (KNOWN, MIXED):
        wanted = finite_differences(lambda *a, context=context: theirs(context, *a), point)
        assert_all_close(run(*to_tensors([context, point])), wanted)


@pytest.mark.parametrize("mode", GRADIENT_MODES)
@pytest.mark.parametrize(("shape", "training"), [((6, 3, 2), True), ((6, 2), False)])
def test_with_soft_memberships(mode, shape, training):
    ours, theirs, point = losses(trained(shape), normal(shape), training)
    point = [np.random.default_rng(0).dirichlet([3, 3, 3], 6).astype("float32"), *point]
    found = in_mode(lambda point: gradients(ours, point), mode)(to_tensors(point))
    assert_all_close(found, finite_differences(theirs, point))


@pytest.mark.parametrize("mode", GRADIENT_MODES)
@pytest.mark.parametrize("shape", [(6, 2), (6, 2, 2, 2)])
def test_second_derivatives_as_in_a_gradient_penalty(mode, shape):
    ours, theirs, point = losses(trained(shape), normal(shape), True)
    direction = normal(shape, 9)

    def penalty_gradients(context, point):
        def penalty(x, *weights):
            (dx,) = gradients(lambda x: ours(context, x, *weights), [x])
            return ops.sum(dx * to_tensors(direction))

        return gradients(penalty, point)

    run = in_mode(penalty_gradients, mode)
    for context in (KNOWN, MIXED):

        def slope(x, *weights, context=context, step=1e-4):
            above, below = (theirs(context, x + s * direction, *weights) for s in (step, -step))
            return (above - below) / (2 * step)

        wanted = finite_differences(slope, point, step=1e-4)
        assert_all_close(run(*to_tensors([context, point])), wanted, 5e-3)


@pytest.mark.parametrize("mode", GRADIENT_MODES)
def test_only_a_non_finite_row_makes_gradients_non_finite(mode):
    x = np.ones((6, 3, 2), "float32")  # Constant channels, and a context that is absent.
    ours, _, (_, *weights) = losses(trained(x.shape), x, True)
    run = in_mode(lambda point: gradients(lambda *a: ours(to_tensors(KNOWN), *a), point), mode)
    assert all(np.isfinite(g).all() for g in to_numpy(list(run(to_tensors([x, *weights])))))
    x[0, 0, 0] = np.inf
    assert not any(np.isfinite(g).all() for g in to_numpy(list(run(to_tensors([x, *weights])))))


@pytest.mark.parametrize("mode", GRADIENT_MODES)
def test_forward_mode(mode):
    x, direction = normal((6, 3, 2)), normal((6, 3, 2), 9)
    ours, theirs, (_, *weights) = losses(trained(x.shape), x, True)
    context, primal, tangent, *fixed = to_tensors([MIXED, x, direction, *weights])

    def derivative(context, primal, tangent):
        if BACKEND != "tensorflow":
            jvp = pytest.importorskip("jax" if BACKEND == "jax" else "torch.func").jvp
            return jvp(lambda x: ours(context, x, *fixed), (primal,), (tangent,))[1]
        import tensorflow as tf

        with tf.autodiff.ForwardAccumulator(primal, tangent) as accumulator:
            value = ours(context, primal, *fixed)
        return accumulator.jvp(value)

    found = in_mode(derivative, mode)(context, primal, tangent)
    (wanted,) = finite_differences(lambda t: theirs(MIXED, x + t * direction, *weights), [0.0])
    assert_allclose(to_numpy(found), wanted, rtol=1e-3)


@only_on("torch")
def test_torch_backward_survives_later_calls_repeats_and_batching():
    import torch

    layer, context = trained((6, 3, 2)), to_tensors(MIXED)
    x = to_tensors(normal((6, 3, 2))).requires_grad_()
    y = layer([layer([x, context], training=False), context], training=True)
    layer([x, context], training=True)
    upstream = to_tensors(normal((2, 6, 3, 2), 1))
    kept = upstream.clone()
    single = [torch.autograd.grad(y, x, u, retain_graph=True)[0] for u in upstream]
    (batched,) = torch.autograd.grad(y, x, upstream, is_grads_batched=True)
    assert_all_close(batched, to_numpy(single), 1e-5)
    assert torch.equal(upstream, kept)


@only_on("tensorflow")
def test_inference_inside_a_users_cond():
    x = normal((6, 3, 2))
    ours, theirs, point = losses(trained(x.shape), x, False)

    def branching(context, point):
        def loss(*point):
            return ops.cond(context[0] >= 0, lambda: ours(context, *point), lambda: 0.0)

        return gradients(loss, point)

    found = in_mode(branching, "graph")(*to_tensors([MIXED, point]))
    assert_all_close(found, finite_differences(lambda *a: theirs(MIXED, *a), point))
