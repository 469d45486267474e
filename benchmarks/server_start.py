"""Prints how long the server takes to open its port, by the number of contexts in its folder.

Run it as `python -m benchmarks.server_start`, with KERAS_BACKEND set. The model has been trained
since the contexts were saved, so each is carried over too. Its rows are random.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import keras_sbn
from benchmarks.serving import CLASSES, SHAPE, serving
from keras_sbn_serve.state import StateFolder


def cpu_seconds() -> float:
    """Of the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1_000, 10_000])
    args = parser.parse_args(argv)

    x, y = np.random.default_rng(0).normal(size=(128, *SHAPE)), np.arange(128) % CLASSES
    model = keras_sbn.ContextModel(keras_sbn.models.sensor_cnn(SHAPE, CLASSES), ["a", "b"])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, context=["a", "b"] * 64, batch_size=128, verbose=0)
    model.adapt(x + 1, context="user", y=y)
    state = model.get_context("user")
    model.remove("user")
    model.fit(x, y, context=["a", "b"] * 64, batch_size=128, verbose=0)

    print(f"keras {keras.version()} on {keras.backend.backend()}\n")
    print("| Contexts | Start, s | CPU, s | CPU, as a multiple of none |\n" + "|---:" * 4 + "|")
    with tempfile.TemporaryDirectory() as name:
        model.save(path := Path(name, "model.keras"))
        command = [sys.executable, "-m", "keras_sbn_serve", "serve", str(path)]
        written, times = 0, []
        for count in [0, *sorted(args.contexts)]:
            folder = StateFolder(Path(name, "state"), path)
            for user in range(written, written := count):
                folder.write(f"user {user}", state)
            folder.close()
            start, used = time.perf_counter(), cpu_seconds()
            with serving([*command, "--state", str(folder.folder)], Path(name)):
                seconds = time.perf_counter() - start
            times.append(cpu_seconds() - used)
            print(f"| {count:,} | {seconds:.1f} | {times[-1]:.1f} | {times[-1] / times[0]:.2f} |")


if __name__ == "__main__":
    main()
