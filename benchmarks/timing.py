"""Interleaved timing."""

import statistics
import time

from benchmarks.steps import Step

_WARM_UP = 3
_FEWEST_ROUNDS = 9


def medians(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    """Each step's median time in ms. They take turns, so that drift reaches all alike."""
    for step in list(steps.values()) * _WARM_UP:
        step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    names, rounds, end = list(steps), 0, time.perf_counter() + seconds
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < end:
        for name in names[:: 1 if rounds % 2 else -1]:
            start = time.perf_counter()
            steps[name]()
            times[name].append(1000 * (time.perf_counter() - start))
        rounds += 1
    return {name: statistics.median(values) for name, values in times.items()}
