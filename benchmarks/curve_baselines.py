"""Other ways to forecast a loss, for loss_forecasts.py."""

import numpy as np
import pandas as pd
from scipy import optimize

import neuneu_jax

FIRST_STEP = 1000


def through_scores(early, ends, model):
    """A forecaster of scores, given the share of the first loss that has gone."""
    first = early.groupby("run")["loss"].first()
    scores = early.assign(task="gone", accuracy=(1 - early["loss"] / early["run"].map(first)))
    scores = scores[["run", "task", "step", "accuracy"]].assign(accuracy=scores.accuracy.clip(0))
    at = ends.rename("step").reset_index()
    found = neuneu_jax.forecast(scores, at=at, model=model).table.set_index("run")
    found = (1 - found[["q90", "q50", "q10"]]).mul(first, axis=0)
    return found.set_axis(["q10", "q50", "q90"], axis=1)


def _terms(schedule, steps):
    """For each step: the sum of the rates, and for each change of rate, its size, rate and sum."""
    knots, rate = schedule["step"].to_numpy(), schedule["lr"].to_numpy()
    total = np.r_[0, np.cumsum(np.diff(knots) * (rate[1:] + rate[:-1]) / 2)]
    now = np.interp(steps, knots, total)
    since = np.maximum(now[:, None] - (total[1:] + total[:-1]) / 2, 0)
    return now, -np.diff(rate), np.maximum(rate[1:], 1e-7), since


def _law(logs, now, drop, rate, since):
    floor, a, alpha, b, c, beta, gamma = np.exp(logs)
    return floor + a * now**-alpha - b * (1 - (c * rate**-gamma * since + 1) ** -beta) @ drop


def multi_power_law(losses, rates, runs):
    """The largest size's other runs, from a fit to its shortest constant, cosine and cool-down."""
    own = runs[runs["params"] == runs["params"].max()].sort_values("total_steps")
    if "split" in own:
        fitted = own.index[own["split"] == "train"]
    else:
        fitted = own.drop_duplicates("shape").query("shape != 'sqrt'").index
    if len(fitted) < 3:
        return pd.DataFrame({"q50": []})
    curves = [
        losses[(losses["run"] == run) & (losses["step"] >= FIRST_STEP)][::-3] for run in fitted
    ]
    data = [
        (_terms(rates[rates["run"] == run], curve["step"].to_numpy()), curve["loss"].to_numpy())
        for run, curve in zip(fitted, curves, strict=True)
    ]

    def residuals(logs):
        return np.concatenate([np.log(np.maximum(_law(logs, *t), 0.1) / y) for t, y in data])

    start = np.log([0.9 * own["final"].min(), 0.6, 0.45, 400, 1, 0.6, 0.6])
    bounds = (start - 8, start + np.array([1, 3, 2, 3, 8, 3, 1.5]))
    found = optimize.least_squares(residuals, start, bounds=bounds, loss="huber", f_scale=1e-3)
    finals = {
        run: _law(found.x, *_terms(rates[rates["run"] == run], own.last_step[[run]].to_numpy()))[0]
        for run in own.index.difference(fitted)
    }
    return pd.Series(finals).to_frame("q50")
