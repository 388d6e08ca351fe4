"""Row conditions such as `width >= 64`. They are parsed, and never run as code."""

import operator
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foretrain.io import InputError
from foretrain.io.numbers import parse_number, readings
from foretrain.io.tables import Table

_CONDITION = re.compile(r"\s*([^<>=!~]+?)\s*(<=|>=|==|!=|!~|=|<|>|~)\s*([^<>=\s].*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OUTSIDE_QUOTES = r"""(?=(?:[^'"]|'[^']*'|"[^"]*")*$)"""


def _equal(table: Table, column: str, value: str, quoted: bool) -> NDArray[np.bool_]:
    cells = table.text(column)
    same = np.array([cell.casefold() == value.casefold() for cell in cells], dtype=bool)
    if quoted or not np.isfinite(list(readings(value).values()) or [np.nan]).all():
        return same
    numeric = np.array([bool(readings(cell)) for cell in cells], dtype=bool)
    number = parse_number(value, "--where")
    same[numeric] |= np.isclose(table.select(numeric).numbers(column), number, rtol=1e-9, atol=0)
    return same


def _holds(table: Table, condition: str) -> NDArray[np.bool_]:
    parts = _CONDITION.fullmatch(condition)
    if parts is None or re.search(r"\s(or|OR|\|\|?)\s" + _OUTSIDE_QUOTES, condition):
        raise InputError(
            f"--where {condition!r} is not a condition. Write a column, one of = != < <= > >= "
            "~ (contains) !~, and a value, such as 'width >= 64'. Only 'and' joins conditions."
        )
    name, relation, value = parts.groups()
    column = table.column(name.strip("'\"`"))
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    value = value[1:-1] if quoted else value
    if relation in _ORDERS:
        limit = parse_number(value, f"--where {condition!r}")
        return _ORDERS[relation](table.numbers(column), limit)
    if "~" in relation:
        found = np.array([value.casefold() in cell.casefold() for cell in table.text(column)])
    else:
        found = _equal(table, column, value, quoted)
    return ~found if relation.startswith("!") else found


def apply_conditions(table: Table, where: str | Sequence[str]) -> Table:
    """The rows that meet every condition."""
    for text in [where] if isinstance(where, str) else where:
        for condition in re.split(r"\s(?:and|AND|&&?)\s" + _OUTSIDE_QUOTES, text):
            table = table.select(_holds(table, condition))
            if not len(table):
                raise InputError(
                    f"{table.source}: no row is left by --where {condition!r}. Loosen it."
                )
    return table
