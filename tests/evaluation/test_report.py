"""The arithmetic and the wording of a report, on outcomes made by hand."""

import functools
import json

import numpy as np
import pytest
from scipy.stats import entropy, sem
from sklearn.metrics import mutual_info_score

from keras_sbn.evaluation import advice
from keras_sbn.evaluation.cautions import label_share
from keras_sbn.evaluation.methods import KNOWN_CONTEXTS, NEW_CONTEXTS, log_prior_ratios
from keras_sbn.evaluation.outcomes import ACCURACY, Outcomes
from keras_sbn.evaluation.report import ComparisonReport, summarize
from keras_sbn.evaluation.scorer import Scorer, Trial
from keras_sbn.evaluation.study_data import read_data

pytestmark = pytest.mark.one_backend
METHODS = [method.name for method in KNOWN_CONTEXTS]


def report_of_hits(right, contexts, names):
    """`right[method]` is `(seeds, rows)`: 100 or 0 where that seed held the row out, else NaN."""
    zeros = np.zeros(len(contexts), int)
    scorer = Scorer(read_data(zeros, zeros, contexts, names, 2))
    trials = []
    for seed, hits in enumerate(right["bn"]):
        rows = np.flatnonzero(~np.isnan(hits))
        found = {m: np.eye(2)[(right[m][seed, rows] == 0).astype(int)] for m in right}
        trials.append(Trial(rows, found))
    scores = {
        m: np.array([scorer.by_context(t.rows, t.predictions[m]) for t in trials]) for m in right
    }
    outcomes = Outcomes(scores, names, ACCURACY, functools.partial(scorer.row_variances, trials))
    choice = advice.choose(outcomes)
    text = advice.explain(outcomes, choice, KNOWN_CONTEXTS[METHODS.index(choice)].advice)
    return ComparisonReport(summarize(outcomes), choice, text, ["Mind this."])


def report_of(accuracies, contexts=2, rows=1000):
    """Two seeds hold out half of the rows each, and each method gets its first rows right."""
    place = np.arange(rows * contexts * 2) // (2 * contexts) / rows
    own = np.arange(len(place)) // contexts % 2 == np.arange(2)[:, None]
    right = {}
    for method, accuracy in zip(METHODS, accuracies, strict=True):
        right[method] = np.where(own, 100.0 * (place < accuracy / 100), np.nan)
    names = tuple(f"context_{k}" for k in range(contexts))
    return report_of_hits(right, np.arange(len(place)) % contexts, names)


def report_of_gains(gains, prefix="s"):
    """One seed on held-out contexts, where BN scores 40, 41 and so on."""
    gains = np.broadcast_arrays(0, *gains)
    base = 40.0 + np.arange(len(gains[0]))
    methods = [method.name for method in NEW_CONTEXTS if not method.needs_labels]
    scores = {m: (base + gain)[None] for m, gain in zip(methods, gains, strict=True)}
    outcomes = Outcomes(scores, tuple(f"{prefix}{k}" for k in range(len(base))), ACCURACY)
    choice = advice.choose(outcomes)
    text = advice.explain(outcomes, choice, "Do it")
    return ComparisonReport(summarize(outcomes), choice, text, [], code="do_it()")


@pytest.mark.parametrize(
    ("accuracies", "choice", "words"),
    [
        ((80, 80, 80.05, 79, 70), "bn", "Keep BN: no gain"),
        ((80, 80, 85, 85, 80), "sbn", "gains 5.0 points"),
        ((80, 80, 85, 85, 70), "sbn", "10.0 points (noise 1.0) below bn"),
        ((80, 80, 85, 88, 80), "sbn-affine", "with per_context_affine"),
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
    row = report_of_hits(right, np.array([0, 0, 1, 0, 0, 1]), ("a", "b")).rows[2]
    assert json.loads(json.dumps(row))["contexts"] == {"a": 100, "b": 50}
    assert (row["mean"], row["worst"], row["gain"]) == (75, 50, 37.5)
    assert row["spread"] == pytest.approx(np.std([50, 100], ddof=1))
    # One row of four differs in a, and one of two in b; the seeds' gains, 25 and 50, vary less.
    assert row["noise"] == pytest.approx(2 * np.hypot(100 / 4, 100 / 2) / 2)


def test_many_contexts_wrap_and_plot():
    report = report_of((80, 81, 82, 83, 84), contexts=20, rows=100)
    text = str(report)
    assert max(map(len, text.splitlines())) <= 100 and "Warning: Mind this." in text
    assert "hardest for bn of the 20" in text and text.count(ACCURACY) == 2
    assert text.endswith(report.recommendation.split()[-1])
    pyplot = pytest.importorskip("matplotlib.pyplot")
    bars = report.plot().axes[2].containers[0]
    np.testing.assert_allclose([bar.get_height() for bar in bars], [3] * 20)
    pyplot.close("all")


WOBBLE = np.tile([1.0, -1.0], 8)


@pytest.mark.parametrize(
    ("gains", "choice", "words"),
    [
        ((WOBBLE, WOBBLE + 0.2, -3, -1), "bn", "bn+adapt, is 0.2 points (noise 0.5) above"),
        ((5, 5, 1, 5.2 + WOBBLE), "bn+zscore", "sbn+adapt is 0.2 points (noise 0.5) higher"),
        ((2, 5, 1, 5.2 + WOBBLE), "bn+adapt", "harms none of the 16"),
        ((0, 0, 5, 5.2 + WOBBLE), "sbn-unknown", "gains 5.0 points"),
        ((2, 3, 1, 5 + WOBBLE), "sbn+adapt", "gains 5.0 points (noise 0.5)"),
        # An erratic method is within the noise of the best, yet no better than BN.
        ((-1 + 30 * WOBBLE, 0, 0, 5), "sbn+adapt", "gains 5.0 points"),
        # BN is within the noise of an erratic best, yet another method clearly beats it.
        ((0, 3, 0, 5 + 30 * WOBBLE), "bn+adapt", "gains 3.0 points"),
        # A method that failed in some contexts is not judged by the others.
        ((np.where(WOBBLE > 0, 9, np.nan), 0, 0, 5), "sbn+adapt", "gains 5.0 points"),
        (([9], [9], [9], [9]), "bn", "too few contexts"),
    ],
)
def test_the_recommendation_for_new_contexts(gains, choice, words):
    report = report_of_gains(gains)
    assert report.choice == choice and words in report.recommendation


def test_noise_over_contexts_and_the_harm_that_a_mean_hides():
    gains = np.random.default_rng(0).uniform(2, 9, 40)
    gains[[7, 20]] = -12, -1
    report = report_of_gains((0, 0, 0, gains))
    row = json.loads(json.dumps(report.rows[-1]))
    assert (row["gain"], row["noise"]) == pytest.approx((gains.mean(), 2 * sem(gains)))
    assert (row["worst"], row["worst_context"], row["harmed"]) == (35, "s7", 0.05)
    assert "harms 2 of the 40 contexts; context s7 loses the most, 12.0" in report.recommendation
    lines = str(report).splitlines()
    assert len(lines) < 25 and max(map(len, lines)) <= 100 and lines[-1] == "do_it()"
    pyplot = pytest.importorskip("matplotlib.pyplot")
    bars = report.plot().axes[-1].containers[0]
    np.testing.assert_allclose([bar.get_height() for bar in bars], gains)
    pyplot.close("all")


def test_names_stay_on_one_line_and_send_nothing_to_the_terminal():
    text = str(report_of_gains((0, 0, 0, 3 * WOBBLE + 2), prefix="Ward\r\n\x1b[32m" + "_" * 30))
    assert text.replace("\n", "").isprintable() and "Ward\\r\\n\\" in text
    assert max(map(len, text.splitlines())) <= 100


def test_one_lucky_seed_is_no_gain_although_it_lifts_every_context():
    lifts = np.array([[6.0], [0], [0]])
    scores = {"bn": np.full((3, 16), 50.0), "bn+zscore": 50 + lifts + 0.1 * WOBBLE}
    outcomes = Outcomes(scores, tuple("abcdefghijklmnop"), ACCURACY)
    assert outcomes.gain("bn+zscore", "bn") == pytest.approx((2, 2 * sem(lifts.ravel())))
    assert advice.choose(outcomes) == "bn"


def test_the_label_share_and_the_prior_ratios():
    counts = np.array([[9000.0, 1000], [3000, 7000]])
    expected = mutual_info_score(None, None, contingency=counts) / entropy(counts.sum(0))
    assert label_share(counts) == pytest.approx(expected, abs=1e-4)
    ratios = np.exp(log_prior_ratios(counts))
    np.testing.assert_allclose(ratios, np.array([[0.9, 0.1], [0.3, 0.7]]) / [0.6, 0.4], rtol=1e-3)
    by_chance = np.random.default_rng(0).poisson(1, (20, 100))
    assert label_share(by_chance) < 0.03
