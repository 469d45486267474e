"""The lines of code that a report prints for the method that it recommends."""

from numbers import Real
from typing import Any

import numpy as np

from keras_sbn.evaluation.training import Setup

_PREAMBLE = """\
# model, x, y and contexts are what compare was given.{others}
import keras
import keras_sbn
import numpy as np

"""
_FIT = "model.fit(x, y{options}){measure}\n"
_WRAP = "adaptive = keras_sbn.ContextModel(model, contexts=np.unique(contexts){conversion})\n"
_TRAIN = """\
adaptive.compile(model.optimizer, model.loss)  # an optimizer that has not been used yet
adaptive.fit(x, y, context=contexts{options})
"""
_REFER = "adaptive.compile(loss=model.loss)\nadaptive.set_reference(x, y, contexts)\n"
_NEW = "# x_new holds the first rows of a new context, and x_later the rows to predict.\n"
_ADAPT = """\
adaptive.adapt(x_new, context="{new}")
predictions = adaptive.predict(x_later, context="{new}")"""
_STANDARDIZE = """\
def moments(like):
    like = np.asarray(like, float)
    axes = (0, *(a for a in range(1, like.ndim) if a != {axis} % like.ndim))
    over = dict(axis=axes, keepdims=True)
    return like.mean(**over), np.where(np.ptp(like, **over), like.std(**over), 1)

def standardize(rows, like, usual):
    (mean, deviation), (usual_mean, usual_deviation) = moments(like), moments(usual)
    return (np.asarray(rows, float) - mean) / deviation * usual_deviation + usual_mean

def by_context(rows):
    result = np.array(rows, float)
    for name in np.unique(contexts):
        own = np.ravel(contexts) == name
        result[own] = standardize(result[own], result[own], rows)
    return result

# x_new must be as varied as the rows that compare adapted on: one class skews its mean.
x, x_later = {by_context}, {standardized}
"""

PLAIN = _NEW + _FIT + "predictions = model.predict(x_later)"
ZSCORE = _STANDARDIZE + PLAIN
ADAPTED = _NEW + _FIT + _WRAP + _REFER + _ADAPT
BY_CONTEXT = _NEW + _WRAP + _TRAIN + "predictions = adaptive.predict(x_later, context=None)"
BY_CONTEXT_ADAPTED = _NEW + _WRAP + _TRAIN + _ADAPT
SBN = """\
names, ids = np.unique(contexts, return_inverse=True)
# It takes the ids as its last input. Train it with the Recalibrate callback.
sbn = keras_sbn.convert(model, len(names){conversion})"""
SBN_AFFINE = SBN.replace("{conversion}", "{conversion}, per_context_affine=True")


def fill(recipe: str, setup: Setup) -> str:
    """One of the recipes above, for this user's model, inputs and arguments."""
    given = {k: v for k, v in setup.fit_args.items() if k != "verbose"}
    numbers = {k: np.asarray(v).item() for k, v in given.items() if isinstance(v, Real)}
    others = ", ".join(name for name in given if name not in numbers)
    measure = "\nkeras_sbn.recalibrate(model, x)  # unless BN is called with training=False"
    wanted, new = setup.zscore.wanted, "new"
    while new in setup.data.names:
        new += "_"
    return recipe and (_PREAMBLE + recipe).format(
        others=others and f" Also give fit your {others}.",
        options="".join(f", {name}={value}" for name, value in numbers.items()),
        measure=measure if setup.trains_bn else "",
        conversion="" if setup.has_bn else f", replace=keras.layers.{setup.norm.__name__}",
        new=new,
        axis=setup.zscore.axis,
        by_context=_expression(wanted, "by_context(x@)", "x@"),
        standardized=_expression(wanted, "standardize(x_later@, x_new@, x@)", "x_later@"),
    )


def _expression(wanted: Any, changed: str, unchanged: str, path: str = "") -> str:
    """Source for a structure like `wanted`. In the two patterns, `@` stands for an array's path."""
    if isinstance(wanted, bool):
        return (changed if wanted else unchanged).replace("@", path)
    keys = wanted if isinstance(wanted, dict) else range(len(wanted))
    parts = {key: _expression(wanted[key], changed, unchanged, f"{path}[{key!r}]") for key in keys}
    if isinstance(wanted, dict):
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
    return f"[{', '.join(parts.values())}]"
