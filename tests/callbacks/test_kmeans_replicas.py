"""Clustering under torch DDP, `keras.distribution` and `MirroredStrategy`, in real processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.blobs import assert_finds_clusters
from tests.callbacks.kmeans_replica import LABELS, X

PROCESS_COUNTS = {"torch": [2], "jax": [1, 2], "tensorflow": [1]}


@pytest.fixture(scope="module", params=PROCESS_COUNTS[keras.backend.backend()])
def results(request, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("job"), request.param
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "KERAS_BACKEND": keras.backend.backend(),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.callbacks.kmeans_replica", folder]
    jobs = [
        subprocess.Popen(
            [*command, str(rank), str(count), str(port)],
            cwd=Path(__file__).parents[2],
            env=environment,
        )
        for rank in range(count)
    ]
    try:
        assert [job.wait(timeout=1200) for job in jobs] == [0] * count
    finally:
        for job in jobs:
            job.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


def on_both_replicas(results, case, name):
    first, second = (copy for process in results for copy in process[case][name])
    assert first == second
    return np.array(first)


def test_replicas_share_the_clusters_of_all_shards(results):
    assert [process["whole"]["error"] for process in results] == [None] * len(results)
    centroids, shares, priors, samples_seen = (
        on_both_replicas(results, "whole", name)
        for name in ("centroids", "shares", "priors", "samples_seen")
    )
    assert_finds_clusters(centroids, shares, X, LABELS)
    np.testing.assert_array_equal(priors, shares)
    assert samples_seen.all()


def test_adapt_samples_and_counts_all_shards(results):
    weights = (on_both_replicas(results, "sampled", name) for name in ("centroids", "shares"))
    assert_finds_clusters(*weights, X, LABELS, atol=1)


@pytest.mark.parametrize(("case", "message"), [("nan", "holds nan"), ("few", "1 distinct rows")])
def test_an_error_in_one_process_is_raised_in_all(results, case, message):
    assert all(message in process[case]["error"] for process in results)
    assert not on_both_replicas(results, case, "shares").any()
