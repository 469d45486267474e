"""Jobs with two replicas, in processes of their own."""

import datetime
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras

from tests.running import BACKEND


def run_job(module, folder, count):
    """Runs `python -m module FOLDER RANK COUNT PORT`, and reads each process's `RANK.json`."""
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
    command = [sys.executable, "-m", module, folder]
    jobs = [
        subprocess.Popen(
            [*command, str(rank), str(count), str(port)],
            cwd=Path(__file__).parents[1],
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


def join(folder, rank, count, port):
    """Joins the job, and returns the scope in which to make models."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
    if BACKEND == "torch":
        from torch import distributed

        distributed.init_process_group(
            "gloo", (folder / "store").as_uri(), datetime.timedelta(minutes=30), count, rank
        )
        return keras.device("cpu")
    import jax

    jax.config.update("jax_num_cpu_devices", 2 // count)
    if count > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    return keras.distribution.DataParallel(auto_shard_dataset=False).scope()


def local_copies(weight):
    value = weight.value
    if BACKEND == "tensorflow":
        return [copy.numpy().tolist() for copy in value.values]
    if BACKEND == "jax" and value.is_fully_addressable:
        return [shard.data.tolist() for shard in value.addressable_shards]
    return [value.tolist()]
