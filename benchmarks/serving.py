"""Prints the server's requests a second, and the 99th percentile of their time, on loopback.

Run it as `python -m benchmarks.serving`, with KERAS_BACKEND set. It serves the EMG network with
1,000 contexts. Each client sends one row of its own context, and the next when it has the answer.
Weights, statistics and rows are random, which does not change the time.
"""

import argparse
import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import keras_sbn

SHAPE, CLASSES, CLIENTS = (24, 8), 6, 32
HOST = "127.0.0.1"


def build_model(contexts: int) -> keras_sbn.ContextModel:
    rng = np.random.default_rng(0)
    model = keras_sbn.ContextModel(keras_sbn.models.sensor_cnn(SHAPE, CLASSES), ["user 0"])
    state = model.get_context("user 0")
    states: dict[str | int, dict[str, np.ndarray]] = {}
    for user in range(1, contexts):  # Adapting each would only take longer.
        means = (k for k in state if k.endswith("moving_mean") and not k.startswith("pooled"))
        shifted = {k: state[k] + rng.normal(0, 0.1, state[k].shape) for k in means}
        states[f"user {user}"] = state | shifted
    model.set_contexts(states)
    return model


@contextlib.contextmanager
def serving(command: list[str], folder: Path) -> Iterator[int]:
    """Yields the port of a server process."""
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen([*command, "--port", "0"], stdout=file, stderr=file)
    try:
        while not (found := re.search(rf"running on http://{HOST}:(\d+)", log.read_text())):
            if process.poll() is not None:
                sys.exit(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield int(found[1])
    finally:
        process.kill()
        process.wait()


async def client(port: int, body: bytes, expected: np.ndarray, seconds: float) -> list[float]:
    """Its requests' times. It is a bare socket, since httpx costs more than the server does."""
    head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(HOST, port)
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        writer.write(head.encode() + body)
        headers = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
        times.append(time.perf_counter() - start)
        if not headers.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The server refused a request: {answer!r}")
    writer.close()
    np.testing.assert_allclose(json.loads(answer)["outputs"][0], expected, rtol=1e-3, atol=1e-3)
    return times


async def measure(
    port: int, bodies: list[bytes], expected: np.ndarray, seconds: float
) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in ms, with a client for each body."""
    start = time.perf_counter()
    clients = (client(port, body, y, seconds) for body, y in zip(bodies, expected, strict=False))
    times = np.concatenate(await asyncio.gather(*clients))
    return len(times) / (time.perf_counter() - start), 1000 * float(np.percentile(times, 99))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    parser.add_argument("--contexts", type=int, default=1000, help=f"at least {CLIENTS}")
    parser.add_argument("--onnx", action="store_true", help="also serve an ONNX export")
    args = parser.parse_args(argv)

    model = build_model(max(args.contexts, CLIENTS))
    names = [f"user {user}" for user in range(CLIENTS)]
    x = np.random.default_rng(1).integers(-128, 128, (CLIENTS, *SHAPE)).astype("float32") / 64
    expected = model.predict(x, context=names, verbose=0)
    print(f"keras {keras.version()} on {keras.backend.backend()}, {len(model.contexts)} contexts\n")
    print(f"| Server | 1 client, requests/s | p99, ms | {CLIENTS} clients | p99, ms | Gain |")
    print("|---|" + "---:|" * 5)

    with tempfile.TemporaryDirectory() as folder:
        path, serve = f"{folder}/model", [sys.executable, "-m", "keras_sbn_serve", "serve"]
        model.save(f"{path}.keras")
        servers = {
            "`keras-sbn serve`": [*serve, f"{path}.keras"],
            "with `--batch-size 1`": [*serve, f"{path}.keras", "--batch-size", "1"],
        }
        if args.onnx:
            model.export(f"{path}.onnx", format="onnx", verbose=False)
            servers["an ONNX export"] = [*serve, f"{path}.onnx"]
        requests = zip(x.tolist(), names, strict=True)
        bodies = [json.dumps({"inputs": [row], "context": c}).encode() for row, c in requests]
        for title, command in servers.items():
            with serving(command, Path(folder)) as port:
                asyncio.run(measure(port, bodies, expected, args.seconds / 10))
                one = asyncio.run(measure(port, bodies[:1], expected, args.seconds))
                many = asyncio.run(measure(port, bodies, expected, args.seconds))
            cells = " | ".join(f"{rate:,.0f} | {p99:.1f}" for rate, p99 in (one, many))
            print(f"| {title} | {cells} | {many[0] / one[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
