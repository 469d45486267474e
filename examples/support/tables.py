"""CSV files, read as spreadsheets save them and written so that spreadsheets run nothing.

A file is UTF-8 with a header row, and is separated by commas, semicolons or tabs. Site names that
differ only in surrounding spaces or letter case are the same site. An empty cell, `?` or `NA` is a
missing number, and an ambiguous one is an error that names its line: `1,234`, or `1.250` between
semicolons. Text such as `=1+1` is written with an apostrophe.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

_MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
# A spreadsheet takes a cell that starts like this for a formula, unless an apostrophe leads.
# Depending on its language, it also starts a cell after a semicolon, a tab or a line break.
_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"(?=['\s\"]*[=+\-@])"
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_UNGROUPED = (
    "unambiguous, but in a file with semicolons 1.250 can mean 1250. Write it as 1250 or 1.2500, "
    "or separate the cells by commas"
)


@dataclass(frozen=True)
class Table:
    """Trimmed cells under lower-case column names. `lines` holds each row's line in the file."""

    path: Path
    columns: list[str]
    rows: list[dict[str, str]]
    lines: list[int]
    delimiter: str

    def numbers(self, column: str, *, allow_missing: bool = True) -> np.ndarray:
        """A column of floats, with NaN where a value is missing."""
        values = np.full(len(self.rows), np.nan)
        for index, row in enumerate(self.rows):
            # Where spreadsheets separate by semicolons, they group thousands by points.
            if self.delimiter == ";" and _THOUSANDS.fullmatch(row[column]):
                self._refuse(index, column, _UNGROUPED)
            if _NUMBER.fullmatch(row[column]) and np.isfinite(float(row[column])):
                values[index] = float(row[column])
            elif not (allow_missing and row[column].lower() in _MISSING):
                self._refuse(index, column, "a plain number, such as 1234.5")
        return values

    def names(self, column: str) -> list[str]:
        """A column of names. Those that differ only in case or spacing get one spelling."""
        if not self.rows:
            raise ValueError(f"{self.path} has no rows under its column names.")
        cells = [" ".join(row[column].split()) for row in self.rows]
        keys = {cell: _spelling(cell) for cell in cells}
        for index, cell in enumerate(cells):
            if not keys[cell] or any(unicodedata.category(letter) == "Cc" for letter in cell):
                self._refuse(index, column, "a name, without control characters")
        if re.fullmatch(r"(grand )?totals?:?|sum|average|mean", keys[cells[-1]]):
            self._refuse(-1, column, "a name; delete the row of totals")
        spellings: dict[str, str] = {}
        for cell, _ in Counter(cells).most_common():
            spellings.setdefault(keys[cell], cell)
        return [spellings[keys[cell]] for cell in cells]

    def _refuse(self, index: int, column: str, wanted: str) -> NoReturn:
        raise ValueError(
            f"{self.path}, line {self.lines[index]}: {column!r} must be {wanted}. "
            f"Received: {self.rows[index][column]!r}"
        )


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Reads a UTF-8 file whose first row names its columns, among them the `required` ones."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        header = text.lstrip().partition("\n")[0]
        delimiter = csv.Sniffer().sniff(header, ",;\t|").delimiter
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        numbered = [(reader.line_num, [_unescape(cell.strip()) for cell in row]) for row in reader]
    except (UnicodeError, csv.Error) as error:
        raise ValueError(
            f'{path} must be saved as "CSV UTF-8", with the column names in its first row: {error}'
        ) from error
    if text.count('"') % 2 and "\n" in "".join(numbered[-1][1]):
        start = numbered[-2][0] + 1 if len(numbered) > 1 else 1
        raise ValueError(f"{path}, line {start}: a quotation mark is opened and never closed.")
    records = {line: cells for line, cells in numbered if any(cells)}
    names = [name.lower() for name in records.pop(min(records))] if records else []
    columns = [name for name in names if name]
    if not set(required) <= set(columns) or len(set(columns)) < len(columns):
        raise ValueError(
            f"The first row of {path} must name each column once, among them {list(required)}. "
            f"Received: {columns}"
        )
    for line, cells in records.items():
        named = sum(map(bool, names[: len(cells)]))
        if named < len(columns) or any(cells[len(names) :]):
            raise ValueError(
                f"{path}, line {line}: the row has {len(cells)} cells, but the first row has "
                f"{len(names)}. Received: {cells}"
            )
    rows = [
        {name: cell for name, cell in zip(names, cells, strict=False) if name}
        for cells in records.values()
    ]
    return Table(path, columns, rows, list(records), delimiter)


def format_table(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """The content of a CSV file that `read_table` reads back."""
    text = io.StringIO()
    # The default line ending also makes the writer quote a cell that holds either of its halves.
    writer = csv.writer(text)
    writer.writerow(map(_escape, columns))
    writer.writerows([_escape(str(row[column])) for column in columns] for row in rows)
    return text.getvalue().encode()


def _spelling(name: str) -> str:
    """`name` without its case, and without invisible marks such as a zero-width space."""
    visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
    return unicodedata.normalize("NFKC", visible).casefold().strip()


def _escape(cell: str) -> str:
    return cell if _NUMBER.fullmatch(cell) else re.sub(_START + _FORMULA, "'", cell)


def _unescape(cell: str) -> str:
    return re.sub(f"{_START}'{_FORMULA}", "", cell)
