"""The methods that `compare` tries: how each is trained, how it predicts, and how to use it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sbn.adaptation.model import ContextModel
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.evaluation import candidates, recipes
from keras_sbn.evaluation.training import Run, Setup
from keras_sbn.runtime.host import to_host


class Method(NamedTuple):
    """One row of a report. Methods with the same `train` share the model that it returns."""

    name: str
    train: Callable[[Run], keras.Model]
    predict: Callable[[Run, keras.Model], np.ndarray]
    # What to do if it is chosen, in words and in code.
    advice: str = ""
    code: Callable[[Setup], str] = lambda setup: ""
    # Why it does not exist for a model, or "" if it does.
    obstacle: Callable[[Setup], str] = lambda setup: ""


def _train_plain(run: Run) -> keras.Model:
    model = run.plain_copy()
    run.fit(model, run.task.inputs, run.setup.has_bn)
    return model


def _predict_plain(run: Run, model: keras.Model) -> np.ndarray:
    return run.predict(model, run.task.inputs(run.split.test))


def _predict_with_prior(run: Run, model: keras.Model) -> np.ndarray:
    """Corrects by each context's class frequencies, or by its mean error in a regression."""
    task, rows = run.task, run.split.train
    if task.is_classification:
        shifts = log_prior_ratios(task.counts(rows))
    else:
        shifts = np.zeros((len(task.names), *task.targets.shape[1:]))
        errors = task.targets[rows] - run.predict(model, task.inputs(rows))
        np.add.at(shifts, task.contexts[rows], errors)
        shifts = (shifts.T / (task.counts(rows).sum(axis=1) + 1)).T
    return _predict_plain(run, model) + shifts[task.contexts[run.split.test]]


def log_prior_ratios(counts: np.ndarray) -> np.ndarray:
    """`log(p(class | context) / p(class))`. Each context gets one more row, of the overall mix."""
    overall = (counts.sum(axis=0) + 1e-9) / counts.sum()
    return np.log((counts + overall) / (counts.sum(axis=1, keepdims=True) + 1) / overall)


def _train_sbn(run: Run, **layer_args: Any) -> keras.Model:
    task, setup = run.task, run.setup
    sizes = task.counts(run.split.train).sum(axis=1)
    model = candidates.sbn_copy(
        run.plain_copy(), sizes, setup.reinitialize, replace=setup.norm, **layer_args
    )
    seen, feed = candidates.rows_seen(model), find_contexts(model).feed
    run.fit(model, lambda rows: feed(task.inputs(rows), task.contexts[rows]), True)
    if candidates.rows_seen(model) == seen and not _diverged(model):
        raise ValueError(
            "Training moved no BN statistics of `model`, so SBN would equal BN. Its BN layers are "
            "probably inside a model that is called with `training=False`."
        )
    return model


def _train_affine(run: Run) -> keras.Model:
    return _train_sbn(run, per_context_affine=True)


def _predict_with_ids(run: Run, model: keras.Model, known: bool = True) -> np.ndarray:
    ids = run.task.contexts[run.split.test]
    ids = ids if known else np.full_like(ids, -1)
    return run.predict(model, find_contexts(model).feed(run.task.inputs(run.split.test), ids))


def _predict_without_ids(run: Run, model: keras.Model) -> np.ndarray:
    return _predict_with_ids(run, model, known=False)


def _train_zscore(run: Run) -> keras.Model:
    model, zscore = run.plain_copy(), run.setup.zscore
    run.fit(model, lambda rows: zscore.training_rows(run.task, run.split, rows), run.setup.has_bn)
    return model


def _predict_zscore(run: Run, model: keras.Model) -> np.ndarray:
    return run.predict(model, run.setup.zscore.test_rows(run.task, run.split))


def _context_model(run: Run, network: keras.Model) -> keras.Model:
    names = np.unique(run.task.contexts[run.split.train])
    return ContextModel(network, contexts=names, replace=run.setup.norm)


def _train_by_context(run: Run) -> keras.Model:
    model = _context_model(run, run.plain_copy())
    run.fit_by_context(model)
    return model


def _predict_unknown(run: Run, model: keras.Model) -> np.ndarray:
    return run.predict(model, run.task.inputs(run.split.test), context=None)


def _predict_adapted(run: Run, model: keras.Model) -> np.ndarray:
    task, split = run.task, run.split
    if _diverged(model):
        return np.nan * _predict_unknown(run, model)
    model.adapt(task.inputs(split.adapt), task.contexts[split.adapt])
    return run.predict(model, task.inputs(split.test), context=task.contexts[split.test])


def _predict_bn_adapted(run: Run, trained: keras.Model) -> np.ndarray:
    if _diverged(trained):
        return np.nan * _predict_plain(run, trained)
    model, task, rows = _context_model(run, trained), run.task, run.split.train
    candidates.compile_like(run.setup.model, model)
    model.set_reference(task.inputs(rows), task.y[rows], task.contexts[rows])
    return _predict_adapted(run, model)


def _diverged(model: keras.Model) -> bool:
    """Whether training left NaN or inf in a weight. There is nothing to measure then."""
    floats = (w for w in model.weights if keras.backend.is_float_dtype(w.dtype))
    return not all(np.isfinite(to_host(weight)).all() for weight in floats)


def _without_bn(setup: Setup) -> str:
    return "" if setup.has_bn else "the model has no BatchNormalization with statistics to adapt"


def _without_measurements(setup: Setup) -> str:
    measured = any(keras.tree.flatten(setup.zscore.wanted))
    return "" if measured else "the model's inputs are ids, text or padded sequences"


# For rows of the contexts that the models were trained on.
KNOWN_CONTEXTS = (
    Method("bn", _train_plain, _predict_plain),
    Method("bn+prior", _train_plain, _predict_with_prior),
    Method("sbn", _train_sbn, _predict_with_ids),
    Method("sbn-affine", _train_affine, _predict_with_ids),
    Method("sbn-unknown", _train_sbn, _predict_without_ids),
)

# For contexts that they never saw, from the simplest method to the most involved.
NEW_CONTEXTS = (
    Method("bn", _train_plain, _predict_plain, "Keep your model as it is", recipes.plain),
    Method(
        "bn+zscore", _train_zscore, _predict_zscore,
        "Keep your model, and standardize each context's inputs", recipes.zscore,
        _without_measurements,
    ),
    Method(
        "bn+adapt", _train_plain, _predict_bn_adapted,
        "Train your model as it is, then adapt it to each new context", recipes.adapted,
        _without_bn,
    ),
    Method(
        "sbn-unknown", _train_by_context, _predict_unknown,
        "Train a ContextModel, and use it without adapting", recipes.by_context,
    ),
    Method(
        "sbn+adapt", _train_by_context, _predict_adapted,
        "Train a ContextModel, then adapt it to each new context", recipes.by_context_adapted,
    ),
)  # fmt: skip
