"""Which method to use, and why."""

import numpy as np

from keras_sbn.evaluation.outcomes import Outcomes
from keras_sbn.evaluation.titles import printable


def choose(outcomes: Outcomes) -> str:
    """Of the methods that clearly beat their controls, the simplest within the noise of the best.

    An erratic method is within the noise of every other, so that alone must not recommend it.
    """
    winners = [
        method
        for method in _contenders(outcomes)
        if outcomes.is_complete(method)
        and all(outcomes.gain(method, base).is_clear for base in _controls(outcomes, method))
    ]
    if not winners:
        return "bn"
    best = max(winners, key=lambda method: outcomes.gain(method, "bn").points)
    return next(method for method in winners if not outcomes.gain(best, method).is_clear)


def explain(outcomes: Outcomes, choice: str, advice: str) -> str:
    """`advice`, which says what to do, followed by the figures behind it."""
    gain, say = outcomes.gain, outcomes.describe
    others = [m for m in _contenders(outcomes) if np.isfinite(gain(m, "bn").points)]
    if not others or np.isnan(gain(others[0], "bn").noise):
        return f"{advice}: too few contexts have a score to tell a gain from the noise."
    best = max(others, key=lambda method: gain(method, "bn").points)
    if choice == "bn":
        base = _controls(outcomes, best)[-1] if gain(best, "bn").is_clear else "bn"
        side = "above" if gain(best, base).points > 0 else "below"
        return (
            f"{advice}: no gain exceeds the noise. The best of the others, {best}, is "
            f"{say(gain(best, base))} {side} {base}. {_harm(outcomes, best)}"
        )
    text = f"{advice} ({choice}): it gains {say(gain(choice, 'bn'))} over bn. "
    text += _harm(outcomes, choice)
    if best != choice:
        text += f" {best} is {say(gain(best, choice))} higher, which is no clear reason to use it."
    if len(_controls(outcomes, choice)) > 1 and (lost := gain("bn", "sbn-unknown")).is_clear:
        text += f" Give the context at inference too: without it SBN is {say(lost)} below bn."
    return text


def _contenders(outcomes: Outcomes) -> list[str]:
    """On known contexts, `sbn-unknown` only shows what it costs to withhold them."""
    left_out = ["bn", "sbn-unknown"] if "bn+prior" in outcomes.scores else ["bn"]
    return [method for method in outcomes.scores if method not in left_out]


def _controls(outcomes: Outcomes, method: str) -> list[str]:
    """On known contexts, SBN must also beat what knowing the context is worth without it."""
    is_rival = "bn+prior" in outcomes.scores and method != "bn+prior"
    return ["bn", "bn+prior"] if is_rival else ["bn"]


def _harm(outcomes: Outcomes, method: str) -> str:
    differences = outcomes.differences(method, "bn")
    harmed, scored = outcomes.harmed(method)
    if not harmed:
        return f"It harms none of the {scored} contexts."
    name, loss = outcomes.names[np.nanargmin(differences)], np.nanmin(differences)
    return (
        f"It harms {harmed} of the {scored} contexts; context {printable(name)} loses the most, "
        f"{outcomes.amount(loss)}."
    )
