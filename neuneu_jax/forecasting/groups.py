"""Finds a benchmark's subtasks in a table, which unlike a harness's results does not list them."""

import re

import pandas as pd

_ROUNDING = 0.002


def subtasks(scores: pd.DataFrame) -> set[str]:
    """The tasks named like `mmlu_law`, beside an `mmlu` that always lies among two or more such."""
    tasks = set(scores["task"].unique())
    members: dict[str, list[str]] = {}
    for task in tasks:
        for group in tasks.intersection(task[: at.start()] for at in re.finditer(r"[_/:-]", task)):
            members.setdefault(group, []).append(task)
    found = set()
    for group, own in members.items():
        rows = scores[scores["task"].isin([group, *own])]
        wide = rows.pivot(index=["run", "step"], columns="task", values="accuracy").dropna()
        lowest, highest = wide[own].min(axis=1) - _ROUNDING, wide[own].max(axis=1) + _ROUNDING
        if len(own) > 1 and len(wide) and wide[group].between(lowest, highest).all():
            found.update(own)
    return found
