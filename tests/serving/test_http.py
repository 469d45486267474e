"""HTTP itself, over sockets to a server process. Its model is ONNX, so that it starts at once."""

import http.client
import json
import signal
import socket
import sys

import numpy as np
import pytest

from tests.serving.cases import from_npy, npy, post, save_onnx
from tests.serving.servers import command, serving

pytestmark = pytest.mark.one_backend

NAMES = ["a" * 200, "b" * 200]
BODY = b'{"inputs": [[1]]}'
START = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
HEAD_LIMIT = 2**18


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    graph = """add (float[N, 1] x, float[N, 1] who) => (float[N, 1] y) { y = Add(x, who) }"""
    contexts = {"format": 1, "input": "who", "names": [None, *NAMES], "rows": [0] * 3, "pooled": 0}
    path = save_onnx(tmp_path_factory.mktemp("http") / "model.onnx", graph, contexts=contexts)
    return [*command(), "serve", path, "--max-bytes", "20000"]


@pytest.fixture(scope="module")
def client(arguments, tmp_path_factory):
    # Some hosts set WEB_CONCURRENCY, and uvicorn would then decline to start.
    with serving(arguments, tmp_path_factory.mktemp("log"), WEB_CONCURRENCY="2") as client:
        yield client


def sending(client, data):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 600)
    connection.sendall(data)
    return connection


def answer(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return response.status, json.loads(response.read())


def sized(body, *headers):
    return START + b"\r\n".join([*headers, b"Content-Length: %d" % len(body), b"", body])


LARGE = b" " * 2**24  # More than the sockets' buffers hold.
REFUSED = {
    "stated size": (START + b"Content-Length: 20001\r\n\r\n", 413, "at most 20000 bytes"),
    "expectation": (START + b"Expect: 100-continue\r\nContent-Length: 20001\r\n\r\n", 413, "20000"),
    "chunks": (
        START + b"Transfer-Encoding: chunked\r\n\r\n" + b"1000\r\n%s\r\n" % LARGE[:4096] * 5,
        413,
        "at most 20000 bytes",
    ),
    "large body": (sized(LARGE), 413, "at most 20000 bytes"),
    "large body, closing": (sized(LARGE, b"Connection: close"), 413, "at most 20000 bytes"),
    "large body, wrong path": (
        sized(LARGE, b"Connection: close").replace(b"/predict", b"/predicts", 1),
        404,
        "lists the routes",
    ),
    "gzip": (sized(BODY, b"Content-Encoding: gzip"), 415, "must not be compressed"),
    "header": (sized(BODY, b"Cookie: " + b"a" * HEAD_LIMIT), 431, f"at most {HEAD_LIMIT} bytes"),
    "endless header": (START + b"Cookie: a" + LARGE, 431, f"at most {HEAD_LIMIT} bytes"),
    "URL": (b"GET /?%s HTTP/1.1\r\nHost: localhost\r\n\r\n" % (b"a" * HEAD_LIMIT), 414, "in JSON"),
    "endless URL": (b"GET /?" + b"a" * len(LARGE), 414, "in JSON"),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400, "Host"),
    "bad length": (START + b"Content-Length: many\r\n\r\n" + LARGE, 400, "Content-Length"),
    "bad chunk": (START + b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n", 400, "chunk"),
    "endless trailer": (
        START + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: a" + LARGE,
        431,
        "bytes",
    ),
    "long path": (b"GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n" % (b"a" * 2**16), 400, "too long"),
    "tunnel": (b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n", 501, "not a proxy"),
    "not HTTP": (b"\x16\x03\x01" + LARGE, 400, "not valid HTTP"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_client_that_reads_only_after_sending_gets_the_refusal(client, case):
    request, status, cause = REFUSED[case]
    with sending(client, request) as connection:
        found, refusal = answer(connection)
    assert (found, cause in refusal["detail"]) == (status, True), refusal
    assert post(client, [[1]]) == {"outputs": [[1]]}


def test_the_query_has_room_for_the_most_rows_with_the_longest_names(client):
    query = "&".join(f"context={name}" for name in NAMES * 512).encode()
    request = sized(npy(np.zeros((1024, 1))), b"Accept: application/json")
    with sending(client, request.replace(b"/predict", b"/predict?" + query, 1)) as connection:
        assert answer(connection) == (200, {"outputs": [[1], [2]] * 512})


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
def test_an_offer_to_upgrade_is_ignored(client, protocol):
    request = sized(BODY, b"Connection: Upgrade", b"Upgrade: " + protocol)
    with sending(client, request) as connection:
        assert answer(connection) == (200, {"outputs": [[1]]})
        connection.sendall(request[:-5])
        assert post(client, [[2]]) == {"outputs": [[2]]}
        connection.sendall(request[-5:])
        assert answer(connection) == (200, {"outputs": [[1]]})


def test_a_refusal_is_never_taken_for_an_earlier_requests_answer(client):
    with sending(client, sized(BODY)) as connection:
        assert answer(connection)[0] == 200
        connection.sendall(b"?\r\n")
        assert answer(connection)[0] == 400
    with sending(client, sized(BODY) + b"?\r\n") as connection:
        assert not connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_stalled_client_holds_up_neither_others_nor_the_end(arguments, tmp_path):
    shorter = "from keras_sbn_serve import limits, main; limits.SHUTDOWN_SECONDS = 0.5; main()"
    program = [sys.executable, "-c", shorter, *arguments[len(command()) :]]
    with serving(program, tmp_path) as client, sending(client, sized(BODY)[:-1]) as stalled:
        assert from_npy(client.post("/predict", content=npy([[2]]))).tolist() == [[2]]
        client.process.terminate()
        assert client.process.wait(600) in (0, -signal.SIGTERM)
        assert answer(stalled)[0] == 503
