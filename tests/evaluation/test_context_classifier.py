import pickle
import random

import keras
import numpy as np
import pytest
import sklearn
from keras import layers
from sklearn.base import clone
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_sbn import ContextClassifier

one_backend = pytest.mark.one_backend
CLASSES = np.array(["fist", "rest"])


def linear(shape, classes):
    dense = layers.Dense(classes, kernel_initializer="zeros")
    return keras.Sequential([keras.Input(shape), layers.BatchNormalization(), dense])


def tiny(make_network=linear, **options):
    defaults = {"epochs": 6, "batch_size": 512, "learning_rate": 0.5, "random_state": 0}
    return ContextClassifier(make_network, **defaults | options)


def subjects():
    """The first feature tells the class, and each subject has an offset of its own in it."""
    rng = np.random.default_rng(0)
    subject, y = np.arange(480) % 6, rng.integers(2, size=480)
    x = rng.normal(0, 0.3, (480, 1))
    x[:, 0] += 2 * y + 3 * subject
    return x, CLASSES[y], np.array(list("abcdef"))[subject]


X, Y, SUBJECT = subjects()
NEW = SUBJECT == "e"


@pytest.fixture(scope="module")
def pickled():
    return pickle.dumps(tiny().fit(X[~NEW], Y[~NEW], context=SUBJECT[~NEW]))


@pytest.fixture
def classifier(pickled):
    return pickle.loads(pickled)


def test_a_new_subject_is_adapted_to_with_string_labels_and_survives_pickling(classifier):
    x, y = X[NEW], Y[NEW]
    assert classifier.score(x, y) < 0.7
    with pytest.raises(ValueError, match="no context named 'e'"):
        classifier.predict(x, context="e")
    few = [*y[:10], None, -1, np.nan]
    assert classifier.adapt(x[:13], context="e", y=few).reports_["e"].rows == 13
    chances = classifier.predict_proba(x, context="e")
    assert np.mean(CLASSES[chances.argmax(axis=1)] == y) > 0.95
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    again = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_allclose(again.predict_proba(x, context="e"), chances, atol=1e-6)
    assert not hasattr(clone(classifier), "model_")


@one_backend
def test_an_unseen_name_is_adapted_to_for_one_call_only(classifier):
    names, known = (
        classifier.model_.contexts,
        classifier.predict_proba(X[~NEW], context=SUBJECT[~NEW]),
    )
    chances = classifier.set_params(adapt_unseen=True).predict_proba(X, context=SUBJECT)
    assert classifier.model_.contexts == names
    np.testing.assert_allclose(chances[~NEW], known, atol=1e-6)
    expected = classifier.adapt(X[NEW], "e").predict_proba(X[NEW], context="e")
    np.testing.assert_allclose(chances[NEW], expected, atol=1e-6)


@one_backend
def test_score_takes_a_scorer_and_weights(classifier):
    weights = np.arange(len(Y))
    expected = balanced_accuracy_score(Y, classifier.predict(X), sample_weight=weights)
    with sklearn.config_context(enable_metadata_routing=True):
        found = classifier.set_params(scoring="balanced_accuracy").score(X, Y, weights)
    assert found == pytest.approx(expected)


@one_backend
def test_context_is_routed_through_a_pipeline_a_search_and_cross_validate():
    pipeline = make_pipeline(StandardScaler(), tiny(adapt_unseen=True))
    cv, rates = [(SUBJECT < "e", SUBJECT >= "e")], {"contextclassifier__learning_rate": [0.5]}
    cv = [tuple(map(np.flatnonzero, split)) for split in cv]
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, rates, cv=cv, refit=False, error_score="raise")
        assert search.fit(X, Y, context=SUBJECT).best_score_ > 0.9
        params = {"context": SUBJECT, "groups": SUBJECT}
        found = cross_validate(
            pipeline, X, Y, cv=GroupKFold(2), params=params, return_estimator=True
        )
        assert found["test_score"].min() > 0.9
        assert np.mean(found["estimator"][0].predict(X, context=SUBJECT) == Y) > 0.9


@one_backend
def test_a_compiled_network_with_one_sigmoid_keeps_its_optimizer_and_minus_one_as_a_class():
    def compiled(shape, _):
        stack = [keras.Input(shape), layers.BatchNormalization(), layers.Dense(1, "sigmoid")]
        network = keras.Sequential(stack)
        network.compile(keras.optimizers.RMSprop(0.3), "binary_crossentropy")
        return network

    y, state = np.where(Y == "fist", -1, 1), random.getstate()
    classifier = tiny(compiled).fit(X, y, context=SUBJECT)
    assert isinstance(classifier.model_.optimizer, keras.optimizers.RMSprop)
    assert random.getstate() == state
    classifier.adapt(X[NEW], "new", y[NEW])
    assert classifier.score(X[NEW], y[NEW], context="new") > 0.95


@one_backend
def test_bad_input(classifier):
    with pytest.raises(ValueError, match=r"labels that `fit` saw.*'wave'"):
        classifier.adapt(X[:2], "new", ["fist", "wave"])
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        classifier.set_params(adapt_unseen=True).score(X, Y)
    with pytest.raises(ValueError, match="one output for each of the 2 classes"):
        tiny(lambda shape, _: linear(shape, 3)).fit(X, Y, context=SUBJECT)


CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A weight scales a row's loss. A repeated row also counts twice in the statistics."
    ),
}


@one_backend
@pytest.mark.filterwarnings("ignore:`fit` was given no `context`")
@parametrize_with_checks([tiny()], expected_failed_checks=lambda _: CANNOT_APPLY)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
