"""A table's cells as they were typed, and as numbers."""

import csv
import dataclasses
import functools
import os
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from foretrain.io.errors import InputError, named, suggest
from foretrain.io.numbers import readings
from foretrain.io.paths import PathLike, as_path, reading, write_text
from foretrain.io.tables import formats, stray_rows
from foretrain.io.tables.formats import Cells, column_key
from foretrain.io.text_files import open_text

DATAFRAME = "The DataFrame"  # What messages call a table that has no file.
# What the libraries of the formats raise for a damaged file.
_DAMAGE = (
    *(ValueError, LookupError, TypeError, SyntaxError, EOFError, RuntimeError),
    *(csv.Error, zipfile.BadZipFile, zlib.error),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Cells as they were typed. `frame`'s index is the row number that the user sees.

    Attributes:
      left_out: A name and a reason for each row of the file that is not in `frame`.
      notes: What else the file had.
      last_cell_is_cut: The file seems to end in the middle of a value. See `without_cut_row`.
    """

    source: str
    frame: pd.DataFrame
    separator: str = ""
    left_out: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    last_cell_is_cut: bool = False

    def __len__(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    @property
    def rows(self) -> NDArray[np.int64]:
        return self.frame.index.to_numpy()

    def place(self, position: int, column: str | None = None) -> str:
        """The start of a message about the row at `position`, counted from 0."""
        row = f"{self.source}, row {self.rows[position]}"
        return row if column is None else f"{row}, column {column!r}"

    def select(self, keep: NDArray[Any]) -> "Table":
        """The rows of a mask or of positions, under their old numbers."""
        selected = dataclasses.replace(self, frame=self.frame.iloc[keep], last_cell_is_cut=False)
        vars(selected)["_decimal_marks"] = self._decimal_marks
        return selected

    def without(self, rows: NDArray[np.bool_], reason: str) -> "Table":
        """Moves the rows of a mask to `left_out`."""
        if not rows.any():
            return self
        left_out = (*self.left_out, *((f"row {row}", reason) for row in self.rows[rows]))
        still_cut = self.last_cell_is_cut and not rows[-1]
        return dataclasses.replace(
            self, frame=self.frame[~rows], left_out=left_out, last_cell_is_cut=still_cut
        )

    def without_cut_row(self) -> "Table":
        """For a reader that uses the last column."""
        is_last = np.arange(len(self)) == len(self) - 1
        return self.without(is_last & self.last_cell_is_cut, stray_rows.HALF_WRITTEN)

    def is_numeric(self, column: str) -> bool:
        """Whether the column is stored as numbers, and not as what was typed."""
        return self.frame[column].dtype.kind in "iuf"

    def matching(self, *names: str) -> list[str]:
        """The columns called any of `names`, whatever their case, spaces and punctuation."""
        keys = set(map(column_key, names))
        return [column for column in self.columns if column_key(column) in keys]

    def find(self, *names: str, remedy: str = "Rename or remove all but one.") -> str | None:
        """The one column called any of `names`, or None. Several are an error."""
        found = self.matching(*names)
        if len(found) > 1:
            listed = " and ".join(map(repr, found))
            raise InputError(f"{self.source}: the columns {listed} could each be meant. {remedy}")
        return found[0] if found else None

    def column(self, name: str) -> str:
        """The column that the user asked for by `name`. An exact match wins."""
        found = name if self.columns.count(name) == 1 else self.find(name)
        if found is None:
            raise InputError(f"{self.source} has no column {name!r}. {suggest(name, self.columns)}")
        return found

    def text(self, column: str) -> NDArray[np.object_]:
        """A column's cells as strings, without outer spaces: `007` and `NA` stay as they are."""
        codes, distinct = pd.factorize(self._strings(column))
        return np.array([cell.strip() for cell in distinct.tolist()], dtype=object)[codes]

    def numbers(self, column: str) -> NDArray[np.float64]:
        """A column's values. Blanks and words such as `NaN` and `n/a` are NaN; `inf` stays."""
        cells = self.frame[column]
        if cells.dtype.kind in "iuf":
            return cells.to_numpy(np.float64, na_value=np.nan, copy=True)
        strings = self._strings(column)
        if self.separator != ";" and "," not in self._decimal_marks:
            try:
                plain = strings.where(strings != "", "nan").astype("float64[pyarrow]")
                return plain.to_numpy(np.float64, na_value=np.nan, copy=True)
            except ValueError:
                pass  # Some cell needs the slower reading below.
        codes, distinct = pd.factorize(strings)
        found = [readings(cell) for cell in distinct]

        def fault(code: int, problem: str) -> InputError:
            place = self.place(int(np.argmax(codes == code)), column)
            return InputError(f"{place}: {distinct[code][:40]!r} {problem}")

        own_marks = {next(iter(values)) for values in found if len(values) == 1}
        marks = own_marks or self._decimal_marks
        if len(own_marks) > 1:
            mark = max(".,", key=lambda mark: sum(mark in values for values in found))
            code = next(i for i, values in enumerate(found) if values and mark not in values)
            raise fault(code, "has another decimal mark than the other rows. Use one throughout.")
        mark = next(iter(marks)) if len(marks) == 1 else "."
        for code, values in enumerate(found):
            if not values:
                raise fault(code, "is not a number. Write it like 2.5, 2e9 or 210M, or clear it.")
            doubtful = len(marks) != 1 and ("," in distinct[code] or self.separator == ";")
            if doubtful and abs(values["."] - values[","]) > 0:
                low, high = sorted(values.values(), key=abs)
                raise fault(
                    code,
                    f"could be {low:g} or {high:g}. Write it without a thousands separator, or "
                    "with one more decimal place.",
                )
        result = np.array([values[mark] for values in found], dtype=np.float64)[codes]
        if cells.dtype == object:  # A stored number has no decimal mark to misread.
            stored = np.array([isinstance(cell, float) for cell in cells], dtype=bool)
            result[stored] = cells[stored]
        return result

    def _strings(self, column: str) -> "pd.Series[str]":
        cells = self.frame[column]
        return cells.astype(str).where(cells.notna(), "")

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that the table's unambiguous numbers use, which settle `1,234`."""
        cells = set(map(str, self.frame.iloc[:100, :200].to_numpy(object).ravel()))
        return {next(iter(found)) for found in map(readings, cells) if len(found) == 1}


TableLike: TypeAlias = PathLike | pd.DataFrame | Table


def read_table(
    source: TableLike,
    *,
    expect: Iterable[str] = (),
    max_rows: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Reads a table. What is not a row of values is left out and, unless it is empty, listed.

    Args:
      source: A DataFrame, or a file whose suffix gives its format. Other suffixes than .parquet,
        .jsonl, .json and .xlsx are JSON Lines, or text separated by commas, semicolons, tabs or
        bars.
      expect: Likely column names. They help to find the header and the sheet.
      max_rows: A longer table is refused, without reading the rest.
      sheet: Which sheet of a workbook to read.
      encoding: Of a text file. By default UTF-8.
    """
    if isinstance(source, Table):
        return source
    name = DATAFRAME
    if isinstance(source, pd.DataFrame):
        formats.check_size(name, len(source), max_rows)
        cells = Cells(formats.numbered(source))
    else:
        name = os.fspath(source)
        cells = _read_file(name, frozenset(map(column_key, expect)), max_rows, sheet, encoding)
    titles = [str(title).strip() for title in cells.frame.columns]
    frame = cells.frame.set_axis(titles, axis=1)
    if untitled := [i for i, title in enumerate(titles) if not title]:
        if filled := [i + 1 for i in untitled if any(frame.iloc[:, i].dropna().astype(str) != "")]:
            cells.notes.append(f"Passed over {named('column', filled)}, with no title.")
        frame = frame.iloc[:, [i for i, title in enumerate(titles) if title]]
    is_cut = cells.last_cell_is_cut and bool(titles[-1])
    table = Table(name, frame, cells.separator, tuple(cells.left_out), tuple(cells.notes), is_cut)
    if not frame.empty:
        table = table.without(_repeated_headers(frame), "the header again")
    if table.frame.empty:
        raise InputError(f"{name} has no rows of values. Check that it was saved completely.")
    return table


def _repeated_headers(frame: pd.DataFrame) -> NDArray[np.bool_]:
    """A job that restarts writes its header again, and so do files that were put end to end."""
    same = np.ones(len(frame), bool)
    for position, title in enumerate(frame.columns):
        cells = frame.iloc[same, position]
        if cells.dtype.kind in "iufb" or cells.empty:
            return np.zeros(len(frame), bool)
        codes, distinct = pd.factorize(cells.astype(str), use_na_sentinel=False)
        same[same] = np.array([column_key(cell) == column_key(title) for cell in distinct])[codes]
    return same


def _read_file(
    name: str,
    expected: frozenset[str],
    max_rows: int | None,
    sheet: str | None,
    encoding: str | None,
) -> Cells:
    suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122 (`name` may be a bucket's address)
    if suffix in (".xls", ".ods", ".numbers", ".gz", ".zip", ".pkl", ".pickle"):
        raise InputError(f"{name}: {suffix} files are not read. Save the table as CSV or xlsx.")
    try:
        if suffix in (".parquet", ".pq", ".xlsx", ".xlsm"):
            with reading(name), as_path(name).open("rb") as file:
                if suffix in (".parquet", ".pq"):
                    return Cells(formats.read_parquet(file, name, max_rows))
                return formats.read_workbook(file, name, expected, max_rows, sheet)
        with open_text(name, encoding) as text:
            if suffix in (".jsonl", ".ndjson", ".json") or formats.is_json_lines(text):
                return formats.read_json_lines(text, name, max_rows)
            return formats.read_delimited(text, name, expected, max_rows)
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"{name} is nested too deeply. Write one flat object a row.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{name} is damaged, or is not what its suffix says ({error}). Save it again."
        ) from error


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads."""
    runs = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if runs and not readings(str(cell)) else cell


def write_csv(path: PathLike, frame: pd.DataFrame, separator: str = ",") -> None:
    """Writes `frame` without its index, so that users' text stays text in a spreadsheet."""
    frame = frame.rename(columns=_inert)
    for column in frame:
        if frame[column].dtype.kind == "O":
            frame[column] = frame[column].map(_inert)
    write_text(path, frame.to_csv(index=False, sep=separator, lineterminator="\n"))
