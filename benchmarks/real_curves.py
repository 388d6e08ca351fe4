"""Finished real runs' losses and schedules, from the reference data, by source."""

import numpy as np
import pandas as pd
from measuring import require_data

# Sets of one source share a code base and a corpus, so they are held out together.
SOURCES = {
    "multipower": "multipower",
    "epfl_ladder_slimpajama": "epfl",
    "epfl_ladder_openwebtext2": "epfl",
    "epfl_124m": "epfl",
    "olmo_ladder": "olmo",
    "olmo2": "olmo",
    "gemstones": "gemstones",
    "modded_nanogpt": "nanogpt",
    "nanochat": "nanogpt",
    "torchtitan": "torchtitan",
    "adan_txl": "adan",
    "adan_bert": "adan",
    "adan_timm": "adan",
    "hf_finetune": "finetune",
}
NOT_CAUSAL = ("adan_bert", "adan_timm", "hf_finetune")  # All others pre-train a language model.
EPOCHS = {"hf_finetune": 3}
SHAPES = {
    "constant": lambda u, peak, final: peak + 0 * u,
    "linear": lambda u, peak, final: peak + (final - peak) * u,
    "sqrt": lambda u, peak, final: peak + (final - peak) * np.sqrt(u),
    "cosine": lambda u, peak, final: final + (peak - final) * (1 + np.cos(np.pi * u)) / 2,
    "exponential": lambda u, peak, final: peak * (final / peak) ** u,
    "step": lambda u, peak, final: np.where(u > 0, final, peak),
}


def rates(row):
    """A table of `run`, `step` and `lr` from a row that describes a schedule."""
    corners = [row.warmup, row.decay_start, min(row.decay_start + 1, row.total_steps)]
    step = np.union1d(np.linspace(0, row.total_steps, 401), corners)
    u = np.clip((step - row.decay_start) / max(row.total_steps - row.decay_start, 1), 0, 1)
    lr = SHAPES[row.shape](u, row.peak_lr, row.final_lr) * np.minimum(step / row.warmup, 1)
    return pd.DataFrame({"run": row.run, "step": step, "lr": lr})


def published_schedules(name, losses):
    """As the authors' configs give them. The OLMo ladder's match the rates that it logs."""
    runs = losses.groupby("run")[["params", "step", "tokens"]].max().reset_index()
    batch, runs["total_steps"], runs["shape"] = runs.tokens / runs.step, runs.step, "cosine"
    if name == "olmo_ladder":
        runs["warmup"] = runs.params / batch
        runs["peak_lr"] = 9.73e-4 * (runs.params / 190.35e6) ** (-1 / 3)
    elif name == "olmo2":
        runs["warmup"] = np.where(runs.run == "OLMo-2-13B", 1000, 2000)
        runs["total_steps"] = np.maximum(5e12 / batch, runs.step)
        peaks = {"OLMo-2-7B": 3e-4, "OLMo-2-7B-medlr": 6e-4, "OLMo-2-13B": 3e-4}
        runs["peak_lr"] = runs.run.map(peaks)
    else:
        width, depth = runs.run.str.extract(r"(\d+)x(\d+)").astype(float).T.to_numpy()
        runs["warmup"], runs["peak_lr"], runs["shape"] = 80, 5 / width / depth**0.5, "constant"
    return runs.assign(batch=batch, decay_start=runs.warmup, final_lr=runs.peak_lr / 10)


def in_the_wild(file):
    """Their rates are those that were logged, if any were."""
    losses = pd.read_csv(file)
    if file.stem in EPOCHS:  # As its Trainer state had them.
        losses["epoch"] = EPOCHS[file.stem] * losses["step"] / losses["step"].max()
    runs = losses.groupby("run").agg(total_steps=("step", "max"), peak_lr=("lr", "max"))
    runs = runs.assign(params=np.nan, batch=np.nan, group=runs.index)
    schedules = losses[["run", "step", "lr"]].dropna()
    return losses.query("step > 0").drop(columns="lr"), schedules, runs


def read_set(name):
    """The losses (run, params, step, loss), the rates (run, step, lr), and a row for each run."""
    if (file := require_data("curves") / "in_the_wild" / f"{name}.csv").exists():
        return in_the_wild(file)
    if (require_data("curves") / f"{name}.csv").exists():
        losses = pd.read_csv(require_data(f"curves/{name}.csv"))
        runs = pd.read_csv(require_data(f"curves/{name}_schedules.csv"))
    else:
        losses = pd.read_parquet(require_data(f"trajectories/{name}.parquet")).query("step > 0")
        losses = losses.rename(columns={"val_loss": "loss"}).dropna(subset="loss")
        losses = losses.drop_duplicates(["run", "step"]).sort_values(["run", "step"])
        runs = published_schedules(name, losses)
    schedules = pd.concat(map(rates, runs.itertuples()), ignore_index=True)
    # A run is held out with its re-runs and branches.
    runs["group"] = runs.get("trunk", runs.run).fillna(runs.run)
    runs["group"] = runs.group.str.replace("-rerun|-medlr", "", regex=True)
    if name == "multipower":
        runs["group"], runs["batch"] = runs.params, 1  # The same throughout.
    return losses[["run", "params", "step", "loss"]], schedules, runs.set_index("run")
