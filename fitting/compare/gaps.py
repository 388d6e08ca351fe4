"""The gap between two recipes: ln(loss of one / loss of the other), at any size and data.

Two runs of one size share most of their error, so the gap is modelled itself, from such pairs:

    gap = size x fading(N, D) x (level + trend(N, D) + misfit(N, D) + by_size(N)) + noise

Each part in the brackets is a Gaussian process. We average over 352 settings of their
hyperparameters, weighted by their marginal likelihood.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from fitting.compare.pairs import Pairs
from fitting.stats import gaussian_process as gp
from fitting.stats import intervals
from fitting.stats.arrays import Floats, Inputs
from fitting.stats.evidence import Average

_SETTINGS = (256, 32, 64)  # Usual, with a steady trend, and rough.
_MOST_ACCIDENTS, _PAIRS_PER_ACCIDENT = 2, 6
_REACHES, _FEWEST_PAIRS = (10, 3), 4
_SIZES = ("log_params", "log_tokens")

Span = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class GapPrior:
    """Each span is a log-uniform deviation's. All but `noise` are shares of the gap's size."""

    fading: float = 0.3  # The probability that the gap fades with scale, ...
    fastest: Span = (0.3, 0.7)  # ... by at most these powers of N and D.
    trend: Span = (0.01, 0.3)
    steady: float = 0.005  # The probability of a trend that does not level off, ...
    steady_trend: Span = (0.1, 1.0)  # ... which is steeper, so that only clear runs show one.
    misfit: Span = (0.01, 0.3)
    by_size: Span = (0.01, 0.3)  # What the runs of a size share: a shape, a seed, a learning rate.
    noise: Span = (3e-4, 1e-2)
    least_size: float = 0.003  # A gap near zero may still move this much.
    drift: float = 0.015  # For each square root of ln(compute) beyond the pairs.
    trend_power: float = 0.3  # A trend levels off as the terms of a scaling law do.
    noise_power: float = 0.2  # Of compute: small runs scatter more, ...
    constant_noise: float = 0.5  # ... except with this probability.
    misfit_length: float = 3.0  # In ln N and ln D.
    by_size_length: float = 0.3
    accident_share: float = 0.01  # Of pairs, which have a run that spiked or was mistuned, ...
    accident_size: float = 0.03  # ... by about this much in ln(loss).
    carried: float = 0.5  # The share of the pairs' own back-test's miss that is expected again.
    rough: float = 0.005  # The probability that recipes differ in kind, as jet taggers do, ...
    roughness: float = 5  # ... so that trend, misfit, by_size and noise are this much larger.

    def for_scores(self) -> "GapPrior":
        """A benchmark's score scatters more than a loss, and its gaps open up as models improve."""
        noise = (3 * self.noise[0], 6 * self.noise[1])
        opening: dict[str, Any] = {"fading": 1, "fastest": (-0.3, -0.3), "drift": 0.4}
        return dataclasses.replace(self, noise=noise, least_size=3 * self.least_size, **opening)


class Hyperparameters(NamedTuple):
    """Each is (settings, 1)."""

    fading_by_size: Floats
    fading_by_data: Floats
    trend: Floats
    misfit: Floats
    by_size: Floats
    noise: Floats
    noise_power: Floats
    steady: Floats  # The deviation of a straight trend.
    probability: Floats

    @classmethod
    @functools.lru_cache(16)
    def of(cls, prior: GapPrior) -> "Hyperparameters":
        """At Halton's points, which cover the prior more evenly than random ones."""

        def log_uniform(span: Span, draws: Floats) -> Floats:
            return span[0] * (span[1] / span[0]) ** draws

        halton = scipy.stats.qmc.Halton(7, scramble=False).fast_forward(1)
        first, second, *rest, last = halton.random(sum(_SETTINGS)).T[..., None]
        kinds = np.repeat(range(3), _SETTINGS)[:, None]
        is_steady, is_rough = kinds == 1, kinds == 2
        fades = (first < prior.fading) & ~is_steady
        by_size, by_data = second, first / max(prior.fading, 1e-9)
        fading = (fades * prior.fastest[0] * by_size, fades * prior.fastest[1] * by_data)
        spans = (prior.trend, prior.misfit, prior.by_size, prior.noise)
        deviations = np.array(list(map(log_uniform, spans, rest))) * prior.roughness**is_rough
        steady = is_steady * log_uniform(prior.steady_trend, second)
        shares = np.divide([1 - prior.steady - prior.rough, prior.steady, prior.rough], _SETTINGS)
        noise_power = prior.noise_power * (last < 1 - prior.constant_noise)
        return cls._make([*fading, *deviations, noise_power, steady, shares[kinds]])


def kernel(settings: Hyperparameters, prior: GapPrior, size: float) -> gp.Kernel:
    def fading(deviation: Any) -> Callable[[Inputs], Floats]:
        def amplitude(at: Inputs) -> Floats:
            by_size = settings.fading_by_size * at["log_params"]
            fall = by_size + settings.fading_by_data * at["log_tokens"]
            return size * deviation * np.exp(-fall.clip(-3))

        return amplitude

    def levelling(x: Floats) -> Floats:
        return -np.expm1(-prior.trend_power * x.clip(-20)) / prior.trend_power

    return [
        gp.Term(gp.constant, fading(1)),
        gp.Term(gp.linear(*_SIZES, of=levelling), fading(settings.trend)),
        gp.Term(gp.linear(*_SIZES), fading(settings.steady)),
        gp.Term(
            gp.matern(None, **dict.fromkeys(_SIZES, prior.misfit_length)), fading(settings.misfit)
        ),
        gp.Term(gp.exponential(log_params=prior.by_size_length), fading(settings.by_size)),
    ]


def noise_variance(settings: Hyperparameters, at: Inputs) -> Floats:
    """Of one pair of runs."""
    log_compute = at["log_params"] + at["log_tokens"]
    return (settings.noise * np.exp(-settings.noise_power * log_compute)) ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Gap:
    """Its methods take `log_sizes` (2, points): ln N and ln D.

    Attributes:
      origin: Among the most expensive pairs, where the gap is of about this `size`.
      settings: Those that the `average` kept.
      widening: What the pairs' own back-test adds to the deviation, for each decade beyond them.
    """

    pairs: Pairs
    prior: GapPrior
    origin: Floats
    size: float
    settings: Hyperparameters
    process: gp.GaussianProcess
    average: Average
    widening: float = 0.0

    @classmethod
    def of(cls, pairs: Pairs, prior: GapPrior) -> "Gap":
        """Leaves out a pair or two that are likelier to be accidents than to follow the rest."""
        gap = cls._of_all(pairs, prior)
        for _ in range(min(_MOST_ACCIDENTS, len(pairs.gaps) // _PAIRS_PER_ACCIDENT)):
            pairs, (misses, variances) = gap.pairs, gap.process.leave_one_out()
            surprises = (misses / np.sqrt(variances))[gap.average.weights.argmax()]
            worst = int(np.abs(surprises).argmax())
            rest = cls._of_all(pairs.without(worst, surprises[worst] > 0), prior)
            miss = pairs.gaps[worst] - rest.mean(pairs.log_sizes[:, [worst]])[0]
            cauchy = prior.accident_size / np.pi / (prior.accident_size**2 + miss**2)
            as_accident = rest.average.log_evidence + np.log(prior.accident_share * cauchy)
            if as_accident < gap.average.log_evidence:
                break
            gap = rest
        return dataclasses.replace(gap, widening=gap._backtest())

    def _backtest(self) -> float:
        """Predicts the most expensive pairs from those ten, or else three, times cheaper."""
        pairs, decades = self.pairs, self.pairs.log_sizes.sum(axis=0) / np.log(10)
        below = decades.max() - decades
        for reach in _REACHES:
            if np.sum(cheap := below >= np.log10(reach / 1.02)) >= _FEWEST_PAIRS:
                dear = ~cheap & (below < np.log10(3))
                earlier = self._of_all(pairs.select(cheap), self.prior)
                mean, deviation = earlier.predict(pairs.log_sizes[:, dear])
                beyond = decades[dear] - decades[cheap].max()
                misses = mean - pairs.gaps[dear], intervals.NORMAL_80 * deviation
                return self.prior.carried * intervals.unexpected_error(*misses, beyond)
        return 0.0

    @classmethod
    def _of_all(cls, pairs: Pairs, prior: GapPrior) -> "Gap":
        shares = scipy.special.softmax(pairs.log_sizes.sum(axis=0) / 2)
        origin = pairs.log_sizes @ shares[:, None]
        size = float(np.sqrt(shares @ pairs.gaps**2 + prior.least_size**2))
        settings, inputs = Hyperparameters.of(prior), _inputs(pairs.log_sizes - origin)
        noise = noise_variance(settings, inputs) / pairs.repeats + pairs.shift_errors**2
        process = gp.GaussianProcess.of(kernel(settings, prior, size), inputs, noise)
        process = process.given(pairs.gaps)
        with np.errstate(divide="ignore"):  # A prior may rule a setting out.
            average = Average.by_evidence(process.log_evidence + np.log(settings.probability[:, 0]))
        kept = Hyperparameters._make(values[average.kept] for values in settings)
        return cls(pairs, prior, origin, size, kept, process.select(average.kept), average)

    def mean(self, log_sizes: Floats) -> Floats:
        return self.average.weights @ self.process.mean(_inputs(log_sizes - self.origin))

    def covariance(self, log_sizes: Floats) -> tuple[Floats, Floats]:
        """That of the expected gap, and the variance that a new pair of runs adds."""
        at, weights = _inputs(log_sizes - self.origin), self.average.weights
        between = self.average.disagreement(self.process.mean(at))
        # No table shows what changes beyond it, so from there the gap also takes a random walk.
        beyond = np.maximum(log_sizes.sum(axis=0) - self.pairs.log_sizes.sum(axis=0).max(), 0)
        drift = (self.prior.drift * self.size) ** 2 * np.minimum.outer(beyond, beyond)
        drift += np.outer(*[self.widening * beyond / np.log(10)] * 2)
        # The mean deviation gives this mixture's 80% interval. The mean variance overstates it.
        noise = (weights @ np.sqrt(noise_variance(self.settings, at))) ** 2
        return self.process.covariance(at, weights) + between + drift, noise

    def predict(self, log_sizes: Floats) -> tuple[Floats, Floats]:
        """The mean and the deviation of the gap between two new runs."""
        covariance, noise = self.covariance(log_sizes)
        return self.mean(log_sizes), np.sqrt(np.diag(covariance).clip(0) + noise)


def _inputs(log_sizes: Floats) -> Inputs:
    return dict(zip(_SIZES, log_sizes, strict=True))
