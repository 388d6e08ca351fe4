"""Training the relative variant on real and invented runs."""

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from foretrain.io import InputError
from neuneu_jax.training import episodes
from neuneu_jax.training.synthetic import Run

# A family's share of the examples is its number of series to this power: the large ones count
# for more, but cannot drown the rest.
_FAMILY_POWER = 0.25
# Without noise, the other tasks' summary tells the network which family a series is from.
_CONTEXT_NOISE = 0.3


class Batches(episodes.Pool):
    @classmethod
    def draw(cls, scores: pd.DataFrame, config: ConfigDict) -> "Batches":
        """Cuts `config.data.episodes` examples from `scores` and from invented runs."""
        rng, data = np.random.default_rng(config.seed), config.data
        families = [_runs(rows) for _, rows in scores.groupby("family")]
        families = [runs for runs in families if runs]
        if not families:
            raise InputError(f"{data.path} has no series of two steps or more. Give longer runs.")
        sizes = np.array([sum(len(run.accuracy) for run in runs) for runs in families])
        shares = (1 - data.invented) * sizes**_FAMILY_POWER / np.sum(sizes**_FAMILY_POWER)
        sources = [episodes.real_runs(rng, runs, data.distortion) for runs in families]
        parts = [
            episodes.draw_episodes(rng, source, max(round(share * data.episodes), 1))
            for source, share in zip(
                [*sources, episodes.invented_runs(rng, data.lcpfn_share)],
                [*shares, data.invented],
                strict=True,
            )
            if share
        ]
        pool = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return cls(pool, config.batch_size, config.model.members, config.seed)

    def add_noise(self, batch: dict[str, np.ndarray], rng: np.random.Generator, own: slice) -> None:
        shape = (self.size, self.members, batch["context"].shape[-1])
        batch["context"] += _CONTEXT_NOISE * rng.standard_normal(shape, np.float32)[own]


def _runs(scores: pd.DataFrame) -> list[Run]:
    runs = []
    for _, rows in scores.groupby("run"):
        grid = rows.pivot(index="task", columns="step", values="accuracy")
        grid = grid[grid.count(axis=1) > 1].dropna(axis=1, how="all")
        if len(grid):
            runs.append(Run(grid.columns.to_numpy(float), grid.to_numpy()))
    return runs
