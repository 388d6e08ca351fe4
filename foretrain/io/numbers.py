"""Numbers as people type them: `210M`, `1.3B`, `2e9`, `1,000,000`, `3,25`, `11%`."""

import math
import re
import unicodedata
from typing import Any

from foretrain.io.errors import InputError

Number = float | str  # Text is read as a command's option is: "7B", "40%".

_BLANKS = frozenset({"", "-", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"})
_LONGEST = 400  # The digits of any float.
_POWERS = {"": 0, "%": -2, "k": 3, "m": 6, "b": 9, "bn": 9, "g": 9, "t": 12}
_NUMBER = re.compile(r"([+-]?)([\d.,' _]*\d[.,]?)(?:e([+-]?\d{1,4}))? ?(%|k|m|bn|b|g|t|)")
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' _]\d{{3}})+)(?:[{mark}](\d*))?")
    for mark, group in (".,", ",.")
}


def readings(text: str) -> dict[str, float]:
    """The value of `text` under each decimal mark that it can be read with. A blank is NaN.

    `3.25` has one reading, `1,234` has two that differ, and a word has none.
    """
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _BLANKS:
        return dict.fromkeys(_DIGITS, math.nan)
    if text in ("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"):
        return dict.fromkeys(_DIGITS, float(text))
    number = _NUMBER.fullmatch(text) if len(text) <= _LONGEST else None
    if number is None:
        return {}
    sign, digits, exponent, suffix = number.groups()
    power = int(exponent or 0) + _POWERS[suffix]
    found = {}
    for mark, pattern in _DIGITS.items():
        parts = pattern.fullmatch(digits)
        # Nobody groups thousands in front of an exponent.
        if parts and not (exponent and parts[1] and not parts[1].isdigit()):
            whole = re.sub(r"\D", "", parts[1])
            found[mark] = float(f"{sign}0{whole}.{parts[2] or 0}e{power}")
    return found


def step_text(step: float) -> str:
    return f"{step:,.0f}" if step == round(step) and abs(step) < 1e15 else f"{step:.6g}"


def parse_number(text: str, place: str) -> float:
    """One finite number, such as an option's value. `place` starts the message if it is not."""
    found = readings(text)
    value = found.get(".", math.nan)
    if not math.isfinite(value):
        raise InputError(
            f"{place}: {text!r} is not a finite number. Write it like 2.5, 2e9, 210M or 1,000,000."
        )
    if "," in text and found.get(",", value) != value:
        raise InputError(
            f"{place}: {text!r} could be {found[',']:g} or {value:g}. Write it without the comma."
        )
    return value


def as_number(value: Any, name: str) -> Any:
    """A Python call's argument. Text, alone or in a list, is read as a command's option is."""
    if isinstance(value, list | tuple):
        return [as_number(each, name) for each in value]
    return parse_number(value, name) if isinstance(value, str) else value
