"""Which records are one run: two runs may share a name, and one run may have several."""

import collections
import re
import unicodedata

import numpy as np
import pandas as pd

from foretrain.io.errors import listing
from foretrain.io.tables import Table, column_key
from foretrain.logs.records import Order, Records
from foretrain.logs.timeline import goes_on

# Runs that differ in one of these are different runs, whatever their steps.
_TRAITS = frozenset(
    {"seed", "model", "modelname", "size", "modelsize", "params", "nparams", "parameters"}
    | {"experiment", "variant", "arch", "architecture", "recipe"}
)
_NUMBERED = re.compile(r"(.*?)[\W_]*(\d{1,9})(/metrics)?")  # Lightning has version_0/metrics.csv.
_RESTART = re.compile(r"(?i)(version|part|restart|resumed?|attempt|try|segment|job)(/metrics)?$")
_SETTING = re.compile(
    r"(?i)(?<![a-z])(seed|size|lr|bs|batch|width|depth|layers?|fold|trial|[sdlw])$"
)
_TAKES_UP = 0.25  # A resumed part begins within this share of the values before it.
_LONGEST_GAP = 5  # Between the numbers of a run's parts. Sizes lie farther apart.


def split_by_columns(
    records: Records, table: Table, spare: list[str], rows: pd.DataFrame
) -> tuple[np.ndarray, list[str]]:
    """The runs' names, with each of the `spare` columns that tells two apart, and those columns.

    `rows` has the run, task, step and a typical value of each of the table's rows.
    """
    used: list[str] = []
    repeats = rows.duplicated(["run", "task", "step"]).sum()
    traits = [column for column in spare if column_key(column) in _TRAITS]
    for column in (*traits, *(c for c in spare if c not in traits and repeats)):
        cells = table.text(column)
        labelled = rows.assign(label=cells)
        own = labelled[cells != ""].groupby(["run", "label"], sort=False)["step"]
        steps = own.nunique()
        several = steps.groupby("run").transform("size") > 1
        if not several.any() or steps[several].median() < min(2, rows["step"].nunique()):
            continue  # It is the same throughout a run, or else changes with every step.
        left = labelled.duplicated(["run", "task", "step", "label"]).sum()
        if column not in traits:
            # A job that resumed has a new id too, but does not begin at the first step.
            starts = own.min()[several].reset_index()
            if left > repeats / 2 or not starts.duplicated(["run", "step"]).any():
                continue
            if _are_stages(labelled) and pd.to_numeric(pd.Series(cells), "coerce").notna().all():
                continue
        shared = rows["run"].isin(steps[several].index.get_level_values("run")).to_numpy()
        names = rows["run"].to_numpy(object)
        rows = rows.assign(run=np.where(shared, names + f" ({column} " + cells + ")", names))
        records.notes.append(f"The column {column!r} tells runs apart, so names have it.")
        used.append(column)
        repeats = left
        if not repeats and column not in traits:
            break
    return rows["run"].to_numpy(object), used


def _are_stages(rows: pd.DataFrame) -> bool:
    """Whether each label, such as a learning rate, takes up where the one before it ended."""
    for _, series in rows.dropna(subset="value").groupby(["run", "task"]):
        blocks = series.groupby((series["label"] != series["label"].shift()).cumsum())["value"]
        first, last = blocks.first().to_numpy(), blocks.last().to_numpy()
        if len(first) > series["label"].nunique():
            return False
        if (goes_on(first[:-1], last[:-1], first[1:]) <= 0).any():
            return False
    return True


def join_parts(records: Records, since: int, are_folders: bool) -> None:
    """Joins runs, in the frames from `since` on, that are numbered parts of one training run.

    The runs of a sweep are often numbered too, but they cover the same steps. Folders are joined
    only if their names say that they are parts.
    """
    if len(records.frames) <= since:
        return
    frame = pd.concat(records.frames[since:], ignore_index=True)
    spans = frame.groupby("run")["step"].agg(["min", "max"]).sort_values(["min", "max"])
    found = [_NUMBERED.fullmatch(run) for run in spans.index]
    spans["number"] = [int(name[2]) if name else 0 for name in found]
    stems = np.array([name[1] + (name[3] or "") if name else "" for name in found])
    for stem, parts in spans.groupby(stems):
        if len(parts) == 1 or not stem or stem in spans.index:
            continue
        is_counted = np.diff(np.sort(parts["number"])).max() <= _LONGEST_GAP
        says_so = _RESTART.search(stem)
        if not says_so and (are_folders or _SETTING.search(stem) or not is_counted):
            continue
        first, last = parts["min"].to_numpy(), parts["max"].to_numpy()
        overlap = (last - first).sum() / max(last.max() - first[0], 1e-300)
        if first[1] > first[0] and last[-1] == last.max() and overlap <= 1.3:
            chains = {stem: list(parts.index)}
        else:
            chains = _resumptions(frame, parts) if says_so else {}
        for name, chain in chains.items():
            own = frame["run"].isin(chain)
            joined = frame[own].sort_values("run", key=lambda r: r.map(chain.index), kind="stable")
            joined = joined.assign(
                run=name, moment=np.nan, order=np.int8(Order.TIME), origin=joined["origin"].iloc[0]
            )
            frame = pd.concat([frame[~own], joined], ignore_index=True)
            records.notes.append(
                f"Joined {len(chain)} logged runs that follow one another into {name}: "
                f"{listing(chain, 2)}."
            )
    records.frames[since:] = [frame]


def _resumptions(frame: pd.DataFrame, parts: pd.DataFrame) -> dict[str, list[str]]:
    """Among other runs, a part that begins late goes on from the one whose values it takes up."""
    chains: dict[str, list[str]] = {}
    logged = frame[frame["run"].isin(parts.index)].sort_values("step", kind="stable")
    by_run = dict(list(logged.groupby("run")))
    for run, part in parts.sort_values("number").iterrows():
        spacing = np.diff(by_run[run]["step"].unique()).max(initial=0)
        values, misfits = by_run[run].groupby("task")["value"].first(), {}
        for name, chain in chains.items() if part["min"] > 2 * spacing > 0 else ():
            before = by_run[chain[-1]][by_run[chain[-1]]["step"] < part["min"]]
            if before["step"].max() >= part["min"] - 2 * spacing:
                ratios = before.groupby("task")["value"].last() / values
                misfits[name] = (ratios - 1).abs().median()
        misfits = {name: misfit for name, misfit in misfits.items() if misfit < _TAKES_UP}
        chains.setdefault(min(misfits, key=misfits.__getitem__, default=run), []).append(run)
    return {name: chain for name, chain in chains.items() if len(chain) > 1}


def warn_of_alike_names(rows: pd.DataFrame, records: Records) -> None:
    """Two spellings of one name are two series, and one that a slip has split looks sound."""
    for column in ("run", "task"):
        spellings = collections.defaultdict(list)
        for name in rows[column].unique():
            plain = re.sub(r"\x1b\[[\d;]*m|[\s\0]|\.$", "", unicodedata.normalize("NFKC", name))
            spellings[plain.casefold()].append(name)
        if alike := [" and ".join(map(ascii, own)) for own in spellings.values() if len(own) > 1]:
            records.warnings.append(
                f"Kept apart {column}s whose names are nearly the same: {listing(alike, 3, '; ')}. "
                "If they are one, spell it one way."
            )


def with_distinct_runs(rows: pd.DataFrame, records: Records) -> pd.DataFrame:
    """Two families, files or folders may each have a run of the same name."""
    if rows["family"].nunique() > 1:
        shared = rows.groupby("run")["family"].transform("nunique") > 1
        rows = rows.assign(run=rows["run"].mask(shared, rows["family"] + "/" + rows["run"]))
    if len(records.origins) < 2:
        return rows
    spread = rows[rows.groupby("run")["origin"].transform("nunique") > 1]
    places, names = np.array(list(records.origins), object), rows["run"].copy()
    for run, own in spread.groupby("run", sort=False):
        where = places[own["origin"].to_numpy()]
        if _are_rivals(own):
            names[own.index] = where + f"/{run}"
            if run in records.planned_end:
                end = records.planned_end.pop(run)
                records.planned_end |= dict.fromkeys(set(where + f"/{run}"), end)
            note = f"Different runs are called {run}, so their names have their places"
        else:
            note = f"Took {run} to be one run, though it is in several places"
        records.notes.append(f"{note}: {listing(dict.fromkeys(where), 2)}.")
    # Where a run goes on in another file, that file comes later whatever its name.
    start = rows.groupby([names, "origin"])["step"].transform("min")
    runs = pd.factorize(names)[0]
    is_spread = rows.index.isin(spread.index)
    rows = rows.assign(run=names, moment=rows["moment"].mask(is_spread))
    return rows.iloc[np.lexsort((start, runs))] if len(spread) else rows


def _are_rivals(run: pd.DataFrame) -> bool:
    """Whether two origins give a series different values from the start, as no restart does."""
    steps = run.groupby(["task", "step"]).agg(
        origins=("origin", "nunique"), values=("value", "nunique")
    )
    contested = ((steps["origins"] > 1) & (steps["values"] > 1)).groupby("task")
    return bool((contested.first() & (contested.sum() >= contested.size().clip(upper=2))).any())
