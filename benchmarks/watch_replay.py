"""Replays `foretrain watch` on finished runs: its false alarms, and what it catches.

    python benchmarks/watch_replay.py [--json]

A healthy run is watched against its own final loss at every twentieth of its steps, and one verdict
of "off track" or "diverged" is a false alarm. The same run is then watched against a prediction
that it will end 3% above, and is caught if it gets that verdict by a third. The constants, and the
histories, are those of loss_forecasts.py. The baseline is the watch without a schedule. In the JSON,
`speedup` is the share that is caught with one over the share without.
"""

import dataclasses

import numpy as np
import pandas as pd
from loss_forecasts import healthy, histories, hold_out
from measuring import option_parser
from real_curves import SOURCES

import neuneu_jax
from foretrain.io import terminal

LOOKS = (*np.arange(2, 7) / 20, 1 / 3, *np.arange(8, 20) / 20)
HIGH = 1.03


def replay(log, runs, **options):
    """By run: whether it ever got a false alarm, and whether it was caught."""
    rows = log.losses[log.losses["run"].isin(runs.index)]
    log = dataclasses.replace(log, planned_end=runs["last_step"].to_dict())

    def alarms(looks, factor):
        targets = [{"run": run, "loss": final / factor} for run, final in runs["final"].items()]
        raised = set()
        for look in looks:
            seen = rows[rows["step"] <= look * rows["run"].map(runs["total_steps"])]
            if len(seen):
                early = dataclasses.replace(log, losses=seen)
                table = neuneu_jax.watch(early, {"targets": targets}, **options).table
                raised |= set(table.loc[table["verdict"].isin(["off track", "diverged"]), "run"])
        return runs.index.isin(raised)

    early = [look for look in LOOKS if look <= 1 / 3]
    return pd.DataFrame({"false_alarms": alarms(LOOKS, 1), "caught": alarms(early, HIGH)})


def main():
    options, cases = option_parser(__doc__).parse_args(), []
    for name in SOURCES:
        hold_out(name)
        losses, rates, runs = healthy(name)
        log = neuneu_jax.read_log(losses.rename(columns={"loss": "val_loss"}))
        rates = rates[rates["step"] <= 1.03 * rates["run"].map(runs["last_step"])]
        runs["total_steps"] = runs["last_step"]
        found = {"no history": replay(log, runs, schedule=rates)}
        parts = []
        for own, rest in list(histories(name, runs))[:: 5 if len(runs) > 100 else 1]:
            history = dataclasses.replace(log, losses=log.losses[log.losses["run"].isin(rest)])
            parts.append(replay(log, runs.loc[own], schedule=rates, history=history))
        found |= {"history": pd.concat(parts)} if parts else {}
        blind = replay(log, runs)["caught"].mean()
        for kind, outcomes in found.items():
            case = {"name": f"{name}, {kind}", "runs": len(outcomes), **outcomes.mean()}
            speedup = case["caught"] / blind if blind else None
            cases.append(case | {"baseline": "no schedule", "speedup": speedup})
    if options.json:
        terminal.print_json({"cases": cases})
        return
    terminal.print_table(
        ("runs of", "runs", "false alarms", "caught by a third"),
        [(c["name"], c["runs"], f"{c['false_alarms']:.0%}", f"{c['caught']:.0%}") for c in cases],
    )


if __name__ == "__main__":
    main()
