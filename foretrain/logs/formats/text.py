"""Plain text logs, through the named groups of a regular expression."""

import re

import pandas as pd

from foretrain.io import InputError, paths
from foretrain.io.errors import listing
from foretrain.io.tables import Table, stray_rows
from foretrain.io.tables.formats import check_size
from foretrain.io.text_files import open_text
from foretrain.logs.formats.tabular import PATTERN_REMEDY, read_tabular
from foretrain.logs.records import MAX_ROWS, Records

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def compile_patterns(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(pattern))
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(
                f"--pattern '{pattern}' is no regular expression ({error}). {PATTERN_REMEDY}"
            ) from None
        if len(compiled[-1].groupindex) < 2:
            raise InputError(f"--pattern '{pattern}' needs two named groups. {PATTERN_REMEDY}")
    return compiled


def read_text(records: Records, file: paths.PathLike, run: str) -> None:
    """Each match is a row of a table, whose columns are the names of the groups."""
    patterns = compile_patterns(records.options.patterns)
    rows, numbers, lines, left_out = list[dict[str, str]](), list[int](), 0, []
    with open_text(file, records.options.encoding) as text:
        for lines, line in enumerate(text, 1):
            plain = _COLOUR.sub("", line).rstrip("\n")
            for found in (match for pattern in patterns for match in pattern.finditer(plain)):
                if not line.endswith("\n") and _is_cut(found, rows):
                    left_out.append((f"the last line, {lines}", stray_rows.HALF_WRITTEN))
                    continue
                rows.append(found.groupdict(""))
                numbers.append(lines)
            check_size(str(file), len(rows), MAX_ROWS)
    if not rows:
        shown = listing(f"'{pattern.pattern}'" for pattern in patterns)
        raise InputError(f"No line of {file} matches --pattern {shown}. Compare it with a line.")
    note = f"--pattern matches {len(set(numbers)):,} of {lines:,} lines."
    frame = pd.DataFrame(rows, index=numbers, dtype=str).fillna("")
    read_tabular(records, Table(str(file), frame, "", tuple(left_out), (note,)), run)


def _is_cut(found: re.Match[str], earlier: list[dict[str, str]]) -> bool:
    """Whether a group that runs to the end of the file looks like only the start of its value."""
    return any(
        found.end(name) >= len(found.string.rstrip("."))
        and stray_rows.looks_cut(cell, [row[name] for row in earlier[-50:] if name in row])
        for name, cell in found.groupdict("").items()
    )
