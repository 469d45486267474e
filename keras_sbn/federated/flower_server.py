"""The server of a federation whose clients are Flower SuperNodes."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import keras

from keras_sbn.federated import flower_records as records
from keras_sbn.federated.aggregation import Update
from keras_sbn.federated.federation import Federation, Replies
from keras_sbn.federated.strategy import Strategy
from keras_sbn.federated.training import Task


class FlowerServer(Federation):
    """Runs the rounds of `Simulation` on real sites, from the main function of a `ServerApp`.

    A site that is not connected, fails, does not reply in time or sends an unusable update is
    left out of that round with a warning.

    Args:
        grid: The `Grid` that Flower passes to the main function.
        model: The model, as `strategy.prepare` returns it. It need not be compiled.
        clients: The sites' names, which each has as `name` in its node config.
        strategy: As in `Simulation`.
        timeout: The seconds to wait for replies, and at the start for the sites to connect.
        **options: `rounds` and the other options of `Simulation`. The `checkpoint` holds no local
            weights, since each site keeps those in files of its own.

    Example:
        ```python
        import keras
        from keras_sbn import federated


        def main(grid, context):  # for `ServerApp().main()` to decorate
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            server = federated.FlowerServer(grid, model, ["north", "south"], "fedavg", rounds=10)
            server.run()
            print(server.evaluate())
        ```
    """

    def __init__(
        self,
        grid: Any,
        model: keras.Model,
        clients: Sequence[str],
        strategy: Strategy | str,
        *,
        timeout: float = 3600.0,
        **options: Any,
    ) -> None:
        self._flower = records.flower()
        if not isinstance(timeout, float | int) or not 0 < timeout < math.inf:
            raise ValueError(f"`timeout` must be a positive, finite number. Received: {timeout=}")
        super().__init__(model, clients, strategy, **options)
        self._grid, self._timeout = grid, float(timeout)
        self._names: dict[int, str] = {}
        self._has_waited = False
        self._resume()

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Sends every site the global weights, and returns its scores on its validation data.

        The site also saves its whole model's weights, so call this when training ends.
        """
        scores = {}
        self._save()  # The sites drop their older files, which a stale checkpoint would ask for.
        names = sorted(self._state.trained()) if self._is_personal else self._settings["clients"]
        for name, reply in self._ask("evaluate", names, {}).items():
            if isinstance(reply, str) or "metrics" not in reply.metric_records:
                reason = reply if isinstance(reply, str) else "its reply cannot be read"
                warnings.warn(f"Evaluation left out client '{name}': {reason}", stacklevel=2)
            elif reply["metrics"]:
                scores[name] = dict(reply["metrics"])
        return scores

    def _exchange(self, task: Task, names: list[str]) -> Replies:
        extra = {"task": self._flower.ConfigRecord(asdict(task))}
        for name, reply in self._ask("train", names, extra).items():
            yield name, reply if isinstance(reply, str) else _read_update(reply), {}

    def _ask(self, kind: str, names: list[str], extra: Mapping[str, Any]) -> dict[str, Any]:
        """The content of each site's reply, or why there is none."""
        state, nodes = self._state, self._find(names)
        last_used = {name: r["round"] for r in state.history for name in r["clients"]}
        everything = records.pack_arrays(state.weights)
        shared = self._flower.ArrayRecord({key: everything[key] for key in self._shared})
        contents = {
            nodes[name]: {
                "weights": shared if name in last_used else everything,
                "run": self._flower.ConfigRecord(
                    {"id": state.run, "since": last_used.get(name, 0)}
                ),
                "strategy": records.pack_strategy(self._strategy),
                **extra,
            }
            for name in names
            if name in nodes
        }
        replies = self._send(kind, contents)
        return {n: replies[nodes[n]] if n in nodes else "it is not connected" for n in names}

    def _send(self, kind: str, contents: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        # The time to live keeps a site that comes back from working through stale rounds.
        messages = [
            self._flower.Message(self._flower.RecordDict(content), node, kind, ttl=self._timeout)
            for node, content in contents.items()
        ]
        received = self._grid.send_and_receive(messages, timeout=self._timeout) if messages else []
        # An error from the SuperLink itself does not have the site as its source.
        asked = {message.metadata.message_id: message.metadata.dst_node_id for message in messages}
        replies: dict[int, Any] = dict.fromkeys(contents, f"no reply within {self._timeout:g} s")
        for reply in received:
            node = asked[reply.metadata.reply_to_message_id]
            replies[node] = (
                f"it failed: {reply.error.reason}" if reply.has_error() else reply.content
            )
        return replies

    def _find(self, names: list[str]) -> dict[str, int]:
        """The node of each connected site. A site that restarts may come back as a new node."""
        deadline = time.monotonic()
        if not self._has_waited:  # for all, also those that a later round is the first to choose
            deadline, names = deadline + self._timeout, self._settings["clients"]
            self._has_waited = True
        while True:
            online = set(self._grid.get_node_ids())
            if not set(names) <= set(self._nodes(online)):
                self._identify(sorted(online - set(self._names)))
            if set(names) <= set(self._nodes(online)) or time.monotonic() >= deadline:
                return self._nodes(online)
            time.sleep(1)

    def _nodes(self, online: set[int]) -> dict[str, int]:
        # Of two nodes with one name, the first to have given it keeps it while it is connected.
        return {name: node for node, name in reversed(self._names.items()) if node in online}

    def _identify(self, nodes: list[int]) -> None:
        for node, reply in self._send("query", {node: {} for node in nodes}).items():
            if isinstance(reply, str):
                warnings.warn(f"Node {node} gave no name: {reply}", stacklevel=2)
                continue
            name = str(reply.config_records.get("site", {}).get("name"))
            if name not in self._settings["clients"]:
                warnings.warn(f"Node {node} is ignored: {name!r} is not in `clients`", stacklevel=2)
            elif name in self._names.values():
                warnings.warn(f"Node {node} has the name of an earlier one, {name!r}", stacklevel=2)
            self._names[node] = name


def _read_update(content: Any) -> Update | str:
    try:
        metrics = content["metrics"]
        weights = records.unpack_arrays(content["weights"])
        loss = float(metrics["loss"]) if "loss" in metrics else None
        rows = records.unpack_arrays(content.get("rows", {}))
        return Update(weights, metrics["num-examples"], loss, rows)
    except Exception as error:  # whatever a site sends must not end the run
        return f"its reply cannot be read ({type(error).__name__}: {error})"
