"""Follows new users from their calibration over HTTP to a device, and through a retraining.

Every third subject is a new user, who calibrates on the first session and is scored on the second.
The device is onnxruntime. Without --data, UCI's "EMG data for gestures" is downloaded.
"""

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import keras
import numpy as np
import onnxruntime
from new_subjects import Data, load

import keras_sbn


def train(model: keras_sbn.ContextModel, data: Data, epochs: int) -> None:
    rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * -(-len(data.x) // 128))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(rate, weight_decay=1e-2), loss)
    model.fit(data.x, data.y, context=data.context, batch_size=128, epochs=epochs, verbose=0)


@contextlib.contextmanager
def serving(model: keras_sbn.ContextModel, folder: Path) -> Iterator[Callable[..., Any]]:
    """Runs `keras-sbn serve`, and yields a function that sends it a request."""
    model.save(folder / "model.keras")
    command = [sys.executable, "-m", "keras_sbn_serve", "serve", str(folder / "model.keras")]
    command += ["--state", str(folder / "state"), "--port", "0"]
    with (log := folder / "server.log").open("w") as file:
        server = subprocess.Popen(command, stderr=file)

    def ask(method: str, path: str, **body: Any) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            text = json.dumps(body, default=np.ndarray.tolist) if body else None
            connection.request(method, quote(path), text)
            if "detail" in (answer := json.load(connection.getresponse())):
                sys.exit(f"The server refused {method} {path}: {answer['detail']}")
            return answer

    try:
        while not (found := re.search(r"127\.0\.0\.1:(\d+) ", log.read_text())):
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(0.2)
                sys.exit(f"The server did not start:\n{log.read_text()}")
        port = int(found[1])
        yield ask
    finally:
        server.terminate()
        server.wait()


def run(data: Data, fold: int, epochs: int, more_epochs: int, labels: int, folder: Path) -> None:
    held_out = np.unique(data.context)[fold::3].astype(str)  # A URL holds a name as text.
    data = data._replace(context=data.context.astype(str))
    known = data.where(~np.isin(data.context, held_out))
    in_both = np.intersect1d(data.context[data.session == 0], data.context[data.session > 0])
    users = np.intersect1d(held_out, in_both).tolist()
    later = {user: data.where((data.context == user) & (data.session > 0)) for user in users}

    def show(title: str, predict: Callable[[str, np.ndarray], Any]) -> None:
        right = [np.argmax(predict(user, own.x), 1) == own.y for user, own in later.items()]
        print(f"{title:<36}{100 * np.mean([np.mean(x) for x in right]):5.1f}%", flush=True)

    def on_server(user: str | None, x: np.ndarray) -> Any:
        return ask("POST", "/predict", inputs=x, context=user)["outputs"]

    def on_device(user: str, x: np.ndarray) -> Any:
        profile = np.array(ask("GET", f"/contexts/{user}")["profile"], "float32")
        return device.run(None, {device.get_inputs()[0].name: x, "profile": profile})[0]

    network = keras_sbn.models.band_power_net(data.x.shape[1:], int(data.y.max()) + 1)
    model = keras_sbn.ContextModel(network, contexts=np.unique(known.context))
    train(model, known, epochs)
    model.export(folder / "model.onnx", format="onnx", profile_input=True, verbose=False)
    device = onnxruntime.InferenceSession(folder / "model.onnx")  # It knows of no user.

    print(f"Mean accuracy of {len(users)} new users")
    with serving(model, folder) as ask:
        show("Before calibrating", lambda user, x: on_server(None, x))
        for user in users:
            own = data.where((data.context == user) & (data.session == 0))
            rank = np.cumsum(own.y[:, None] == own.y, axis=1).diagonal()  # within its class
            y = np.where(rank <= labels, own.y, -1)
            ask("PUT", f"/contexts/{user}", inputs=own.x, labels=y)
            model.adapt(own.x, context=user, y=y)  # The same without a server, to compare.
        show("Calibrated, on the server", on_server)
        show("Calibrated, on the device", on_device)

    train(model, known, more_epochs)
    show("Retrained, in the model", lambda user, x: model.predict(x, context=user, verbose=0))
    model.remove(users)  # Now only the server's folder has them.
    with serving(model, folder) as ask:
        show("Retrained, on the restarted server", on_server)
        print("Stale:", *(x["name"] for x in ask("GET", "/contexts")["contexts"] if x["stale"]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the archive, its folder, or an .npz of windows")
    parser.add_argument("--fold", type=int, choices=range(3), default=0, help="which third is new")
    parser.add_argument("--epochs", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--more-epochs", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--labels", type=int, default=20, help="per class; default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.epochs, args.more_epochs) < 1:
        parser.error("--epochs and --more-epochs must be at least 1")
    try:
        data = load(args.data)
    except (KeyError, OSError, ValueError) as error:
        parser.error(f"cannot read --data: {error}")
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        run(data, args.fold, args.epochs, args.more_epochs, args.labels, Path(folder))


if __name__ == "__main__":
    main()
