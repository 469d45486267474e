"""Plain `model.export` with a free batch size, each file run in its real runtime."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

from keras_sbn import KMeansAssignment, WSConv2D
from tests.layers.sbn.cases import ids, normal, trained
from tests.running import BACKEND

X = normal((5, 4, 4, 2))


def saved_model(model, folder):
    tf = pytest.importorskip("tensorflow")
    model.export(str(folder / "model"), verbose=False)
    loaded = tf.saved_model.load(str(folder / "model"))
    return lambda inputs: loaded.serve(inputs).numpy()


def by_name(model, inputs):
    if isinstance(inputs, dict):
        return inputs
    return dict(zip((x.name for x in model.inputs), keras.tree.flatten(inputs), strict=True))


def onnx(model, folder):
    runtime = pytest.importorskip("onnxruntime")
    model(model.input)  # Keras refuses a model never called, and on JAX `predict` does not count.
    model.export(str(folder / "model.onnx"), format="onnx", verbose=False)
    session = runtime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, by_name(model, inputs))[0]


def litert(model, folder):
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    model.export(str(folder / "model.tflite"), format="litert", verbose=False)
    signature = runtime.Interpreter(str(folder / "model.tflite")).get_signature_runner()
    return lambda inputs: next(iter(signature(**by_name(model, inputs)).values()))


RUNTIMES = {
    "tensorflow": [saved_model, onnx, litert],
    "jax": [pytest.param(saved_model, marks=pytest.mark.several_backends), onnx],
    "torch": [onnx],
}
every_runtime = pytest.mark.parametrize("export", RUNTIMES[BACKEND])


def network(images, context):
    x = WSConv2D(3, 3, padding="same")(images)
    x = trained((5, 4, 4, 3), seen=[1, 0, 1])([x, context])
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(x))
    return trained((5, 3), per_context_affine=True)([x, context])


@every_runtime
@pytest.mark.parametrize("form", ["list", "dict"])
def test_known_unknown_and_bad_ids(export, form, tmp_path):
    def pack(images, context):
        return [images, context] if form == "list" else {"images": images, "context": context}

    images = keras.Input(X.shape[1:], name="images")
    # Ids as integers, and as the floats of a default `keras.Input`.
    dtype = "int32" if form == "list" else "float32"
    context = keras.Input((), dtype=dtype, name="context")
    model = keras.Model(pack(images, context), network(images, context))
    batches = [ids(0, 2, 2, 0, 0), ids(0, -1, 1, 2, -1), ids(-1), ids(2, 0)]
    batches = [pack(X[: len(batch)], batch.astype(dtype)) for batch in batches]
    expected = [model.predict(batch, verbose=0) for batch in batches]
    run = export(model, tmp_path)
    for batch, wanted in zip(batches, expected, strict=True):
        assert_allclose(run(batch), wanted, atol=1e-4)

    bad = pack(X, ids(0, 3, -2, 0, 0).astype(dtype))
    if export is saved_model and BACKEND == "tensorflow":
        with pytest.raises(Exception, match="from 0 to 2"):
            run(bad)
    else:
        y = run(bad)
        assert np.isnan(y[1:3]).all()
        assert_allclose(y[[0, 3, 4]], expected[0][[0, 3, 4]], atol=1e-4)


@every_runtime
def test_kmeans_contexts(export, tmp_path):
    images, assignment = keras.Input(X.shape[1:], name="images"), KMeansAssignment(3)
    model = keras.Model(images, network(images, assignment(images)))
    assignment.adapt(X, seed=0)
    expected = model.predict(X, verbose=0)
    run = export(model, tmp_path)
    for rows in (5, 1):
        assert_allclose(run(X[:rows]), expected[:rows], atol=1e-4)
