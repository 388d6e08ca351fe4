"""What a table or a log was read as: the step between a file and any answer."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from foretrain.io.errors import InputError, listing

FORMAT_VERSION = 1
_MOST_REMARKS = 3


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A column or a metric that was used."""

    name: str  # As the file has it.
    kind: str  # Such as "params", "accuracy" or "perplexity".
    unit: str = ""
    better: str = ""  # "higher" or "lower", for a metric.

    @property
    def meaning(self) -> str:
        parts = (self.kind, self.unit, self.better and f"{self.better} is better")
        return ", ".join(filter(None, parts))


@dataclasses.dataclass(frozen=True)
class Reading:
    source: str
    form: str  # "runs" or "log".
    lead: str  # A sentence that counts what was taken.
    runs: Sequence[str]
    quantities: Sequence[Quantity]
    left_out: Sequence[tuple[str, str]]  # Each row, column, series or file, with the reason.
    notes: Sequence[str]
    warnings: Sequence[str]

    def lines(self, most: int = 6) -> list[str]:
        """All but the warnings, with at most `most` names in a list."""
        meanings, reasons = collections.defaultdict(list), collections.defaultdict(list)
        for quantity in self.quantities:
            meanings[quantity.meaning].append(repr(quantity.name))
        for name, reason in self.left_out:
            reasons[reason].append(name)
        used = [f"{listing(names, most)} as {meaning}" for meaning, names in meanings.items()]
        return [
            f"{self.lead}: {listing(self.runs, most)}." if self.runs else f"{self.lead}.",
            *([f"Read {'; '.join(used)}."] if used else []),
            *(
                f"Left out {len(names):,}, {reason}: {listing(names, most)}."
                for reason, names in reasons.items()
            ),
            *self.notes,
        ]

    def summary(self) -> list[str]:
        """A line for what was taken, and one for what was left out or assumed."""
        plain = ("params", "tokens", "flops", "loss")
        meanings = collections.defaultdict(list)
        for each in self.quantities:
            if each.unit or each.name.lower() != each.kind or each.kind not in plain:
                meanings[each.kind + f" ({each.unit})" * bool(each.unit)].append(repr(each.name))
        used = "; ".join(f"{listing(names, 3)} as {kind}" for kind, names in meanings.items())
        lines = self.lines(3)[1 + bool(self.quantities) :]
        left_out, notes = lines[: len(lines) - len(self.notes)], list(self.notes)
        if len(left_out) > _MOST_REMARKS:
            left_out = [f"Left out {len(self.left_out):,}, for reasons that --verbose lists."]
        if len(notes) > _MOST_REMARKS:
            # Those that count what was passed over come first.
            notes.sort(key=lambda note: not re.search("[Ll]eft out|Passed over", note))
            notes[_MOST_REMARKS:] = [f"--verbose shows {len(notes) - _MOST_REMARKS} more."]
        first = f"{self.lead}{f', with {used}' * bool(used)}."
        return [first, *[" ".join(left_out + notes)] * bool(lines)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            "form": self.form,
            "runs": list(self.runs),
            "quantities": [dataclasses.asdict(quantity) for quantity in self.quantities],
            "left_out": [{"name": name, "reason": reason} for name, reason in self.left_out],
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }


def refuse_reading_again(options: Mapping[str, Any]) -> None:
    """For a call that was given what a reader returns, or arrays, in place of a file."""
    if options:
        raise InputError(
            f"{listing(options)} would say how to read a file or a DataFrame, and this is neither. "
            "Give it to the reader, or check its spelling."
        )
