"""Servers: in this process, or as a process on loopback that starts outside the checkout."""

import gc
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import keras_sbn_serve

ROOT = Path(__file__).parents[2]


def command(variable="KERAS_SBN_COMMAND"):
    """The installed `keras-sbn` that `nox -s interop` names, or else the checkout's."""
    installed = os.environ.get(variable)
    return [installed] if installed else [sys.executable, "-m", "keras_sbn_serve"]


def environment(arguments, *paths, **variables):
    if arguments[0] == sys.executable:
        paths = (*paths, ROOT, *filter(None, [os.environ.get("PYTHONPATH")]))
    inherited = {key: value for key, value in os.environ.items() if key != "KERAS_SBN_TOKEN"}
    return {**inherited, "PYTHONPATH": os.pathsep.join(map(str, paths)), **variables}


@contextmanager
def in_process(path, *flags):
    """Yields a client of `keras-sbn serve`, which opens no port and spares the imports."""
    uvicorn = pytest.importorskip("uvicorn")
    pytest.importorskip("httpx")
    client_class = pytest.importorskip("starlette.testclient").TestClient
    apps = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(uvicorn, "run", lambda app, **options: apps.append(app))
        keras_sbn_serve.main(["serve", str(path), "--batch-size", "1", *map(str, flags)])
    with client_class(apps[0], base_url="http://localhost") as client:
        yield client


@contextmanager
def serving(arguments, folder, *paths, **variables):
    """Yields a client, and ends the server as `kill -9` does. Its log is `folder/server.log`."""
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("starlette")
    pytest.importorskip("uvicorn")
    log, env = folder / "server.log", environment(arguments, *paths, **variables)
    with log.open("w") as file:
        process = subprocess.Popen(
            [*arguments, "--port", "0"], stdout=file, stderr=file, env=env, cwd=folder
        )
    try:
        while not (url := re.search(r"running on (http://\S+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        assert url[1].startswith("http://127.0.0.1:")  # The default address.
        with httpx.Client(base_url=url[1], trust_env=False, timeout=600) as client:
            client.process = process
            yield client
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()
