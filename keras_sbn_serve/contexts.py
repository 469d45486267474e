"""A served model's contexts, and the way from a request's `context` to their ids."""

import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

from keras_sbn_serve.limits import MAX_NAME_LENGTH
from keras_sbn_serve.refusal import Refusal, show

UNKNOWN = -1
Name = str | int


class Context(NamedTuple):
    id: int
    name: Name | None = None
    rows: int | None = None  # Those that it was measured on, where the file says.
    stale: bool = False  # Whether the model has been trained since.

    def describe(self) -> dict[str, Name | bool | None]:
        return {"name": self.name, "rows": self.rows, "stale": self.stale}


class Contexts:
    """The contexts at one moment. A change makes a new object, so any thread may read this one.

    Args:
        input: The name of the model's input that takes the ids.
        entries: The contexts, in the order in which they are listed.
        pooled: The id of a `ContextModel`'s pooled context. Such a model is asked by name only,
            so that the number of a subject who was removed cannot be taken for an id.
    """

    def __init__(self, input: str, entries: Iterable[Context], pooled: int | None = None) -> None:
        self.input = input
        self.entries = list(entries)
        self.by_name_only = pooled is not None
        self.unknown = UNKNOWN if pooled is None else pooled
        self.names = [entry.name for entry in self.entries if entry.name is not None]
        # A URL holds only text, so subject 3 and "3" are one name.
        self.by_text = {str(entry.name): entry for entry in self.entries if entry.name is not None}
        if len(self.by_text) < len(self.names):
            twice = next(n for n in self.names if self.by_text[str(n)].name != n)
            raise ValueError(
                f"The model has a number and a string both named {twice}, which a URL cannot "
                "tell apart. Remove one of them."
            )

    def ids(self, context: Any, rows: int, fallback: bool) -> tuple[list[int], list[Name]]:
        """Each row's id, and the names that `fallback` has taken for unknown.

        Checked here, because a compiled or exported model cannot raise on a bad id.
        """
        is_list = isinstance(context, list)
        if is_list and len(context) != rows:
            raise Refusal(
                f"A `context` list must have one entry per row, {rows}. Received: {len(context)}"
            )
        ids, lacking = [], []
        for row, item in enumerate(context if is_list else [context]):
            item = int(item) if type(item) is float and item.is_integer() else item
            found = self._id(item)
            if found is None and fallback and self._is_name(item):
                found = self.unknown
                lacking.append(item)
            if found is None:
                where = f" in row {row}" if is_list else ""
                raise Refusal(
                    f"`context` must be {self._rule(item)}. Received: {show(item)}{where}"
                )
            ids.append(found)
        return ids if is_list else ids * rows, list(dict.fromkeys(lacking))

    def _is_name(self, item: Any) -> bool:
        return type(item) is str or (type(item) is int and self.by_name_only)

    def _id(self, item: Any) -> int | None:
        if self._is_name(item):
            if entry := self.by_text.get(str(item)):
                return entry.id
        elif type(item) is int and 0 <= item < len(self.entries):
            return item
        return self.unknown if item in (None, UNKNOWN, str(UNKNOWN)) else None

    def _rule(self, item: Any) -> str:
        names = f"one of the names {self.names}"
        if len(self.names) > 10:
            names = f"one of the {len(self.names)} names that GET /contexts lists"
        if self.by_name_only:
            return f"{names}, or null for unknown"
        rule = f"a whole number from 0 to {len(self.entries) - 1}, or -1 for unknown"
        if self.names:
            return f"{names}, {rule}"
        return rule + " (the server was given no names with --contexts)" * isinstance(item, str)


def check_new_name(text: str) -> None:
    """Refuses a name that a client may not give to a new context."""
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise Refusal(
            f"A name must have from 1 to {MAX_NAME_LENGTH} characters. Received: {len(text)}"
        )
    # The server has put U+FFFD for bytes that are not UTF-8, which would merge different names.
    if "\ufffd" in text or any(unicodedata.category(c) == "Cc" for c in text):
        raise Refusal(
            "A name must be percent-encoded UTF-8 without control characters. "
            f"Received: {show(text)}"
        )
