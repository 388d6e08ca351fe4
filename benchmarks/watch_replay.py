"""Replays `foretrain watch` on finished runs: its false alarms, and what it catches.

    python benchmarks/watch_replay.py [--json]

A healthy run is watched against its own final loss at every twentieth of its steps, and one verdict
of "off track" or "diverged" is a false alarm. The same run is then watched against a prediction
that it will end 3% above, and is caught if it gets that verdict by a third. The constants, and the
histories, are those of loss_forecasts.py. The baseline extends a line in log step, and raises an
alarm at 1.5%. In the JSON, `speedup` is the share that we catch over the share that it does.
"""

import dataclasses

import numpy as np
import pandas as pd
from loss_forecasts import healthy, histories, hold_out
from measuring import option_parser
from real_curves import NOT_CAUSAL, SOURCES

import neuneu_jax
from foretrain.io import terminal

LOOKS = (*np.arange(2, 7) / 20, 1 / 3, *np.arange(8, 20) / 20)
HIGH = 1.03


def replay(log, runs, **options):
    """By run: whether it ever got a false alarm, and whether it was caught."""
    rows = log.losses[log.losses["run"].isin(runs.index)]
    log = dataclasses.replace(log, planned_end=runs["last_step"].to_dict())

    def look(share, factor):
        seen = rows[rows["step"] <= share * rows["run"].map(runs["last_step"])]
        targets = [{"run": run, "loss": final / factor} for run, final in runs["final"].items()]
        early = dataclasses.replace(log, losses=seen)
        table = neuneu_jax.watch(early, {"targets": targets}, **options).table.set_index("run")
        # The baseline holds the loss's latest slope in log step to the end.
        before = seen[seen["step"] <= seen["run"].map(table["step"]) * 0.75].groupby("run").last()
        slope = np.log(table["latest"] / before["loss"]) / np.log(table["step"] / before["step"])
        line = table["latest"] * (table["end"] / table["step"]) ** slope
        alarms = {"": table["verdict"].isin(["off track", "diverged"])}
        return pd.DataFrame(alarms | {"baseline_": line / table["predicted"] > HIGH**0.5})

    def ever(shares, factor):
        return pd.concat([look(share, factor) for share in shares]).groupby("run").any()

    caught = ever([share for share in LOOKS if share <= 1 / 3], HIGH).add_suffix("caught")
    return ever(LOOKS, 1).add_suffix("false_alarms").join(caught)


def main():
    options, cases = option_parser(__doc__).parse_args(), []
    for name in (name for name in SOURCES if name not in NOT_CAUSAL):
        hold_out(name)
        losses, rates, runs = healthy(name)
        log = neuneu_jax.read_log(losses.rename(columns={"loss": "val_loss"}))
        ends = rates["run"].map(runs["last_step"]).astype(float)
        rates = rates[rates["step"] <= 1.03 * ends] if len(rates) else None
        found = {"no history": replay(log, runs, schedule=rates)}
        parts = []
        for own, rest in list(histories(name, runs))[:: 5 if len(runs) > 100 else 1]:
            history = dataclasses.replace(log, losses=log.losses[log.losses["run"].isin(rest)])
            parts.append(replay(log, runs.loc[own], schedule=rates, history=history))
        found |= {"history": pd.concat(parts)} if parts else {}
        for kind, outcomes in found.items():
            case = {"name": f"{name}, {kind}", "runs": len(outcomes), **outcomes.mean()}
            speedup = case["caught"] / case["baseline_caught"] if case["baseline_caught"] else None
            cases.append(case | {"baseline": "a line in log step", "speedup": speedup})
    if options.json:
        terminal.print_json({"cases": cases})
        return
    keys = ("false_alarms", "caught", "baseline_false_alarms", "baseline_caught")
    terminal.print_table(
        ("runs of", "runs", "false alarms", "caught by a third", "the line's", "and its"),
        [(case["name"], case["runs"], *(f"{case[key]:.0%}" for key in keys)) for case in cases],
    )


if __name__ == "__main__":
    main()
