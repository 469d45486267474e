"""Outputs and state against the NumPy reading, and against Keras's BatchNormalization."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

from keras_sbn import SupervisedBatchNormalization
from tests.layers.sbn.cases import check, ids, normal, state, trained
from tests.running import COMPILED, MODES, gradients, runner, to_numpy, to_tensors


@pytest.mark.one_backend
def test_eq_7_by_hand():
    layer = SupervisedBatchNormalization(
        2, epsilon=0, priors=[1, 3], momentum=0.5, gamma_initializer="ones"
    )
    layer.build([(4, 1), (4,)])
    layer.samples_seen.assign(np.full(2, 100.0))
    x = np.array([[1], [3], [10], [30]], "float32")
    y = to_numpy(layer([x, ids(0, 0, 1, 1)], training=True))
    assert_allclose(y[:, 0], [-2, 2, -(0.75**-0.5), 0.75**-0.5], rtol=1e-5)
    assert_allclose(np.ravel(state(layer)[:2]), [1, 10, 1, 50.5])
    assert [w.name for w in layer.weights] == [
        *("gamma", "beta", "moving_mean", "moving_variance", "priors", "samples_seen")
    ]


# The first ten take every rank and form of the context. The rest only mix the arguments further.
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(s, marks=pytest.mark.one_backend) for s in range(10, 24))]
)
def test_random_layers_and_batches_follow_the_paper(seed):
    random = np.random.default_rng(seed)
    rank, size = 2 + seed % 4, int(random.integers(1, 6))
    shape = (int(random.integers(1, 10)), *random.integers(1, 5, rank - 1).tolist())
    axis = int(random.integers(1, rank)) - rank * int(random.integers(2))
    flags = ("center", "scale", "prior_scaling", "per_context_affine")
    layer = trained(
        shape,
        size,
        seen=random.integers(0, 2, size),
        axis=axis,
        min_samples=int(random.choice([1, 2, 7])),
        **{flag: bool(random.integers(2)) for flag in flags},
    )
    context = random.integers(-1, size, shape[0])
    if seed % 3 == 0 and size > 1:
        context = random.dirichlet(np.ones(size), shape[0]).astype("float32")
    else:
        context = context.astype(random.choice(["int32", "int8", "float32", "float16"]))
        context = context.reshape((-1,) if seed % 2 else (-1, 1))
    mask = None
    if seed % 5 == 0 and axis % rank == rank - 1:
        mask = random.random(shape[:-1]) < 0.7
    # JAX compiles each op of an eager call apart, which takes longer than compiling the whole.
    mode = COMPILED if COMPILED == "jit" else "eager"
    for training in (False, True):
        check(layer, runner(layer, mode, training), normal(shape, seed), context, training, mask)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("training", [True, False])
def test_soft_memberships(mode, training):
    x = normal((6, 4, 2))
    layer = trained(x.shape, seen=[1, 0, 1], per_context_affine=True)
    run = runner(layer, mode, training)
    soft = np.random.default_rng(0).dirichlet([4, 4, 0.2], 6).astype("float32")
    assert soft[:, 2].sum() < 1  # So this context moves at a lower rate.
    check(layer, run, x, soft, training)

    twin = trained(x.shape, per_context_affine=True)
    twin.set_weights(layer.get_weights())
    hard, before = ids(0, 1, 1, 0, 0, 1), state(layer)
    y = run(x, np.eye(3, dtype="float32")[hard])
    assert_allclose(y, runner(twin, "eager", training)(x, hard), atol=1e-5)
    for found, wanted, old in zip(state(layer), state(twin), before, strict=True):
        assert_allclose(found, wanted, atol=1e-5)
        assert_array_equal(found[2], old[2])


@pytest.mark.parametrize("training", [True, False])
def test_none_means_unknown_for_every_row(training):
    x = normal((6, 4, 2))
    layer = trained(x.shape)
    before = state(layer)
    check(layer, runner(layer, "eager", training), x, None, training)
    assert all(map(np.array_equal, state(layer), before))


@pytest.mark.one_backend
@pytest.mark.parametrize(("shape", "axis"), [((6, 2), -1), ((6, 4, 2), -1), ((4, 2, 3, 3), 1)])
def test_one_context_is_keras_batch_normalization(shape, axis):
    x, upstream, context = to_tensors(
        [normal(shape), normal(shape, 1), np.zeros(shape[0], "int32")]
    )
    ours = trained(shape, 1, seen=[1000], axis=axis)
    theirs = keras.layers.BatchNormalization(axis, momentum=0.8)
    theirs.build(shape)
    theirs.set_weights([w.ravel() for w in ours.get_weights()[:4]])

    def results(layer, pack):
        def loss(x, *weights):
            fixed = [v.value for v in layer.non_trainable_variables]
            return ops.sum(
                layer.stateless_call(weights, fixed, pack(x), training=True)[0] * upstream
            )

        found = gradients(loss, [x, *to_tensors(layer.get_weights()[:2])])
        outputs = [layer(pack(x), training=training) for training in (True, False)]
        return to_numpy([*found, *outputs]) + [w.ravel() for w in layer.get_weights()[:4]]

    pairs = zip(results(ours, lambda x: [x, context]), results(theirs, lambda x: x), strict=True)
    for found, wanted in pairs:
        assert_allclose(found, wanted, atol=3e-5)


@pytest.mark.one_backend
def test_single_rows_teach_the_right_variance_on_average():
    layer = SupervisedBatchNormalization(500, momentum=0.7)
    random = np.random.default_rng(0)
    for _ in range(40):
        layer([random.normal(3, 2, (500, 8)).astype("f"), np.arange(500)], training=True)
    assert_allclose([part.mean() for part in state(layer)], [3, 4, 40], rtol=0.03)
