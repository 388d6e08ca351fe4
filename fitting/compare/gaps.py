"""The gap between two recipes: ln(loss of one / loss of the other), at any size and data.

Two runs of one size share most of their error, so the gap is modelled itself, from such pairs. It
is a Gaussian process, averaged over accounts of how gaps behave by their evidence.

Places are (2, points): ln N and ln D.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitting.stats.arrays import Floats
from fitting.tables.cells import DIVERGED
from fitting.tables.recipes import Ladder

_ACCOUNTS, _STEADY_ACCOUNTS, _NEGLIGIBLE = 288, 32, 1e-4
_MOST_PAIRS, _MOST_CELLS = 32, 1000  # The dearest.
_SAME_PLACE = 0.05  # In ln N and ln D.
_TREND_POWER = 0.3  # A trend levels off as the terms of a scaling law do.
_MISFIT_LENGTH, _SIZE_LENGTH = 3.0, 0.3
_NOISE_POWER = 0.2  # Of compute: small runs scatter more.
_SHIFT_DOUBT = 0.25  # Of the change in loss by which a run is moved to its partner's place.
# One pair in a hundred has a run that spiked or was mistuned, by about this much in ln(loss).
_ACCIDENT_SHARE, _ACCIDENT_SIZE = 0.01, 0.03
_MOST_ACCIDENTS, _PAIRS_PER_ACCIDENT = 2, 6

Span = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class GapPrior:
    """Each span is a log-uniform deviation's. All but `noise` are shares of the gap's size."""

    fading: float = 0.5  # The probability that the gap fades with scale, ...
    fastest: Span = (0.3, 0.7)  # ... by at most these powers of N and D.
    trend: Span = (0.01, 0.3)
    steady: float = 0.005  # The probability of a trend that does not level off, ...
    steady_trend: Span = (0.1, 1.0)  # ... which is steeper, so that only clear runs show one.
    misfit: Span = (0.01, 0.3)
    by_size: Span = (0.01, 0.3)  # What the runs of a size share: a shape, a seed, a rate.
    noise: Span = (3e-4, 2e-2)
    least_size: float = 0.003  # A gap near zero may still move this much.
    drift: float = 0.015  # For each square root of ln(compute) beyond the pairs.

    def for_scores(self) -> "GapPrior":
        """A benchmark's score scatters more than a loss, and its gaps open up as models improve."""
        noise = (3 * self.noise[0], 3 * self.noise[1])
        opening: dict[str, Any] = {"fading": 1, "fastest": (-0.3, -0.3), "drift": 0.4}
        return dataclasses.replace(self, noise=noise, least_size=3 * self.least_size, **opening)


class Pairs(NamedTuple):
    places: Floats
    gaps: Floats
    repeats: Floats
    doubts: Floats  # The deviation that comes of the two runs not being in the same place.
    names: NDArray[np.object_]  # (2, pairs).
    odd: list[str]  # The names of runs that were left out, because one of a pair looks unsound.

    def without(self, position: int, is_higher: bool) -> "Pairs":
        """Of the two runs, the one with the higher loss than expected is blamed."""
        odd = [*self.odd, self.names[0 if is_higher else 1, position]]
        return Pairs._make([*(np.delete(values, position, axis=-1) for values in self[:-1]), odd])


def pair_up(one: Ladder, other: Ladder, surface: Callable[..., Floats]) -> Pairs:
    """Runs that are each other's nearest. `surface` is a loss that moves both to one place."""
    kept = [np.argsort(-side.runs.flops, kind="stable")[:_MOST_CELLS] for side in (one, other)]
    ours, theirs = one.runs.select(kept[0]), other.runs.select(kept[1])
    here, there = (np.log([runs.params, runs.tokens]) for runs in (ours, theirs))
    apart = np.hypot(*(here[:, :, None] - there[:, None]))
    i = np.flatnonzero(apart.argmin(axis=0)[apart.argmin(axis=1)] == np.arange(len(ours)))
    j = apart[i].argmin(axis=1)
    is_near = apart[i, j] <= max(_SAME_PLACE, 2 * np.median(apart[i, j]))
    i, j = i[is_near], j[is_near]

    smooth = [np.log(surface(*np.exp(places))) for places in (here[:, i], there[:, j])]
    above = np.log(ours.loss[i]) - smooth[0], np.log(theirs.loss[j]) - smooth[1]
    gaps, middle = above[0] - above[1], np.median(above[0] - above[1])
    spread = 1.4826 * np.median(np.abs(gaps - middle))
    is_odd = (np.abs(gaps - middle) > max(DIVERGED, 6 * spread)) & (len(gaps) > 2)
    odd = np.where(gaps > middle, ours.names[i], theirs.names[j])[is_odd]
    pairs = np.array(
        [
            *(here[:, i] + there[:, j]) / 2,
            gaps,
            2 / (1 / one.repeats[kept[0]][i] + 1 / other.repeats[kept[1]][j]),
            _SHIFT_DOUBT * np.abs(smooth[0] - smooth[1]),
        ]
    )[:, ~is_odd][:, :_MOST_PAIRS]
    names = np.array([ours.names[i], theirs.names[j]])[:, ~is_odd][:, :_MOST_PAIRS]
    return Pairs._make([pairs[:2], *pairs[2:], names, list(odd)])


@functools.cache
def _even_draws() -> Floats:
    """(6, accounts): Halton's points, which fill the unit cube more evenly than random ones."""
    numbers, places = np.arange(1, _ACCOUNTS + 1), np.arange(_ACCOUNTS.bit_length())[:, None]
    return np.array(
        [(numbers // b**places % b / b ** (places + 1.0)).sum(axis=0) for b in (2, 3, 5, 7, 11, 13)]
    )


def _spanning(span: Span, draws: Floats) -> Floats:
    return span[0] * (span[1] / span[0]) ** draws


class _Accounts(NamedTuple):
    """Each is (accounts,)."""

    fading_by_size: Floats
    fading_by_data: Floats
    trend: Floats
    misfit: Floats
    by_size: Floats
    noise: Floats
    steady: Floats  # The deviation of a straight trend.
    probability: Floats

    @classmethod
    def of(cls, prior: GapPrior) -> "_Accounts":
        first, second, *rest = _even_draws()
        is_steady = np.arange(_ACCOUNTS) >= _ACCOUNTS - _STEADY_ACCOUNTS
        fades = (first < prior.fading) & ~is_steady
        by_data = prior.fastest[1] * first / max(prior.fading, 1e-9)
        spans = (prior.trend, prior.misfit, prior.by_size, prior.noise)
        steady = is_steady * _spanning(prior.steady_trend, second)
        shares = np.where(is_steady, prior.steady, 1 - prior.steady)
        shares /= np.where(is_steady, _STEADY_ACCOUNTS, _ACCOUNTS - _STEADY_ACCOUNTS)
        by_size = fades * prior.fastest[0] * second
        return cls._make([by_size, fades * by_data, *map(_spanning, spans, rest), steady, shares])

    def envelope(self, places: Floats) -> Floats:
        """(accounts, places)."""
        fall = np.outer(self.fading_by_size, places[0]) + np.outer(self.fading_by_data, places[1])
        return np.exp(-fall.clip(-3))

    def covariance(self, places: Floats, others: Floats) -> Floats:
        """(accounts, places, others), for a gap of size 1, about the origin."""
        bent = [-np.expm1(-_TREND_POWER * p.clip(-20)) / _TREND_POWER for p in (places, others)]
        apart = np.abs(places[:, :, None] - others[:, None])
        distance = np.sqrt(3) * np.hypot(*apart) / _MISFIT_LENGTH
        parts = (
            bent[0].T @ bent[1],
            (1 + distance) * np.exp(-distance),
            np.exp(-apart[0] / _SIZE_LENGTH),
            places.T @ others,
        )
        scales = np.column_stack([self.trend, self.misfit, self.by_size, self.steady]) ** 2
        shared = 1 + np.tensordot(scales, np.array(parts), 1)
        return shared * self.envelope(places)[:, :, None] * self.envelope(others)[:, None]

    def noises(self, places: Floats) -> Floats:
        """(accounts, places): the variance of one pair of runs."""
        return np.outer(self.noise, np.exp(-_NOISE_POWER * places.sum(axis=0))) ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Gap:
    """`inverses` are those of the pairs' covariance under each account, which has its weight."""

    pairs: Pairs
    origin: Floats
    size: float
    drift: float
    accounts: _Accounts
    weights: Floats
    inverses: Floats
    log_evidence: float

    @classmethod
    def of(cls, pairs: Pairs, prior: GapPrior) -> "Gap":
        """Leaves out a pair or two that are likelier to be accidents than to follow the rest."""
        gap = cls._of_all(pairs, prior)
        for _ in range(min(_MOST_ACCIDENTS, len(pairs.gaps) // _PAIRS_PER_ACCIDENT)):
            pairs, inverse = gap.pairs, gap.inverses[gap.weights.argmax()]
            surprises = inverse @ pairs.gaps / np.sqrt(np.diag(inverse))
            worst = int(np.abs(surprises).argmax())
            rest = cls._of_all(pairs.without(worst, surprises[worst] > 0), prior)
            miss = pairs.gaps[worst] - rest.mean(pairs.places[:, [worst]])[0]
            density = _ACCIDENT_SIZE / np.pi / (_ACCIDENT_SIZE**2 + miss**2)  # Cauchy's.
            if rest.log_evidence + np.log(_ACCIDENT_SHARE * density) < gap.log_evidence:
                break
            gap = rest
        return gap

    @classmethod
    def _of_all(cls, pairs: Pairs, prior: GapPrior) -> "Gap":
        work = pairs.places.sum(axis=0)
        shares = np.exp((work - work.max()) / 2)
        shares /= shares.sum()
        origin = pairs.places @ shares[:, None]
        size = float(np.sqrt(shares @ pairs.gaps**2 + prior.least_size**2))
        accounts, places = _Accounts.of(prior), pairs.places - origin
        own = accounts.noises(places) / pairs.repeats + pairs.doubts**2
        covariance = size**2 * accounts.covariance(places, places)
        covariance += own[:, :, None] * np.eye(len(work))
        inverses = np.linalg.inv(covariance)
        volume = np.linalg.slogdet(2 * np.pi * covariance)[1]
        evidence = -(inverses @ pairs.gaps @ pairs.gaps + volume) / 2
        weights = accounts.probability * np.exp(evidence - evidence.max())
        total = float(evidence.max() + np.log(weights.sum()))
        kept = weights > _NEGLIGIBLE * weights.sum()
        accounts, weights = _Accounts(*np.array(accounts)[:, kept]), weights[kept]
        weights /= weights.sum()
        return cls(pairs, origin, size, prior.drift, accounts, weights, inverses[kept], total)

    def mean(self, places: Floats) -> Floats:
        return self.weights @ self._means(self._across(places))

    def belief(self, places: Floats) -> tuple[Floats, Floats, Floats]:
        """The mean, the covariance, and the variance that a new pair of runs adds."""
        across, centred = self._across(places), places - self.origin
        means = self._means(across)
        mean = self.weights @ means
        within = self.size**2 * self.accounts.covariance(centred, centred)
        within -= across @ self.inverses @ across.mT
        between = (self.weights * (means - mean).T) @ (means - mean)
        # No table shows what changes beyond it.
        beyond = np.maximum(places.sum(axis=0) - self.pairs.places.sum(axis=0).max(), 0)
        drift = (self.drift * self.size) ** 2 * np.minimum.outer(beyond, beyond)
        covariance = np.tensordot(self.weights, within, 1) + between + drift
        return mean, covariance, self.weights @ self.accounts.noises(centred)

    def predict(self, places: Floats) -> tuple[Floats, Floats]:
        """The mean and the deviation of the gap between two new runs."""
        mean, covariance, noise = self.belief(places)
        return mean, np.sqrt(np.diag(covariance).clip(0) + noise)

    def _across(self, places: Floats) -> Floats:
        known = self.pairs.places - self.origin
        return self.size**2 * self.accounts.covariance(places - self.origin, known)

    def _means(self, across: Floats) -> Floats:
        return np.einsum("apk,ak->ap", across, self.inverses @ self.pairs.gaps)
