"""With thousands of contexts, only the rows that need them pay for them."""

import numpy as np
import pytest

from tests.layers.sbn.cases import check, ids, normal, trained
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
def test_unknown_rows_pass_gradients_to_each_contexts_affine(mode):
    x, context = normal((6, CHANNELS)), ids(5, -1, 5, 7, -1, 5)
    ours, theirs, point = losses(many(x.shape, per_context_affine=True), x, True)
    run = in_mode(lambda context, point: gradients(lambda *a: ours(context, *a), point), mode)
    for index, gradient in enumerate(to_numpy(list(run(*to_tensors([context, point]))))):
        step = 1e-6 * normal(gradient.shape, index).astype("float64")
        above, below = (
            theirs(context, *point[:index], point[index] + sign * step, *point[index + 1 :])
            for sign in (1, -1)
        )
        assert np.sum(gradient * step) == pytest.approx((above - below) / 2, rel=2e-3)
