"""From the records of every reader to one `Log`."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from foretrain.io.errors import InputError, counted, listing
from foretrain.io.kinds import ERROR, LOSS
from foretrain.logs import identity, metric_kinds, names, scales, settings, timeline
from foretrain.logs.histories import SERIES
from foretrain.logs.log import Log
from foretrain.logs.records import Records


def tidy(
    records: Records,
    tasks: Sequence[str],
    scale: str | None,
    until: float | None,
    kind: metric_kinds.KindsLike,
) -> Log:
    scales.check_scale(scale)
    if not records.frames:
        unread = [f"{name} is {reason}." for name, reason in records.left_out.items()]
        raise InputError(
            " ".join(
                [f"{records.source} has no usable series.", *records.warnings[:3], *unread[:3]]
            )
            + " Give a table, results of lm-evaluation-harness or lighteval, a trainer_state.json, "
            "TensorBoard events, a run's folder, a trainer's output, or other text with --pattern."
        )
    rows = pd.concat(records.frames, ignore_index=True)
    rows = rows[np.isfinite(rows["step"])]
    verdicts = metric_kinds.judge_names(rows, records, tasks, kind)
    everything = rows
    rows = identity.with_distinct_runs(rows[rows["task"].isin(verdicts.kinds)], records)
    stated = settings.of_runs(records, everything, rows["run"], until)
    identity.warn_of_alike_names(rows, records)
    rows = _in_time(timeline.straighten(rows, records), until, verdicts, records)
    rows = timeline.zeros_as_nan(rows)

    finite = np.isfinite(rows["value"])
    metric_kinds.check_values(rows[finite], verdicts, records)
    rows, kinds = rows[rows["task"].isin(verdicts.kinds)], verdicts.kinds
    lower = [task for task, kind in kinds.items() if not kind.is_share]
    diverged = timeline.find_divergence(rows, rows["task"].isin(lower))
    gaps = rows[~np.isfinite(rows["value"]) & ~rows["run"].isin(diverged)]
    if len(gaps):
        where = listing(gaps[SERIES].drop_duplicates().itertuples(index=False))
        records.notes.append(
            f"Passed over {counted(len(gaps), 'NaN or infinite value')}, in {where}."
        )
    rows = rows[np.isfinite(rows["value"])]

    scores, in_percent = scales.as_fractions(rows[~rows["task"].isin(lower)], scale, records)
    is_error = scores["task"].isin([task for task, kind in kinds.items() if kind is ERROR])
    scores = scores.assign(value=scores["value"].mask(is_error, 1 - scores["value"]))
    chosen = verdicts.asked.intersection(lower) or lower
    losses = timeline.one_value_a_step(rows[rows["task"].isin(chosen)], "loss", records)
    losses = losses[[*SERIES, "step", "loss"]]
    held_out = losses["task"].isin([t for t in lower if kinds[t] is LOSS and names.is_held_out(t)])

    left_out = collections.defaultdict(list)
    reasons = records.left_out | verdicts.reasons | dict.fromkeys(lower, names.LOSS)
    for name, reason in sorted(reasons.items()):
        left_out[reason].append(name)
    return Log(
        records.source,
        timeline.one_value_a_step(scores, "accuracy", records),
        losses[held_out].reset_index(drop=True),
        dict(left_out),
        list(dict.fromkeys(records.notes)),
        list(dict.fromkeys(records.warnings)),
        stated.ends | records.planned_end,
        records.folders,
        other_losses=losses[~held_out].reset_index(drop=True),
        kinds=kinds,
        in_percent=frozenset(in_percent),
        diverged=diverged,
        files=tuple(records.files),
        settings=dataclasses.replace(
            stated, last_losses=losses.groupby("run")["step"].max().to_dict()
        ),
    )


def _in_time(
    rows: pd.DataFrame, until: float | None, verdicts: metric_kinds.Verdicts, records: Records
) -> pd.DataFrame:
    """Models read steps on a log scale, and an untrained network says little about the rest."""
    early, late = rows["step"] <= 0, rows["step"] > (np.inf if until is None else until)
    kept = rows[~early & ~late]
    for skipped, reason in ((early, "at step 0"), (late, "after --until")):
        if skipped.any():
            records.notes.append(f"Passed over {counted(skipped.sum(), 'value')} {reason}.")
    for task in verdicts.kinds.keys() - set(kept["task"].unique()):
        is_early = task in rows.loc[early, "task"].unique()
        verdicts.leave_out(task, "logged at step 0 only" if is_early else "logged too late")
    for run in set(rows["run"].unique()) - set(kept["run"].unique()):
        records.left_out[run] = "a run with no value in time"
    return kept
