"""The routes."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from keras_sbn_serve import bodies
from keras_sbn_serve.access import Access
from keras_sbn_serve.batching import Batcher
from keras_sbn_serve.limits import MAX_HEAD_BYTES
from keras_sbn_serve.messages import (
    CheckSite,
    choose_format,
    json_response,
    read_body,
    refusal_response,
)
from keras_sbn_serve.refusal import Refusal
from keras_sbn_serve.requests import check_query, read_change, read_prediction
from keras_sbn_serve.schema import openapi

if TYPE_CHECKING:  # It imports Keras.
    from keras_sbn_serve.changes import Changes

T = TypeVar("T")


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # Starlette's own `path` would drop a line break from the end of a name.


register_url_convertor("keras_sbn_text", _AnyText())


def create_app(
    batcher: Batcher, changes: "Changes | None", access: Access, max_bytes: int, max_rows: int
) -> Starlette:
    model = batcher.model
    # One thread, so that the parsed lists of only one large body are in memory at a time.
    body_thread = ThreadPoolExecutor(1, "bodies")

    async def convert(size: int, function: Callable[..., T], *args: Any) -> T:
        if size <= bodies.SMALL:  # Handing it to a thread would cost the loop more than doing it.
            return function(*args)
        return await asyncio.wrap_future(body_thread.submit(function, *args))

    async def predict(request: Request) -> Response:
        body, query = await read_body(request, max_bytes), request.query_params.multi_items()
        rows = await convert(len(body), read_prediction, body, query, model, max_rows)
        outputs, lacking = await batcher.predict(rows)
        media_type = choose_format(request, bodies.NPY if bodies.is_npy(body) else bodies.JSON)
        size = sum(y.nbytes for y in outputs.values())
        answer = await convert(size, bodies.encode, outputs, lacking, media_type)
        headers = {"SBN-Fallback": str(len(lacking))} if lacking else None
        return Response(answer, headers=headers, media_type=media_type)

    async def describe(request: Request) -> Response:
        check_query(request.query_params)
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
            "max_head_bytes": MAX_HEAD_BYTES,
            "max_contexts": changes.max_contexts if changes else None,
        }
        return json_response(description)

    async def list_contexts(request: Request) -> Response:
        check_query(request.query_params)
        entries = model.contexts.entries if model.contexts else []
        return json_response({"contexts": [entry.describe() for entry in entries]})

    async def schema(request: Request) -> Response:
        check_query(request.query_params)
        return json_response(openapi(model, max_rows, bool(changes), bool(access.token)))

    async def one_context(request: Request) -> Response:
        access.authorize(request.headers)
        name = request.path_params["name"]
        if request.method in ("GET", "HEAD"):
            return await profile(request, name)
        if not changes:
            cause = "Contexts can be changed only on a server started with --state."
            raise Refusal(cause, 405, {"Allow": "GET, HEAD"})
        if request.method == "DELETE":
            check_query(request.query_params)
            return json_response(await changes.remove(name))
        body, query = await read_body(request, max_bytes), request.query_params.multi_items()
        rows = await convert(len(body), read_change, body, query, model, max_rows)
        return json_response(await changes.measure(name, *rows, afresh=request.method == "PUT"))

    async def profile(request: Request, name: str) -> Response:
        check_query(request.query_params)
        facts, vector = await asyncio.wrap_future(batcher.thread.submit(model.profile, name))
        headers = {"Vary": "Accept", "Cache-Control": "no-store"}
        if choose_format(request, bodies.JSON) == bodies.JSON:
            return json_response(facts | {"profile": vector.tolist()}, headers=headers)
        headers["SBN-Rows"], headers["SBN-Stale"] = str(facts["rows"]), json.dumps(facts["stale"])
        headers["SBN-Version"] = facts["version"]
        return Response(bodies.encode_npy(vector), headers=headers, media_type=bodies.NPY)

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        if changes:
            await asyncio.to_thread(changes.close)

    methods = ["GET", "PUT", "PATCH", "DELETE"]
    return Starlette(
        routes=[
            Route("/predict", predict, methods=["POST"]),
            Route("/", describe),
            Route("/contexts", list_contexts),
            Route("/contexts/{name:keras_sbn_text}", one_context, methods=methods),
            Route("/openapi.json", schema),
        ],
        middleware=[Middleware(CheckSite, access)],
        exception_handlers={Refusal: _refuse, HTTPException: _refuse},
        lifespan=lifespan,
    )


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):  # Starlette's own, for a wrong path or method.
        cause = f"{error.detail}. GET /openapi.json lists the routes."
        error = Refusal(cause, error.status_code, error.headers)
    return refusal_response(error)
