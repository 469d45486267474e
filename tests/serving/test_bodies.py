""".npy bodies, and JSON bodies that would be costly to parse."""

import io
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import keras
import numpy as np
import pytest

from keras_sbn_serve import bodies
from keras_sbn_serve.models import Spec
from keras_sbn_serve.refusal import Refusal
from tests.serving.cases import X, from_npy, npy, plain_model, post

pytestmark = pytest.mark.one_backend


def test_npy_of_any_layout_gives_the_answers_of_predict(start):
    model, x = plain_model(), np.round(np.abs(X) * 10)
    client = start(model, "--contexts", "2", "a b", "é")
    expected = model.predict([x, np.array([0, 1, 2, -1, 0, 0])], verbose=0)
    query = {"context": ["2", "a b", "é", "", "2", "2"]}
    for array in (x, np.asfortranarray(x), *(x.astype(t) for t in (">f8", "f2", "u1", "i8"))):
        y = from_npy(client.post("/predict", content=npy(array), params=query))
        assert y.dtype == "float32"
        np.testing.assert_allclose(y, expected, atol=1e-4)


def test_accept_chooses_the_format_of_the_answer(start):
    client = start(plain_model())
    expected = post(client, X)
    as_json, as_npy = json.dumps({"inputs": X.tolist()}), npy(X)
    for accept, body, is_npy in [
        ("text/html, application/json;q=0.9", as_npy, False),
        ("Application/X-NPY", as_json, True),
        ("application/json;q=0, */*", as_json, True),
        ("application/json; Q=0.2, application/x-npy;q=0.3", as_json, True),
        ("application/x-npy;q=0.5, application/*", as_npy, False),
        ("application/x-npy, */*", as_json, True),
        ("application/json, application/x-npy", as_npy, True),
        ("*/*", as_npy, True),
        ("text/html", as_json, False),
    ]:
        response = client.post("/predict", content=body, headers={"accept": accept})
        answer = {"outputs": from_npy(response).tolist()} if is_npy else response.json()
        assert answer == expected, accept


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The body was unpickled",)


def test_a_bad_npy_body_is_named(start):
    client = start(plain_model(), "--max-rows", 6)
    np.savez(archive := io.BytesIO(), x=X)
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**15, 2)}
    np.lib.format.write_array_header_1_0(huge := io.BytesIO(), header)
    for query, body, status, cause in [
        ("", npy(np.array([Trap()])), 400, "allow_pickle=False"),
        ("", npy(X)[:-1], 400, "not a whole .npy file"),
        ("", npy(X)[:20], 400, "not a whole .npy file"),
        ("", huge.getvalue(), 400, "not a whole .npy file"),
        ("", npy(X) * 2, 400, "goes on after it"),
        ("", archive.getvalue(), 400, "not an .npz file"),
        ("", npy(X[0]), 422, "shape (rows, 2). Received: shape (2,)"),
        ("", npy(X[:0]), 422, "not be empty"),
        ("", npy(3.0), 422, "Received: shape ()"),
        ("", npy(X.astype(str)), 422, "must hold numbers. Received: dtype str"),
        ("", npy(X + 1j), 422, "Received: dtype complex64"),
        ("", npy([[0, 1], [np.nan, 1]]), 422, "Received: nan at [1, 0]"),
        ("", npy([[0, 1e39]]), 422, "fit float32. Received: 1e+39"),
        ("", npy(np.zeros(1, [("y", "f4", 2)])), 422, "keys ['x']. Received: keys ['y']"),
        ("", npy(np.zeros((7, 2))), 413, "at most 6 rows"),
        ("contxt=1", npy(X), 422, 'Received: "contxt"'),
        ("Context=1", b'{"inputs": [[1, 2]]}', 422, 'Received: "Context"'),
        ("context=3", npy(X), 422, "from 0 to 2"),
        ("context=nan", npy(X), 422, "from 0 to 2"),
        ("context=0&context=1", npy(X), 422, "one entry per row"),
        ("context=0", b'{"inputs": [[1, 2]], "context": 1}', 422, "not in both"),
    ]:
        response = client.post(f"/predict?{query}", content=body)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), cause


SHAPES = [(), (8,), (24, 8), (224, 224, 3), (None, None, 3), (5, 1, 1)]
UNITS = [b"[" * 400 + b"]" * 400, b"[]", b"{}", b'{"a":0}', b"[0," * 20 + b"0" + b"]" * 20]


# The last units have no more lists per byte than a valid request with free sizes may have.
@pytest.mark.parametrize(
    ("shape", "unit"), [*product(SHAPES[:4], UNITS), *product(SHAPES[4:5], UNITS[:3])], ids=len
)
def test_a_body_of_little_but_lists_is_refused_before_it_is_parsed(shape, unit):
    body = b'{"inputs": [' + b",".join([unit] * (2**23 // (len(unit) + 1))) + b"]}"
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="`inputs` must have shape"):
            bodies.decode_json(body, [Spec(shape, np.dtype("float32"))], 1024)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(body)  # Parsed, it takes from 20 to 45 times its size.


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", [None, '\\"[[{' * 40, "]:" * 100], ids=["none", "open", "close"])
def test_the_densest_valid_body_is_parsed(shape, name):
    sizes = [n or 1 for n in shape]
    rows = max(1, 12_000 // int(np.prod(sizes)))
    request = {
        "context": [name] * rows * bool(name),
        "inputs": np.zeros((rows, *sizes), int).tolist(),
    }
    body = json.dumps(request, separators=(",", ":")).encode()
    assert len(body) > bodies.SMALL
    assert bodies.decode_json(body, [Spec(shape, np.dtype("float32"))], rows) == request


def test_a_large_body_being_parsed_holds_up_no_small_request(start, monkeypatch):
    client = start(keras.Sequential([keras.Input((2,)), keras.layers.Identity()]))
    busy, done, decode = threading.Event(), threading.Event(), bodies.decode_json

    def slow_if_large(body, *arguments):
        if len(body) > bodies.SMALL:
            busy.set()
            assert done.wait(60)
        return decode(body, *arguments)

    monkeypatch.setattr(bodies, "decode_json", slow_if_large)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(client.post, "/predict", content='{"inputs": [[1, 2]]}'.ljust(30_000))
        assert busy.wait(60)
        assert client.get("/").status_code == 200
        assert post(client, [[3, 4]]) == {"outputs": [[3, 4]]}
        done.set()
        assert large.result().json() == {"outputs": [[1, 2]]}
