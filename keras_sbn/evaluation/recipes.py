"""The lines of code that a report prints for the method that it recommends."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from keras_sbn.adaptation.extending import last_dense
from keras_sbn.evaluation.finetuning import STEPS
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
_NEW = "# A new context gives {given}, and x_later holds the rows to predict.\n"
_ADAPT = """\
adaptive.adapt(x_new, context="{new}"{labels})
predictions = adaptive.predict(x_later, context="{new}")"""
_STANDARDIZE = """\
def moments(like):
    like = np.asarray(like, float)
    channels = {axis} % like.ndim if like.ndim > 2 else 1
    over = dict(axis=tuple(a for a in range(like.ndim) if a != channels), keepdims=True)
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
_FINE_TUNE = """\
def freeze_all_but_the_last(model):
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            freeze_all_but_the_last(layer)
        else:
            layer.trainable = layer.name == {last!r}

freeze_all_but_the_last(model)  # Start from the trained weights again for each new context.
model.compile(keras.optimizers.Adam({rate}), model.loss)
model.fit(x_new, y_new, batch_size=len(y_new), epochs={steps}, verbose=0)
"""

PLAIN = _NEW + _FIT + "predictions = model.predict(x_later)"
ZSCORE = _STANDARDIZE + PLAIN
FINE_TUNED = _NEW + _FIT + _FINE_TUNE + "predictions = model.predict(x_later)"
ADAPTED = _NEW + _FIT + _WRAP + _REFER + _ADAPT
BY_CONTEXT = _NEW + _WRAP + _TRAIN + "predictions = adaptive.predict(x_later, context=None)"
BY_CONTEXT_ADAPTED = _NEW + _WRAP + _TRAIN + _ADAPT
SBN = """\
names, ids = np.unique(contexts, return_inverse=True)
# It takes the ids as its last input. Train it with the Recalibrate callback.
sbn = keras_sbn.convert(model, len(names){conversion})"""
SBN_AFFINE = SBN.replace("{conversion}", "{conversion}, per_context_affine=True")


def fill(recipe: str, setup: Setup, rates: Sequence[float] = ()) -> str:
    """A recipe above, for this user's model and arguments. `rates` are those of fine-tuning."""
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
        conversion="".join(f", {k}={_source(v)}" for k, v in setup.conversion.items()),
        given="the rows x_new" + " with their labels y_new" * bool(setup.labels_per_class),
        labels=", y=y_new" * bool(setup.labels_per_class),
        last=last_dense(setup.model).name if recipe == FINE_TUNED else "",
        rate=sorted(rates)[len(rates) // 2] if rates else None,
        steps=STEPS,
        new=new,
        axis=setup.zscore.axis,
        by_context=_expression(wanted, "by_context(x@)", "x@"),
        standardized=_expression(wanted, "standardize(x_later@, x_new@, x@)", "x_later@"),
    )


def _source(value: int | type) -> str:
    return f"keras.layers.{value.__name__}" if isinstance(value, type) else str(value)


def _expression(wanted: Any, changed: str, unchanged: str, path: str = "") -> str:
    """Source for a structure like `wanted`. In the two patterns, `@` stands for an array's path."""
    if isinstance(wanted, bool):
        return (changed if wanted else unchanged).replace("@", path)
    keys = wanted if isinstance(wanted, dict) else range(len(wanted))
    parts = {key: _expression(wanted[key], changed, unchanged, f"{path}[{key!r}]") for key in keys}
    if isinstance(wanted, dict):
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
    return f"[{', '.join(parts.values())}]"
