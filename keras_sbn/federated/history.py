"""A round's record: the clients' losses and metrics, their means, and the line that is printed."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_sbn.runtime.host import to_host

Logs: TypeAlias = dict[str, float]
# A client's logs, and its weight in a mean.
Scores: TypeAlias = tuple[Logs, int]


def as_numbers(logs: Mapping[str, Any]) -> Logs:
    """One number per metric. One with a value for each class or each epoch gives their mean."""
    return {name: float(np.mean(to_host(value))) for name, value in logs.items()}


def mean_logs(scores: Sequence[Scores]) -> Logs:
    """Each metric's weighted mean over the logs that have it."""
    means = {}
    for name in dict.fromkeys(name for logs, _ in scores for name in logs):
        values, weights = zip(*((logs[name], n) for logs, n in scores if name in logs), strict=True)
        means[name] = float(np.average(values, weights=weights))
    return means


def validation_entries(scores: Mapping[str, Scores]) -> dict[str, Any]:
    """What the clients' validation scores add to a record."""
    means = {f"val_{name}": value for name, value in mean_logs(list(scores.values())).items()}
    return means | {"validation": {name: logs for name, (logs, _) in scores.items()}}


def logs_of(record: Mapping[str, Any]) -> Logs:
    """The part of a record that `fit` would give its callbacks."""
    return {name: value for name, value in record.items() if isinstance(value, float)}


def describe(record: Mapping[str, Any], rounds: int) -> str:
    used = len(record["clients"])
    asked = used + len(record["rejected"])
    logs = "".join(f", {name} {value:.4f}" for name, value in logs_of(record).items())
    return f"round {record['round']}/{rounds}: {used} of {asked} clients{logs}"
