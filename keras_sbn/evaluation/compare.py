"""Do contexts help on this data? BN against SBN, with the controls that keep the answer honest."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_sbn.evaluation.report import ComparisonReport
from keras_sbn.evaluation.study import Study
from keras_sbn.evaluation.training import keeping_random_state


def compare(
    model: keras.Model,
    x: Any,
    y: Any,
    contexts: Any,
    *,
    context_names: Sequence[str] | None = None,
    seeds: int = 3,
    folds: int = 5,
    reinitialize: bool = True,
    cv: Any = None,
    scoring: Any = None,
    labels_per_class: int | None = None,
    input_axis: int | None = None,
    **fit_args: Any,
) -> ComparisonReport:
    """Trains copies of a model with and without contexts, and scores them on held-out data.

    Where `cv` holds out whole contexts, the report says how the model will do on a new one. Each
    held-out context is adapted to on the first half of its rows, without labels, and scored on
    the second half. The methods, from the simplest, are:

    - `bn`: the model as it is;
    - `bn+zscore`: the same, with each context's inputs standardized by its own mean and deviation;
    - `bn+finetune`, with `labels_per_class`: the model with its last layer fine-tuned for each
      context, at a rate that is chosen on the training contexts;
    - `bn+adapt`: the model trained as it is, then wrapped in a `ContextModel` and adapted;
    - `sbn-unknown`: a `ContextModel` trained by context, before adapting;
    - `sbn+adapt`: the same, adapted.

    Otherwise rows are held out from contexts that training also sees, and the methods are:

    - `bn`: the model as it is;
    - `bn+prior`: its predictions times the context's class frequencies, or plus the context's
      mean error in a regression. This is the control for a context that leaks the target;
    - `sbn`: `convert(model, K)`, which has `prior_scaling=False`;
    - `sbn-affine`: the same with `per_context_affine=True`;
    - `sbn-unknown`: the `sbn` model given -1 for every context.

    Either way, each seed and split trains three models from the same initial weights, and a fourth
    to choose the rate of `bn+finetune`. Their statistics are measured after training. Python's and
    NumPy's random states are restored afterwards, but the backend's stays reseeded.

    Args:
        model: A compiled model with one output, which is left as it was. SBN replaces its
            `BatchNormalization` layers. If it has none, SBN normalizes the inputs along
            `input_axis` or, without that, replaces its `LayerNormalization` layers.
        x: An array or a pandas table, or a list or dict of them.
        y: The targets, as the model's loss takes them. They are classes if they are one-hot, or
            integers that the model has outputs for, and otherwise the values of a regression.
        contexts: Each row's context, as an id or a name.
        context_names: A name for each id.
        seeds: How many times to train each model: at least 2, or 1 with `cv`.
        folds: Without `cv`, each seed holds out another of this many parts of the rows,
            stratified by context and class.
        reinitialize: False starts from the model's present weights, to compare fine-tuning. They
            must not have been trained on these rows. Frozen weights are kept either way.
        cv: A scikit-learn splitter, which gets the contexts as `groups`, or a list of
            `(train, test)` row numbers. Every seed trains on all of its splits.
        scoring: A scikit-learn scorer or its name, which is applied to each context and reported
            in its own units. A regression needs one. The default is accuracy in percent.
        labels_per_class: Each held-out context gives only the first so many rows of each class in
            its first half, with their labels. None gives the whole half, without labels.
        input_axis: With held-out contexts, the axis of `x` that lists the channels, each of which
            `bn+zscore` standardizes. None takes the model's channel axis, where that is plain.
        **fit_args: For `fit`, such as `epochs`, but not `validation_data` or callbacks that write
            files. Each run gets copies of the `callbacks`, and a `Recalibrate` among them measures
            that run's training rows instead of its own data. By default a line is printed for
            each run; `verbose` 0 drops it, and 1 or 2 add Keras's.

    Returns:
        A report that prints as a table and ends with a recommendation.

    Example:
        ```python
        import keras
        import numpy as np
        from sklearn.model_selection import GroupKFold

        import keras_sbn

        rng = np.random.default_rng(0)
        site, y = np.arange(480) % 8, rng.integers(2, size=480)
        x = rng.normal(size=(480, 2)) + 3 * (y + site)[:, None]
        norm = keras.layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((2,)), norm, keras.layers.Dense(2, "softmax")])
        model.compile(keras.optimizers.Adam(0.2), "sparse_categorical_crossentropy")
        print(keras_sbn.compare(model, x, y, site, cv=GroupKFold(2), seeds=1, epochs=2))
        ```
    """
    with keeping_random_state():
        study = Study(
            model, x, y, contexts, context_names=context_names, seeds=seeds, folds=folds,
            reinitialize=reinitialize, cv=cv, scoring=scoring, labels_per_class=labels_per_class,
            input_axis=input_axis, **fit_args,
        )  # fmt: skip
        _warn(study.early_warnings)
        report = study.report([study.run(seed) for seed in range(seeds)])
    _warn(report.warnings[len(study.early_warnings) :])
    return report


def _warn(doubts: list[str]) -> None:
    for text in doubts:
        warnings.warn(text, stacklevel=3)
