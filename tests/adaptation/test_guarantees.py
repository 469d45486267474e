"""What `adapt`, `update` and `remove` promise, and what they do with bad input."""

import json
import zipfile

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_sbn import ContextModel
from keras_sbn.adaptation import stream
from keras_sbn.contexts import table
from tests.adaptation import cases
from tests.adaptation.cases import NAMES, NEW_X, NEW_Y, WHO, X, Y, predict, snapshot

CHANGES = {
    "add": lambda model: model.adapt(NEW_X, "new"),
    "measure afresh": lambda model: model.adapt(NEW_X, "bo"),
    "update": lambda model: model.update(NEW_X, "bo"),
    "remove": lambda model: model.remove("bo"),
    "many": lambda model: model.adapt(NEW_X, np.arange(96) % 12),
}


@pytest.mark.parametrize("change", list(CHANGES)[:4])
def test_other_contexts_and_the_compiled_step_stay(change):
    model, others = cases.trained(), ["ann", "cy", "di", None] * 24
    ids, before = model.encode(others), predict(model, NEW_X, others)
    weights, step = [w.numpy().copy() for w in model.trainable_weights], model.predict_function
    state = snapshot(model)
    CHANGES[change](model)
    assert snapshot(model) != state
    assert_array_equal(model.encode(others), ids)
    assert_array_equal(predict(model, NEW_X, others), before)
    assert model.predict_function is step
    for weight, value in zip(model.trainable_weights, weights, strict=True):
        assert_array_equal(weight.numpy(), value)


@pytest.mark.parametrize("change", CHANGES)
def test_an_interrupted_change_leaves_the_model_as_it_was(change, monkeypatch):
    model = cases.trained()
    state, before = snapshot(model), predict(model, X[:96], "bo")
    writer = "assign" if change == "many" else "write_row"
    write, calls = getattr(table, writer), iter(range(99))

    def interrupted(*arguments):
        write(*arguments)
        if not next(calls):
            raise KeyboardInterrupt

    monkeypatch.setattr(table, writer, interrupted)
    with pytest.raises(KeyboardInterrupt):
        CHANGES[change](model)
    assert snapshot(model) == state
    assert_array_equal(predict(model, X[:96], "bo"), before)


def test_a_removed_context_leaves_no_trace_and_frees_its_id():
    model = cases.trained()
    model.adapt(NEW_X, "new")
    k, mean = model.encode("new"), cases.first_layer(model, "new")[0].copy()
    model.remove("new")
    assert not np.isin(mean, model.network.get_layer("first").moving_mean.numpy()).any()
    with pytest.raises(ValueError, match="no context named 'new'"):
        model.predict(NEW_X, context="new")
    model.adapt(X[:96], 3)
    assert (model.encode(3), model.contexts) == (k, [*NAMES, 3])


def test_doubling_keeps_predictions_and_the_optimizer_and_training_goes_on(tmp_path):
    model = cases.compiled(per_context_affine=True)
    model.fit(X, Y, 128, 2, 0, context=WHO)
    before, size = predict(model, X, WHO), model.network.get_layer("first").num_contexts
    state = [variable.numpy().copy() for variable in model.optimizer.variables]
    reports = model.adapt(NEW_X, np.arange(96) % 12)
    assert [report.rows for report in reports.values()] == [8] * 12
    assert model.network.get_layer("first").num_contexts == 2 * size
    assert_allclose(predict(model, X, WHO), before, atol=1e-5)
    for variable, value in zip(model.optimizer.variables, state, strict=True):
        assert_array_equal(
            variable.numpy()[: len(value)] if value.ndim else variable.numpy(), value
        )

    model.save_weights(tmp_path / "model.weights.h5")
    fresh = cases.compiled(per_context_affine=True)
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert snapshot(fresh) == snapshot(model)

    losses = model.fit(
        np.vstack([X, NEW_X]), [*Y, *NEW_Y], 128, 4, 0, context=[*WHO, *[11] * 96]
    ).history["loss"]
    assert model.stale_contexts == list(range(11))
    assert losses[-1] < losses[0]
    assert model.rows_seen[11] == 96


def test_a_file_holds_the_names_and_the_reference_but_no_rows(tmp_path):
    model = cases.trained()
    model.adapt(NEW_X, 7)
    model.update(NEW_X[:20], "stream")
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert NEW_X[3].tobytes() not in archive.read("model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert snapshot(loaded) == snapshot(model)
    assert loaded.contexts == [*NAMES, 7, "stream"]
    assert loaded.adapt(NEW_X[:30], "again") == model.adapt(NEW_X[:30], "again")
    loaded.update(NEW_X[20:40], "stream")
    assert loaded.rows_seen["stream"] == 40


def test_an_onnx_file_holds_the_names(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = cases.trained()
    model.adapt(NEW_X, "new")
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    facts = json.loads(session.get_modelmeta().custom_metadata_map["keras_sbn.contexts"])
    data = next(x.name for x in session.get_inputs() if x.name != facts["input"])
    ids = np.array([facts["names"].index("new"), facts["pooled"]], "int32")
    (found,) = session.run(None, {data: NEW_X[:2], facts["input"]: ids})
    assert_allclose(found, predict(model, NEW_X[:2], ["new", None]), atol=1e-4)


@pytest.mark.parametrize("method", ["adapt", "update"])
def test_rows_with_nan_or_inf_are_left_out(method):
    model, x = cases.trained(), NEW_X.astype("float64")
    x[[0, 1, 2], 1] = np.nan, np.inf, 1e60
    with pytest.warns(UserWarning, match="3 rows of `x` hold NaN or inf"):
        report = getattr(model, method)(x, "dirty")
    getattr(model, method)(NEW_X[3:], "clean")
    assert report.rows == 93
    assert "3 rows" in report.warnings[0]
    assert_allclose(cases.first_layer(model, "dirty"), cases.first_layer(model, "clean"), 1e-5)


def test_memory_is_bounded_however_many_rows_come(monkeypatch):
    model = cases.trained()
    assert model.adapt((NEW_X for _ in range(40)), "long").rows == 1024
    monkeypatch.setattr(stream, "_WINDOW_BYTES", 2 * NEW_X.nbytes)
    for name in "abc":
        model.update(NEW_X, name)
    assert [model.update(NEW_X[:8], name).rows for name in "ca"] == [104, 8]
    assert model.rows_seen["a"] == 104


BAD = [
    (lambda m: m.predict(X, context="Anne"), r"no context named 'Anne'.*\['ann'"),
    (lambda m: m.predict(X, context=0), "no context named 0"),
    (lambda m: m.remove(["ann", "zed"]), "no context named 'zed'"),
    (lambda m: m.remove(None), "must give a name"),
    (lambda m: m.adapt(X, None), "must give a name"),
    (lambda m: m.adapt(X[:3], ["a", None, "a"]), "missing value"),
    (lambda m: m.adapt(X[:3], ["a", np.nan, "a"]), "missing value, in row 1"),
    (lambda m: m.adapt(X[:3], 1.5), "strings or integers"),
    (lambda m: m.adapt(X[:3], True), "strings or integers"),
    (lambda m: m.adapt(X[:3], ["a", "b"]), "each of the 3 rows"),
    (lambda m: m.adapt(X[:0], "a"), "at least one row"),
    (lambda m: m.update(X[:, :5], "a"), r"\(None, 6\).*\(384, 5\)"),
    (lambda m: m.update(X[0], "a"), r"\(None, 6\)"),
    (lambda m: m.adapt(X.astype(str), "a"), "must hold numbers"),
    (lambda m: m.adapt(X * np.nan, "ann"), "Every row of context 'ann'"),
    (lambda m: m.adapt(np.vstack([X[:9], X[:1] * np.nan]), ["a"] * 9 + ["b"]), "context 'b'"),
    (lambda m: m.adapt(X, "a", Y[:5]), "same number of rows"),
    (lambda m: m.adapt(X, "a", Y + 1), "labels from 0 to 2.*3 in row 2"),
    (lambda m: m.fit(X, Y + 1, context=WHO), "labels from 0 to 2"),
    (lambda m: m.fit(X, Y[:5], context=WHO), "same number of rows"),
    (lambda m: m.fit(X, Y, context=WHO[:5]), "each of the 384 rows"),
    (lambda m: m.fit(X, Y, context=WHO, validation_context=WHO), "`validation_data`, which is"),
    (lambda m: m.fit(X, Y, context=WHO, validation_data=(X, Y), validation_context="x"), "'x'"),
    (lambda m: m.set_reference(X, -Y, WHO), "labels from 0 to 2"),
    (lambda m: m.set_reference(X * np.nan, Y, WHO), "without NaN"),
    (lambda m: m.evaluate(X, Y + 1), "labels from 0 to 2"),
    (lambda m: m.predict([X, np.full(384, 9)]), "from `model.encode`.*with 9"),
    (lambda m: m.predict([X, WHO]), "names go in `context=`"),
    (lambda m: m.predict(iter([X]), context="ann"), "carries its own ids"),
    (lambda m: m(X), r"called on `\[x, context\]`"),
    (lambda m: m.set_context("a", {}), "another network"),
    (lambda m: m.set_context("a", m.get_context("bo") | {"rows": np.nan}), "'rows'.*finite"),
    (lambda m: ContextModel(cases.network(), ["a", "b", "a"]), "'a' is repeated"),
    (lambda m: ContextModel(cases.network(), ["a", None]), "missing value"),
    (lambda m: ContextModel(cases.network(), 4), "list of names"),
    (lambda m: ContextModel(m.network, NAMES), "each of the network's"),
    (lambda m: ContextModel("model.keras", NAMES), "must be a Keras model"),
]


@pytest.mark.parametrize(("action", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_is_named_and_changes_nothing(action, message):
    model = cases.trained()
    state = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        action(model)
    assert snapshot(model) == state
