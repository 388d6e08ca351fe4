"""The errors that the command reports in one line, and the pieces of their messages."""

import difflib
import re
from collections.abc import Iterable, Sequence

# Control characters, those that reorder a line, and halves of a character.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """Input that cannot be used. The one-line message names the file, the place and the remedy."""


class MissingKeyError(InputError, KeyError):
    """A stored file lacks a key that foretrain always writes."""

    def __str__(self) -> str:
        return str(self.args[0])


class DivergedError(RuntimeError):
    """The loss or its gradient stopped being finite."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"The loss or its gradient is not finite at step {self.step}, and the run has stopped. "
            "Try a lower config.optimiser.learning_rate in a new --workdir."
        )


class PreemptedError(RuntimeError):
    """A signal asked the run to stop, and it has saved a checkpoint."""


def printable(text: object) -> str:
    """With each control character written out, so that a name cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def listing(names: Iterable[object], most: int = 4, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    items = [" / ".join(name) if isinstance(name, tuple) else str(name) for name in names]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(map(printable, items[:most])) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named(noun: str, names: Sequence[object]) -> str:
    """Such as "row 3", or "rows 3, 5"."""
    return f"{noun}{'s' * (len(names) != 1)} {listing(names)}"


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt `name`: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {listing(choices, 200)}."
