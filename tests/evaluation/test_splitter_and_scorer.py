import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut

from keras_sbn.evaluation import cautions
from keras_sbn.evaluation.scorer import Scorer, Trial, make_scorer
from keras_sbn.evaluation.splitter import make_plan
from keras_sbn.evaluation.study_data import read_data

pytestmark = pytest.mark.one_backend


def data_of(y, contexts, outputs=2, **options):
    return read_data(np.zeros((len(y), 1)), np.asarray(y), contexts, None, outputs, **options)


def test_default_splits_are_stratified_and_disjoint():
    data = data_of(np.arange(120) % 2, np.repeat([0, 1], [100, 20]))
    splits = [split for (split,) in make_plan(data, 6, 5, None).splits]
    for rows, held_out, _ in splits:
        assert sorted([*rows, *held_out]) == list(range(120))
        assert data.counts(held_out).tolist() == [[10, 10], [2, 2]]
    assert len({row for split in splits[:5] for row in split.test}) == 120
    assert set(splits[5].test) != set(splits[0].test)


def test_a_held_out_context_is_adapted_to_on_its_first_half_and_scored_on_the_rest():
    data = data_of([0] * 12, list("abaabcabbacd"))
    plan = make_plan(data, 2, 5, [([5, 10], [11, 9, 8, 7, 6, 4, 3, 2, 1, 0])])
    assert plan.new_contexts and len(plan.splits) == 2
    train, test, adapt = plan.splits[1][0]
    assert (sorted(train), list(adapt), list(test)) == ([5, 10], [0, 2, 1, 4], [3, 6, 9, 7, 8])


def test_with_labels_a_context_gives_the_first_rows_of_each_class_in_its_first_half():
    y = [0, 1] + [1, 1, 1, 0, 1, 0, 0] + [0] * 7
    data = data_of(y, ["a"] * 2 + ["b"] * 14)
    ((split,),) = make_plan(data, 1, 5, [([0, 1], np.arange(2, 16))], labels_per_class=2).splits
    assert list(split.adapt) == [2, 3, 5, 7] and list(split.test) == list(range(9, 16))


def test_rows_sorted_by_class_and_few_contexts_are_reported():
    y, contexts = np.tile(np.repeat(np.arange(10), 6), 9), np.repeat(np.arange(9), 60)
    data = data_of(y, contexts, 10)
    (text,) = cautions.about_splits(data, make_plan(data, 1, 5, GroupKFold(3)))
    assert "In 9 of the 9" in text
    data = data_of(np.random.default_rng(0).permutation(y), contexts // 3, 10)
    (text,) = cautions.about_splits(data, make_plan(data, 1, 5, LeaveOneGroupOut()))
    assert "only 3 held-out contexts" in text


@pytest.mark.parametrize(
    ("scoring", "reference"),
    [
        (None, lambda y, p: 100 * metrics.accuracy_score(y, p.argmax(1))),
        ("balanced_accuracy", lambda y, p: metrics.balanced_accuracy_score(y, p.argmax(1))),
        ("roc_auc", lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ("neg_log_loss", lambda y, p: -metrics.log_loss(y, p)),
        (
            metrics.make_scorer(metrics.fbeta_score, beta=2),
            lambda y, p: metrics.fbeta_score(y, p.argmax(1), beta=2),
        ),
    ],
)
def test_scores_are_scikit_learns(scoring, reference):
    rng, rows = np.random.default_rng(0), np.arange(60)
    y, logits = (rng.uniform(size=60) < 0.3).astype(int), rng.normal(size=(60, 2))
    scorer = make_scorer(data_of(np.eye(2)[y], rows % 2), scoring, rows)
    expected = [reference(y[k::2], softmax(logits[k::2], axis=1)) for k in (0, 1)]
    np.testing.assert_allclose(scorer.by_context(rows, logits), expected)


def test_a_context_with_one_class_has_a_log_loss_but_no_auc():
    data, rows = data_of([0, 1, 1, 1], [0, 0, 1, 1]), np.arange(4)
    logits = np.log([[0.8, 0.2], [0.4, 0.6], [0.5, 0.5], [0.5, 0.5]])
    assert make_scorer(data, "neg_log_loss", rows).by_context(rows, logits)[1] == np.log(0.5)
    scorer = make_scorer(data, "roc_auc", rows)
    np.testing.assert_array_equal(scorer.by_context(rows, logits, said := []), [1, np.nan])
    assert "one class" in said[0]


@pytest.mark.parametrize("scoring", ["f1", "recall", "precision", "average_precision", "jaccard"])
@pytest.mark.parametrize("false_alarm", [False, True])
def test_a_context_without_a_positive_row_has_no_score_whatever_is_predicted(scoring, false_alarm):
    data, rows = data_of([0, 1, 0, 0], [0, 0, 1, 1]), np.arange(4)
    scores = make_scorer(data, scoring, rows).by_context(
        rows, np.eye(2)[[0, 0, 0, int(false_alarm)]]
    )
    # Missing the first context's positive row is the model's own fault, and counts.
    assert scores[0] <= 0.5 and np.isnan(scores[1])


def test_a_constant_target_has_no_r2():
    data, rows = data_of([0.5, 1.5, 3, 3], [0, 0, 1, 1], 1, may_regress=True), np.arange(4)
    scores = make_scorer(data, "r2", rows).by_context(rows, np.array([0.5, 1, 3, 2]))
    np.testing.assert_array_equal(scores, [0.5, np.nan])


@pytest.mark.parametrize("metric", ["poisson_deviance", "squared_log_error"])
def test_scorers_of_positive_values_are_accepted(metric):
    y, rows = np.array([0, 3, 0, 0, 7, 1]), np.arange(6)
    scorer = make_scorer(data_of(y, rows % 2, 1, may_regress=True), f"neg_mean_{metric}", rows)
    expected = -getattr(metrics, f"mean_{metric}")(y[::2], y[::2] + 0.5)
    assert scorer.by_context(rows, y + 0.5)[0] == pytest.approx(expected)


def test_shares_that_sum_to_one_are_classes_or_a_regression():
    y, contexts = [[0.2, 0.8], [0.6, 0.4]], [0, 1]
    assert data_of(y, contexts, may_regress=True).targets.tolist() == [1, 0]
    assert data_of(y, contexts, may_regress=True, soft_labels=False).targets.tolist() == y


def test_the_jackknife_agrees_with_the_formula_for_accuracy():
    rng, rows = np.random.default_rng(0), np.arange(2400)
    data = data_of(rng.integers(2, size=2400), rows % 12)
    trials = [Trial(rows, {m: rng.normal(size=(2400, 2)) for m in "ab"})]
    jackknife = make_scorer(data, "accuracy", rows).row_variances(trials, "a", "b")
    formula = Scorer(data).row_variances(trials, "a", "b")
    assert 100**2 * jackknife.sum() == pytest.approx(formula.sum(), rel=0.25)
