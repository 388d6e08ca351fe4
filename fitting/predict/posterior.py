"""The predictor with a prior: one distribution over the loss at any size and amount of data."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fitting.predict.model import (
    MOST_RUNS,
    Mode,
    correlation,
    coupled_law,
    find_modes,
    transient_scale,
)
from fitting.predict.priors import VAGUE, Hypothesis, Prior
from fitting.stats import student
from fitting.stats.arrays import Floats
from fitting.tables.runs import Runs

_NEGLIGIBLE = 1e-4
_BLOCK = 2048
_BEST_RUNS = 3
# In ln(loss): how far a run may lie above the law, or above a run with no more size and data.
_SUSPECT, _HOPELESS, _OUTDONE = 0.1, 0.5, 0.05


def thinned(runs: Runs) -> Runs:
    """At most `MOST_RUNS`, in a fixed order: the dearest, and an even sample of the rest."""
    order = np.lexsort((runs.loss, runs.tokens, runs.params, runs.flops))
    if len(order) > MOST_RUNS:
        cheaper, dearest = np.split(order, [-MOST_RUNS // 4])
        # A sweep's runs are sorted by loss within each cell, which a fixed stride could lock onto.
        strata = np.array_split(cheaper, MOST_RUNS - len(dearest))
        order = np.append(
            [np.random.default_rng(i).choice(s) for i, s in enumerate(strata)], dearest
        )
    return runs.select(order)


@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    """A first, robust law. It places the origin, and tells how far up the ladder a point is."""

    origin: Floats
    best: float  # ln(loss) at the best runs.
    x: Floats

    @classmethod
    def of(cls, runs: Runs) -> "Outline":
        logs, losses = np.log([runs.params, runs.tokens]), np.log(runs.loss)
        smooth = losses
        for _ in range(2):  # Twice, so that one mistyped loss cannot place the origin.
            lowest = np.argsort(smooth, kind="stable")[:_BEST_RUNS]
            origin, best = logs[:, lowest].mean(axis=1, keepdims=True), np.median(smooth[lowest])
            vague = Hypothesis.of(VAGUE, 0.01, 10)
            x = find_modes([vague], logs - origin, losses - best, smooth - best)[0].x.copy()
            smooth = best + coupled_law(x, logs - origin)[0]
        x[0] += best - smooth.min()
        return cls(origin, float(smooth.min()), x)

    def places(self, params: Floats, tokens: Floats) -> Floats:
        return np.log(np.reshape(np.broadcast_arrays(params, tokens), (2, -1))) - self.origin

    def heights(self, places: Floats) -> Floats:
        return coupled_law(self.x, places)[0]


def look_diverged(runs: Runs, sample: Runs, outline: Outline) -> NDArray[np.bool_]:
    """Runs far above the law. One that is merely starved of data is not beaten by a smaller run."""
    smooth = outline.heights(outline.places(runs.params, runs.tokens))
    excess = np.log(runs.loss) - outline.best - smooth
    diverged = excess > max(_SUSPECT, 6 * 1.4826 * np.median(np.abs(excess)))
    for i in np.flatnonzero(diverged & (excess < _HOPELESS)):
        smaller = (sample.params <= runs.params[i]) & (sample.tokens <= runs.tokens[i])
        diverged[i] = np.any(sample.loss[smaller] < runs.loss[i] * np.exp(-_OUTDONE))
    return diverged


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """A mixture over the prior's hypotheses, weighted by their evidence.

    Attributes:
      runs: Those that it rests on. `diverged` are the rest.
      places: (2, runs), of a sample of them if they are many.
    """

    kind: str
    widening: float
    runs: Runs
    diverged: Runs
    outline: Outline
    places: Floats
    weights: Floats
    parts: list[tuple[Hypothesis, Mode]]

    @classmethod
    def of(cls, runs: Runs, prior: Prior, kind: str) -> "Posterior":
        outline = Outline.of(sample := thinned(runs))
        diverged = look_diverged(runs, sample, outline)
        sound = runs.select(~diverged)
        if diverged.any():
            outline = Outline.of(sample := thinned(sound))
        places = outline.places(sample.params, sample.tokens)
        heights, smooth = np.log(sample.loss) - outline.best, outline.heights(places)
        shares, hypotheses = zip(*prior.hypotheses(kind), strict=True)
        modes = find_modes(hypotheses, places, heights, smooth)
        scores = np.log(shares) + np.nan_to_num([m.log_evidence for m in modes], nan=-1e300)
        weights = np.exp(scores - scores.max())
        kept = np.flatnonzero(weights > _NEGLIGIBLE * weights.sum())
        parts = [(hypotheses[i], modes[i]) for i in kept]
        weights = weights[kept] / weights[kept].sum()
        left_out = runs.select(diverged)
        return cls(kind, prior.widening, sound, left_out, outline, places, weights, parts)

    @property
    def name(self) -> str:
        return f"{self.kind} prior"

    @property
    def coefficients(self) -> dict[str, float]:
        """The posterior means of `coupled_law`'s."""
        means = self.weights @ np.array([mode.x for _, mode in self.parts])
        return dict(zip(VAGUE, means.tolist(), strict=True))

    def loss(self, params: Floats, tokens: Floats, unique: Floats | None = None) -> Floats:
        """The exponential of the expected ln(loss)."""
        blocks = [self.weights @ self._means(block) for block in self._blocks(params, tokens)]
        return self._to_loss(np.concatenate(blocks), np.broadcast(params, tokens).shape)

    def interval(
        self, params: Floats, tokens: Floats, unique: Floats, flops: Floats, level: float
    ) -> tuple[Floats, Floats]:
        ends = [
            student.mixture_interval(self.weights, *self._spread(block), level)
            for block in self._blocks(params, tokens)
        ]
        low, high = (self._to_loss(end, np.shape(params)) for end in np.hstack(ends))
        return low, high

    def covariance(
        self, params: Floats, tokens: Floats, unique: float | None
    ) -> tuple[Floats, Floats]:
        places = self.outline.places(params, tokens)
        means, among = self._means(places), correlation(places, places)
        means -= self.weights @ means
        covariance = (self.weights * means.T) @ means
        transient = self._transient(places)
        for weight, (hypothesis, mode), (explained, slopes) in zip(
            self.weights, self.parts, self._doubts(places), strict=True
        ):
            scales = hypothesis.misfit**2 + hypothesis.transient**2 * np.outer(transient, transient)
            own = among * scales - explained @ explained.T + slopes @ mode.covariance @ slopes.T
            covariance += weight * own
        noises = [hypothesis.noise_at(self.outline.heights(places)) for hypothesis, _ in self.parts]
        return covariance, self.weights @ np.square(noises)

    def _spread(self, places: Floats) -> tuple[Floats, Floats]:
        """The centre and the scale of a new run's height, each (parts, places)."""
        means, transient = self._means(places), self._transient(places)
        heights = self.outline.heights(places)
        variances = [
            hypothesis.misfit**2
            + (hypothesis.transient * transient) ** 2
            - np.sum(explained**2, axis=1)
            + np.sum(slopes @ mode.covariance * slopes, axis=1)
            + hypothesis.noise_at(heights) ** 2
            for (hypothesis, mode), (explained, slopes) in zip(
                self.parts, self._doubts(places), strict=True
            )
        ]
        # No table shows what changes beyond it, so back-tests on other sources supply that.
        return means, np.sqrt(np.array(variances) + (self.widening * means.clip(max=0)) ** 2)

    def _means(self, places: Floats) -> Floats:
        """(parts, places)."""
        near, there = correlation(self.places, places), self._transient(places)
        here, means = self._transient(self.places), []
        for hypothesis, mode in self.parts:
            pull = mode.residuals @ mode.whitener
            misfit = hypothesis.misfit**2 * pull @ near
            transient = hypothesis.transient**2 * (pull * here) @ near * there
            means.append(coupled_law(mode.x, places)[0] + misfit + transient)
        return np.array(means)

    def _doubts(self, places: Floats) -> Iterator[tuple[Floats, Floats]]:
        """For each part: the misfit that the runs explain (places, runs), and how the mean moves
        with the law's coefficients (places, 6)."""
        near = correlation(places, self.places)
        transient = near * np.outer(self._transient(places), self._transient(self.places))
        for hypothesis, mode in self.parts:
            shared = hypothesis.misfit**2 * near + hypothesis.transient**2 * transient
            explained = shared @ mode.whitener.T
            yield explained, coupled_law(mode.x, places)[1] - explained @ mode.jacobian

    def _transient(self, places: Floats) -> Floats:
        highest = self.outline.heights(self.places).max()
        return transient_scale(self.outline.heights(places).clip(max=highest))

    def _blocks(self, params: Floats, tokens: Floats) -> list[Floats]:
        places = self.outline.places(params, tokens)
        return np.array_split(places, 1 + places.shape[1] // _BLOCK, axis=1)

    def _to_loss(self, heights: Floats, shape: tuple[int, ...]) -> Floats:
        return np.exp(np.clip(self.outline.best + heights, -300, 300)).reshape(shape)
