"""A LiteRT file with float16 weights holds no variance, which that type could clip."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.layers.sbn.cases import ids, normal, state, trained
from tests.reference import Reference
from tests.running import only_on


@only_on("tensorflow")
def test_known_and_unknown_rows_with_variances_over_65504(tmp_path):
    import tensorflow as tf

    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    layer = trained((4, 2), 200, prior_scaling=False)  # More contexts than a batch has rows.
    layer.moving_variance.assign(state(layer)[1] * 1e6)
    inputs = [keras.Input((2,)), keras.Input((), dtype="int32")]
    keras.Model(inputs, layer(inputs)).export(
        path := str(tmp_path / "model.tflite"),
        format="litert",
        verbose=False,
        optimizations=[tf.lite.Optimize.DEFAULT],
        target_spec={"supported_types": [tf.float16]},
    )
    x, context = normal((4, 2)) * 1000, ids(0, 199, -1, 7)
    run = runtime.Interpreter(path).get_signature_runner()
    details = run.get_input_details().items()
    (y,) = run(**{name: context if d["dtype"] == np.int32 else x for name, d in details}).values()
    assert_allclose(y, Reference.of(layer)(x, context)[0], atol=0.02)
