"""The predictor with a prior: one distribution over the loss at any size and amount of data."""

import dataclasses
from typing import Any

import numpy as np

from fitting.predict.model import LossModel, coupled_law, noise_variance
from fitting.predict.priors import VAGUE, Hyperparameters, Prior
from fitting.stats import intervals
from fitting.stats.arrays import Floats, Inputs, Mask
from fitting.stats.evidence import Average
from fitting.stats.outliers import has_diverged, noise_limit
from fitting.stats.threads import one_thread
from fitting.tables.runs import Runs

MOST_RUNS = 192  # The cost is the cube of the runs, and more add little.
_BLOCK = 256  # Points at a time, to bound memory.
_BEST_RUNS = 3
_PILOT = Hyperparameters.of((VAGUE, 1, 0.01, 10, 0, 0))  # Noise of 1%, and no misfit.
# In ln(loss): how far a run may lie above the law, or above a run with no more size and data.
_HOPELESS, _BEATEN = 0.5, 0.05


def thinned(runs: Runs) -> Runs:
    """At most `MOST_RUNS`, in a fixed order: the most expensive, and an even sample of the rest."""
    order = np.lexsort((runs.loss, runs.tokens, runs.params, runs.flops))
    if len(order) > MOST_RUNS:
        cheaper, largest = np.split(order, [-MOST_RUNS // 4])
        # A sweep's runs are sorted by loss within each cell, which a fixed stride could lock onto.
        strata = np.array_split(cheaper, MOST_RUNS - len(largest))
        order = np.append(
            [np.random.default_rng(i).choice(s) for i, s in enumerate(strata)], largest
        )
    return runs.select(order)


@dataclasses.dataclass(frozen=True, eq=False)
class PilotFit:
    """A first, robust law. It places the origin, and tells how far above the best a run lies."""

    origin: Floats
    best: float  # ln(loss) at the best runs.
    x: Floats

    @classmethod
    def of(cls, runs: Runs, prior: Prior) -> "PilotFit":
        sizes, log_losses = np.log([runs.params, runs.tokens]), np.log(runs.loss)
        smooth = log_losses
        for _ in range(2):  # Twice, so that one mistyped loss cannot place the origin.
            lowest = np.argsort(smooth, kind="stable")[:_BEST_RUNS]
            origin, best = sizes[:, lowest].mean(axis=1), np.median(smooth[lowest])
            inputs = _centred(runs.params, runs.tokens, origin) | {"excess": smooth - best}
            (x,) = LossModel.fit(_PILOT, prior, inputs, log_losses - best).x
            smooth = best + coupled_law(x, inputs)[0]
        x[0] += best - smooth.min()
        return cls(origin, float(smooth.min()), x)

    def inputs(self, params: Floats, tokens: Floats) -> Inputs:
        sizes = _centred(params, tokens, self.origin)
        return sizes | {"excess": coupled_law(self.x, sizes)[0]}


def _centred(params: Floats, tokens: Floats, origin: Floats) -> dict[str, Floats]:
    sizes = np.log(np.reshape(np.broadcast_arrays(params, tokens), (2, -1))) - origin[:, None]
    return {"log_params": sizes[0], "log_tokens": sizes[1]}


def find_diverged(runs: Runs, sample: Runs, pilot: PilotFit) -> Mask:
    """Runs far above the law. One that is merely starved of data is not beaten by a smaller run."""
    residuals = np.log(runs.loss) - pilot.best - pilot.inputs(runs.params, runs.tokens)["excess"]
    diverged = has_diverged(residuals, noise_limit(residuals))
    for i in np.flatnonzero(diverged & (residuals < _HOPELESS)):
        smaller = (sample.params <= runs.params[i]) & (sample.tokens <= runs.tokens[i])
        diverged[i] = np.any(sample.loss[smaller] < runs.loss[i] * np.exp(-_BEATEN))
    return diverged


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """The model, averaged over settings of its hyperparameters. It takes no variable into account.

    `runs` are those that it rests on, and `diverged` are the rest.
    """

    kind: str
    widening: float
    runs: Runs
    diverged: Runs
    pilot: PilotFit
    model: LossModel
    average: Average

    @classmethod
    @one_thread()
    def of(cls, runs: Runs, prior: Prior, kind: str) -> "Posterior":
        pilot = PilotFit.of(sample := thinned(runs), prior)
        diverged = find_diverged(runs, sample, pilot)
        sound = runs.select(~diverged)
        if diverged.any():
            pilot = PilotFit.of(sample := thinned(sound), prior)
        settings, inputs = prior.hyperparameters(kind), pilot.inputs(sample.params, sample.tokens)
        model = LossModel.fit(settings, prior, inputs, np.log(sample.loss) - pilot.best)
        average = Average.by_evidence(model.log_evidence + np.log(settings.probability[:, 0]))
        left_out, model = runs.select(diverged), model.select(average.kept)
        return cls(kind, prior.widening, sound, left_out, pilot, model, average)

    @property
    def name(self) -> str:
        return f"{self.kind} prior"

    @property
    def coefficients(self) -> dict[str, float]:
        """The posterior means of `coupled_law`'s."""
        return dict(zip(VAGUE, (self.average.weights @ self.model.x).tolist(), strict=True))

    def loss(self, params: Floats, tokens: Floats, variables: Any = None) -> Floats:
        """The exponential of the expected ln(loss)."""
        means = [self.average.weights @ self.model.mean(at) for at in self._blocks(params, tokens)]
        return self._to_loss(np.concatenate(means), np.broadcast(params, tokens).shape)

    def interval(
        self, params: Floats, tokens: Floats, variables: Any, flops: Floats, level: float
    ) -> tuple[Floats, Floats]:
        ends = []
        for at in self._blocks(params, tokens):
            means = self.model.mean(at)
            # No table shows what changes beyond it, so back-tests on other sources supply that.
            scales = np.sqrt(self.model.variance(at) + (self.widening * means.clip(max=0)) ** 2)
            ends.append(intervals.of_mixture(self.average.weights, means, scales, level))
        low, high = (self._to_loss(end, np.shape(params)) for end in np.hstack(ends))
        return low, high

    def covariance(self, params: Floats, tokens: Floats, variables: Any) -> tuple[Floats, Floats]:
        """That of the expected ln(loss) at these points, and the variance of a run's noise."""
        at, weights = self.pilot.inputs(params, tokens), self.average.weights
        between = self.average.disagreement(self.model.mean(at))
        noise = weights @ noise_variance(self.model.settings, at)
        return self.model.covariance(at, weights) + between, noise

    def _blocks(self, params: Floats, tokens: Floats) -> list[Inputs]:
        points = np.reshape(np.broadcast_arrays(params, tokens), (2, -1))
        blocks = np.array_split(points, 1 + points.shape[1] // _BLOCK, axis=1)
        return [self.pilot.inputs(*block) for block in blocks]

    def _to_loss(self, excess: Floats, shape: tuple[int, ...]) -> Floats:
        return np.exp(np.clip(self.pilot.best + excess, -300, 300)).reshape(shape)
