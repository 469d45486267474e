"""Small models and bodies."""

import io
import json
from urllib.parse import quote

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_sbn import ContextModel, SupervisedBatchNormalization

EXPORTERS = {"tensorflow": "tf2onnx", "torch": "onnxscript"}
X = np.random.default_rng(0).normal(size=(6, 2)).astype("float32")


def trained(num_contexts):
    layer = SupervisedBatchNormalization(num_contexts)
    layer.build([(None, 2), (None,)])
    layer.set_weights([np.random.uniform(1, 2, w.shape) for w in layer.weights])
    return layer


def plain_model(num_contexts=3, name="context"):
    x, context = keras.Input((2,), name="x"), keras.Input((), dtype="int32", name=name)
    return keras.Model([x, context], trained(num_contexts)([x, context]))


def rows(seed, count=8):
    """Rows of a context that lies apart from that of any other seed."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, 2)) + 3 * rng.normal(size=2)).astype("float32")


def context_model(names, inputs=None, gain=0.75):
    inputs = keras.Input((2,), name="x") if inputs is None else inputs
    flat = keras.tree.flatten(inputs)
    x = keras.layers.Concatenate()(flat) if len(flat) > 1 else flat[0]
    dense = keras.layers.Dense(2, "softmax", kernel_initializer=keras.initializers.Identity(gain))
    model = ContextModel(keras.Model(inputs, dense(keras.layers.BatchNormalization()(x))), names)
    # Each class raises one value, and contexts differ by offsets, so that adapting is called for.
    y = np.arange(32 * len(names)) % 2
    x = np.concatenate([rows(100 + k, 32) for k in range(len(names))]) + 3 * np.eye(2)[y]
    x = keras.tree.map_structure(lambda _: x.astype("float32"), inputs)
    model.set_reference(x, y, [name for name in names for _ in range(32)])
    return model


def save_onnx(path, graph, **metadata):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.helper.set_model_props(
        model, {f"keras_sbn.{k}": json.dumps(x) for k, x in metadata.items()}
    )
    onnx.save(model, path)
    return path


def send(client, method, name, x=None, **fields):
    body = None if x is None else {"inputs": as_lists(x), **fields}
    return client.request(method, f"/contexts/{quote(str(name), safe='')}", json=body)


def predictions(client, x=X):
    """What the server answers for each context that it lists, and the rows that each has seen."""
    return {
        entry["name"]: (post(client, x, context=entry["name"])["outputs"], entry["rows"])
        for entry in client.get("/contexts").json()["contexts"]
    }


def check(client, model):
    served = predictions(client)
    assert {name: seen for name, (_, seen) in served.items()} == model.rows_seen
    listed = client.get("/contexts").json()["contexts"]
    assert {entry["name"] for entry in listed if entry["stale"]} == set(model.stale_contexts)
    names = [*served, None]
    expected = model.predict(
        np.tile(X, (len(names), 1)), context=np.repeat(names, len(X)).tolist(), verbose=0
    )
    outputs = [y for y, _ in served.values()] + [post(client, X)["outputs"]]
    assert_allclose(np.concatenate(outputs), expected, atol=1e-5)


def as_lists(arrays):
    return keras.tree.map_structure(lambda x: np.asarray(x).tolist(), arrays)


def post(client, inputs, **fields):
    return client.post("/predict", json={"inputs": as_lists(inputs), **fields}).json()


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def from_npy(response):
    assert response.headers["content-type"] == "application/x-npy", response.text
    return np.load(io.BytesIO(response.content))


def retrain(model, *names):
    """Trains `model` a little further, on these contexts."""
    shape = model.network.inputs[0].shape[1:]
    x = np.random.default_rng(0).normal(1, 2, (16 * len(names), *shape)).astype("float32")
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    model.fit(x, (x[:, 0] > 1).astype(int), context=[*names] * 16, batch_size=32, verbose=0)
    return model
