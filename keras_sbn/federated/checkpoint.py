"""Checkpoints: one `.npz` file, without pickles, replaced whole.

Format 1 has these entries. `tests/federated/format_1*.checkpoint` pin it.

    header            UTF-8 JSON as bytes: "format", "run", "settings", "history"; "clients", the
                      names of the clients whose state the file holds; and, except in early files,
                      "data", the clients' fingerprints that are known (see `fingerprint`)
    global/KEY        the server's weights; one that is not shared has its initial value
    client/N/KEY      the local weights of the Nth of those clients
    client/N/pending  its gradients that await a step, if any (see `accumulation`)
"""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import keras
import numpy as np

from keras_sbn.federated.accumulation import PENDING
from keras_sbn.federated.aggregation import mean_of_local
from keras_sbn.federated.new_site import start_site
from keras_sbn.federated.strategy import Strategy, shared_keys
from keras_sbn.federated.weights import Arrays, Weights, mismatch, non_finite
from keras_sbn.runtime.files import replacing

FORMAT = 1


@dataclass
class Checkpoint:
    run: str
    settings: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    weights: Arrays = field(default_factory=dict)
    local: dict[str, Arrays] = field(default_factory=dict)
    data: dict[str, list[str]] = field(default_factory=dict)
    is_early: bool = False  # Whether the file is from before headers had "data".

    def weights_of(self, client: str | None, weights: Weights) -> Arrays:
        """The global weights, with the client's local ones in their places. Without a client, or
        for one that has not trained, the mean of the clients' local weights is there."""
        local = self.local.get(client or "") or mean_of_local(weights, self.weights, self.local)
        return {key: local.get(key, value) for key, value in self.weights.items()}

    def trained(self) -> set[str]:
        """The clients that have had an update used."""
        return {name for record in self.history for name in record["clients"]}


def save(path: Path, checkpoint: Checkpoint) -> None:
    header = {
        "format": FORMAT,
        "run": checkpoint.run,
        "settings": checkpoint.settings,
        "history": checkpoint.history,
        "clients": list(checkpoint.local),
        "data": checkpoint.data,
    }
    entries: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), "uint8")}
    entries |= {f"global/{key}": value for key, value in checkpoint.weights.items()}
    for number, state in enumerate(checkpoint.local.values()):
        entries |= {f"client/{number}/{key}": value for key, value in state.items()}
    with replacing(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, **entries)


def load(path: Path) -> Checkpoint:
    with open(path, "rb") as stream:
        try:
            return _read(stream)
        except MemoryError:
            raise
        except Exception as error:  # damage shows as any of a dozen, from zipfile, zlib or NumPy
            raise _unreadable(path, f"{type(error).__name__}: {error}") from error


def completed(saved: Checkpoint, weights: Weights, path: Path) -> Checkpoint:
    """A run's checkpoint, having checked that it is whole and is that of a model with `weights`."""
    try:
        strategy = Strategy(saved.settings["strategy"])
        saved.trained(), list(saved.settings["clients"])
    except (KeyError, TypeError, ValueError) as error:
        raise _unreadable(path, f"it has no run's settings or history ({error!r})") from error
    shared = set(shared_keys(strategy, weights))
    if not saved.weights.keys() & weights.buffers:  # the first release did not save them
        initial = weights.read(weights.buffers)
        kept = {key: value for key, value in initial.items() if key not in shared}
        local = {name: kept | state for name, state in saved.local.items()}
        saved = replace(saved, weights=saved.weights | initial, local=local)
    if fault := mismatch(saved.weights, weights.variables):
        advice = (
            " One with plain 1D or 3D convolutions needs `all_convolutions=False`."
            if strategy.name == "fedwon"
            else ""
        )
        raise ValueError(
            f"`model` must be built like the one in {path}, but its model is another: "
            f"{fault}.{advice}"
        )
    if saved.is_early:  # Its filters of one weight were standardized to zeros.
        for arrays in saved.weights, *saved.local.values():
            for key in arrays.keys() & weights.layers.keys():
                if key.endswith(".0") and getattr(weights.layers[key], "has_single_weights", False):
                    arrays[key] = np.zeros_like(arrays[key])
    expected = {key: value for key, value in saved.weights.items() if key not in shared}
    for name, state in saved.local.items():
        if fault := mismatch({k: v for k, v in state.items() if k != PENDING}, expected):
            raise _unreadable(path, f"for client '{name}', {fault}")
    return saved


def _read(stream: BinaryIO) -> Checkpoint:
    with np.load(stream, allow_pickle=False) as file:
        # NumPy stops reading where an array's header says, which may be before the checksum.
        if entry := file.zip.testzip():
            raise ValueError(f"entry '{entry}' fails its CRC")
        header = json.loads(file["header"].tobytes())
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}, not {FORMAT}")
        groups: dict[str, Arrays] = {}
        for entry in file:
            group, _, key = entry.rpartition("/")
            groups.setdefault(group, {})[key] = file[entry]
        _check_directory(stream, len(set(file)))
    local = {name: groups[f"client/{n}"] for n, name in enumerate(header["clients"])}
    for arrays in (weights := groups.get("global", {}), *local.values()):
        if fault := non_finite(arrays):
            raise ValueError(fault)
    run, settings, history = (header[key] for key in ("run", "settings", "history"))
    data = dict(header.get("data", {}))
    return Checkpoint(run, settings, history, weights, local, data, "data" not in header)


def _check_directory(stream: BinaryIO, found: int) -> None:
    """A zip's directory has no checksum, and one wrong length or name in it hides entries."""
    stream.seek(-22, os.SEEK_END)
    end = stream.read()
    listed = int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\5\6") and listed != min(found, 0xFFFF):
        raise ValueError(f"only {found} of its {listed} entries can be found")


def _unreadable(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"{path} is not a checkpoint that this version of keras_sbn can read: {reason}"
    )


def load_weights(
    model: keras.Model,
    checkpoint: str | os.PathLike,
    *,
    client: str | None = None,
    new_site: Any = None,
    check_rows: bool = True,
) -> None:
    """Gives `model` the weights in a run's checkpoint.

    Weights are matched by the order and type of their layers, not by name. If the strategy keeps
    local weights, either `client` or `new_site` is required.

    Args:
        model: A model built like the one that was trained.
        checkpoint: The file.
        client: Whose local weights to use.
        new_site: The inputs of a site that did not train, as in `Simulation.model_for_new_site`.
        check_rows: As there.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import federated

        model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        model.compile("sgd", "mse")
        x = np.random.default_rng(0).normal(size=(32, 3))
        clients = {"north": federated.Client(x, x)}
        federated.Simulation(model, clients, "fedbn", rounds=1, checkpoint="sites.npz").run()

        federated.load_weights(model, "sites.npz", client="north")
        federated.load_weights(model, "sites.npz", new_site=x + 5)
        ```
    """
    weights, path = Weights(model), Path(checkpoint)
    saved = completed(load(path), weights, path)
    strategy = Strategy(saved.settings["strategy"])
    if new_site is not None:
        if client is not None:
            raise ValueError(f"Give `client` or `new_site`, not both. Received: {client=}")
        start_site(
            model,
            strategy,
            saved.weights_of(None, weights),
            bool(saved.local),
            new_site,
            check_rows,
        )
        return
    is_personal = len(shared_keys(strategy, weights)) < len(weights.variables)
    known = list(saved.local) if is_personal else [None, *saved.settings["clients"]]
    if client not in known:
        raise ValueError(
            f"`client` must be one whose '{strategy.name}' weights {checkpoint} holds: {known}. "
            "A Flower site keeps its local weights itself, and one that did not train passes its "
            f"inputs as `new_site`. Received: client={client!r}"
        )
    weights.write(saved.weights_of(client, weights))
