"""Loss curves from another law than ours."""

import numpy as np
import pandas as pd

import neuneu_jax

END, WARMUP = 20_000, 400
STEPS = np.arange(200.0, END + 1, 200)
KNOTS = np.arange(0.0, END + 1, 50)
RISE = np.minimum(KNOTS / WARMUP, 1)
SHAPES = {
    "constant": RISE,
    "cosine": RISE * (0.55 + 0.45 * np.cos(np.pi * (KNOTS - WARMUP).clip(0) / (END - WARMUP))),
    "linear": RISE * (1 - (KNOTS - WARMUP).clip(0) / (END - WARMUP)),
    "wsd": RISE * np.minimum((END - KNOTS) / (0.2 * END), 1),
}


def run_of(shape, run="r", floor=2.6, gain=400, peak=3e-4):
    """The Multi-Power Law, with constants like its authors'."""
    rate = peak * SHAPES[shape]
    total = np.cumsum(50 * rate)
    now = np.interp(STEPS, KNOTS, total)
    since = np.maximum(now[:, None] - total[1:], 0)
    falls = (1 - (2 * np.maximum(rate[1:], 1e-8) ** -0.65 * since + 1) ** -0.6) @ -np.diff(rate)
    loss = floor + 0.55 * now**-0.45 - gain * falls
    return pd.DataFrame(
        {"run": run, "step": STEPS, "loss": loss, "lr": np.interp(STEPS, KNOTS, rate)}
    )


def rates_of(shape, run="r"):
    return pd.DataFrame({"run": run, "step": KNOTS, "lr": 3e-4 * SHAPES[shape]})


def start_of(run, share=0.2, lr=False):
    return run[run.step <= share * END].drop(columns=[] if lr else ["lr"])


def final(log, **options):
    return neuneu_jax.forecast_loss(log, END, **options).table.iloc[0]
