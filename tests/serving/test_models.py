"""The kinds of model that the command takes, and its flags. In process, which spares imports."""

import runpy
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import keras_sbn_serve
from keras_sbn import AdaMatch, KMeansAssignment, fold
from keras_sbn.layers.sbn.context import MEMBERSHIP_TOLERANCE
from keras_sbn_serve import arrays, cli
from tests.serving.cases import EXPORTERS, X, from_npy, npy, plain_model, post, trained


@pytest.fixture
def onnx_file(write_onnx):
    """Adds the id to x in batches of exactly 4. Like an export, it gives NaN for a third id."""
    return write_onnx("""
        add (float[4, 2] x, int64[4, 1] site) => (float[4, 2] y) {
            table = Constant <value = float[3] {0, 1, nan}> ()
            shift = Gather(table, site)
            y = Add(x, shift)
        }""")


def test_k_means_and_folded_models_take_no_context(start):
    x, assignment = keras.Input((2,)), KMeansAssignment(2)
    model = keras.Model(x, trained(2)([x, assignment(x)]))
    assignment.centroids.assign(X[:2])
    assignment.shares.assign([0.5, 0.5])
    for served in (model, fold(model, 1)):
        client = start(served)
        expected = served.predict(X, verbose=0)
        np.testing.assert_allclose(post(client, X)["outputs"], expected, atol=1e-5)
        assert "takes no `context`" in post(client, X, context=0)["detail"]


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_several_inputs_and_outputs_go_by_name(start):
    inputs = {
        "x": keras.Input((2,)),
        "n": keras.Input((2,), dtype="uint8"),
        "site": keras.Input((1,)),
    }
    doubled = layers.Rescaling(2, dtype="mixed_bfloat16")(inputs["n"])
    model = keras.Model(inputs, {"y": trained(2)([inputs["x"], inputs["site"]]), "twice": doubled})
    client = start(model, "--context-input", "site")
    given = {"x": X[:2], "n": np.array([[1, 2], [3, 128]])}
    expected = model.predict({**given, "site": np.ones((2, 1))}, verbose=0)
    outputs = post(client, given, context=1)["outputs"]
    np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-5)
    assert outputs["twice"] == [[2, 4], [6, 256]]
    table = np.array(list(zip(*given.values(), strict=True)), [("x", "f4", 2), ("n", "i8", 2)])
    fields = from_npy(client.post("/predict?context=1", content=npy(table)))
    assert {name: fields[name].tolist() for name in fields.dtype.names} == outputs
    for inputs, context, cause in [
        (given, 2, "from 0 to 1"),
        (given, "north", "given no names"),
        (X, 0, "must have the keys ['n', 'x']"),
        ({**given, "x": X}, 0, "same number of rows"),
        (
            {**given, "n": [[1, 2], [3, 256]]},
            0,
            "`inputs.n` must hold whole numbers that fit uint8",
        ),
        ({**given, "n": [[1, 2], [3, 0.5]]}, 0, "Received: 0.5 at [1, 1]"),
    ]:
        assert cause in post(client, inputs, context=context)["detail"]


def test_a_free_size_that_the_model_cannot_take_is_refused(start):
    client = start(keras.Sequential([keras.Input((None,)), layers.Reshape((-1, 2))]))
    assert post(client, [[1, 2]]) == {"outputs": [[[1, 2]]]}
    assert "(1, 3)" in post(client, [[1, 2, 3]])["detail"]
    assert post(client, [[1, 2, 3, 4]]) == {"outputs": [[[1, 2], [3, 4]]]}


@pytest.mark.one_backend
def test_requests_meet_only_the_batch_sizes_compiled_at_the_start(start, monkeypatch):
    model, sizes = keras.Sequential([keras.Input((1,)), layers.Identity()]), []
    monkeypatch.setattr(keras.saving, "load_model", lambda *args, **kwargs: model)
    model.predict_on_batch = lambda x: sizes.append(len(x)) or x
    client = start(model, "--batch-size", "12")
    assert sizes == [1, 2, 4, 8, 12]
    for rows in range(1, 30):
        x = np.arange(rows)[:, None]
        assert post(client, x)["outputs"] == x.tolist()
    assert set(sizes) == {1, 2, 4, 8, 12}


@pytest.mark.one_backend
def test_an_onnx_file_with_a_fixed_batch_size_takes_any_number_of_rows(start, onnx_file):
    client, ids = start(onnx_file, "--num-contexts", "2"), [0, 1, 1, 0, 0, 1]
    np.testing.assert_allclose(post(client, X, context=ids)["outputs"], X + np.c_[ids], rtol=1e-6)
    assert "from 0 to 1" in post(client, X, context=2)["detail"]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "one of ['site', 'none']"),
        ("--context-input x", "Received: x"),
        ("--context-input site", "does not say how many contexts"),
        ("--num-contexts 3", "the model has fewer"),
        ("--contexts a b --num-contexts 3", "must agree"),
        ("--contexts a a", "must differ"),
        ("--contexts a b --context-input none", "No input takes ids"),
        ("--max-bytes 0", "--max-bytes must be at least 1"),
        ("--port 70000", "--port must be"),
    ],
)
def test_bad_flags_end_with_a_message(start, onnx_file, capsys, flags, message):
    with pytest.raises(SystemExit):
        start(onnx_file, *flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.one_backend
def test_bad_files_end_with_a_message(start, capsys, tmp_path):
    (tmp_path / "broken.keras").write_text("not a model")
    x, context = keras.Input((2,)), keras.Input((), name="context")
    for model, message in [
        (tmp_path / "missing.keras", "must be an existing .keras or .onnx file"),
        (tmp_path / "broken.keras", "Cannot load"),
        (keras.Model([x, context], trained(3)([x, context])), "'--contexts': 2, 'the model': 3"),
    ]:
        with pytest.raises(SystemExit):
            start(model, "--contexts", "a", "b")
        assert message in capsys.readouterr().err


@pytest.mark.one_backend
def test_the_input_that_the_layers_read_takes_the_ids_whatever_its_name(start):
    model = plain_model(name="site")
    expected = model.predict([X, np.full(len(X), 2)], verbose=0)
    np.testing.assert_allclose(post(start(model), X, context=2)["outputs"], expected, atol=1e-5)


BAD_MEMBERSHIPS = [([0.5, 0.4], "sum of 0.9"), ([0, 0], "sum of 0 "), ([2, -1], "value of -1")]


def check_memberships(client, name):
    for row, cause in BAD_MEMBERSHIPS:
        detail = post(client, {"x": X[:2], name: np.array([[1, 0], row])})["detail"]
        assert f"`inputs.{name}` must hold memberships" in detail
        assert "in row 1" in detail
        assert cause in detail


def test_soft_memberships_are_checked_and_other_vectors_are_not(start):
    assert arrays.MEMBERSHIP_TOLERANCE == MEMBERSHIP_TOLERANCE
    x, soft = keras.Input((2,), name="x"), keras.Input((2,), name="soft")
    model = keras.Model([x, soft], trained(2)([x, soft]))
    client, good = start(model), np.array([[0.3, 0.695], [0, 1]], "float32")
    expected = model.predict([X[:2], good], verbose=0)
    outputs = post(client, {"x": X[:2], "soft": good})["outputs"]
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    check_memberships(client, "soft")
    logits = keras.Model([x, soft], trained(2)([x, layers.Softmax()(soft)]))
    assert "outputs" in post(start(logits), {"x": X, "soft": X})


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["context", "soft"])
def test_an_onnx_files_memberships_go_by_name(start, write_onnx, name):
    path = write_onnx(
        f"add (float[N, 2] x, float[N, 2] {name}) => (float[N, 2] y) {{ y = Add(x, {name}) }}"
    )
    check_memberships(start(path, *["--context-input", name] * (name != "context")), name)
    assert "outputs" in post(start(path, "--context-input", "none"), {"x": X, name: X})


@pytest.mark.one_backend
def test_a_name_from_the_file_is_never_taken_for_an_id(start, named_onnx):
    client = start(named_onnx)
    contexts = [2, "2", 0, 0.0, "Zoë", None, -1]
    outputs = post(client, np.zeros((7, 2)), context=contexts)["outputs"]
    assert [row[0] for row in outputs] == [0, 0, 10, 10, 30, 20, 20]
    assert post(client, [[0, 0]]) == {"outputs": [[20, 20]]}
    assert from_npy(client.post("/predict?context=0", content=npy([[0, 0]])))[0, 0] == 10
    for id in (1, 3, 4, "02", False):
        assert "one of the names [2, 0, 'Zoë']" in post(client, X, context=id)["detail"]
    assert client.get("/").json()["context_names"] == [2, 0, "Zoë"]
    listed = [tuple(entry.values()) for entry in client.get("/contexts").json()["contexts"]]
    assert listed == [(2, 5, False), (0, 6, False), ("Zoë", 7, True)]
    refused = client.delete("/contexts/2")
    assert (refused.status_code, refused.headers["allow"]) == (405, "GET, HEAD")
    assert "started with --state" in refused.json()["detail"]
    assert "Only a .keras file" in client.get("/contexts/2").json()["detail"]


@pytest.mark.one_backend
def test_fallback_predicts_a_missing_name_as_unknown_and_says_so(start, named_onnx):
    client = start(named_onnx, "--fallback")
    answer = post(client, np.zeros((5, 2)), context=["Zoë", "new", 1, None, "new"])
    assert [row[0] for row in answer["outputs"]] == [30, 20, 20, 20, 20]
    assert answer["fallback"] == ["new", 1]
    assert post(client, [[0, 0]], context=2) == {"outputs": [[0, 0]]}
    assert "must be one of the names" in post(client, X, context=0.5)["detail"]
    for name, output, header in [("new", 20, "1"), ("0", 10, None), ("-1", 20, None)]:
        response = client.post(f"/predict?context={name}", content=npy([[0, 0]]))
        assert (from_npy(response)[0, 0], response.headers.get("sbn-fallback")) == (output, header)


@pytest.mark.one_backend
def test_fallback_covers_no_bad_id(start, refusal, onnx_file):
    client = start(onnx_file, "--contexts", "a", "b", "--fallback")
    assert "from 0 to 1" in post(client, X, context=2)["detail"]
    assert "--fallback is for names" in refusal(onnx_file, "--num-contexts", 2, "--fallback")


@pytest.mark.one_backend
def test_too_many_contexts_are_caught_where_a_later_layer_hides_the_nan(start, refusal, write_onnx):
    path = write_onnx("""hide (float[N, M] x, int64[N, 1] context) => (float[N, M] y) {
        table = Constant <value = float[4] {1, 2, nan, nan}> ()
        low = Constant <value = int64 {-2}> ()
        high = Constant <value = int64 {2}> ()
        zero = Constant <value = float {0}> ()
        ids = Clip(context, low, high)
        shift = Gather(table, ids)
        sum = Add(x, shift)
        is_nan = IsNaN(sum)
        y = Where(is_nan, zero, sum)
    }""")
    assert "the model has fewer" in refusal(path, "--num-contexts", 3)
    assert post(start(path, "--num-contexts", 2), [[1]], context=1) == {"outputs": [[3]]}


@pytest.mark.one_backend
def test_ids_among_the_inputs_are_checked_too(start):
    x, site, who = keras.Input((2,), name="x"), *(keras.Input((), name=k) for k in ("site", "who"))
    model = keras.Model([x, site, who], trained(3)([trained(2)([x, site]), who]))
    client, given = start(model, "--context-input", "site"), {"x": X[:2], "who": np.array([2, -1])}
    expected = model.predict([X[:2], np.ones(2), given["who"]], verbose=0)
    np.testing.assert_allclose(post(client, given, context=1)["outputs"], expected, atol=1e-5)
    for bad in (3, -2, 0.5):
        detail = post(client, given | {"who": np.array([0, bad])}, context=1)["detail"]
        assert "`inputs.who` must hold ids from 0 to 2" in detail


@pytest.mark.one_backend
def test_a_model_whose_rows_depend_on_others_is_refused(refusal, write_onnx):
    stateful = keras.Sequential([keras.Input((4, 2), 1), layers.SimpleRNN(1, stateful=True)])
    assert "is stateful" in refusal(stateful)
    frames = keras.Input((5, 3))
    assert "one entry per row" in refusal(keras.Model(frames, keras.ops.reshape(frames, (-1, 3))))
    graph = "g (float[N, 2] x, float[2] profile) => (float[N, 2] y) { y = Add(x, profile) }"
    assert "is for a device" in refusal(write_onnx(graph, profile={"size": 2}))


@pytest.mark.parametrize("takes_ids", [False, True])
def test_adamatch_is_served_as_it_predicts(start, takes_ids):
    x = keras.Input((2,))
    classifier = plain_model(2) if takes_ids else keras.Model(x, layers.Dense(2)(x))
    model = AdaMatch(classifier, 1, weak=layers.Identity(), strong=layers.Identity())
    expected = model.predict(X, verbose=0)
    np.testing.assert_allclose(post(start(model), X)["outputs"], expected, atol=1e-5)


CUSTOM = """
import keras

class Twice(keras.Layer):
    def call(self, x):
        return 2 * x

@keras.saving.register_keras_serializable("served")
def plus_one(x):
    return x + 1
"""


@pytest.mark.one_backend
def test_custom_layers_come_from_an_import(start, refusal, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_layers.py").write_text(CUSTOM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with mock.patch.dict(keras.saving.get_custom_objects()):
        own = runpy.run_path("my_layers.py", run_name="my_layers")
        stack = [keras.Input((2,)), own["Twice"](), layers.Activation(own["plus_one"])]
        keras.Sequential(stack).save("custom.keras")
    assert "class 'Twice'. Name the module that defines it with --import" in refusal("custom.keras")
    assert "without '.py'" in refusal("custom.keras", "--import", "no_such_layers.py")
    with mock.patch.dict(keras.saving.get_custom_objects()):
        keras_sbn_serve.main(["info", "custom.keras", "--import", "my_layers"])
        assert "shape (rows, 2)" in capsys.readouterr().out
        client = start("custom.keras", "--import", "my_layers")
        assert post(client, [[1, 2]]) == {"outputs": [[3, 5]]}


@pytest.mark.one_backend
def test_flags_must_agree_with_the_names_in_the_file(start, refusal, named_onnx):
    start(named_onnx, "--contexts", "2", "0", "Zoë", "--num-contexts", 3, "--context-input", "who")
    for flags in ("--contexts 0 2 Zoë", "--contexts 2", "--num-contexts 5", "--context-input none"):
        assert f"{flags.split()[0]} disagrees with the file" in refusal(named_onnx, *flags.split())


@pytest.mark.one_backend
def test_only_a_context_model_takes_a_state_folder(refusal, named_onnx, tmp_path):
    for model in (named_onnx, plain_model()):
        assert "--state needs a .keras file" in refusal(model, "--state", tmp_path / "state")
    assert not (tmp_path / "state").exists()


@pytest.mark.one_backend
def test_a_missing_package_is_named(refusal, named_onnx, monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda name: name != "uvicorn")
    assert refusal(named_onnx).endswith("pip install uvicorn")


@pytest.mark.one_backend
def test_info_on_a_model_without_names(tmp_path, capsys):
    model = plain_model()
    model.layers[-1].samples_seen.assign([40, 0, 2])
    model.save(tmp_path / "model.keras")
    keras_sbn_serve.main(["info", str(tmp_path / "model.keras")])
    assert capsys.readouterr().out.splitlines() == [
        "Inputs:",
        "  x: shape (rows, 2), float32",
        "  context: shape (rows), int32, context ids",
        "Contexts (3), with the rows that each has seen:",
        *("  id 0: 40", "  id 1: 0", "  id 2: 2"),
    ]


@pytest.mark.skipif(keras.config.backend() not in EXPORTERS, reason="jax2onnx is slow")
def test_a_context_model_and_its_export_hold_the_same_names(start, model_file, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    pytest.importorskip(EXPORTERS[keras.config.backend()])
    model, contexts = keras.saving.load_model(model_file), [0, "ann", None] * 2
    model.adapt(X + 2, 0)
    model.adapt(X[:5] - 2, "ann")
    model.remove(3)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    expected = model.predict(X, context=contexts, verbose=0)
    for path in (tmp_path / "model.keras", tmp_path / "model.onnx"):
        outputs = post(start(path), X, context=contexts)["outputs"]
        np.testing.assert_allclose(outputs, expected, atol=1e-4)
        keras_sbn_serve.main(["info", str(path)])
        assert capsys.readouterr().out.splitlines()[-2:] == ["  'ann': 5", "  0: 6"]
