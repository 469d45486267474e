"""The usual rival of adapting with labels: fine-tuning the last layer for each context."""

from collections.abc import Sequence
from dataclasses import replace

import keras
import numpy as np
from sklearn.utils.extmath import softmax

from keras_sbn.adaptation.extending import last_dense
from keras_sbn.evaluation.outcomes import known_mean
from keras_sbn.evaluation.splitter import hold_out_again
from keras_sbn.evaluation.training import Run
from keras_sbn.graph.inlining import inline
from keras_sbn.graph.steps import needed, replay

RATES = (1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
# Of Adam, each on all of a context's labelled rows.
STEPS = 50


def choose_rate(run: Run) -> float:
    """The rate that does best on some of the training contexts, for a model trained on the rest.

    The run's own model would not do: it has learnt those rows, so no rate would seem to help.
    """
    inner = replace(run, split=hold_out_again(run.data, run.split, run.setup.labels_per_class))
    inner.fit(model := inner.plain_copy(), inner.data.inputs)
    scores = [
        known_mean(run.setup.scorer.by_context(inner.split.test, predictions))
        for predictions in fine_tuned(inner, model, RATES)
    ]
    return RATES[int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))]


def fine_tuned(run: Run, model: keras.Model, rates: Sequence[float]) -> np.ndarray:
    """The test rows' log-scores after fine-tuning at each rate: `(rates, rows, classes)`."""
    data, split = run.data, run.split
    rows = np.concatenate([split.adapt, split.test])
    x, batch_size = data.inputs(rows), run.setup.fit_args.get("batch_size")
    shared = run.predict(model, x)
    features = _before_last_layer(model).predict(x, batch_size=batch_size, verbose=0)
    features = np.hstack([features, np.ones((len(rows), 1))])  # The last column is the bias's.
    is_given = np.arange(len(rows)) < len(split.adapt)
    scores = np.repeat(shared[None], len(rates), axis=0)
    for k in np.unique(data.contexts[rows]):
        own = data.contexts[rows] == k
        given = own & is_given
        for index, rate in enumerate(rates):
            change = descend(features[given], shared[given], data.labels[rows[given]], rate)
            scores[index, own] += features[own] @ change
    return scores[:, ~is_given]


def descend(features: np.ndarray, logits: np.ndarray, y: np.ndarray, rate: float) -> np.ndarray:
    """What Keras's Adam adds to the kernel that gave `logits`, under the cross-entropy.

    It is in NumPy because Keras would compile again for every context's number of rows.
    """
    change, first, second = np.zeros((3, features.shape[1], logits.shape[1]))
    for step in range(1, STEPS + 1):
        errors = softmax(logits + features @ change)
        errors[np.arange(len(y)), y] -= 1
        gradient = features.T @ errors / len(y)
        first += 0.1 * (gradient - first)
        second += 0.001 * (gradient**2 - second)
        size = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        change -= size * first / (np.sqrt(second) + 1e-7)
    return change


def _before_last_layer(model: keras.Model) -> keras.Model:
    graph, dense = inline(model), last_dense(model)
    features = next(step.inputs[0] for step in graph.steps if step.operation is dense)
    steps = needed(graph.steps, features)[0]
    return keras.Model(graph.inputs, replay(steps, graph.inputs, graph.inputs, features))
