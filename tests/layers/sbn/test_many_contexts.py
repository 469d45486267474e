"""With thousands of contexts, only the rows that need them pay for them."""

import numpy as np
import pytest

from tests.layers.sbn.cases import check, ids, normal, state, trained
from tests.layers.sbn.test_gradients import GRADIENT_MODES, losses
from tests.running import MODES, gradients, in_mode, runner, to_numpy, to_tensors

SIZE, CHANNELS = 140, 60  # Too large a table to guess for every row.
# The unknown rows and those of the unseen context 3 fill more than one block.
CONTEXT = ids(*[-1, 5, -1, 139, -1, 5, 3, -1, 139, -1] * 4)


def many(shape, **arguments):
    return trained(shape, SIZE, seen=np.isin(np.arange(SIZE), [0, 5, 7, 139]), **arguments)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("positions", "training", "per_context_affine"), [((), True, False), ((2,), False, True)]
)
def test_known_and_unknown_rows_follow_the_paper(mode, positions, training, per_context_affine):
    x = normal((len(CONTEXT), *positions, CHANNELS))
    layer = many(x.shape, per_context_affine=per_context_affine)
    run = runner(layer, mode, training)
    for context in (CONTEXT, np.where(CONTEXT < 5, 7, CONTEXT), np.full_like(CONTEXT, -1)):
        check(layer, run, x, context, training)


@pytest.mark.parametrize("mode", GRADIENT_MODES)
@pytest.mark.parametrize("per_context_affine", [False, True])
def test_gradients_of_known_and_unknown_rows(mode, per_context_affine):
    x, context = normal((6, CHANNELS)), ids(5, -1, 5, 7, -1, 5)
    ours, theirs, point = losses(many(x.shape, per_context_affine=per_context_affine), x, True)
    run = in_mode(lambda context, point: gradients(lambda *a: ours(context, *a), point), mode)
    for index, gradient in enumerate(to_numpy(list(run(*to_tensors([context, point]))))):
        step = 1e-6 * normal(gradient.shape, index).astype("float64")
        above, below = (
            theirs(context, *point[:index], point[index] + sign * step, *point[index + 1 :])
            for sign in (1, -1)
        )
        assert np.sum(gradient * step) == pytest.approx((above - below) / 2, rel=2e-3)


def test_rows_are_written_only_where_they_belong():
    x, context = normal((6, CHANNELS)), ids(5, -1, 5, 7, 9, 5)
    layer = many(x.shape)
    before = state(layer)
    groups = layer.trainable_variables, layer.non_trainable_variables
    values = ([variable.value for variable in group] for group in groups)
    layer.stateless_call(*values, to_tensors([x, context]), training=True)
    assert all(map(np.array_equal, state(layer), before))
    layer([x, context], training=True)
    for found, old in zip(state(layer), before, strict=True):
        changed = (found != old).reshape(SIZE, -1).any(1)
        assert np.flatnonzero(changed).tolist() == [5, 7, 9]
