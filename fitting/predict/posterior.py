"""The predictor with a prior: one distribution over the loss at any size and amount of data."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitting.predict.epochs import epochs_of, fresh_share, most_epochs
from fitting.predict.model import LossModel, capped_law, noise_variance
from fitting.predict.priors import LAWS, VAGUE, Hyperparameters, Prior, under_a_plateau
from fitting.predict.track_record import OwnBacktest
from fitting.stats import intervals
from fitting.stats.arrays import Array, Floats, Inputs, Mask
from fitting.stats.evidence import Average
from fitting.stats.outliers import has_diverged, noise_limit
from fitting.stats.threads import one_thread
from fitting.tables.runs import Runs, decades_beyond

MOST_RUNS = 192  # The cost is the cube of the runs, and more add little.
_BLOCK = 256  # Points at a time, to bound memory.
_BEST_RUNS = 3
_LEAST_SPAN = 0.3  # Decades of compute.
_PILOT = (1, 0.01, 10, 0, 0)  # Noise of 1%, and no misfit.
_CLEAR_PLATEAU = 3  # The log evidence by which the pilot must prefer one.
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
            inputs = _centred(runs.params, runs.tokens, origin)
            inputs |= {"excess": smooth - best, "on_plateau": np.zeros(len(runs))}
            laws = VAGUE, under_a_plateau(VAGUE, smooth.max() - best)
            settings = Hyperparameters.of(*((law, *_PILOT) for law in laws))
            model = LossModel.fit(settings, prior, inputs, log_losses - best)
            x = model.x[np.argmax(model.log_evidence - [0, _CLEAR_PLATEAU])]
            smooth = best + capped_law(x, inputs)[0]
        x[[0, -2]] += best - smooth.min()  # The level and the plateau.
        return cls(origin, float(smooth.min()), x)

    def inputs(self, params: Floats, tokens: Floats) -> Inputs:
        sizes = _centred(params, tokens, self.origin)
        excess, slopes = capped_law(self.x, sizes)
        return sizes | {"excess": excess, "on_plateau": slopes[:, -2]}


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
    """The model, averaged over settings of its hyperparameters. Repeated data is discounted.

    Attributes:
      runs, diverged: Those that it rests on, and the rest.
      chance: The loss of an untrained model, if it is known.
      laws: Which of `priors.LAWS` each setting has.
      backtest_widening: A deviation in ln(loss), for each decade beyond the runs.
    """

    kind: str
    prior: Prior
    chance: float | None
    runs: Runs
    diverged: Runs
    pilot: PilotFit
    model: LossModel
    average: Average
    laws: NDArray[np.str_]
    backtest: OwnBacktest | None = None
    backtest_widening: float = 0.0

    @classmethod
    @one_thread()
    def of(cls, runs: Runs, prior: Prior, kind: str, chance: float | None = None) -> "Posterior":
        fit = functools.partial(cls.unchecked, prior=prior, kind=kind, chance=chance)
        whole = fit(runs)
        backtest = OwnBacktest.of(runs, np.isin(runs.loss, whole.runs.loss), fit)
        return whole.checked_by(backtest)

    def checked_by(self, backtest: OwnBacktest | None) -> "Posterior":
        if backtest is not None:
            widening = self.prior.carried[self.kind] * backtest.unexpected_error()
        else:
            span = max(np.ptp(np.log10(self.runs.flops)), _LEAST_SPAN)
            widening = self.prior.untested / span * (self.kind != "language")
        return dataclasses.replace(self, backtest=backtest, backtest_widening=widening)

    @classmethod
    @one_thread()
    def unchecked(
        cls, runs: Runs, prior: Prior, kind: str, chance: float | None = None
    ) -> "Posterior":
        """Without a back-test, which changes only the intervals."""
        worth = fresh_share(epochs_of(runs, runs.tokens, runs.variables))
        fresh = dataclasses.replace(runs, tokens=runs.tokens * worth)
        pilot = PilotFit.of(sample := thinned(fresh), prior)
        diverged = find_diverged(fresh, sample, pilot)
        if diverged.any():
            pilot = PilotFit.of(sample := thinned(fresh.select(~diverged)), prior)
        inputs = pilot.inputs(sample.params, sample.tokens)
        above = chance and float(np.log(chance) - pilot.best)
        settings, laws = prior.hyperparameters(kind, inputs["excess"].max(), above)
        model = LossModel.fit(settings, prior, inputs, np.log(sample.loss) - pilot.best)
        average = Average.by_evidence(model.log_evidence + np.log(settings.probability[:, 0]))
        kept = model.select(average.kept), average, np.array(laws)[average.kept]
        return cls(kind, prior, chance, runs.select(~diverged), runs.select(diverged), pilot, *kept)

    @property
    def name(self) -> str:
        return f"{self.kind} prior"

    @property
    def weights(self) -> dict[str, float]:
        """The probability of each law, now that the runs are seen."""
        return {law: float(self.average.weights[self.laws == law].sum()) for law in LAWS}

    def loss(self, params: Floats, tokens: Floats, variables: Any = None) -> Floats:
        """The exponential of the expected ln(loss)."""
        blocks = self._blocks(params, self._as_fresh(tokens, variables))
        means = [self.average.weights @ self.model.mean(at) for at in blocks]
        return self._to_loss(np.concatenate(means), np.broadcast(params, tokens).shape)

    def interval(
        self, params: Floats, tokens: Floats, variables: Any, flops: Floats | None, level: float
    ) -> tuple[Floats, Floats]:
        cost = self.runs.flops_factor * params * tokens if flops is None else flops
        missed = self.backtest_widening * decades_beyond(self.runs, params, tokens, cost)
        missed = np.hypot(missed, self._cost_of_untried_epochs(params, tokens, variables)).ravel()
        blocks, ends = self._blocks(params, self._as_fresh(tokens, variables)), []
        for at, own in zip(blocks, np.array_split(missed, len(blocks)), strict=True):
            means = self.model.mean(at)
            # No table shows what changes beyond it, so back-tests on other sources supply that.
            beyond = self.prior.widening * means.clip(max=0)
            scales = np.sqrt(self.model.variance(at) + beyond**2 + own**2)
            ends.append(intervals.of_mixture(self.average.weights, means, scales, level))
        low, high = (self._to_loss(end, np.shape(params)) for end in np.hstack(ends))
        return low, high

    def covariance(self, params: Floats, tokens: Floats, variables: Any) -> tuple[Floats, Floats]:
        """That of the expected ln(loss) at these points, and the variance of a run's noise."""
        at = self.pilot.inputs(params, self._as_fresh(tokens, variables))
        weights = self.average.weights
        between = self.average.disagreement(self.model.mean(at))
        noise = weights @ noise_variance(self.model.settings, at)
        return self.model.covariance(at, weights) + between, noise

    def _as_fresh(self, tokens: Floats, variables: Any) -> Floats:
        return tokens * fresh_share(epochs_of(self.runs, tokens, variables))

    def _cost_of_untried_epochs(self, params: Floats, tokens: Floats, variables: Any) -> Array:
        """In ln(loss). It rests on another lab's runs, so it is also a deviation."""
        epochs, most = epochs_of(self.runs, tokens, variables), most_epochs(self.runs)
        if np.all(epochs <= most):
            return 0.0
        tried = self.loss(params, tokens, tokens / np.minimum(epochs, most))
        return np.log(self.loss(params, tokens, variables) / tried)

    def _blocks(self, params: Floats, tokens: Floats) -> list[Inputs]:
        points = np.reshape(np.broadcast_arrays(params, tokens), (2, -1))
        blocks = np.array_split(points, 1 + points.shape[1] // _BLOCK, axis=1)
        return [self.pilot.inputs(*block) for block in blocks]

    def _to_loss(self, excess: Floats, shape: tuple[int, ...]) -> Floats:
        highest = np.inf if self.chance is None else max(self.chance, self.runs.loss.max())
        return np.exp(np.clip(self.pilot.best + excess, -300, 300)).clip(max=highest).reshape(shape)
