"""What HTTP itself asks of a request and its answer, whatever the route."""

import asyncio
import json
import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from keras_sbn_serve.access import Access
from keras_sbn_serve.bodies import JSON, NPY
from keras_sbn_serve.refusal import Refusal, show


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), status, headers, JSON)


def refusal_response(refusal: Refusal) -> Response:
    return json_response({"detail": str(refusal)}, refusal.status, refusal.headers)


class CheckSite:
    """Middleware that refuses a request from another site, before any route sees it."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            try:
                self._access.check_site(Headers(scope=scope))
            except Refusal as refusal:
                answer = refusal_response(refusal)
        await answer(scope, receive, send)


async def read_body(request: Request, max_bytes: int) -> bytes:
    coding = request.headers.get("content-encoding", "identity")
    if coding.lower() != "identity":
        cause = f"The body must not be compressed. Received: Content-Encoding {show(coding)}"
        raise Refusal(cause, 415, {"Accept-Encoding": "identity"})
    body, size = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if size <= max_bytes:
            async for chunk in request.stream():  # A chunked body does not state its size.
                body += chunk
                if (size := len(body)) > max_bytes:
                    break
    except ClientDisconnect:
        raise Refusal("The connection closed before the body ended.", 400) from None
    except asyncio.CancelledError:  # By uvicorn, which has waited long enough after SIGTERM.
        raise Refusal("The server is shutting down.", 503) from None
    if size > max_bytes:
        cause = f"The body must be at most {max_bytes} bytes (--max-bytes). Send fewer rows."
        raise Refusal(cause, 413, {"Connection": "close"})
    return bytes(body)


def choose_format(request: Request, default: str) -> str:
    """The format to which `Accept` gives the most weight (RFC 9110, section 12.5.1)."""
    weights: dict[str, float] = {}
    for item in ",".join(request.headers.getlist("accept")).lower().split(","):
        weight = re.search(r";\s*q=([01](\.[0-9]*)?)", item)
        weights.setdefault(item.partition(";")[0].strip(), float(weight[1]) if weight else 1.0)

    def rank(media_type: str) -> tuple[float, bool, bool]:
        ranges = (media_type, "application/*", "*/*")  # The most specific one counts.
        weight = next((weights[name] for name in ranges if name in weights), 0.0)
        return weight, weight > 0 and media_type in weights, media_type == default

    return max((JSON, NPY), key=rank)
