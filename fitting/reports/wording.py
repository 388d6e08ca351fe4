"""What answers are worded with, for the terminal and the report alike."""

import dataclasses
from collections.abc import Mapping, Sequence

from foretrain.io.errors import listing


@dataclasses.dataclass(frozen=True)
class Summary:
    """A sentence, a table and remarks on it."""

    lead: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    remarks: Sequence[str] = ()
    # A terminal shows such a table, or such a part, only when asked. A report shows all.
    lead_suffices: bool = False
    is_aside: bool = False


def count(value: float) -> str:
    """Three figures with the suffixes that the reader takes, such as 1.3B."""
    value = float(f"{value:.3g}")
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if unit <= value < 1000 * unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:.3g}"


def compute(flops: float) -> str:
    return f"{flops:.3g}".replace("e+", "e")


def span_text(low: float, high: float) -> str:
    return f"{low:#.4g} to {high:#.4g}".replace(". ", " ").rstrip(".")


def with_interval(value: float, low: float, high: float, level: float) -> str:
    return f"{value:#.4g} ({100 * level:g}% interval {span_text(low, high)})"


def value_text(value: float | str) -> str:
    return value if isinstance(value, str) else count(value)


def variables_text(variables: Mapping[str, float | str]) -> str:
    """Of many, such as a mixture's weights, the largest."""
    names = sorted(variables, key=lambda n: -v if isinstance(v := variables[n], float) else 0)
    return listing((f"{name} {value_text(variables[name])}" for name in names), 3)
