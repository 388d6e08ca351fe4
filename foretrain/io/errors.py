"""The errors that the command reports in one line, and the pieces of their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Input that cannot be used. The one-line message names the file, the place and the remedy."""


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


def listing(names: Iterable[object], most: int = 4, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    items = [" / ".join(name) if isinstance(name, tuple) else str(name) for name in names]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt `name`: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
