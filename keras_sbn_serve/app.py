"""The routes."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from keras_sbn_serve import bodies
from keras_sbn_serve.batching import Batcher
from keras_sbn_serve.refusal import Refusal
from keras_sbn_serve.requests import read_change, read_prediction
from keras_sbn_serve.schema import openapi

if TYPE_CHECKING:  # It imports Keras.
    from keras_sbn_serve.changes import Changes

T = TypeVar("T")


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # Starlette's own `path` would drop a line break from the end of a name.


register_url_convertor("keras_sbn_text", _AnyText())


def create_app(
    batcher: Batcher,
    max_bytes: int,
    max_rows: int,
    changes: "Changes | None" = None,
    token: str | None = None,
) -> Starlette:
    model = batcher.model
    # One thread, so that the parsed lists of only one large body are in memory at a time.
    body_thread = ThreadPoolExecutor(1, "bodies")

    async def convert(size: int, function: Callable[..., T], *args: Any) -> T:
        if size <= bodies.SMALL:  # Handing it to a thread would cost the loop more than doing it.
            return function(*args)
        return await asyncio.wrap_future(body_thread.submit(function, *args))

    async def describe(request: Request) -> Response:
        contexts = model.contexts
        description = {
            "inputs": {
                name: {"shape": [None, *spec.shape], "dtype": spec.dtype.name}
                for name, spec in model.data_inputs.items()
            },
            "num_contexts": len(contexts.entries) if contexts else None,
            "context_names": contexts.names if contexts else [],
            "max_bytes": max_bytes,
            "max_rows": max_rows,
        }
        return _json(description)

    async def predict(request: Request) -> Response:
        body = await _read_body(request, max_bytes)
        query = request.query_params.multi_items()
        rows = await convert(len(body), read_prediction, body, query, model, max_rows)
        outputs = await batcher.predict(rows)
        media_type = _choose_format(request, body)
        size = sum(y.nbytes for y in outputs.values())
        answer = await convert(size, bodies.encode, outputs, media_type)
        return Response(answer, media_type=media_type)

    async def list_contexts(request: Request) -> Response:
        entries = model.contexts.entries if model.contexts else []
        return _json({"contexts": [{"name": entry.name, "rows": entry.rows} for entry in entries]})

    async def schema(request: Request) -> Response:
        return _json(openapi(model, max_rows, changes is not None, token is not None))

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/", describe),
        Route("/contexts", list_contexts),
        Route("/openapi.json", schema),
    ]
    if changes:

        async def change(request: Request) -> Response:
            _authorize(request, token)
            name, is_put = request.path_params["name"], request.method == "PUT"
            if request.method == "DELETE":
                return _json(await changes.remove(name))
            body = await _read_body(request, max_bytes)
            query = request.query_params.multi_items()
            rows = await convert(len(body), read_change, body, query, model, max_rows, is_put)
            return _json(await changes.measure(name, *rows, afresh=is_put))

        path = "/contexts/{name:keras_sbn_text}"
        routes.append(Route(path, change, methods=["PUT", "PATCH", "DELETE"]))

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        if changes:
            await asyncio.to_thread(changes.close)

    handlers = {Refusal: _refuse, HTTPException: _refuse}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def _json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), status, headers, bodies.JSON)


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, Refusal):
        return _json({"detail": str(error)}, error.status)
    detail = error.detail
    if error.status_code == 404 and request.method != "GET" and "/contexts/" in request.url.path:
        detail += ": contexts can be changed only on a server started with --state."
    return _json({"detail": detail}, error.status_code, error.headers)


def _authorize(request: Request, token: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    given = given.strip() if scheme.lower() == "bearer" else ""
    if token and not secrets.compare_digest(given.encode(), token.encode()):
        cause = "A change needs the header `Authorization: Bearer TOKEN`, with the server's token."
        raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})


def _choose_format(request: Request, body: bytes) -> str:
    """The first of the two formats that `Accept` names, or else the request's own."""
    for item in request.headers.get("accept", "").split(","):
        if (media_type := item.partition(";")[0].strip()) in (bodies.JSON, bodies.NPY):
            return media_type
    return bodies.NPY if bodies.is_npy(body) else bodies.JSON


async def _read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"The body must be at most {max_bytes} bytes (--max-bytes). Send fewer rows."
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise Refusal(too_large, 413)
    body = bytearray()
    try:
        async for chunk in request.stream():  # A chunked body does not state its size.
            body += chunk
            if len(body) > max_bytes:
                raise Refusal(too_large, 413)
    except ClientDisconnect:
        raise Refusal("The connection closed before the body ended.", 400) from None
    return bytes(body)
