"""The server of a federation whose clients are Flower SuperNodes."""

import contextlib
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import keras
import numpy as np

from keras_sbn.arguments import is_integer
from keras_sbn.federated import flower_records as records
from keras_sbn.federated.aggregation import MAX_SAMPLES, Update
from keras_sbn.federated.federation import Federation, Replies, restores_best
from keras_sbn.federated.history import Logs, Scores
from keras_sbn.federated.strategy import Strategy
from keras_sbn.federated.training import Task
from keras_sbn.runtime.host import to_host

# The share of `timeout` that a node gets for its name, once it has let a whole one pass.
_SECOND_CHANCE = 0.1


class FlowerServer(Federation):
    """Runs the rounds of `Simulation` on real sites, from the main function of a `ServerApp`.

    A site that is not connected, fails, does not reply in time or sends an unusable update is
    left out of that round with a warning.

    The sites' local weights never reach the server. Under a strategy that has any, `model` holds
    NaN in their place once a round has run, so that it is not taken for a trained model. If a
    callback or you change its learning rate, the sites train at the new one.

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
        self._first_rate = self._rate()
        self._nodes: dict[str, int] = {}
        self._silent: set[int] = set()  # The nodes that left the last query unanswered.
        self._unvalidated: set[str] = set()  # The sites that have no validation data.
        self._has_waited = False
        self._resume()
        if self._state.history:  # Even a finished run must not pass for one on today's data.
            self._find([])

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Sends every site the global weights, and returns its scores on its validation data.

        The site also saves its whole model's weights, so call this when training ends.
        """
        self._find(names := self._settings["clients"])
        return {name: logs for name, (logs, _) in self._score(names).items()}

    def _score_round(self) -> dict[str, Scores]:
        left_out = self._unvalidated | self._state.history[-1]["rejected"].keys()
        return self._score(sorted(self._nodes.keys() - left_out))

    def _score(self, names: list[str]) -> dict[str, Scores]:
        self._save()  # The sites drop their older files, which a stale checkpoint would ask for.
        if self._is_personal:  # A site that has not trained has no local weights to be scored with.
            names = sorted(self._state.trained().intersection(names))
        scores = {}
        for name, reply in self._ask("evaluate", names, {}).items():
            result = reply if isinstance(reply, str) else _read_scores(reply)
            if isinstance(result, str):
                warnings.warn(f"Evaluation left out client '{name}': {result}", stacklevel=3)
            elif result[0]:
                scores[name] = result
            else:
                self._unvalidated.add(name)
        return scores

    def _load(self, client: str | None = None) -> None:
        weights, shared = self._state.weights, set(self._shared)
        unknown = [k for k, x in weights.items() if k not in shared and x.dtype.kind == "f"]
        blanks = {key: np.full_like(weights[key], np.nan) for key in unknown}
        self._weights.write(weights | blanks if self._state.history else weights)

    def _check_callbacks(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        super()._check_callbacks(callbacks)
        if self._is_personal and any(map(restores_best, callbacks)):
            raise ValueError(
                f"Under '{self._strategy.name}', `restore_best_weights` must be False, because the "
                "sites keep only their latest local weights."
            )

    def _rate(self) -> float | None:
        optimizer = getattr(self._model, "optimizer", None)
        return None if optimizer is None else float(to_host(optimizer.learning_rate))

    def _exchange(self, task: Task, names: list[str]) -> Replies:
        extra = {"task": self._flower.ConfigRecord(asdict(task))}
        if (rate := self._rate()) not in (None, self._first_rate):
            extra["optimizer"] = self._flower.ConfigRecord({"learning_rate": rate})
        self._find(names)
        for name, reply in self._ask("train", names, extra).items():
            yield name, reply if isinstance(reply, str) else _read_update(reply), {}

    def _ask(self, kind: str, names: list[str], extra: Mapping[str, Any]) -> dict[str, Any]:
        """The content of each site's reply, or why there is none."""
        state, nodes = self._state, self._nodes
        last_used = {name: r["round"] for r in state.history for name in r["clients"]}
        everything = records.pack_arrays(state.weights)
        shared = self._flower.ArrayRecord({key: everything[key] for key in self._shared})
        contents = {
            nodes[name]: {
                "weights": shared if name in last_used else everything,
                "run": self._flower.ConfigRecord(
                    {"id": state.run, "name": name, "since": last_used.get(name, 0)}
                ),
                "strategy": records.pack_strategy(self._strategy),
                **extra,
            }
            for name in names
            if name in nodes
        }
        replies = self._send(kind, contents, self._timeout)
        late = f"no reply within {self._timeout:g} s"
        # A node keeps its id when it restarts, so one that failed is asked for its name again.
        self._nodes = {
            n: node for n, node in nodes.items() if not isinstance(replies.get(node), str)
        }
        return {
            n: replies.get(nodes[n], late) if n in nodes else "it is not connected" for n in names
        }

    def _send(
        self, kind: str, contents: Mapping[int, Mapping[str, Any]], timeout: float
    ) -> dict[int, Any]:
        """The content of each reply that came in time, or the text of its error."""
        # The time to live keeps a site that comes back from working through stale rounds.
        messages = [
            self._flower.Message(self._flower.RecordDict(content), node, kind, ttl=timeout)
            for node, content in contents.items()
        ]
        received = self._grid.send_and_receive(messages, timeout=timeout) if messages else []
        # An error from the SuperLink itself does not have the site as its source.
        asked = {message.metadata.message_id: message.metadata.dst_node_id for message in messages}
        replies: dict[int, Any] = {}
        for reply in received:
            node = asked[reply.metadata.reply_to_message_id]
            replies[node] = (
                f"it failed: {reply.error.reason}" if reply.has_error() else reply.content
            )
        return replies

    def _find(self, names: list[str]) -> None:
        """Looks for the nodes of these sites. A site that restarts may come back as a new node."""
        deadline = time.monotonic()
        asked: set[int] = set()
        if not self._has_waited:  # for all, also those that a later round is the first to choose
            deadline, names = deadline + self._timeout, self._settings["clients"]
        while True:
            online = set(self._grid.get_node_ids())
            self._nodes = {name: node for name, node in self._nodes.items() if node in online}
            self._silent &= online
            if not self._nodes.keys() >= set(names):
                nameless = online - asked - set(self._nodes.values())
                known_silent = nameless & self._silent
                self._identify(nameless - known_silent, self._timeout)
                self._identify(known_silent, self._timeout * _SECOND_CHANCE)
                asked = online
            if self._nodes.keys() >= set(names) or time.monotonic() >= deadline:
                self._has_waited = True
                return
            time.sleep(1)

    def _identify(self, nodes: set[int], timeout: float) -> None:
        query = {"run": self._flower.ConfigRecord({"id": self._state.run})}
        replies = self._send("query", dict.fromkeys(sorted(nodes), query), timeout)
        self._silent = (self._silent | nodes) - replies.keys()
        for node in sorted(nodes):
            reply = replies.get(node, f"no reply within {timeout:g} s")
            if isinstance(reply, str):
                warnings.warn(f"Node {node} gave no name: {reply}", stacklevel=2)
                continue
            site = reply.config_records.get("site", {})
            name = str(site.get("name"))
            if name not in self._settings["clients"]:
                warnings.warn(f"Node {node} is ignored: {name!r} is not in `clients`", stacklevel=2)
            elif name in self._nodes:
                warnings.warn(f"Node {node} has the name of an earlier one, {name!r}", stacklevel=2)
            elif site.get("has_other_data") and name in self._state.trained():
                if not self._has_waited:
                    self._refuse_other_data([name])
                warnings.warn(f"Node {node} is ignored: {name!r} has other data now", stacklevel=2)
            else:
                self._nodes[name] = node


def _read_update(content: Any) -> Update | str:
    try:
        metrics, count = _split_metrics(content)
        weights = records.unpack_arrays(content["weights"])
        rows = records.unpack_arrays(content.get("rows", {}))
        return Update(weights, count, metrics.pop("loss", None), rows, metrics)
    except Exception as error:  # whatever a site sends must not end the run
        return f"its reply cannot be read ({type(error).__name__}: {error})"


def _read_scores(content: Any) -> Scores | str:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        logs, count = _split_metrics(content)
        if is_integer(count, 1 if logs else 0, MAX_SAMPLES):
            return logs, count
    return "its reply cannot be read"


def _split_metrics(content: Any) -> tuple[Logs, Any]:
    metrics = dict(content["metrics"])
    count = metrics.pop("num-examples")
    return {name: float(value) for name, value in metrics.items()}, count
