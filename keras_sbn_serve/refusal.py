"""The error that a client is told about."""

import json
from collections.abc import Mapping
from typing import Any


class Refusal(Exception):
    """A request that cannot be answered: the cause, and the answer's HTTP status and headers."""

    def __init__(
        self, cause: str, status: int = 422, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


def show(value: Any) -> str:
    """A short description of a JSON value of any size."""
    if isinstance(value, list):
        return "a list"
    if isinstance(value, dict):
        text = f"keys {list(value)}"
    else:
        text = json.dumps(value, ensure_ascii=not str(value).isprintable())
    return text if len(text) <= 60 else text[:60] + "..."
