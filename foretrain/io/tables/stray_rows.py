"""Rows that are not what they seem: swallowed by a quote, cut off, or summing up the others."""

import re
import statistics
from collections.abc import Sequence

from foretrain.io.numbers import readings

HALF_WRITTEN = "cut off, without a line break (end the line if it is whole)"
SUMMARY = "a summary row"

_SUMMARY = re.compile(
    r"(?i)\W*((grand|sub|overall|macro|micro|weighted|column)[\W_]*)?"
    r"(totals?|sum|averages?|avg|mean|median|overall|summary|min(imum)?|max(imum)?|"
    r"std([\W_]*dev)?|stdev|count)(\W*|\s*\(.*\)|\s+(of|over|across|all)\b.*)"
)
_DECIMAL = re.compile(r"[+-]?(\d*)(?:([.,])(\d*))?")
_ENOUGH_DECIMALS = 4  # With these, whatever may follow changes no answer.


def is_summary(label: str) -> bool:
    return _SUMMARY.fullmatch(label) is not None


def holds_rows(cell: str, separator: str, width: int) -> bool:
    """Whether a quoted cell of several lines has a whole row of the table in it."""
    first, *middle, last = cell.split("\n")
    rows = (line.split(separator) for line in (*middle, f"{last}{first}"))
    return any(len(row) >= width and any(c.strip() and readings(c) for c in row) for row in rows)


def looks_cut(cell: str, above: Sequence[str]) -> bool:
    """Whether the cell that ends a file without a line break is only the start of a value.

    Many whole files end so too. This goes by how the cells `above` it are written.
    """
    cell, filled = cell.strip(), [text.strip() for text in above if text.strip()]
    if not filled or not cell:
        return bool(filled) and len(filled) == len(above)
    if not all(map(readings, filled)):
        return cell not in filled and any(text.startswith(cell) for text in filled)
    if not readings(cell) or cell[-1] in ".,":
        return True
    own = _DECIMAL.fullmatch(cell)
    others = [found for found in map(_DECIMAL.fullmatch, filled) if found]
    if not others and "e" in filled[-1].lower() and "e" in cell.lower():
        return len(cell) < min(map(len, filled)) and len(set(map(len, filled))) == 1
    if own is None or not others:
        return own is not None  # The others have an exponent or a unit, which this one has lost.
    decimals, theirs = len(own[3] or ""), [len(other[3] or "") for other in others]
    is_fixed = len(theirs) >= 3 and len(set(theirs)) == 1
    if is_fixed and decimals < theirs[0] < 2 * _ENOUGH_DECIMALS:
        return True
    if decimals < min(_ENOUGH_DECIMALS, statistics.median(theirs) - 1):
        return True
    if own[2]:
        return False
    digits = [other[1] for other in others]
    latest = [int(text or 0) for text in digits[-5:]]
    is_steady = len(set(latest)) > 1 and len(latest) >= 3
    if is_steady and latest == sorted(latest):  # A counter, such as the step.
        return min(theirs) > 0 or int(own[1] or 0) < latest[-1]
    is_countdown = is_steady and latest == sorted(latest, reverse=True)
    return min(theirs) > 0 or (len(own[1]) < min(map(len, digits)) and not is_countdown)
