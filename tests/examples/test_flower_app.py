"""The example app on a real SuperLink and two SuperNodes, all on loopback."""

import contextlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from keras_sbn import federated

pytestmark = pytest.mark.flower
pytest.importorskip("flwr")

ROOT = Path(__file__).parents[2]
APP = ROOT / "examples" / "flower_app"
NAMES = ("clean", "paper")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [str(server.getsockname()[1]) for server in servers]


@contextlib.contextmanager
def serving(program, port, *arguments, folder, env):
    """Runs a Flower server until it listens, and afterwards ends it with its children."""
    log = folder / f"{program}-{port}.log"
    command = [program, "--insecure", "--host", "127.0.0.1", "--port", port, *arguments]
    with open(log, "w") as file:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 300
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", int(port))):
                break
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-3000:])


@pytest.mark.skipif(os.name != "posix", reason="ends the servers by their process groups")
def test_real_sites_end_with_the_weights_of_the_simulation(tmp_path):
    link, *ports = free_ports(3)
    (tmp_path / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n\n'
        f'[superlink.test]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
    )
    env = {
        **os.environ,
        "FLWR_HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        # Every message starts a process, which would compile everything again.
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # FedBN, so that the second round needs what each site kept from the first.
    changes = {"clients": " ".join(NAMES), "strategy": "fedbn", "rounds": 2, "batch-size": 200}
    changes |= {"out": str(tmp_path / "server"), "timeout": 300, "validation-freq": 0}
    flags = " ".join(f"{key}={json.dumps(value)}" for key, value in changes.items())
    with contextlib.ExitStack() as stack:
        stack.enter_context(serving("flower-superlink", link, folder=tmp_path, env=env))
        for name, port in zip(NAMES, ports, strict=True):
            config = f'name="{name}" state="{tmp_path / "sites"}"'
            arguments = "--superlink", f"127.0.0.1:{link}", "--node-config", config
            stack.enter_context(
                serving("flower-supernode", port, *arguments, folder=tmp_path, env=env)
            )
        command = ["flwr", "run", str(APP), "test", "--stream", "--run-config", flags]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    # `flwr run` exits with 0 whatever happens to the run.
    assert (tmp_path / "server" / "scores.json").exists(), done.stdout + done.stderr

    app = runpy.run_path(str(APP / "sites.py"))
    defaults = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    clients = {}
    for name in NAMES:
        context = SimpleNamespace(node_config={"name": name}, run_config=defaults | changes)
        model, clients[name] = app["load"](context)
    simulation = federated.Simulation(model, clients, "fedbn", rounds=2, batch_size=200)
    simulation.run()
    scores = json.loads((tmp_path / "server" / "scores.json").read_text())
    assert scores == simulation.evaluate()
    for name in NAMES:
        expected = simulation.model_for(name).get_weights()
        model.set_weights([np.zeros_like(weight) for weight in expected])
        model.load_weights(tmp_path / "sites" / name / "model.weights.h5")
        for found, wanted in zip(model.get_weights(), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)
