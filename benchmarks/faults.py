"""Injects faults into real curves, and counts what `watch` and `rank` then get wrong.

    python benchmarks/faults.py [--json] [--seed 1] [--runs 8]

Each run is cut at a random step from 15% to 95% of it, and gets one fault of a random size there.
It is looked at three values later, and at twenty. Its prediction is its own final loss. In `rank`
its rival is the same run without the fault and 5% higher, which only the faulty run could get
stopped. A healthy run is looked at every twentieth of its steps, as it is and with spikes and dips
that recover. The rules have no fitted constant. Their thresholds were set on seed 0.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from loss_forecasts import healthy
from measuring import option_parser
from real_curves import SOURCES

import foretrain
from foretrain.io import terminal
from loss_curves.reading import Losses

LATER = (3, 20)
DEADLY = ("blow-up", "runaway", "NaN", "blank", "zero", "no loss", "frozen")


def with_fault(rows, fault, at, random):
    """`rows` has step, loss and lr, and the fault begins at row `at`."""
    loss, count = rows["loss"].to_numpy(copy=True), len(rows) - at
    size = np.exp(random.uniform(np.log(1.3), np.log(4)))
    step = np.exp(random.uniform(0.05, 0.2))
    loss[at:] = {
        "blow-up": loss[at] * size * np.exp(0.01 * random.normal(size=count)),
        "runaway": loss[at:] * size ** np.minimum(np.arange(1, count + 1) / 3, 3),
        "frozen": loss[at - 1],
        "zero": 0.0,
        "step up": loss[at:] * step,
        "step down": loss[at:] / step,
        "rescaled": loss[at:] * random.choice([0.25, 0.5, 2, 4]),
    }.get(fault, np.nan)
    norm = np.where(np.isnan(loss) | (loss == 0), np.nan, 0.5)
    return rows.assign(loss=loss, grad_norm=norm)


def with_spikes(rows, random):
    """Up to three, each a spike that dies away within four values, or a dip of up to three."""
    factor = np.zeros(len(rows) + 4)
    for at in random.integers(1, len(rows), random.integers(1, 4)):
        size = random.uniform(0.05, 1)
        if random.random() < 0.3:
            factor[at : at + random.integers(1, 4)] = -size
        else:
            factor[at : at + 4] = size * random.uniform(0, 0.5) ** np.arange(4)
    return rows.assign(loss=rows["loss"] * np.exp(factor[:-4]))


def write(rows, fault, folder):
    """As the trainer that has this fault would."""
    folder.mkdir()
    if fault == "zero":
        state = {"log_history": rows.dropna(axis=1, how="all").to_dict("records")}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    elif fault == "no loss":
        lines = (
            f" iteration {row.step:.0f}/ 0 | learning rate: {row.lr:.3E} |"
            + f" lm loss: {row.loss:.6E} |" * (row.loss == row.loss)
            + f" grad norm: {row.grad_norm:.3f} |\n"
            for row in rows.itertuples()
        )
        (folder / "train.log").write_text("".join(lines))
    else:
        shown = rows[["step", "loss"]]
        shown.to_csv(folder / "log.csv", index=False, na_rep="nan" * (fault == "NaN"))


def outcomes(rows, fault, at, schedule, random):
    faulty, end = with_fault(rows, fault, at, random), rows["step"].iloc[-1]
    final = rows["loss"].tail(1 + len(rows) // 100).median()
    for later in (count for count in LATER if at + count < len(rows)):
        with tempfile.TemporaryDirectory() as name:
            write(faulty[: at + later], fault, Path(name, "faulty"))
            rival = rows.assign(loss=1.05 * rows["loss"], grad_norm=0.5)
            write(rival[: at + later], fault, Path(name, "rival"))
            log = foretrain.read_log(name)
        watched = foretrain.watch(log, final, end, schedule=schedule).table
        (look,) = watched[watched["run"].str.startswith("faulty")].itertuples()
        ranked = foretrain.rank(log, end, on="loss", schedule=schedule).table
        (other,) = ranked[ranked["run"].str.startswith("rival")].itertuples()
        yield {
            "name": f"{fault}, {later} values later",
            "on track": look.verdict == "on track",
            "rival stopped": other.verdict == "stop",
            "diverged": look.verdict == "diverged",
            "noticed": look.health != "healthy",
        }


def looks_at(rows, name):
    cuts = rows["step"].iloc[-1] * np.arange(2, 21) / 20
    seen = [rows[rows["step"] <= cut].assign(run=f"to {cut}") for cut in cuts]
    losses = Losses.of(foretrain.read_log(pd.concat(seen).dropna(axis=1)), None)
    states = list(map(losses.state_of, losses.series))
    return {"name": name, "diverged": "diverged" in states} | {
        "noticed": np.mean([state != "healthy" for state in states])
    }


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=8, help="of each set that get faults")
    options, found = parser.parse_args(), []
    random = np.random.default_rng(options.seed)
    for name in SOURCES:
        losses, rates, runs = healthy(name)
        for number, run in enumerate(random.permutation(runs.index)):
            rows = losses.loc[losses["run"] == run, ["step", "loss"]].reset_index(drop=True)
            schedule = rates.loc[rates["run"] == run, ["step", "lr"]]
            rows["lr"] = np.interp(rows["step"], *schedule.T.values) if len(schedule) else np.nan
            found += [looks_at(rows, "healthy")]
            found += [looks_at(with_spikes(rows, random), "healthy, with spikes and dips")]
            for fault in (*DEADLY, "step up", "step down", "rescaled") * (number < options.runs):
                at = max(int(random.uniform(0.15, 0.95) * len(rows)), 3)
                given = schedule if len(schedule) else None
                found += outcomes(rows, fault, at, given, random)
    cases = pd.DataFrame(found).groupby("name", sort=False)
    table = cases.mean().assign(cases=cases.size()).sort_index().reset_index()
    if options.json:
        terminal.print_json({"cases": json.loads(table.to_json(orient="records"))})
        return
    shares = ["on track", "rival stopped", "diverged", "noticed"]
    terminal.print_table(
        ["run", "cases", *shares],
        [
            [row["name"], row["cases"], *(f"{row[k]:.1%}" * (row[k] == row[k]) for k in shares)]
            for row in table.to_dict("records")
        ],
    )


if __name__ == "__main__":
    main()
