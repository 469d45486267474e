"""HTTP/1.1 by uvicorn, with a bound on each request's head, and refusals that reach the client.

uvicorn's fast parser, httptools, holds headers of any size, takes no URL over 64 kB, and drops the
body of a request that offers `Upgrade: h2c`. Its other one, h11, nearly doubles a request's cost.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from keras_sbn_serve.bodies import JSON
from keras_sbn_serve.limits import LINGER_SECONDS, MAX_HEAD_BYTES, SHUTDOWN_SECONDS
from keras_sbn_serve.refusal import Refusal


def run(app: ASGIApp, host: str, port: int, access_log: bool) -> None:
    uvicorn.run(
        app,
        host=host,
        port=port,
        access_log=access_log,
        proxy_headers=access_log,  # Only that log reads the client's address.
        http=_Protocol,
        ws="none",
        workers=1,  # By default uvicorn reads WEB_CONCURRENCY, which some hosts set.
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )


class _Protocol(HttpToolsProtocol):
    """The parser calls the methods `on_...`."""

    _is_in_request = False
    _held = 0  # The bytes that came since the parser last handed on a head or a part of a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        lingering = _LingeringTransport(transport, lambda: self._is_in_request)
        super().connection_made(cast(asyncio.Transport, lingering))

    def data_received(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        super().data_received(b"")  # This stops the timer for idle connections.
        self._held += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__ or error  # The parser wraps what a method raises.
            invalid = Refusal(f"This is not valid HTTP/1.1: {cause!s:.200}", 400)
            self._refuse(cause if isinstance(cause, Refusal) else invalid)
        else:
            if self._held > MAX_HEAD_BYTES:
                self._refuse(self._too_long())

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse: a request that offered an upgrade, without the offer."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def on_message_begin(self) -> None:
        self._is_in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._held = 0
        if len(self.url) + sum(len(key) + len(x) for key, x in self.headers) > MAX_HEAD_BYTES:
            raise self._too_long()
        if self.parser.get_method() == b"CONNECT":  # The parser takes it for an upgrade.
            raise Refusal("This server is not a proxy.", 501)
        hosts = sum(key == b"host" for key, _ in self.headers)
        if hosts != 1 and self.parser.get_http_version() == "1.1":
            raise Refusal(f"A request must have one `Host` header. Received: {hosts}", 400)
        if not self.parser.should_upgrade():
            self.url, _, query = self.url.partition(b"?")
            super().on_headers_complete()
            self.scope["query_string"] = query  # The app's task has not begun yet.

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_request = False
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _too_long(self) -> Refusal:
        rule = f"The URL and the headers must together be at most {MAX_HEAD_BYTES} bytes."
        if len(getattr(self, "url", b"")) > MAX_HEAD_BYTES // 2:
            return Refusal(f"{rule} Send fewer rows, or give their names and labels in JSON.", 414)
        return Refusal(f"{rule} Send shorter headers.", 431)

    def _refuse(self, refusal: Refusal) -> None:
        """Answers in place of the app, unless the client would take that for another answer."""
        cycle, can_answer = self.cycle, True
        if cycle:  # The app has this request already, or an earlier one of the connection.
            is_this = cycle.scope is self.scope and self._is_in_request
            can_answer = not cycle.response_started if is_this else cycle.response_complete
            cycle.disconnected = True
        if can_answer:
            body = json.dumps({"detail": str(refusal)})
            self.transport.write(
                f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}\r\n"
                f"content-type: {JSON}\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        self._is_in_request = True
        self.transport.close()


class _LingeringTransport:
    """Closes in stages (RFC 9112, section 9.6) while the client is still sending.

    A socket that is closed with bytes unread is reset, and the client then loses the answer.
    """

    def __init__(self, transport: asyncio.Transport, is_receiving: Callable[[], bool]) -> None:
        self._transport, self._is_receiving = transport, is_receiving
        self._is_lingering = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self._is_lingering or self._transport.is_closing()

    def close(self) -> None:
        if self.is_closing() or not self._is_receiving():
            self._transport.close()
            return
        self._is_lingering = True
        with contextlib.suppress(OSError):  # The client may have left already.
            self._transport.write_eof()
        self._transport.resume_reading()
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transport.close)
