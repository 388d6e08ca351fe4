"""What people see while a command runs. Only results go to standard output."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from foretrain.io.errors import printable
from foretrain.io.readings import Reading

MOST_WARNINGS, LISTED = 3, 30

# Without markup or emoji codes, a run called "[bold]" or ":smile:" prints as it was typed.
_results = Console(markup=False, emoji=False, highlight=False)
_messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def _harmless(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_text(text: str) -> None:
    print(_harmless(text), flush=True)


@dataclasses.dataclass
class _Held:
    verbose: bool
    reading: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


_held: _Held | None = None


@contextlib.contextmanager
def answer_first(verbose: bool) -> Iterator[None]:
    """Holds messages back until the block ends: what was read, remarks, and the first warnings."""
    global _held
    _held = _Held(verbose)
    try:
        yield
    finally:
        release()


def release() -> None:
    global _held
    held, _held = _held, None
    if held is None:
        return
    sys.stdout.flush()
    for message in (*held.reading, *held.remarks):
        say(message)
    warnings = list(dict.fromkeys(held.warnings))
    shown = warnings if held.verbose else warnings[:MOST_WARNINGS]
    for message in shown:
        warn(message)
    if len(warnings) > len(shown):
        say(f"--verbose shows {len(warnings) - len(shown)} more.")


def is_verbose() -> bool:
    return _held is None or _held.verbose


def say_what_was_read(reading: Reading) -> None:
    lines = reading.lines(LISTED) if is_verbose() else reading.summary()
    for line in lines:
        _held.reading.append(line) if _held else say(line)


def say(message: str) -> None:
    if _held:
        _held.remarks.append(message)
    else:
        _messages.print(_harmless(message), soft_wrap=True)


def warn(message: str) -> None:
    if _held:
        _held.warnings.append(message)
    else:
        _messages.print(f"Warning: {_harmless(message)}", style="yellow", soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(printable(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # A pipe has no width, and folding there would only split numbers and names.
    console = _results if _results.is_terminal else Console(markup=False, emoji=False, width=10_000)
    console.print(table)


def progress_bar(visible: bool = True) -> progress.Progress:
    """Bars with the time remaining. They are drawn on terminals only, so logs stay clean."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=_messages,
        refresh_per_second=2,
        disable=not (visible and _messages.is_terminal),
    )
