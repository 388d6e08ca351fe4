"""Training the siblings variant: a finished run cut short, with some of its family as history."""

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.logs.histories import Histories
from foretrain.logs.settings import Settings
from neuneu_jax.forecasting.forecaster import Questions, tidy_quantiles
from neuneu_jax.forecasting.loading import load
from neuneu_jax.networks.comparisons import Finished, compare
from neuneu_jax.training import episodes

_TARGETS = 3  # For each series.
# The shares of histories that have only smaller runs, only a few, no sizes, and muddled tasks.
_SMALLER, _FEW, _SIZELESS, _MUDDLED = 0.4, 0.25, 0.3, 0.15


class Batches(episodes.Pool):
    @classmethod
    def draw(cls, scores: pd.DataFrame, settings: Settings, config: ConfigDict) -> "Batches":
        """Cuts `config.data.episodes` questions from `scores`, as many from each family."""
        rng, base = np.random.default_rng(config.seed), load(config.data.base)
        families = [Finished.of(rows, settings) for _, rows in scores.groupby("family")]
        families = [f for f in families if ((f.series >= 0).sum(axis=0) > 1).any()]
        if not families:
            raise InputError(
                f"{config.data.path} has no two runs of one family and task. Add runs."
            )
        parts, cuts = [], []
        for family in families:
            count = 0
            while count < config.data.episodes / len(families):
                if episode := _episode(rng, family):
                    parts.append(episode[0])
                    cuts.append(episode[1])
                    count += len(episode[0]["truth"])
        pool = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        pool["alone"] = tidy_quantiles(base.answer(_joined(cuts))).astype(np.float32)
        return cls(pool, config.batch_size, config.model.members, config.seed)


def _episode(
    rng: np.random.Generator, family: Finished
) -> tuple[dict[str, np.ndarray], Questions] | None:
    run = rng.integers(len(family.runs))
    others = np.delete(np.arange(len(family.runs)), run)
    smaller = others[family.sizes[others, 0] < family.sizes[run, 0] + np.log(0.8)]
    others = smaller if len(smaller) and rng.random() < _SMALLER else others
    others = rng.permutation(others)[: rng.integers(1, 5) if rng.random() < _FEW else None]
    shared = np.flatnonzero((family.series[run] >= 0) & (family.series[others] >= 0).any(axis=0))
    if not len(shared):
        return None
    most = rng.integers(1, 5) if rng.random() < 0.2 else episodes.MOST_TASKS
    tasks, whole = rng.permutation(shared)[:most], family.histories
    rows = [whole.rows(series) for series in family.series[run, tasks]]
    steps = whole.step[rows[0]]
    shown = steps[episodes.cut(rng, steps)[0]]
    seen = [np.flatnonzero(np.isin(whole.step[own], shown)) + own.start for own in rows]
    usable = [k for k, own in enumerate(seen) if len(own) and own[-1] + 1 < rows[k].stop]
    later = np.concatenate([rng.integers(seen[k][-1] + 1, rows[k].stop, _TARGETS) for k in usable])
    counts, past = [len(seen[k]) for k in usable], np.concatenate([seen[k] for k in usable])
    numbers = np.arange(len(usable))
    own = Histories(np.repeat(numbers, counts), whole.step[past], whole.value[past], 0 * numbers)
    asked = np.repeat(numbers, _TARGETS), whole.step[later]
    ends = whole.step[[rows[k].stop - 1 for k in usable]]
    tasks = rng.choice(shared, len(usable)) if rng.random() < _MUDDLED else tasks[usable]
    size = np.where(rng.random() < _SIZELESS * np.array([1, 1, 0]), np.nan, family.sizes[run])
    found = compare(own, tasks, ends, asked, size, family, others)._asdict()
    truth = whole.value[later].astype(np.float32)
    return found | {"truth": truth}, Questions(own, pd.Index(numbers), *asked)


def _joined(cuts: list[Questions]) -> Questions:
    """Each part is one run."""
    counts = [len(cut.histories) for cut in cuts]
    parts = [
        (c.histories.series + first, c.histories.step, c.histories.value, c.series + first, c.step)
        for c, first in zip(cuts, np.cumsum(counts) - counts, strict=True)
    ]
    series, step, value, asked, targets = map(np.concatenate, zip(*parts, strict=True))
    histories = Histories(series, step, value, np.repeat(np.arange(len(cuts)), counts))
    return Questions(histories, pd.RangeIndex(len(histories)), asked, targets)
