"""Who may ask the server what."""

import functools
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from keras_sbn_serve.refusal import Refusal, show

TOKEN_VARIABLE = "KERAS_SBN_TOKEN"


class Access(NamedTuple):
    token: str | None
    is_local: bool  # Whether the server listens on a loopback address only.

    @classmethod
    def from_environment(cls, host: str) -> "Access":
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if token and not re.fullmatch("[!-~]+", token):
            raise ValueError(f"{TOKEN_VARIABLE} must be ASCII without spaces, to fit in a header.")
        return cls(token or None, _is_loopback(host))

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Without a token, refuses what a page of another site can make a browser send.

        Such a page can reach a loopback port, and read the answers too if it points its own host
        name there. The browser then gives that name as the `Host`.
        """
        if self.token:
            return
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self.is_local and not _is_local(f"//{host}"):
            raise _foreign("Host", host)
        if origin and origin.partition("//")[2] != host and not _is_local(origin):
            raise _foreign("Origin", origin)

    def authorize(self, headers: Mapping[str, str]) -> None:
        """Refuses a client who may not read or change a context."""
        if not self.token and not self.is_local:
            raise Refusal(f"Beyond loopback, this route needs a server with {TOKEN_VARIABLE}.", 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        given = given.strip() if scheme.lower() == "bearer" else ""
        if self.token and not secrets.compare_digest(given.encode(), self.token.encode()):
            raise Refusal(
                "Send the header `Authorization: Bearer TOKEN`, with the server's token.",
                401,
                {"WWW-Authenticate": "Bearer"},
            )


def _foreign(header: str, value: str) -> Refusal:
    return Refusal(
        f"`{header}` must name this machine, as localhost does, unless the server is started with "
        f"{TOKEN_VARIABLE} set. Received: {show(value)}",
        403,
    )


@functools.lru_cache(16)  # Every request asks.
def _is_local(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
