"""What well-known trainers print, read with no pattern."""

import functools
import re

from foretrain.io import paths
from foretrain.io.tables import stray_rows
from foretrain.io.tables.formats import check_size
from foretrain.logs.formats.text import plain_lines
from foretrain.logs.formats.trainers import add_in_order
from foretrain.logs.records import MAX_ROWS, Records

# A trainer, and a part of a line that it prints. {name} is a number, and a space is any spaces or
# none. A line may hold several parts, and one with no step belongs to the last step printed.
FORMATS = (
    ("Megatron", "iteration {step}/ {total_steps} |"),
    ("Megatron", "| learning rate: {lr}"),
    ("Megatron", "| lm loss: {train_loss}"),
    ("Megatron", "| grad norm: {grad_norm}"),
    ("Megatron", "validation loss at iteration {step} | lm loss value: {val_loss}"),
    ("Megatron", "at iteration {step} on validation set | lm loss value: {val_loss}"),
    ("torchtitan", "- step: {step} loss: {train_loss}"),
    ("torchtitan", "grad_norm: {grad_norm}"),
    ("torchtitan", "validate step: {step} loss: {val_loss}"),
    ("nanoGPT", "iter {step}: loss {train_loss}"),
    ("nanoGPT", "step {step}: train loss {mean_train_loss}, val loss {val_loss}"),
    ("build-nanogpt", "step {step} | loss: {train_loss}"),
    ("build-nanogpt", "| lr {lr} | norm: {grad_norm}"),
    ("build-nanogpt", "validation loss: {val_loss}"),
    ("modded-nanogpt", "step:{step}/{total_steps}"),
    ("modded-nanogpt", "train_loss:{train_loss}"),
    ("modded-nanogpt", "val_loss:{val_loss}"),
    ("nanochat", "step {step}/{total_steps} ({_}%) | loss: {train_loss}"),
    ("nanochat", "| lrm: {lr}"),
    ("nanochat", "| grad norm: {grad_norm}"),
    ("nanochat", "Step {step} | Validation bpb: {val_bpb}"),
    ("llm.c", "step {step}/{total_steps} | loss {train_loss}"),
    ("llm.c", "step {step}/{total_steps} | train loss {train_loss}"),
    ("llm.c", "| norm {grad_norm}"),
    ("llm.c", "| lr {lr}"),
    ("llm.c", "val loss {val_loss}"),
    ("llm.c's main.log", "s:{step} trl:{train_loss}"),
    ("llm.c's main.log", "lr:{lr} norm:{grad_norm}"),
    ("llm.c's main.log", "s:{step} tel:{val_loss}"),
)
# With no sign: torchtitan's pipeline stages print a loss of -1 where they have none.
_NUMBER = r"\d+\.?\d*(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf)"
_LOSSES = frozenset({"train_loss", "val_loss", "val_bpb"})
_MENTIONS_A_LOSS = re.compile("loss|bpb|trl:|tel:")


@functools.cache
def _patterns() -> dict[str, list[re.Pattern[str]]]:
    found: dict[str, list[re.Pattern[str]]] = {}
    for trainer, part in FORMATS:
        pattern = re.sub(r"\\{(\w+)\\}", lambda name: f"(?P<{name[1]}>{_NUMBER})", re.escape(part))
        found.setdefault(trainer, []).append(re.compile(pattern.replace(r"\ ", r"\s*")))
    return found


def _cells(line: str, trainer: str) -> dict[str, str]:
    matches = filter(None, (pattern.search(line) for pattern in _patterns()[trainer]))
    return {name: cell for match in matches for name, cell in match.groupdict().items()}


def _trainer_of(line: str) -> str | None:
    """The first of whose lines this is one, with a step and a loss."""
    for trainer in _patterns() if _MENTIONS_A_LOSS.search(line) else ():
        if "step" in (cells := _cells(line, trainer)) and _LOSSES & cells.keys():
            return trainer
    return None


def read_console(records: Records, file: paths.PathLike, run: str) -> bool:
    """Whether the file is such output."""
    trainer, step, rows, latest = None, 0.0, [], dict[str, str]()
    for number, line in plain_lines(file, records.options.encoding):
        if not (trainer := trainer or _trainer_of(line)):
            continue
        cells = _cells(line, trainer)
        if not line.endswith("\n") and _is_cut(line, cells, latest):
            records.left_out[f"the last line of {run}"] = stray_rows.HALF_WRITTEN
            continue
        latest |= cells
        step = float(cells.pop("step", step))
        if end := float(cells.pop("total_steps", 0)):
            records.planned_end[run] = end
        rows += [(name, step, float(cell), number) for name, cell in cells.items() if name != "_"]
        check_size(str(file), len(rows), MAX_ROWS)
    if trainer:
        records.notes.append(f"Read the text as the output of {trainer}.")
        add_in_order(records, run, rows)
    return bool(trainer)


def _is_cut(line: str, cells: dict[str, str], latest: dict[str, str]) -> bool:
    """Trainers print each number in one format, so one that was cut off is shorter."""
    return any(
        line.rstrip("eE+-").endswith(cell) and len(cell) < len(latest.get(name, cell + " "))
        for name, cell in cells.items()
    )
