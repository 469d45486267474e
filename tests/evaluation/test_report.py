"""The arithmetic and the wording of a report, on outcomes made by hand."""

import json

import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score

from keras_sbn.evaluation.candidates import log_prior_ratios
from keras_sbn.evaluation.cautions import label_share
from keras_sbn.evaluation.outcomes import METHODS, Outcomes
from keras_sbn.evaluation.report import make_report
from keras_sbn.evaluation.task import read_task

pytestmark = pytest.mark.one_backend


def report_of(accuracies, contexts=2, rows=1000):
    """Two seeds hold out half of the rows each, and each method gets its first rows right."""
    place = np.arange(rows * contexts * 2) // (2 * contexts) / rows
    own = np.arange(len(place)) // contexts % 2 == np.arange(2)[:, None]
    right = {}
    for method, accuracy in zip(METHODS, accuracies, strict=True):
        right[method] = np.where(own, 100.0 * (place < accuracy / 100), np.nan)
    names = tuple(f"context_{k}" for k in range(contexts))
    return make_report(Outcomes(right, np.arange(len(place)) % contexts, names), ["Mind this."])


@pytest.mark.parametrize(
    ("accuracies", "choice", "words"),
    [
        ((80, 80, 80.05, 79, 70), "bn", "Keep BN: no gain"),
        ((80, 80, 85, 85, 80), "sbn", "gains 5.0 points"),
        ((80, 80, 85, 85, 70), "sbn", "10.0 points (noise 1.0) below BN"),
        ((80, 80, 85, 88, 80), "sbn-affine", "per_context_affine=True"),
        ((80, 80, 70, 85, 70), "sbn-affine", "gains 5.0 points"),
        ((30, 60, 40, 50, 20), "bn+prior", "gains 30.0 points"),
        ((30, 60, 40, 70, 20), "sbn-affine", "gains 40.0 points"),
        ((80, 80.05, 80.1, 80.15, 70), "bn", "above bn"),
        ((80, 60, 70, 70, 70), "bn", "10.0 points (noise 1.0) below"),
    ],
)
def test_the_recommendation(accuracies, choice, words):
    report = report_of(accuracies)
    assert report.choice == choice and words in report.recommendation


def test_columns_and_noise():
    nan = np.nan
    bn = np.array([[100, 0, 0, nan, nan, nan], [nan, nan, nan, 100, 100, 0]])
    sbn = np.array([[100, 100, 0, nan, nan, nan], [nan, nan, nan, 100, 100, 100]])
    right = {**dict.fromkeys(METHODS, bn), "sbn": sbn}
    row = make_report(Outcomes(right, np.array([0, 0, 1, 0, 0, 1]), ("a", "b")), []).rows[2]
    assert json.loads(json.dumps(row))["contexts"] == {"a": 100, "b": 50}
    assert (row["mean"], row["worst"], row["gain"]) == (75, 50, 37.5)
    assert row["spread"] == pytest.approx(np.std([50, 100], ddof=1))
    # One row of four differs in a, and one of two in b; the seeds' gains, 25 and 50, vary less.
    assert row["noise"] == pytest.approx(2 * np.hypot(100 / 4, 100 / 2) / 2)


def test_many_contexts_wrap_and_plot():
    report = report_of((80, 81, 82, 83, 84), contexts=20, rows=100)
    text = str(report)
    assert max(map(len, text.splitlines())) <= 100 and "Warning: Mind this." in text
    assert all(f"context_{k}" in text for k in range(20))
    assert text.endswith(report.recommendation.split()[-1])
    pyplot = pytest.importorskip("matplotlib.pyplot")
    (axes,) = report.plot().axes
    drawn = {line.get_label(): line.get_xdata() for line in axes.lines}
    np.testing.assert_allclose(drawn["sbn-affine"], [3] * 20)
    pyplot.close("all")


def test_splits_are_stratified_and_disjoint():
    labels, contexts = np.arange(120) % 2, np.repeat([0, 1], [100, 20])
    task = read_task(np.zeros((120, 1)), labels, contexts, None, 2)
    splits = [task.split(seed, 5) for seed in range(6)]
    for rows, held_out in splits:
        assert sorted([*rows, *held_out]) == list(range(120))
        assert task.counts(held_out).tolist() == [[10, 10], [2, 2]]
    assert len({row for _, held_out in splits[:5] for row in held_out}) == 120
    assert set(splits[5][1]) != set(splits[0][1])


def test_the_label_share_and_the_prior_ratios():
    counts = np.array([[9000.0, 1000], [3000, 7000]])
    expected = mutual_info_score(None, None, contingency=counts) / entropy(counts.sum(0))
    assert label_share(counts) == pytest.approx(expected, abs=1e-4)
    ratios = np.exp(log_prior_ratios(counts))
    np.testing.assert_allclose(ratios, np.array([[0.9, 0.1], [0.3, 0.7]]) / [0.6, 0.4], rtol=1e-3)
    by_chance = np.random.default_rng(0).poisson(1, (20, 100))
    assert label_share(by_chance) < 0.03
