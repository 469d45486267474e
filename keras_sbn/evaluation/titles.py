"""Users' names as they appear in tables and pictures."""


def printable(name: str) -> str:
    """`name` on one line, with line breaks and control characters written as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def shorten(name: str, length: int = 28) -> str:
    """As `printable`, within `length`. Long names tend to differ at an end, so the middle goes."""
    name, head = printable(name), length // 3
    return name if len(name) <= length else f"{name[:head]}..{name[head + 2 - length :]}"
