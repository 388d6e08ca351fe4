"""The loss that a run was predicted to reach: a number, `predict --json`, or a study's seal."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from foretrain.io import InputError, paths, seals
from foretrain.io.errors import listing
from foretrain.io.numbers import readings
from foretrain.logs import Log
from foretrain.logs.records import number_in

PredictionLike: TypeAlias = float | paths.PathLike | Mapping[str, Any]
SEAL = "prediction.json"
_SAME_SIZE = 0.05  # As a share of the parameters, and of the tokens.
_OTHER_SIZE = 1.5  # As a factor. One count may have the embeddings, and the other not.


class Prediction(NamedTuple):
    loss: float
    low: float
    high: float
    level: float = 0.8  # Of the interval.


def predictions_for(
    given: PredictionLike, log: Log, ends: Mapping[str, float]
) -> dict[str, Prediction]:
    """By run. Of several, a run gets that of its name, or else that of its size."""
    source = "The prediction"
    if isinstance(given, str) and "." in readings(given) and not paths.as_path(given).exists():
        given = readings(given)["."]
    if isinstance(given, int | float):
        given = {"loss": given}
    elif not isinstance(given, Mapping):
        path = paths.as_path(given)
        source = str(path := path / SEAL if path.is_dir() else path)
        given = paths.read_json(path)
    if isinstance(given, Mapping):
        seals.require_intact(given, source)
    try:
        rows = given.get("predictions") or given.get("targets") or [given]
        found = [_checked(row, given.get("level", 0.8)) for row in rows]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{source} has no positive loss. Give a number, the output of `foretrain predict "
            "--json`, or a study's folder."
        ) from None
    matches = {run: _matching(rows, log, run, end) for run, end in ends.items()}
    if len(rows) == 1 and ("run" not in rows[0] or (len(ends) == 1 and not any(matches.values()))):
        misfits = {run: _other_size(rows[0], log, run, end) for run, end in ends.items()}
        if all(misfits.values()):
            raise InputError(
                f"{source} is for {next(iter(misfits.values()))}. Predict this run's own size, or "
                "give the loss as a number."
            )
        return {run: found[0] for run in ends if not misfits[run]}
    if not any(len(own) == 1 for own in matches.values()):
        raise InputError(
            f"{source} has {len(rows)} predictions, and no one of them is for {listing(ends)}. "
            "Predict that run alone, or give the log columns of params and tokens."
        )
    return {run: found[own[0]] for run, own in matches.items() if len(own) == 1}


def _checked(row: Mapping[str, Any], level: float) -> Prediction:
    loss = float(row["predicted"] if "predicted" in row else row["loss"])
    found = Prediction(loss, float(row.get("low", loss)), float(row.get("high", loss)), level)
    if not (0 < found.low <= found.loss <= found.high < math.inf and 0 < level < 1):
        raise ValueError(found)
    return found


def _sizes(log: Log, run: str, end: float) -> dict[str, float]:
    tokens = end * log.settings.tokens_per_step.get(run, 0)
    sizes = {"params": log.settings.params.get(run, 0), "tokens": tokens}
    return {key: size for key, size in sizes.items() if size > 0}


def _other_size(row: Mapping[str, Any], log: Log, run: str, end: float) -> str:
    """How the two differ, if both state a size."""
    for key, size in _sizes(log, run, end).items():
        stated = number_in(row.get(key)) or size
        if not 1 / _OTHER_SIZE < stated / size < _OTHER_SIZE:
            return f"{stated:.3g} {key}, and {run} has {size:.3g}"
    return ""


def _matching(rows: list[Mapping[str, Any]], log: Log, run: str, end: float) -> list[int]:
    if named := [k for k, row in enumerate(rows) if row.get("run") == run.rpartition("/")[2]]:
        return named
    known = _sizes(log, run, end)
    return [
        number
        for number, row in enumerate(rows)
        if known and all(abs(row.get(k, 0) / size - 1) < _SAME_SIZE for k, size in known.items())
    ]
