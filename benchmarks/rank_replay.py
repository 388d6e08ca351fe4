"""Replays `foretrain rank` on finished sweeps: the compute saved, and the winners lost.

    python benchmarks/rank_replay.py [--json] [--workdir DIR] [--on loss,accuracy]

A sweep is up to eight runs of one set, drawn at random. "Alike" sweeps have runs within a factor of
two in compute, as a choice of rate, data or shape has; the others mix sizes. `rank` is asked at
every tenth of the runs' lengths, a stopped run's log stays as it was, and stopping it saves the
rest of its parameters times steps or tokens. The history, if any, is the set's runs outside the
sweep, without its re-runs and branches. Nothing that forecasts has seen the source: the networks
are the folds of score_history.py, in the same --workdir. The baseline stops as many runs at each
look, by their latest value. In the JSON, `speedup` is the sweep's compute over what is spent.
"""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from forecast_accuracy import trajectories
from loss_forecasts import healthy, hold_out
from measuring import option_parser
from real_curves import NOT_CAUSAL, SOURCES
from score_history import families_with_networks, twins_of

import neuneu_jax
from foretrain.io import terminal

MOST_RUNS = 8
LOOKS = np.arange(1, 10) / 10


def sweeps(compute, draws, random):
    """The kind of each sweep, and its runs' compute."""
    seen = set()
    for _ in range(draws):
        lowest = random.choice(compute)
        alike = compute[compute.between(lowest, 2 * lowest)]
        for kind, pool in (("alike", alike), ("mixed", compute)):
            chosen = pool.sample(min(len(pool), MOST_RUNS), random_state=random)
            if len(chosen) > 2 and (key := frozenset(chosen.index)) not in seen:
                seen.add(key)
                yield kind, chosen


def only(log, part, keep):
    """`log` with only the rows of `part`, its scores or its losses, for which `keep` holds."""
    rows = getattr(log, part)
    nothing = {name: getattr(log, name)[:0] for name in ("scores", "losses", "other_losses")}
    return dataclasses.replace(log, **nothing | {part: rows[keep(rows)]})


def replay(log, part, compute, **options):
    rows, sign = getattr(log, part), 1 if part == "scores" else -1
    ends = rows.groupby("run")["step"].max()
    finals = rows.sort_values("step").groupby(["run", "task"]).last()
    winner = (sign * finals["accuracy" if sign > 0 else "loss"]).groupby("run").mean().idxmax()
    stopped, by_latest = pd.Series(1.0, ends.index), set()
    for look in LOOKS:
        reach = ends * np.minimum(stopped, look)
        early = only(log, part, lambda rows, reach=reach: rows["step"] <= rows["run"].map(reach))
        if getattr(early, part)["run"].nunique() < len(ends) or (stopped == 1).sum() == 1:
            continue
        table = neuneu_jax.rank(early, at=ends.reset_index(), **options).table.set_index("run")
        stopping = table.index[table["verdict"] == "stop"].intersection(stopped.index[stopped == 1])
        stopped[stopping] = look
        latest = getattr(
            only(log, part, lambda r, k=look: r["step"] <= k * r["run"].map(ends)), part
        )
        latest = latest.groupby(["run", "task"])["accuracy" if sign > 0 else "loss"].last()
        latest = (sign * latest).groupby("run").mean().drop(list(by_latest))
        by_latest |= set(latest.nsmallest(len(stopping)).index)
    return {
        "saved": ((1 - stopped) * compute).sum() / compute.sum(),
        "saved_by_a_fifth": ((1 - stopped) * compute)[stopped <= 0.2].sum() / compute.sum(),
        "lost": stopped[winner] < 1,
        "baseline_lost": winner in by_latest,
    }


def with_and_without_history(name, log, part, compute, groups, **options):
    sweep = only(log, part, lambda rows: rows["run"].isin(compute.index))
    yield {"name": name, **replay(sweep, part, compute, **options)}
    others = groups.index[~groups.isin(groups[compute.index])]
    if len(others):
        history = only(log, part, lambda rows: rows["run"].isin(others))
        yield {
            "name": f"{name}, history",
            **replay(sweep, part, compute, history=history, **options),
        }


def on_losses(random):
    for name in (name for name in SOURCES if name not in NOT_CAUSAL):
        hold_out(name)
        losses, rates, runs = healthy(name)
        log = neuneu_jax.read_log(losses.rename(columns={"loss": "val_loss"}))
        for kind, compute in sweeps(runs["params"].fillna(1) * runs["total_steps"], 10, random):
            options = {"on": "loss", "schedule": rates if len(rates) else None}
            title = f"loss, {kind}"
            yield from with_and_without_history(
                title, log, "losses", compute, runs["group"], **options
            )


def on_scores(random, workdir):
    for log, model, network in families_with_networks(neuneu_jax.read_log(trajectories()), workdir):
        ends, sizes = log.scores.groupby("run")["step"].max(), log.settings
        compute = ends * ends.index.map(sizes.params) * ends.index.map(sizes.tokens_per_step)
        groups = pd.Series(ends.index.map(twins_of), ends.index)
        for kind, chosen in sweeps(compute, 4, random):
            own = log.scores[log.scores["run"].isin(chosen.index)].groupby("task")["run"].nunique()
            if not len(tasks := own.index[own == len(chosen)]):
                continue
            for title, some in (("all tasks", tasks), ("one task", [random.choice(tasks)])):
                part = only(log, "scores", functools.partial(lambda t, r: r["task"].isin(t), some))
                options = {"model": model, "history_model": network}
                title = f"{title}, {kind}"
                yield from with_and_without_history(
                    title, part, "scores", chosen, groups, **options
                )


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--workdir", type=Path, default="runs/forecast-folds")
    parser.add_argument("--on", default="loss,accuracy")
    options, outcomes = parser.parse_args(), []
    if "loss" in options.on:
        outcomes += on_losses(np.random.default_rng(0))
    if "accuracy" in options.on:
        outcomes += on_scores(np.random.default_rng(0), options.workdir)
    groups = pd.DataFrame(outcomes).groupby("name")
    summary = groups.mean().assign(sweeps=groups.size(), baseline="latest value")
    cases = summary.assign(speedup=1 / (1 - summary["saved"])).reset_index().to_dict("records")
    if options.json:
        terminal.print_json({"cases": cases})
        return
    shares = ("saved", "saved_by_a_fifth", "lost", "baseline_lost")
    terminal.print_table(
        ("ranked on", "sweeps", "compute saved", "by a fifth", "winner stopped", "by latest value"),
        [(case["name"], case["sweeps"], *(f"{case[key]:.0%}" for key in shares)) for case in cases],
    )


if __name__ == "__main__":
    main()
