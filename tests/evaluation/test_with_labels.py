"""`compare` where each held-out context gives a few labels."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import softmax

from keras_sbn import compare
from keras_sbn.evaluation import finetuning, recipes
from keras_sbn.evaluation.study import Study
from keras_sbn.evaluation.training import Run
from tests.evaluation.cases import means, network

pytestmark = pytest.mark.filterwarnings("ignore:The noise is estimated from only")
one_backend = pytest.mark.one_backend
SUBJECT = np.arange(640) % 8
OPTIONS = {"cv": [(SUBJECT < 6, SUBJECT >= 6)], "seeds": 1, "epochs": 2, "batch_size": 120}


def turned():
    """Each subject has its two classes on a line of its own, which no statistic reveals."""
    rng = np.random.default_rng(0)
    y, angle = rng.integers(2, size=640), np.array([1.6, 0, 0.4, -1.6, -0.4, 0, 1.7, -1.7])[SUBJECT]
    x = (2 * y - 1)[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return (x + rng.normal(0, 0.25, x.shape)).astype("float32"), y


def first_run(model, y, **options):
    study = Study(model, turned()[0], y, SUBJECT, labels_per_class=5, **OPTIONS | options)
    return Run(study.setup, study.plan.splits[0][0], seed=0)


@one_backend
def test_labels_mend_what_statistics_cannot_even_without_bn():
    model = network(norm=False)
    report = compare(model, *turned(), SUBJECT, labels_per_class=5, input_axis=-1, **OPTIONS)
    found = means(report)
    assert list(found)[:4] == ["bn", "bn+zscore", "bn+finetune", "bn+adapt"]
    assert max(found["bn"], found["bn+zscore"], found["sbn-unknown"]) < 60
    assert min(found["bn+finetune"], found["bn+adapt"], found["sbn+adapt"]) > 85
    study = Study(model, *turned(), SUBJECT, labels_per_class=5, input_axis=-1, **OPTIONS)
    code = recipes.fill(recipes.BY_CONTEXT_ADAPTED, study.setup)
    assert "input_axis=-1)" in code and "y=y_new)" in code


def test_fine_tuning_gives_what_its_printed_keras_code_gives():
    x, y = turned()
    inner = keras.Sequential([keras.Input((2,)), layers.Dense(3, "tanh"), layers.Dense(2)])
    model = keras.Sequential([keras.Input((2,)), layers.BatchNormalization(), inner])
    model.add(layers.Softmax())
    model.compile("sgd", "sparse_categorical_crossentropy")
    run = first_run(model, y, cv=[(SUBJECT < 7, SUBJECT == 7)], epochs=1, batch_size=640)
    train, test, adapt = run.split
    given = {"model": run.plain_copy(), "x_new": x[adapt], "y_new": y[adapt], "x_later": x[test]}
    given["model"].compile("sgd", model.loss)
    (found,) = finetuning.fine_tuned(run, given["model"], [0.03])
    recipe = recipes.fill(recipes.FINE_TUNED, run.setup, [0.01, 0.03, 0.1])
    exec("import keras\n" + recipe[recipe.index("def ") :], given)
    assert len(adapt) == 10 and not np.isin(adapt, train).any()
    np.testing.assert_allclose(softmax(found, axis=1), given["predictions"], atol=2e-3)


@one_backend
def test_the_rate_is_chosen_without_the_held_out_contexts():
    run = first_run(network(), turned()[1])
    data = run.data
    blind = dataclasses.replace(data, x=np.where(SUBJECT[:, None] < 6, data.x, np.nan))
    rate = finetuning.choose_rate(
        dataclasses.replace(run, setup=dataclasses.replace(run.setup, data=blind))
    )
    assert rate >= 3e-3  # The lowest rates leave the turned subjects as they were.


@one_backend
def test_a_model_that_does_not_end_in_a_dense_layer_is_not_fine_tuned():
    model = keras.Sequential([keras.Input((2,)), layers.BatchNormalization()])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    study = Study(model, *turned(), SUBJECT, labels_per_class=5, **OPTIONS)
    assert "bn+finetune" not in study.methods and "no row bn+finetune" in study.notes[0]
