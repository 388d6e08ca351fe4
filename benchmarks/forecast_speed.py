"""66 tasks at 30 horizons with a NeuNeu of the released size, beside a PyTorch pass per forecast.

    python benchmarks/forecast_speed.py [--json]

Both have the same random weights, the same 8 observations and 256,000 losses, and the same cores,
and must agree. PyTorch is timed on every tenth forecast. Then the shipped forecaster answers the
same questions through the command, in a new process.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import option_parser, run_python, wall_seconds

import neuneu_jax
from foretrain.io import terminal
from foretrain.io.weights import Weights, save_weights
from foretrain.training.task import network
from neuneu_jax.forecasting import forecasts
from neuneu_jax.networks import checkpoints, published
from neuneu_jax.token_losses.loss_vectors import LossInput

TASKS, SEEN, HORIZONS, SPACING = 66, 8, 30, 1250
STEPS = SPACING * np.arange(1, SEEN + HORIZONS + 1)
SCORES = np.random.default_rng(0).uniform(0.2, 0.6, (TASKS, SEEN))
LOG = pd.DataFrame({"step": STEPS[:SEEN]} | {f"task{k}": row for k, row in enumerate(SCORES)})


def released_size(folder):
    from pytorch_neuneu import NeuNeu

    architecture = published.Architecture()
    params = {
        k: np.array(v) for k, v in network(published.NeuNeu, architecture).initialise(0).items()
    }
    params["head.kernel"] /= 10  # So that the forecasts lie inside 0 to 1, and none is clipped.
    params["head.bias"] += 0.5
    inputs = {"inputs": checkpoints.published_inputs(LossInput(), (25, 52), 10)}
    save_weights(Weights("neuneu", checkpoints.describe(architecture) | inputs, params), folder)
    forecaster, twin = neuneu_jax.load(folder), NeuNeu(architecture, params)
    losses = np.random.default_rng(1).gamma(1, 3, architecture.loss_values)
    probabilities = LossInput().prepare(losses, architecture.loss_values)
    chosen = np.arange(0, TASKS * HORIZONS, 10)

    def ours():
        return neuneu_jax.forecast(LOG, STEPS[SEEN:], model=forecaster, losses=losses).table

    def theirs():
        tasks, horizons = np.divmod(chosen, HORIZONS)
        return [
            twin(probabilities, SCORES[task], [1] * (SEEN - 1) + [horizon + 1])
            for task, horizon in zip(tasks, horizons, strict=True)
        ]

    answers = ours()[forecasts.COLUMNS].to_numpy()  # Compiles.
    np.testing.assert_allclose(answers[chosen], np.sort(theirs()), atol=1e-4)
    rounds = [(wall_seconds(ours)[0], 10 * wall_seconds(theirs)[0]) for _ in range(3)]
    seconds, baseline = np.median(rounds, axis=0)
    case = {"name": "released size", "baseline": "pytorch", "speedup": baseline / seconds}
    return case | {"seconds": seconds, "baseline_seconds": baseline}


def shipped(folder):
    LOG.to_csv(folder / "log.csv", index=False)
    command = ["-m", "launch", "forecast", folder / "log.csv", "--json"]
    command += [f"--to={step}" for step in STEPS[SEEN:]]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    return {name: run_python(*command, **cache)[0] for name in ("nothing compiled", "compiled")}


def main():
    options, cases = option_parser(__doc__).parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        command = shipped(Path(scratch))
        if importlib.util.find_spec("torch"):
            cases.append(released_size(Path(scratch, "weights")))
        else:
            terminal.say("PyTorch is not installed, so it is left out. The hf extra has it.")
    if options.json:
        terminal.print_json({"cases": cases, "shipped": command})
        return
    keys = ("seconds", "baseline_seconds", "speedup")
    terminal.print_table(
        ("1,980 forecasts", "ours, seconds", "PyTorch", "speed-up"),
        [(case["name"], *(f"{case[key]:.1f}" for key in keys)) for case in cases],
    )
    terminal.print_table(
        ("the shipped forecaster, from a cold start", "seconds", "CPU seconds", "peak MB"),
        [(name, *(f"{value:.1f}" for value in cost.values())) for name, cost in command.items()],
    )


if __name__ == "__main__":
    main()
