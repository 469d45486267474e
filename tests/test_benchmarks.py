"""The benchmarks compare like with like. Their timings are not tested."""

import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import device, gpu, new_subjects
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


def test_the_device_is_the_one_that_keras_lists_first():
    kind = keras.distribution.list_devices()[0].lower()[:3]
    assert device.device_in_use().startswith(kind)


@pytest.mark.one_backend
def test_the_gpu_command_stops_before_the_tests_when_it_sees_no_gpu(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="Nothing was tested or timed"):
        gpu.main(["--backends", BACKEND, "--short"])
    printed = capfd.readouterr()
    assert "not on a GPU" in printed.err
    assert "pytest" not in printed.out


@pytest.mark.one_backend
def test_the_benchmark_of_new_subjects_scores_only_later_rows(tmp_path, capsys):
    rows = np.arange(144)
    x, y = normal((144, 8, 2)), rows % 2
    np.savez(tmp_path / "toy.npz", x=x, y=y, context=rows // 24, session=rows % 24 // 16)
    flags = ["--methods", "wrapped", "--seeds", "1", "--steps", "1"]
    new_subjects.main(["toy", "--data", str(tmp_path), "--results", str(tmp_path), *flags])
    assert "toy, 6 contexts" in capsys.readouterr().out
    for scores in json.loads((tmp_path / "toy-wrapped-1-0-0.json").read_text()):
        assert {np.sum(found["confusion"]) for found in scores.values()} == {8}
