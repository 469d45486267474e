"""Two replicas equal one, under `keras.distribution`, `MirroredStrategy` and torch DDP."""

import pytest
from numpy.testing import assert_allclose

from tests.layers.sbn.replica import IDS, SOFT, train
from tests.replicas import run_job
from tests.running import BACKEND, only_on


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    count = 2 if BACKEND == "torch" else 1
    return run_job("tests.layers.sbn.replica", tmp_path_factory.mktemp("job"), count)


@pytest.mark.parametrize(("name", "contexts"), [("ids", IDS), ("soft", SOFT)])
def test_statistics_and_trained_weights_equal_those_of_one_device(results, name, contexts):
    for index, expected in enumerate(train(contexts).get_weights()):
        first, second = (copy for process in results for copy in process[name][index])
        assert first == second
        assert_allclose(first, expected, atol=2e-5, rtol=1e-4)


@only_on("torch")
def test_a_bad_id_in_one_process_stops_both(results):
    assert "Another replica" in results[0]["error"]
    assert "Received: 9 in row 3" in results[1]["error"]
