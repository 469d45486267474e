"""`adapt` and `update` agree with a NumPy reading, help where they can, and hold back elsewhere."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_sbn import ContextModel
from tests.adaptation.cases import (
    NAMES,
    NEW_X,
    NEW_Y,
    WHO,
    X,
    Y,
    accuracy,
    compiled,
    first_layer,
    network,
    predict,
    subject,
    trained,
)
from tests.adaptation.reading import Reading

CHOICES = {
    "all": np.arange(96),
    "five": np.arange(5),
    "one class": np.flatnonzero(NEW_Y == 1),
    "two classes": np.flatnonzero(NEW_Y < 2),
}


def training_values(reading):
    return np.vstack([reading.normalized(X[np.equal(WHO, name)], name) for name in NAMES])


def test_the_reference_holds_the_moments_of_each_class():
    model = trained()
    z, reference = training_values(Reading(model)), model._knowledge.reference
    assert_allclose(reference.shares, [1 / 3] * 3)
    assert_allclose(reference.mean, [z[np.equal(Y, c)].mean(axis=0) for c in range(3)], atol=1e-4)
    assert_allclose(reference.variance, [z[np.equal(Y, c)].var(0) for c in range(3)], atol=1e-4)
    groups = [z[np.equal(WHO, name) & np.equal(Y, c)] for name in NAMES for c in range(3)]
    within = np.mean([group.var(axis=0, ddof=1) for group in groups], axis=0)
    assert_allclose(reference.scatter[0], within, atol=1e-4)
    assert (reference.steadiness, reference.boldness) == (1, 1)


@pytest.mark.parametrize("spread", [0.7, 5])
@pytest.mark.parametrize("choice", CHOICES)
def test_the_statistics_agree_with_numpy(choice, spread):
    model, rows = trained(), CHOICES[choice]
    x, y = subject(10, spread=spread)[0][rows], NEW_Y[rows]
    reading, scatter = Reading(model), model._knowledge.reference.scatter
    expected = reading.adapt(x, training_values(reading), Y, scatter, y)
    report = model.adapt(x, "new", y)
    assert_allclose(np.hstack(reading.stored("new")), expected, rtol=3e-3, atol=3e-3)
    assert_allclose(report.class_mix, np.bincount(y, minlength=3) / len(y))
    assert report.rows == len(rows)


def test_a_far_subject_is_recovered_and_its_mix_is_found():
    model, (x, y) = trained(), subject(14, spread=5)
    report = model.adapt(x[:48], "new")
    assert accuracy(model, x[48:], y[48:], None) < 0.8
    assert accuracy(model, x[48:], y[48:], "new") > 0.9
    assert_allclose(report.class_mix, 1 / 3, atol=0.1)
    assert report.shift > 1
    assert not report.warnings


@pytest.mark.one_backend
@pytest.mark.parametrize("label", range(3))
def test_rows_of_one_class_do_no_harm_where_measuring_them_would(label):
    model, (x, y) = trained(), subject(11, spread=0.3)
    alike = x[y == label]
    report = model.adapt(alike, "new")
    assert accuracy(model, x, y, "new") >= accuracy(model, x, y, None) - 0.02
    assert np.argmax(report.class_mix) == label
    assert "few of the classes" in " ".join(report.warnings)

    def measured(i, _):
        return reading.forward(alike, lambda _, rows: (rows.mean(0), rows.var(0)))[1][i]

    reading = Reading(model)
    assert np.mean(reading.forward(x, measured)[0].argmax(axis=1) == y) < 0.9


@pytest.mark.one_backend
def test_more_rows_move_the_statistics_further():
    model, (x, _) = trained(), subject(12, spread=0.5)
    reports = [model.adapt(np.tile(x[:3], (copies, 1)), "new") for copies in (1, 4, 32)]
    assert reports[0].shift < reports[1].shift < reports[2].shift
    assert "only 3 rows" in reports[0].warnings[0]


def test_a_wild_row_is_left_out():
    model = trained()
    model.adapt(NEW_X, "clean")
    report = model.adapt(np.vstack([NEW_X, 1e6 * NEW_X[:1]]), "spiked")
    assert_allclose(first_layer(model, "spiked"), first_layer(model, "clean"), rtol=1e-4)
    assert "1 rows lie far outside" in report.warnings[0]


@pytest.mark.one_backend
def test_many_contexts_at_once_equal_one_at_a_time():
    model, other = trained(), subject(13)[0]
    reports = model.adapt(np.vstack([NEW_X, other]), ["e"] * 96 + [7] * 96)
    assert list(reports) == ["e", 7]
    for name, x in ("e", NEW_X), (7, other):
        model.adapt(x, "alone")
        assert_allclose(predict(model, X, name), predict(model, X, "alone"), atol=1e-5)


def test_a_stream_follows_drift():
    model = trained()
    (x, y), (later_x, later_y) = subject(16, 256, spread=5), subject(19, 768, spread=5)
    for part in np.split(x, 8):
        model.update(part, "stream")
    assert accuracy(model, x, y, "stream") > 0.9
    assert accuracy(model, later_x, later_y, "stream") < 0.8
    for part in np.split(later_x, 24):
        model.update(part, "stream")
    assert accuracy(model, later_x, later_y, "stream") > 0.9
    assert model.rows_seen["stream"] == 1024


@pytest.mark.one_backend
def test_a_long_run_of_one_class_does_not_undo_what_the_others_showed():
    model, (x, y) = trained(), subject(19, labels=[0, 1, 2] * 32 + [0] * 672, spread=5)
    assert accuracy(model, x[:96], y[:96], None) < 0.8
    for part in np.split(x, 24):
        model.update(part, "stream")
        assert accuracy(model, x[:96], y[:96], "stream") > 0.9


def test_rows_that_overflow_are_refused():
    model = trained()
    with pytest.raises(ValueError, match="too large to be squared"):
        model.adapt(1e30 * NEW_X, "new")
    assert model.contexts == NAMES


def test_a_network_trained_elsewhere_needs_a_reference():
    keras.utils.set_random_seed(0)
    plain = network()
    plain.get_layer("first").momentum = plain.get_layer("second").momentum = 0.5
    plain.compile(keras.optimizers.Adam(0.03), compiled().loss, jit_compile=False)
    x, y = subject(0, 384)
    plain.fit(x, y, 128, 10, verbose=0)
    model = ContextModel(plain, ["source"])
    with pytest.warns(UserWarning, match="set_reference"):
        assert model.adapt(x + 4, "new").class_mix is None
    before = model.get_weights()
    model.set_reference(x, y, "source")
    for found, wanted in zip(model.get_weights(), before, strict=True):
        assert_array_equal(found, wanted)
    model.adapt(x + 4, "new")
    assert accuracy(model, x + 4, y, None) < 0.8
    assert accuracy(model, x + 4, y, "new") > 0.95
