"""Training examples: a run cut short at a random point, and what came after."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from foretrain.logs.histories import Histories
from neuneu_jax.networks import layers, lcpfn
from neuneu_jax.networks.features import UNIT, describe
from neuneu_jax.training.synthetic import Run, invent_run

TARGETS = 6
MOST_TASKS = 32
MOST_OBSERVATIONS = 100
_LCPFN_CURVES = 10_000


@dataclasses.dataclass(frozen=True)
class Pool:
    """Batches of examples that were drawn once. Each member of an ensemble gets its own."""

    pool: dict[str, np.ndarray]
    size: int
    members: int
    seed: int

    def __call__(self, step: int, host: int, hosts: int) -> dict[str, np.ndarray]:
        # Drawn for the whole batch, so that an example's luck does not depend on its host.
        rng, own = np.random.default_rng((self.seed, step)), slice(host, None, hosts)
        rows = rng.integers(len(self.pool["level"]), size=(self.size, self.members))[own]
        batch = {name: values[rows] for name, values in self.pool.items()}
        self.add_noise(batch, rng, own)
        return batch | {"weight": np.ones(len(rows), np.float32)}

    def add_noise(self, batch: dict[str, np.ndarray], rng: np.random.Generator, own: slice) -> None:
        """By default, none."""


def loss(model: layers.Ensemble, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Of a batch from a `Pool`. A member's first five outputs are its quantiles."""
    inputs = {name: value for name, value in batch.items() if name not in ("weight", "truth")}
    losses = layers.pinball(model.separately(inputs)[..., :5], batch["truth"], layers.QUANTILES)
    losses_B = losses.mean(axis=tuple(range(1, losses.ndim)))
    return {"loss": jnp.sum(losses_B * batch["weight"]) / UNIT, "weight": jnp.sum(batch["weight"])}


def invented_runs(rng: np.random.Generator, lcpfn_share: float) -> Iterator[Run]:
    """From our prior or, for that share of the runs, from LC-PFN's, which levels off sooner."""
    curves = lcpfn.draw_prior(rng, _LCPFN_CURVES)
    while True:
        checkpoints = int(np.exp(rng.uniform(np.log(12), np.log(250))))
        time = np.arange(checkpoints) + rng.choice([1, rng.uniform(0.1, 1)])
        if rng.random() < 0.25:  # Some trainers also evaluate at powers of two early on.
            time = np.concatenate([time[0] * 0.5 ** np.arange(rng.integers(2, 14), 0, -1), time])
        time, tasks = time / time[-1], int(rng.integers(6, MOST_TASKS))
        if rng.random() >= lcpfn_share:
            yield invent_run(rng, time, tasks)
            continue
        points = np.linspace(0, 1, lcpfn.LENGTH + 1)[1:]
        smooth = np.stack([np.interp(time, points, curve) for curve in rng.choice(curves, tasks)])
        noise = rng.lognormal(-4.4, 0.7, (tasks, 1)) * rng.normal(size=smooth.shape)
        yield Run(time, np.clip(smooth + noise, 0, 1))


def real_runs(rng: np.random.Generator, runs: Sequence[Run], distortion: float) -> Iterator[Run]:
    """The runs, stretched in time and in score, so that a family cannot be learnt by heart."""
    while True:
        steps, accuracy = runs[int(rng.integers(len(runs)))]
        accuracy = accuracy[rng.permutation(len(accuracy))[:MOST_TASKS]]
        column = (len(accuracy), 1)
        centre = np.nanmean(accuracy, axis=1, keepdims=True)
        room = 4 * centre * (1 - centre)
        stretch = rng.lognormal(rng.normal(0, 0.2 * distortion), 0.15 * distortion, column)
        shift = room * rng.normal(0, 0.03 * distortion, column)
        accuracy = np.clip(centre + shift + stretch * (accuracy - centre), 0, 1)
        yield Run((steps / steps[-1]) ** rng.lognormal(0, 0.12 * distortion), accuracy)


def draw_episodes(
    rng: np.random.Generator, runs: Iterator[Run], count: int
) -> dict[str, np.ndarray]:
    """The `Features` of at least `count` series, with `ratio` and `truth` (series, TARGETS)."""
    parts, series, drawn = [], 0, 0
    while series < count:
        steps, accuracy = next(runs)
        seen, ahead = cut(rng, steps)
        # Users log anything from one task to dozens.
        if rng.random() < 0.3:
            accuracy = accuracy[: rng.integers(1, 5)]
        past, future = accuracy[:, seen], accuracy[:, ahead]
        usable = np.isfinite(past).any(axis=1) & np.isfinite(future).any(axis=1)
        past, future = past[usable], future[usable]
        if not len(past):
            continue
        row, column = np.nonzero(np.isfinite(past))
        known = np.isfinite(future)
        pick = (rng.random((len(past), TARGETS)) * known.sum(axis=1, keepdims=True)).astype(int)
        pick = np.take_along_axis(np.argsort(~known, axis=1, kind="stable"), pick, axis=1)
        parts.append(
            (
                series + row,
                steps[seen][column],
                past[row, column],
                np.full(len(past), drawn),
                steps[ahead][pick],
                np.take_along_axis(future, pick, axis=1),
            )
        )
        series, drawn = series + len(past), drawn + 1
    *history, target, truth = map(np.concatenate, zip(*parts, strict=True))
    histories = Histories(*history)
    ratio = target / histories.step[histories.last][:, None]
    targets = {"ratio": ratio.astype(np.float32), "truth": truth.astype(np.float32)}
    return describe(histories)._asdict() | targets


def cut(rng: np.random.Generator, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the observed checkpoints, and of those to predict."""
    if rng.random() < 0.6:
        fraction = rng.lognormal(np.log(0.2), 0.3)
    else:
        fraction = np.exp(rng.uniform(np.log(0.03), np.log(0.9)))
    end = min(max(np.searchsorted(steps, fraction * steps[-1], "right"), 1), len(steps) - 1)
    seen = np.arange(end)
    if end > 1:
        # Evaluation may start late, and may be sparser than in the source.
        if rng.random() < 0.2:
            seen = seen[steps[seen] >= rng.uniform(0, 1) * steps[end - 1]]
        most = MOST_OBSERVATIONS if rng.random() < 0.6 else np.exp(rng.uniform(0.3, 3))
        if rng.random() < 0.7:
            seen = seen[:: -int(np.ceil(len(seen) / most))][::-1]
        else:
            seen = seen[(rng.random(len(seen)) < min(most / len(seen), 0.7)) | (seen == end - 1)]
    return seen, np.arange(end, len(steps))
