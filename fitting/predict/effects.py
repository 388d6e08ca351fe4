"""How further variables z change a run's effective size, effective data and floor.

    ln(loss) = law(ln N + f(z), ln D + g(z)) + h(z) + k(z) ln N + m(z) ln D

Each of f to m is linear in a few features of each variable. This file fits them once. The
predictor then takes the law as linear in them about that fit, so they are one more term of its
Gaussian process, and their uncertainty reaches its intervals.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from fitting.predict.epochs import epochs_of, fresh_share
from fitting.predict.model import MISS_BY_DISCOUNT, coupled_law
from fitting.predict.priors import VAGUE, LawPrior
from fitting.stats.arrays import Floats, Inputs
from fitting.stats.laplace import student_weights
from fitting.tables.runs import UNIQUE_TOKENS, Runs, as_variables
from foretrain.io import InputError

_DEVIATIONS = np.array([0.5, 0.5, 0.01, 0.003, 0.003])  # Of f, g, h, k and m, for a unit of z.
# The prior on a variable's factor on those: its usual value, and how many features that counts for.
_USUAL_RELEVANCE, _RELEVANCE_WEIGHT = 0.3, 1
_LENGTH = 3  # In z, over which what the linear effects leave changes.
_LEAST_WEIGHT = 0.01  # Added to a mixture's weights, before the logarithm.
_LEAST_SPREAD = 0.3  # Of a logarithm.
_REPEATED = 1.05  # The discount from which a table shows what repeats are worth.
_ROUNDS, _LEAST_NOISE, _NOISE_GROWTH = 40, 0.002, 3
_FADING = 2  # In ln N and ln D.
_BEST_RUNS = 3
_STEP = 1e-6


class Encoding(NamedTuple):
    """Of one variable: its logarithm if it has one, in deviations from its mean over the runs."""

    name: str
    categories: int
    shift: float | None  # Added before the logarithm. None if there are negative values.
    centre: float = 0.0
    spread: float = 1.0
    lowest: float = 0.0
    highest: float = 0.0

    @classmethod
    def of(cls, runs: Runs, name: str, values: Floats) -> Self:
        shift = None
        if name in runs.mixture:
            shift = _LEAST_WEIGHT
        elif values.min() >= 0 and values.any():
            shift = 0.0 if values.all() else values[values > 0].min() / 3
        found = cls(name, len(runs.labels.get(name, ())), shift)
        z = found.standard(values)
        spread = max(z.std(), _LEAST_SPREAD) if shift is not None else z.std() or 1.0
        if name in runs.mixture:  # One for all, or a domain that was seldom used would count most.
            weights = np.log([runs.variables[each] + _LEAST_WEIGHT for each in runs.mixture])
            spread = max(np.sqrt(weights.var(axis=1).mean()), _LEAST_SPREAD)
        ends = (np.array([z.min(), z.max()]) - z.mean()) / spread
        return cls(*found[:3], z.mean(), spread, *ends)

    def standard(self, values: Floats) -> Floats:
        if self.shift is not None and not self.categories:
            if np.any(values + self.shift <= 0):
                raise InputError(
                    f"{self.name} is {np.min(values):g}, and the runs only tell of values above "
                    f"{-self.shift or 0:g}. Give one of those, or add such runs."
                )
            values = np.log(values + self.shift)
        return (values - self.centre) / self.spread

    def value(self, z: float) -> float:
        plain = self.centre + self.spread * z
        return float(plain if self.shift is None else max(np.exp(min(plain, 99)) - self.shift, 0))

    def features(self, values: Floats) -> Floats:
        """(features, points). Beyond the runs, the parabola goes on as a line."""
        if self.categories:
            return 1.0 * (values == np.arange(self.categories)[:, None])
        z = self.standard(values)
        inside = z.clip(self.lowest, self.highest)
        return np.array([z, inside * (z - inside / 2)])


class Shifted(NamedTuple):
    """Runs as the plain law sees them."""

    params: Floats
    tokens: Floats
    level: Floats  # What the variables add to ln(loss) besides.
    inputs: Inputs  # For the Gaussian process.


@dataclasses.dataclass(frozen=True, eq=False)
class Effects:
    """Attributes:
    origin, reference: ln N and ln D, and the features, at the best runs.
    x, weights: The coefficients of the law, and (5, features) of f, g, h, k and m.
    relevance: (features,): the factor on the prior deviations that the runs call for.
    """

    runs: Runs
    encodings: tuple[Encoding, ...]
    origin: Floats
    reference: Floats
    x: Floats
    weights: Floats
    relevance: Floats

    @classmethod
    def of(cls, runs: Runs, fresh: Floats, law: LawPrior) -> "Effects | None":
        """`fresh` is what each run's tokens are worth. None if the runs have no variable."""
        values = _values(runs, runs.tokens, runs.variables)
        if values[UNIQUE_TOKENS].max() < _REPEATED * values[UNIQUE_TOKENS].min():
            del values[UNIQUE_TOKENS]
        if not values:
            return None
        encodings = tuple(Encoding.of(runs, *each) for each in values.items())
        features = [each.features(values[each.name]) for each in encodings]
        best, sizes = np.argsort(runs.loss)[:_BEST_RUNS], np.log([runs.params, fresh])
        origin, reference = (each[:, best].mean(axis=1) for each in (sizes, np.vstack(features)))
        prior = np.array([{**VAGUE, **law}[name] for name in list(VAGUE)[:6]])
        zeros = np.zeros((len(_DEVIATIONS), len(reference)))
        start = cls(runs, encodings, origin, reference, prior[:, 0], zeros, 1 + zeros[0])
        log_losses = np.log(runs.loss / np.median(runs.loss[best]))
        centred = sizes - origin[:, None], np.vstack(features) - reference[:, None]
        return start._fitted(*centred, log_losses, prior, np.log(runs.tokens / fresh))

    def shifted(self, params: Floats, tokens: Floats, fresh: Floats, variables: Any) -> Shifted:
        """Of flat arrays. A variable that is not given has its typical value."""
        values = _values(self.runs, tokens, variables)
        parts = [e.features(np.broadcast_to(values[e.name], len(params))) for e in self.encodings]
        features, cuts = (
            np.vstack(parts) - self.reference[:, None],
            np.cumsum(list(map(len, parts))),
        )
        sizes = np.log([params, fresh]) - self.origin[:, None]
        (f, g, h, k, m), (whole, _, slopes) = self.weights @ features, self._law(sizes, features)
        relevance, parts = self.relevance[cuts - 1], np.split(features, cuts[:-1])
        shares = zip(self.encodings, parts, relevance / np.linalg.norm(relevance), strict=True)
        position = np.vstack([share * own[: each.categories or 1] for each, own, share in shares])
        inputs = {
            "effects": slopes * self._deviations.reshape(-1, 1),
            "linear_effect": self.weights.ravel() @ slopes,
            "effect": whole - self._plain_law(*sizes)[0],
            "position": position / _LENGTH,
            "discount": np.log(tokens / fresh),
        }
        f, g = np.exp(np.clip([f, g], -50, 50))
        return Shifted(params * f, fresh * g, _level(sizes, h, k, m), inputs)

    @property
    def _deviations(self) -> Floats:
        return np.outer(_DEVIATIONS, self.relevance)

    def _plain_law(self, size: Floats, data: Floats) -> tuple[Floats, Floats]:
        return coupled_law(self.x, {"log_params": size, "log_tokens": data})

    def _law(self, sizes: Floats, features: Floats) -> tuple[Floats, Floats, Floats]:
        """ln(loss), and its slopes (coefficients, points) in `x` and in the flat weights."""
        f, g, h, k, m = self.weights @ features
        law, by_x = self._plain_law(*(shifted := sizes + np.array([f, g])))
        nudged = (self._plain_law(*(shifted + step[:, None]))[0] for step in _STEP * np.eye(2))
        slopes: Any = (*((each - law) / _STEP for each in nudged), 1, *_tapered(sizes))
        by_weights = np.vstack([slope * features for slope in slopes])
        return law + _level(sizes, h, k, m), by_x.T, by_weights

    def _fitted(
        self, sizes: Floats, features: Floats, log_losses: Floats, prior: Floats, discounts: Floats
    ) -> "Effects":
        """Gauss-Newton steps, between which the noise and each variable's relevance are set by
        their marginal likelihood (MacKay 1992). So a column of noise comes to count for little."""
        found, noise, precision = self, 0.03, np.ones(len(log_losses))
        owners = np.repeat(range(len(self.encodings)), [e.categories or 2 for e in self.encodings])
        is_weight = np.array([each.name in self.runs.mixture for each in self.encodings])[owners]
        # Nothing is learnt of a variable that has one value.
        is_learnt, owned = np.ptp(features, axis=1) + is_weight > 0, np.tile(owners, 5)
        for _ in range(_ROUNDS):
            scales = np.r_[prior[:, 1], found._deviations.ravel()]
            z = np.r_[found.x - prior[:, 0], found.weights.ravel()] / scales
            mean, *slopes = found._law(sizes, features)
            own = np.hypot(noise * (1 + _NOISE_GROWTH * mean.clip(0)), MISS_BY_DISCOUNT * discounts)
            whitener = np.sqrt(precision) / own
            design = np.vstack(slopes) * scales[:, None] * whitener
            misses = (log_losses - mean) * whitener
            covariance = np.linalg.inv(design @ design.T + np.eye(len(z)))
            move = covariance @ (design @ misses - z)
            for share in 0.5 ** np.arange(8):
                x, weights = np.split((z + share * move) * scales, [len(prior)])
                found = dataclasses.replace(
                    found, x=prior[:, 0] + x, weights=weights.reshape(5, -1)
                )
                left = (log_losses - found._law(sizes, features)[0]) * whitener
                if left @ left + np.sum((z + share * move) ** 2) < misses @ misses + z @ z:
                    break
            settled = 1 - covariance.diagonal()
            squares = np.bincount(owned, (found.weights / _DEVIATIONS[:, None]).ravel() ** 2)
            counts = np.bincount(owned, settled[len(prior) :]) + _RELEVANCE_WEIGHT
            relevance = np.sqrt((squares + _RELEVANCE_WEIGHT * _USUAL_RELEVANCE**2) / counts)
            found = dataclasses.replace(found, relevance=np.where(is_learnt, relevance[owners], 1))
            precision = student_weights(left**2 / precision)
            noise *= np.sqrt(left @ left / max(len(left) - settled.sum(), 1))
            noise = max(noise, _LEAST_NOISE)
        return found


def _tapered(sizes: Floats) -> Floats:
    """Beyond the best runs a trend fades, or any effect would grow without end or turn round."""
    return np.where(sizes > 0, _FADING * np.tanh(sizes / _FADING), sizes)


def _level(sizes: Floats, h: Floats, k: Floats, m: Floats) -> Floats:
    return h + np.sum(np.array([k, m]) * _tapered(sizes), axis=0)


def _values(runs: Runs, tokens: Floats, variables: Any) -> dict[str, Floats]:
    """Repeats count by their published discount, which holds well while it is small."""
    given = runs.typical_variables | as_variables(variables)
    values = {name: np.asarray(given[name]) for name in runs.further_variables}
    return values | {UNIQUE_TOKENS: 1 / fresh_share(epochs_of(runs, tokens, variables))}
