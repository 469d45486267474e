"""One exported file for all users, run in the runtimes that devices have."""

import json

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

from keras_sbn import ContextModel, SupervisedBatchNormalization
from tests.adaptation.heads import add_user, run_as
from tests.running import BACKEND
from tests.test_export import every_runtime

X = np.random.default_rng(0).normal(size=(5, 6, 2)).astype("float32")


@keras.saving.register_keras_serializable(package="test_profile")
class Block(layers.Layer):
    """A norm that no graph shows, on another axis than the last."""

    def build(self, input_shape):
        self.norm = layers.BatchNormalization(axis=1, center=False)
        self.norm.build(input_shape)

    def call(self, x):
        return self.norm(x)


def converted():
    stack = [layers.Conv1D(3, 3), Block(), layers.ReLU(), layers.GlobalAveragePooling1D()]
    stack += [layers.BatchNormalization(), layers.Dense(3, "softmax")]
    network = keras.Sequential([keras.Input((6, 2), name="signal"), *stack])
    return ContextModel(network, ["ann"], input_axis=-1, per_context_affine=True)


def with_own_layers():
    inputs = {"signal": keras.Input((6, 2), name="signal"), "who": keras.Input((1,), name="who")}
    x = SupervisedBatchNormalization(2, priors=[1, 3])([inputs["signal"], inputs["who"]])
    return ContextModel(keras.Model(inputs, layers.Dense(2, "tanh")(x)), ["ann", "bo"])


def onnx(model, path):
    runtime = pytest.importorskip("onnxruntime")
    model.export(path, format="onnx", verbose=False, profile_input=True)
    session = runtime.InferenceSession(path)
    facts = json.loads(session.get_modelmeta().custom_metadata_map["keras_sbn.profile"])
    assert (facts["version"], facts["size"]) == (model.version, len(model.profile()))
    operations = {node.op_type for node in pytest.importorskip("onnx").load(path).graph.node}
    assert not operations & {"If", "Loop"}
    return lambda x, profile: session.run(None, {"signal": x, "profile": profile})[0]


def litert(model, path):
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    model.export(path, format="litert", verbose=False, profile_input=True)
    run = runtime.Interpreter(str(path)).get_signature_runner()
    return lambda x, profile: next(iter(run(signal=x, profile=profile).values()))


CASES = [(converted, onnx), pytest.param(with_own_layers, onnx, marks=pytest.mark.one_backend)]


@pytest.mark.parametrize(
    ("build", "export"), CASES + [(converted, litert)] * (BACKEND == "tensorflow")
)
def test_one_file_serves_a_later_user_and_reveals_no_earlier_one(build, export, tmp_path):
    model, path = build(), tmp_path / f"model.{'onnx' if export is onnx else 'tflite'}"
    secret = add_user(model, "Wilhelmina")
    run = export(model, path)
    content = path.read_bytes()
    assert b"Wilhelmina" not in content
    for key in secret.keys() & {"0/moving_mean", "1/gamma", "head/kernel", "head/label_means"}:
        assert secret[key].ravel()[:2].tobytes() not in content

    add_user(model, "later", seed=1)
    for name, rows in [("later", 5), (None, 1), ("Wilhelmina", 2)]:
        assert_allclose(
            run(X[:rows], model.profile(name)), run_as(model, X[:rows], name), atol=1e-4
        )

    profile = model.profile("later")
    for wrong in (profile[:-1], np.append(profile, profile[:1])):
        with pytest.raises(Exception, match=r"profile|SPLIT"):
            run(X, wrong)
    kernel = model.network.get_layer(index=-1 if model.context_table.head is None else -2).kernel
    kernel.assign(kernel.numpy() + 0.1)
    with pytest.raises(
        Exception, match="another version or lineage" if export is onnx else "index out of bounds"
    ):
        run(X, model.profile("later"))


@every_runtime
def test_an_export_that_takes_ids_has_each_contexts_classifier(export, tmp_path):
    stack = [keras.Input((6, 2), name="signal"), layers.Flatten(), layers.Dense(3, "softmax")]
    model = ContextModel(keras.Sequential(stack), ["ann"])
    add_user(model, "carl")
    inputs = [X, model.encode(["carl", None, "ann", "carl", "carl"])]
    found = export(model.network, tmp_path)(inputs)
    assert_allclose(found, model.predict_on_batch(inputs), atol=1e-4)
