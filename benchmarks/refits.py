"""The cost of a refit, against SciPy's best: warm-started, converged, with an analytic gradient.

    python benchmarks/refits.py [--json] [--quick]

Uses the Epoch table from FORETRAIN_REFERENCE_DATA, or a simulated one of the same size without it.
Also measures the whole command from a cold start, the memory of 100,000 refits, and how time grows
with the rows. --quick leaves out the first two.
"""

import os
import tempfile
from pathlib import Path

# Idle BLAS threads spin, which would add to SciPy's CPU time and flatter us.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pandas as pd
from measuring import DATA, cpu_seconds, option_parser, run_python
from scipy import optimize

import fitting
from fitting.laws.problem import resample_weights
from foretrain.io import terminal

DELTA = 1e-3
ROUNDS, OURS, THEIRS = 5, 2000, 40


def load_table():
    path = DATA / "runs" / "chinchilla_epoch.csv"
    if path.exists():
        return "Epoch", pd.read_csv(path)
    terminal.say(f"{path} is absent, so the table is simulated. Set FORETRAIN_REFERENCE_DATA.")
    random = np.random.default_rng(0)
    params, tokens = 10 ** random.uniform([8, 9], [10, 11.5], (240, 2)).T
    loss = (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * random.lognormal(0, 0.006, 240)
    return "simulated", pd.DataFrame({"params": params, "tokens": tokens, "loss": loss})


def scipy_refit(start, size, data, log_loss, weights):
    used = weights > 0
    size, data, log_loss, weights = size[used], data[used], log_loss[used], weights[used]

    def objective_and_gradient(x):
        size_term, data_term = np.exp(x[0] - x[3] * size), np.exp(x[1] - x[4] * data)
        total = x[2] + size_term + data_term
        residual = np.log(total) - log_loss
        slope = np.clip(residual, -DELTA, DELTA)
        pull = weights * slope / total
        by_size, by_data = pull * size_term, pull * data_term
        gradient = [by_size.sum(), by_data.sum(), pull.sum(), -by_size @ size, -by_data @ data]
        return weights @ (slope * (residual - slope / 2)), np.array(gradient)

    return optimize.minimize(
        objective_and_gradient,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-30, 10), (-30, 10), (0, 50), (0, 3), (0, 3)],
        options={"ftol": 1e-15, "gtol": 1e-12, "maxiter": 5000},
    ).fun


def against_scipy(name, fit, resampling):
    """Alternates the two sides, so that a busy machine slows both alike."""
    runs, ours, theirs, excess = fit.runs, [], [], []
    size, data = np.log([runs.params, runs.tokens]) - fit.problem.centre[:, None]
    for seed in range(ROUNDS):
        seconds, refits = cpu_seconds(
            lambda seed=seed: fit.problem.resample(fit.x, OURS, resampling, seed)
        )
        ours.append(seconds / OURS)
        weights = resample_weights(np.random.default_rng(seed), resampling, OURS, len(runs))
        seconds, objectives = cpu_seconds(
            lambda weights=weights[:THEIRS] * 1.0: [
                scipy_refit(fit.x, size, data, np.log(runs.loss), row) for row in weights
            ]
        )
        theirs.append(seconds / THEIRS)
        excess.extend(refits.objective[:THEIRS] / objectives - 1)
    return {
        "name": f"{name}, {resampling} refit",
        "baseline": "scipy",
        "speedup": float(np.median(np.divide(theirs, ours))),
        "ms": 1e3 * float(np.median(ours)),
        "baseline_ms": 1e3 * float(np.median(theirs)),
        "worst_objective_excess": float(max(excess)),
    }


def run_command(table, resamples, folder):
    """Wall seconds, CPU seconds and peak megabytes of `foretrain fit` in a new process."""
    table.to_csv(folder / "runs.csv", index=False)
    command = ["-m", "launch", "fit", folder / "runs.csv", "--json", "--resamples", resamples]
    return run_python(*command, JAX_COMPILATION_CACHE_DIR=str(folder / "cache"))[0]


def whole_command(table):
    with tempfile.TemporaryDirectory() as scratch:
        return {
            "1,000 resamples, nothing compiled": run_command(table, 1000, Path(scratch)),
            "1,000 resamples, compiled": run_command(table, 1000, Path(scratch)),
            "another table, of 200 runs": run_command(table.tail(200), 1000, Path(scratch)),
            "100,000 resamples": run_command(table, 100_000, Path(scratch)),
        }


def time_at_ten_times_the_rows(table):
    larger = pd.concat([table] * 10)
    larger["loss"] *= np.random.default_rng(0).lognormal(0, 0.002, len(larger))
    seconds = []
    for runs in (table, larger):
        fitting.fit(runs, resamples=1)  # Compiles.
        seconds.append(cpu_seconds(lambda runs=runs: fitting.fit(runs, resamples=1000))[0])
    return seconds[1] / seconds[0]


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()

    name, table = load_table()
    commands = {} if options.quick else whole_command(table)
    fit = fitting.fit(table, resamples=1)
    cases = [against_scipy(name, fit, resampling) for resampling in ("bootstrap", "subsample")]
    growth = time_at_ten_times_the_rows(table)
    if options.json:
        terminal.print_json({"cases": cases, "command": commands, "time_at_10x_rows": growth})
        return
    terminal.print_table(
        ("case", "ours, CPU ms", "SciPy, CPU ms", "speed-up", "worst objective over SciPy's"),
        [
            (
                case["name"],
                *(f"{case[key]:.3g}" for key in ("ms", "baseline_ms", "speedup")),
                f"{case['worst_objective_excess']:+.1e}",
            )
            for case in cases
        ],
    )
    print(f"\nTen times the rows take {growth:.1f} times as long.\n")
    if commands:
        terminal.print_table(
            ("foretrain fit", "seconds", "CPU seconds", "peak MB"),
            [(title, *(f"{v:.1f}" for v in cost.values())) for title, cost in commands.items()],
        )


if __name__ == "__main__":
    main()
