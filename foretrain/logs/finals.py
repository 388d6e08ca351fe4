"""The loss that one run ended with, from whatever it left in its folder or printed."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from etils import epath

from foretrain.io import InputError, kinds, paths
from foretrain.io.errors import listing, suggest
from foretrain.io.tables import column_key
from foretrain.io.tables.formats import flatten
from foretrain.logs import Log, names, read_log
from foretrain.logs.formats.text import plain_lines
from foretrain.logs.records import number_in

TEXTS = (".log", ".out", ".txt")
LARGEST_RECORD = 2**24  # Bytes of a config or a result.
_SMOOTHED = 0.02  # The share of a training loss's values whose mean is its last.
_MOST_UNLOGGED = 0.05  # Of a run's steps, after its last loss.
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)\b"
_SPLIT = "(?:val|valid|validation|eval|test|train|training|final)"
_LOSS = re.compile(
    rf"((?:{_SPLIT} )*[\w/.-]*(?:loss|bpb|ppl)\w*)['\"]?\s*[:= ]\s*['\"]?({_NUMBER})", re.I
)
_STEP = re.compile(r"(?<![a-z/])(?:step|iter|iteration)s?['\"]?\s*[:= ]\s*(\d+)", re.I)


class Final(NamedTuple):
    name: str
    loss: float  # NaN if the run diverged.
    step: float = np.nan  # Where it was logged, if the trainer says.
    wait: float = 0.0  # The steps between two values.
    log: Log | None = None

    def falls_short_of(self, end: float) -> bool:
        """A trainer may count from 0, and need not log its very last step."""
        return end - self.step > max(min(self.wait - 1, _MOST_UNLOGGED * end), 1)


class SeveralLossesError(InputError):
    """The caller adds how to name one."""


def final_loss(
    places: Sequence[epath.Path], name: str | None = None, pattern: Sequence[str] = ()
) -> Final | None:
    """That called `name`, or else the validation loss, or else the training loss."""
    found: dict[str, Final] = {}
    for reader in (_logged, _recorded, _printed):
        for place in (place for place in places if place.exists()):
            with contextlib.suppress(InputError):
                for final in reader(place, name, pattern):
                    found.setdefault(column_key(final.name), final)
        if any(names.is_held_out(each.name) for each in found.values()) and not name:
            break
    if not found:
        return None
    known = [each.name for each in found.values()]
    if name and column_key(name) not in found:
        raise SeveralLossesError(f"{places[0]} has no loss {name!r}. {suggest(name, known)}")
    chosen = [name] if name else list(filter(names.is_held_out, known)) or known
    chosen = list(filter(names.is_the_objective, chosen)) or chosen
    if not name and not names.is_held_out(chosen[0]):  # A Trainer's train_loss is a run's mean.
        chosen = [max(chosen, key=lambda each: found[column_key(each)].wait > 0)]
    if len(chosen) > 1:
        raise SeveralLossesError(f"{places[0]} has several losses: {listing(chosen)}.")
    final = found[column_key(chosen[0])]
    # A result with no step of its own ends where the log does.
    logged = [each for each in found.values() if each.step >= 0]
    if np.isnan(final.step) and logged:
        final = max(logged, key=lambda each: each.step)._replace(name=final.name, loss=final.loss)
    if dead := next((each for each in found.values() if np.isnan(each.loss) and each.log), None):
        return final._replace(loss=np.nan, step=dead.step)
    return final


def _of_log(log: Log) -> Iterator[Final]:
    rows = log.all_losses
    if rows["run"].nunique() > 1:  # Such as train.csv beside val.csv, or a run and its resumption.
        rows = rows.drop_duplicates(["task", "step"], keep="last")
    if log.diverged and rows.empty:
        yield Final("loss", np.nan, min(log.diverged.values()), log=log)
    for task, own in rows.sort_values("step", kind="stable").groupby("task", sort=False):
        step, loss = own[["step", "loss"]].to_numpy(float).T
        count = 1 if names.is_held_out(task) else 1 + int(_SMOOTHED * len(step))
        final = Final(task, loss[-count:].mean(), step[-1], np.diff(step[-3:]).max(initial=0), log)
        yield (
            final._replace(loss=np.nan, step=min(log.diverged.values())) if log.diverged else final
        )


def _logged(place: epath.Path, name: str | None, pattern: Sequence[str]) -> Iterator[Final]:
    is_unknown = name and not kinds.kind_of(name)
    yield from _of_log(
        read_log(place, pattern=pattern, kind={name: "loss"} if name and is_unknown else ())
    )


def files_in(place: epath.Path) -> list[epath.Path]:
    return list(paths.files_under(place)) if place.is_dir() else [place]


def _is_loss(key: str, name: str | None) -> bool:
    kind = kinds.kind_of(key)
    return key == name or bool(kind and not kind.is_share and names.states_its_kind(key))


def _recorded(place: epath.Path, name: str | None, _: Any) -> Iterator[Final]:
    """Results such as Hugging Face's eval_results.json."""
    for file in files_in(place):
        if file.suffix == ".json" and file.stat().length < LARGEST_RECORD:
            with contextlib.suppress(ValueError, RecursionError, AttributeError):
                values = {k: number_in(v) for k, v in flatten(json.loads(file.read_bytes()))}
                step = (
                    values.get("step") or values.get("steps") or values.get("global_step") or np.nan
                )
                for key, value in values.items():
                    if value is not None and _is_loss(key, name):
                        yield Final(key, value if np.isfinite(value) else np.nan, step)


def _printed(place: epath.Path, name: str | None, _: Any) -> Iterator[Final]:
    """Any line such as "step 100, val loss: 2.31". One with no step has the last printed."""
    for file in (file for file in files_in(place) if file.suffix in TEXTS):
        step, rows = np.nan, []
        for _, line in plain_lines(file, "latin-1"):
            step = float(at[1]) if (at := _STEP.search(line)) else step
            pairs = ((key.replace(" ", "_"), float(x)) for key, x in _LOSS.findall(line))
            rows += [
                {"step": step, key: x}
                for key, x in pairs
                if _is_loss(key, name) and "scale" not in key
            ]
        if step > 0 and rows:
            table = pd.DataFrame(rows).dropna(subset="step")
            last = {key: value for row in rows for key, value in row.items()}
            for final in _of_log(read_log(table.groupby("step", as_index=False).last())):
                yield final if np.isfinite(last.get(final.name, 0)) else final._replace(loss=np.nan)
        else:
            last = {key: value for row in rows for key, value in row.items() if key != "step"}
            yield from (Final(key, x if np.isfinite(x) else np.nan) for key, x in last.items())
