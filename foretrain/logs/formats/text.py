"""Plain text logs, through the named groups of a regular expression."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.tables import Table, column_key, stray_rows
from foretrain.io.tables.formats import check_size
from foretrain.io.text_files import open_text
from foretrain.logs.columns import RUN, STEP
from foretrain.logs.formats.tabular import PATTERN_REMEDY, read_tabular
from foretrain.logs.records import MAX_ROWS, Records

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FEWEST_BARE = 3  # Lines with a step and no values that show a run going on without them.


def plain_lines(file: paths.PathLike, encoding: str) -> Iterator[tuple[int, str]]:
    """Numbered, and without a terminal's colours."""
    with open_text(file, encoding) as text:
        yield from enumerate((_COLOUR.sub("", line) for line in text), 1)


def compile_patterns(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(pattern))
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(
                f"--pattern '{pattern}' is no regular expression ({error}). {PATTERN_REMEDY}"
            ) from None
    in_all = {name for each in compiled for name in each.groupindex}
    for each in compiled:
        if not each.groupindex or len(in_all) < 2:
            raise InputError(f"--pattern '{each.pattern}' needs two named groups. {PATTERN_REMEDY}")
    return compiled


def read_text(records: Records, file: paths.PathLike, run: str) -> None:
    """Each match is a row of a table, whose columns are the names of the groups."""
    patterns = compile_patterns(records.options.patterns)
    groups = {column_key(name): name for pattern in patterns for name in pattern.groupindex}
    step, of_run = (
        next((groups[key] for key in map(column_key, names) if key in groups), "")
        for names in ([records.options.step_column] if records.options.step_column else STEP, RUN)
    )
    start = None if of_run else _through_group(patterns, step)
    rows, bare, lines, left_out = list[tuple[int, dict[str, str]]](), list[Any](), 0, []
    for lines, line in plain_lines(file, records.options.encoding):
        matches = [match for pattern in patterns for match in pattern.finditer(line.rstrip("\n"))]
        for found in matches:
            if not line.endswith("\n") and _is_cut(found, [row for _, row in rows[-50:]]):
                left_out.append((f"the last line, {lines}", stray_rows.HALF_WRITTEN))
            else:
                rows.append((lines, found.groupdict("")))
        if matches:
            bare = []
        elif start and line.endswith("\n") and (begun := start.search(line)):
            bare.append((lines, {step: begun[step]}))
        check_size(str(file), len(rows) + len(bare), MAX_ROWS)
    if not rows:
        shown = listing(f"'{pattern.pattern}'" for pattern in patterns)
        raise InputError(f"No line of {file} matches --pattern {shown}. Compare it with a line.")
    note = f"--pattern matches {len({number for number, _ in rows}):,} of {lines:,} lines."
    numbers, cells = zip(*rows, *bare * (len(bare) >= _FEWEST_BARE), strict=True)
    frame = pd.DataFrame(list(cells), index=list(numbers), dtype=str)
    # A line that gives no step or run belongs to the last that was printed.
    carried = [name for name in (step, of_run) if name in frame]
    frame[carried] = frame[carried].ffill()
    frame = frame.fillna({step: "0"}).fillna("")
    read_tabular(records, Table(str(file), frame, "", tuple(left_out), (note,)), run)


def _through_group(patterns: list[re.Pattern[str]], name: str) -> re.Pattern[str] | None:
    """The start of the first pattern that has this group, as far as the group's end."""
    for pattern in (each.pattern for each in patterns if name in each.groupindex):
        for close in re.finditer(r"\)", pattern):
            with contextlib.suppress(re.error):
                if name in (start := re.compile(pattern[: close.end()])).groupindex:
                    return start
    return None


def _is_cut(found: re.Match[str], earlier: list[dict[str, str]]) -> bool:
    """Whether a group that runs to the end of the file looks like only the start of its value."""
    return any(
        found.end(name) >= len(found.string.rstrip("."))
        and stray_rows.looks_cut(cell, [row[name] for row in earlier if name in row])
        for name, cell in found.groupdict("").items()
    )
