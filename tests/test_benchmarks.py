"""The benchmarks compare like with like. Their timings are not tested."""

import keras
import numpy as np
from numpy.testing import assert_allclose

from benchmarks.baselines import LoopOfBatchNormalization
from benchmarks.steps import layer_step
from keras_sbn import SupervisedBatchNormalization
from tests.layers.sbn.cases import ids, normal
from tests.running import BACKEND, to_numpy, to_tensors


def test_the_timed_steps_give_the_output_and_the_gradient_of_one_bn_a_context():
    context, mode = ids(1, 0, 1, 0, 0, 1), {"tensorflow": "tf-graph"}.get(BACKEND, BACKEND)
    x, upstream = to_tensors([normal((6, 3, 2)), normal((6, 3, 2), 1)])
    sbn = SupervisedBatchNormalization(2, prior_scaling=False)
    results = [
        layer_step(sbn, [x, to_tensors(context)], upstream, mode)(),
        layer_step(LoopOfBatchNormalization(context), x, upstream, mode)(),
    ]
    ours, loop = (
        [
            to_numpy(keras.ops.convert_to_tensor(v))
            for v in keras.tree.flatten(r)
            if np.array_equal(v.shape, x.shape)
        ]
        for r in results
    )
    assert len(ours) == 2
    assert_allclose(ours, loop, atol=1e-4)
