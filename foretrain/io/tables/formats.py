"""Each file format, read into a frame whose index is the row number that the user sees."""

import collections
import csv
import dataclasses
import functools
import itertools
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pandas as pd

from foretrain.io.errors import InputError, listing, named, suggest
from foretrain.io.numbers import readings
from foretrain.io.tables import stray_rows

_HEAD_ROWS = 50
_CHUNK_ROWS = 50_000
_SEPARATORS = "\t;,|"
_RANKED_CELLS = 200  # Of a row, which are enough to tell names from numbers.
_END = "\0end of file"  # Read after the last line. A quote that is still open swallows it.


@dataclasses.dataclass
class Cells:
    """A file's frame, and what the file had besides."""

    frame: pd.DataFrame
    separator: str = ""
    left_out: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    last_cell_is_cut: bool = False


def column_key(name: object) -> str:
    """What is left of a column's name once case, spaces and punctuation are set aside."""
    return _key(str(name))


@functools.lru_cache(2**15)
def _key(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-./()\[\]:\ufeff]", "", text)


def check_size(source: str, rows: int, max_rows: int | None) -> None:
    if max_rows is not None and rows > max_rows:
        raise InputError(
            f"{source} has more than {max_rows:,} rows, which is the limit. "
            "Keep only the rows that you need."
        )


def _header_rank(row: Sequence[object], expected: frozenset[str]) -> tuple[int, float]:
    """How much a row looks like the header: the names that it has, then its filled cells."""
    cells = [str(cell) for cell in row if cell is not None and str(cell).strip()]
    known = len(expected.intersection(column_key(c) for c in cells if not c[-1].isdigit()))
    numbers = [bool(readings(cell)) for cell in cells[:_RANKED_CELLS]]
    # A column may have no title, as an index has none. So a number counts for only half a cell.
    return known, (len(cells) - sum(numbers) / 2) * (2 * sum(numbers) <= len(numbers))


def _find_header(head: Sequence[Sequence[object]], expected: frozenset[str]) -> tuple[int, Any]:
    ranks = [_header_rank(row, expected) for row in head] or [(0, 0)]
    return ranks.index(max(ranks)), max(ranks)


def _no_header(source: str) -> InputError:
    return InputError(f"{source} has no row of column names. Add one above the values.")


def _above_the_header(rows: Sequence[Sequence[object]]) -> list[str]:
    filled = [n for n, row in enumerate(rows, 1) if any(str(cell or "").strip() for cell in row)]
    return [f"Passed over {named('row', filled)}, above the header."] if filled else []


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    blank = frame.index
    for column in frame:
        blank = blank[(frame[column].loc[blank].str.strip() == "").to_numpy()]
        if blank.empty:
            return frame
    return frame.drop(index=blank)


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _find_separator(lines: Sequence[str], expected: frozenset[str]) -> str:
    def evidence(separator: str) -> tuple[int, bool, int]:
        rows = _split(lines, separator)
        at, (known, filled) = _find_header(rows, expected)
        widths = collections.Counter(map(len, rows[at:]))
        return known, filled > 1, widths[len(rows[at])] * (filled > 1)

    return max(_SEPARATORS, key=evidence)


class _Lines:
    """The lines of a file, then `_END`. It keeps the last, to tell how the file ends."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self.last, self.count = text, "", 0

    def __iter__(self) -> Iterator[str]:
        for self.count, self.last in enumerate(self._text, 1):  # noqa: B020
            yield self.last
        yield _END


def _rows(
    lines: _Lines, cells: Cells, source: str, header: Sequence[str], at: int
) -> Iterator[list[str]]:
    """The rows below the header, each as wide as it. No line is lost inside a quoted cell."""
    separator, width = cells.separator, len(header)
    records = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    collections.deque(itertools.islice(records, at + 1), 0)
    line, tall, any_short = records.line_num + 1, [], False

    def stray_quote() -> InputError:
        return InputError(
            f'{source}, line {line} has a stray quote ("), which swallows the cells after it. '
            "Remove it, or write out the value that it stands for."
        )

    try:
        for number, row in enumerate(records, at + 2):
            if row == [_END]:
                break
            is_open = bool(row) and row[-1].endswith(_END)
            if records.line_num > line:
                if is_open and (line < lines.count or lines.last.endswith("\n")):
                    raise stray_quote()
                if any(stray_rows.holds_rows(c, separator, width) for c in row if "\n" in c):
                    raise stray_quote()
                tall += [] if is_open else [number]
            if is_open or len(row) != width:
                if "".join(row[width:]).strip():
                    raise InputError(
                        f"{source}, row {number} has {len(row)} cells and the header has {width}. "
                        f"Put quotes around values that contain {separator!r}."
                    )
                is_short = len(row) < width and bool("".join(row).strip())
                if is_short and separator in row:
                    raise stray_quote()
                if is_open or (is_short and not any_short and not lines.last.endswith("\n")):
                    cells.left_out.append((f"the last line, {line}", stray_rows.HALF_WRITTEN))
                    row = []
                any_short |= is_short
                row = (row + [""] * width)[:width]
            yield row
            line = records.line_num + 1
    except csv.Error as error:  # A cell beyond the module's limit of 128 kB.
        raise stray_quote() from error
    if tall:
        cells.notes.append(f"A quoted cell has several lines in {named('row', tall)}.")


def read_delimited(
    text: IO[str], source: str, expected: frozenset[str], max_rows: int | None
) -> Cells:
    """The cells as typed."""
    first_lines = list(itertools.islice(text, _HEAD_ROWS))
    if not "".join(first_lines).strip():
        raise InputError(f"{source} is empty. Check that it was saved completely.")
    if "\0" in first_lines[0]:
        raise UnicodeError("no text has a null character")
    separator = _find_separator(first_lines, expected)
    head = _split(first_lines, separator)
    at, rank = _find_header(head, expected)
    if rank == (0, 0):
        raise _no_header(source)
    header = head[at]
    if any(stray_rows.holds_rows(c, separator, len(header)) for c in header if "\n" in c):
        raise InputError(f'{source}, row {at + 1} has a stray quote ("). Remove it.')

    text.seek(0)
    lines, cells = _Lines(text), Cells(pd.DataFrame(), separator, [], _above_the_header(head[:at]))
    body = _rows(lines, cells, source, header, at)
    chunks, first_row, kept, latest = [], at + 2, 0, list[list[str]]()
    while rows := list(itertools.islice(body, _CHUNK_ROWS)):
        index = range(first_row, first_row + len(rows))
        chunks.append(_without_blank_rows(pd.DataFrame(rows, index=index, dtype=str)))
        first_row += len(rows)
        kept += len(chunks[-1])
        check_size(source, kept, max_rows)
        latest = [row for row in (*latest, *rows[-_HEAD_ROWS:]) if any(row) and row != header]
    frame = pd.concat(chunks) if chunks else pd.DataFrame(columns=range(len(header)))
    cells.frame = frame.set_axis(header, axis=1)
    if latest and first_row - 1 in frame.index and not lines.last.endswith(("\n", '"')):
        *above, last = (row[-1] for row in latest[-_HEAD_ROWS:])
        cells.last_cell_is_cut = stray_rows.looks_cut(last, above)
    return cells


def flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:  # In a frame, a NaN that was logged would look like a key that is missing.
            yield prefix + key, "NaN" if isinstance(value, float) and math.isnan(value) else value


def is_json_lines(text: IO[str]) -> bool:
    """Trainers write them as log.txt, too."""
    start = text.read(1024)
    text.seek(0)
    return re.match(r'\s*\{\s*"', start) is not None


def read_json_lines(text: IO[str], source: str, max_rows: int | None) -> Cells:
    """One object a line, or one array of objects. Nested keys are joined by dots."""
    is_array = text.read(1024).lstrip().startswith("[")
    text.seek(0)
    records, number, left_out = {}, 0, []
    items: Iterable[Any]
    try:
        items = json.load(text) if is_array else text
        for number, item in enumerate(items, start=1):
            if not is_array and not item.strip():
                continue
            record = item if is_array else json.loads(item)
            if not isinstance(record, dict):
                raise InputError(f"{source}, row {number} is not an object. Write one {{…}} a row.")
            _refuse_trainer_state(record, source)
            records[number] = dict(flatten(record))
            if is_array or "\\ud" in item.lower():  # JSON can spell half of a character.
                json.dumps(record, ensure_ascii=False).encode()
            check_size(source, len(records), max_rows)
    except json.JSONDecodeError as error:
        if not (is_array or records):
            _refuse_one_object(text, source)
        if is_array or not records or item.endswith("\n"):
            raise InputError(
                f"{source}, line {number or error.lineno} is not valid JSON ({error.msg}). "
                "Write one complete object a line."
            ) from error
        left_out.append((f"the last line, {number}", stray_rows.HALF_WRITTEN))
    frame = pd.DataFrame(list(records.values()), index=list(records), dtype=object)
    return Cells(frame, left_out=left_out)


def _refuse_trainer_state(record: dict[str, Any], source: str) -> None:
    if isinstance(record.get("log_history"), list):
        raise InputError(
            f"{source} is a Trainer state: the log of one run, and no table. Give it to `forecast` "
            "or `watch`, or give a folder of several runs in place of a table."
        )


def _refuse_one_object(text: IO[str], source: str) -> None:
    """Spread over several lines, it is valid JSON, though no line is."""
    text.seek(0)
    try:
        document = json.load(text)
    except ValueError:
        return
    _refuse_trainer_state(document, source)
    raise InputError(
        f"{source} is one JSON object, and no table. Write an object for each row, one a line or "
        "in an array."
    )


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """A typed frame with rows counted from 1. A named index becomes a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return frame.set_axis(range(1, len(frame) + 1)).dropna(how="all")


def read_parquet(file: IO[bytes], source: str, max_rows: int | None) -> pd.DataFrame:
    from pyarrow import parquet

    stored = parquet.ParquetFile(file)
    check_size(source, stored.metadata.num_rows, max_rows)
    return numbered(stored.read().to_pandas())


def read_workbook(
    file: IO[bytes], source: str, expected: frozenset[str], max_rows: int | None, sheet: str | None
) -> Cells:
    """The sheet named, or else the one whose header has the most expected names."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # About styles, which we do not read.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    pages = {page.title: page for page in book.worksheets}
    if sheet is not None and sheet not in pages:
        raise InputError(f"{source} has no sheet {sheet!r}. {suggest(sheet, pages)}")
    extents, headers = {}, {}
    for title in pages if sheet is None else [sheet]:
        extents[title] = pages[title].max_row or 0
        pages[title].reset_dimensions()  # Some writers state them wrongly.
        head = list(itertools.islice(pages[title].values, _HEAD_ROWS))
        headers[title] = _find_header(head, expected)
    title = max(headers, key=lambda name: headers[name][1])
    at, rank = headers[title]
    if rank == (0, 0):
        raise _no_header(source)
    rivals = [name for name, (_, other) in headers.items() if other[0] == rank[0] and other[1] > 1]
    if len(rivals) > 1:
        raise InputError(
            f"{source} has a table on each of the sheets {', '.join(rivals)}. "
            "Name the sheet, or save it as a file of its own."
        )
    rows = iter(pages[title].values)
    notes = _above_the_header(list(itertools.islice(rows, at)))
    if others := [name for name in pages if name != title]:
        notes.append(f"Read the sheet {title!r}, and not {listing(map(repr, others))}.")
    header = ["" if cell is None else cell for cell in next(rows)]
    records = {}
    for number, row in enumerate(rows, start=at + 2):
        if any(cell is not None and str(cell).strip() for cell in row):
            records[number] = (*row, *[None] * len(header))[: len(header)]
            # Workbooks are slow to read, so once a sheet proves long its stated extent is believed.
            known = extents[title] - at - 1 if len(records) == 10_000 else len(records)
            check_size(source, known, max_rows)
    frame = pd.DataFrame(list(records.values()), index=list(records), columns=header, dtype=object)
    return Cells(frame, notes=notes)
