"""The methods that `compare` tries: how each is trained, how it predicts, and how to use it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sbn.adaptation.extending import NoHeadError, last_dense
from keras_sbn.adaptation.model import ContextModel
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.evaluation import candidates, finetuning, recipes
from keras_sbn.evaluation.training import Run, Setup
from keras_sbn.optimizers.copying import compile_like
from keras_sbn.surgery.convert import convert


class Method(NamedTuple):
    """One row of a report. Methods with the same `train` share the model that it returns."""

    name: str
    train: Callable[[Run], keras.Model]
    predict: Callable[[Run, keras.Model], np.ndarray]
    # What to do if it is chosen, in words and in code.
    advice: str = ""
    recipe: str = ""
    # Why it does not exist for a model, or "" if it does.
    obstacle: Callable[[Setup], str] = lambda setup: ""
    needs_labels: bool = False


def _train_plain(run: Run) -> keras.Model:
    model = run.plain_copy()
    run.fit(model, run.data.inputs)
    return model


def _predict_plain(run: Run, model: keras.Model) -> np.ndarray:
    return run.predict(model, run.data.inputs(run.split.test))


def _predict_with_prior(run: Run, model: keras.Model) -> np.ndarray:
    """Corrects by each context's class frequencies, or by its mean error in a regression."""
    data, rows = run.data, run.split.train
    if data.is_classification:
        shifts = log_prior_ratios(data.counts(rows))
    else:
        shifts = np.zeros((len(data.names), *data.targets.shape[1:]))
        errors = data.targets[rows] - run.predict(model, data.inputs(rows))
        np.add.at(shifts, data.contexts[rows], errors)
        shifts = (shifts.T / (data.counts(rows).sum(axis=1) + 1)).T
    return _predict_plain(run, model) + shifts[data.contexts[run.split.test]]


def log_prior_ratios(counts: np.ndarray) -> np.ndarray:
    """`log(p(class | context) / p(class))`. Each context gets one more row, of the overall mix."""
    overall = (counts.sum(axis=0) + 1e-9) / counts.sum()
    return np.log((counts + overall) / (counts.sum(axis=1, keepdims=True) + 1) / overall)


def _train_sbn(run: Run, **layer_args: Any) -> keras.Model:
    data = run.data
    sizes = data.counts(run.split.train).sum(axis=1).clip(min=1)
    model = convert(
        run.plain_copy(), len(sizes), priors=sizes, **run.setup.conversion, **layer_args
    )
    feed = find_contexts(model).feed
    moved = run.fit(model, lambda rows: feed(data.inputs(rows), data.contexts[rows]))
    if not moved and not candidates.diverged(model):
        raise ValueError(
            "Training moved no BN statistics of `model`, so SBN would equal BN. Its BN layers are "
            "probably inside a model that is called with `training=False`."
        )
    return model


def _predict_with_ids(run: Run, model: keras.Model, known: bool = True) -> np.ndarray:
    ids = run.data.contexts[run.split.test]
    ids = ids if known else np.full_like(ids, -1)
    return run.predict(model, find_contexts(model).feed(run.data.inputs(run.split.test), ids))


def _train_zscore(run: Run) -> keras.Model:
    model, zscore = run.plain_copy(), run.setup.zscore
    run.fit(model, partial(zscore.apply, run.data, run.split))
    return model


def _predict_zscore(run: Run, model: keras.Model) -> np.ndarray:
    return run.predict(model, run.setup.zscore.apply(run.data, run.split, run.split.test))


def _predict_fine_tuned(run: Run, model: keras.Model) -> np.ndarray:
    run.rates.append(finetuning.choose_rate(run))
    return finetuning.fine_tuned(run, model, run.rates[-1:])[0]


def _context_model(run: Run, network: keras.Model) -> keras.Model:
    names = np.unique(run.data.contexts[run.split.train])
    return ContextModel(network, contexts=names, **run.setup.conversion)


def _train_by_context(run: Run) -> keras.Model:
    model = _context_model(run, run.plain_copy())
    run.fit_by_context(model)
    return model


def _predict_unknown(run: Run, model: keras.Model) -> np.ndarray:
    return run.predict(model, run.data.inputs(run.split.test), context=None)


def _predict_adapted(run: Run, model: keras.Model) -> np.ndarray:
    data, split = run.data, run.split
    labels = data.labels[split.adapt] if run.setup.labels_per_class else None
    model.adapt(data.inputs(split.adapt), data.contexts[split.adapt], labels)
    return run.predict(model, data.inputs(split.test), context=data.contexts[split.test])


def _predict_bn_adapted(run: Run, trained: keras.Model) -> np.ndarray:
    model, data, rows = _context_model(run, trained), run.data, run.split.train
    compile_like(run.setup.model, model)
    model.set_reference(data.inputs(rows), data.y[rows], data.contexts[rows])
    return _predict_adapted(run, model)


def _refused(setup: Setup) -> str:
    return setup.refusal and "a ContextModel refuses these targets"


def _without_bn(setup: Setup) -> str:
    if "replace" not in setup.conversion:
        return _refused(setup)
    return "the model has no BatchNormalization with statistics to adapt, and no `input_axis`"


def _without_channels(setup: Setup) -> str:
    if not any(keras.tree.flatten(setup.zscore.wanted)):
        return "the model's inputs are ids, text or padded sequences"
    return "" if setup.zscore.axis else "`input_axis` must say which axis lists the channels"


def _without_last_layer(setup: Setup) -> str:
    try:
        last_dense(setup.model)
    except NoHeadError as error:
        return f"the model's last layer cannot be tuned alone: {error}"
    return ""


# For rows of the contexts that the models were trained on.
KNOWN_CONTEXTS = (
    Method("bn", _train_plain, _predict_plain, "Keep BN"),
    Method(
        "bn+prior", _train_plain, _predict_with_prior,
        "Keep BN, and correct its predictions by the context's label frequencies or mean error",
    ),
    Method("sbn", _train_sbn, _predict_with_ids, "Use SBN", recipes.SBN),
    Method(
        "sbn-affine", partial(_train_sbn, per_context_affine=True), _predict_with_ids,
        "Use SBN with per_context_affine", recipes.SBN_AFFINE,
    ),
    Method("sbn-unknown", _train_sbn, partial(_predict_with_ids, known=False)),
)  # fmt: skip

# For contexts that they never saw, from the simplest method to the most involved.
NEW_CONTEXTS = (
    Method("bn", _train_plain, _predict_plain, "Keep your model as it is", recipes.PLAIN),
    Method(
        "bn+zscore", _train_zscore, _predict_zscore,
        "Keep your model, and standardize each context's inputs", recipes.ZSCORE,
        _without_channels,
    ),
    Method(
        "bn+finetune", _train_plain, _predict_fine_tuned,
        "Keep your model, and fine-tune its last layer for each new context", recipes.FINE_TUNED,
        _without_last_layer, needs_labels=True,
    ),
    Method(
        "bn+adapt", _train_plain, _predict_bn_adapted,
        "Train your model as it is, then adapt it to each new context", recipes.ADAPTED,
        _without_bn,
    ),
    Method(
        "sbn-unknown", _train_by_context, _predict_unknown,
        "Train a ContextModel, and use it without adapting", recipes.BY_CONTEXT, _refused,
    ),
    Method(
        "sbn+adapt", _train_by_context, _predict_adapted,
        "Train a ContextModel, then adapt it to each new context", recipes.BY_CONTEXT_ADAPTED,
        _refused,
    ),
)  # fmt: skip
