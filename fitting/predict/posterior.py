"""The predictor with a prior: one distribution over the loss at any size and amount of data."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitting.predict.effects import Effects
from fitting.predict.epochs import epochs_of, fresh_share, most_epochs
from fitting.predict.model import LossModel, capped_law, noise_variance
from fitting.predict.priors import LAWS, VAGUE, Hyperparameters, Prior, under_a_plateau
from fitting.predict.track_record import OwnBacktest
from fitting.predict.unused import Unused
from fitting.stats import intervals
from fitting.stats.arrays import Array, Floats, Inputs, Mask
from fitting.stats.evidence import Average
from fitting.stats.outliers import has_diverged, noise_limit
from fitting.stats.threads import one_thread
from fitting.tables.runs import (
    SPARSITY,
    UNIQUE_TOKENS,
    Runs,
    as_variables,
    count_distinct,
    decades_beyond,
)

MOST_RUNS = 192  # The cost is the cube of the runs, and more add little.
# Variables need more runs, so a few of them first choose the settings that all of them then get.
_MOST_WITH_VARIABLES, _RUNS_THAT_CHOOSE, _CHOSEN_SETTINGS = 768, 96, (1, 8)
_INTERACTIONS = (0.001, 0.005, 0.025, 0.125)
_BLOCK = 256  # Points at a time, to bound memory.
_AT_ONE_LENGTH = 0.02  # By decade. Runs of one length cannot tell the floor from the data's term.
_NONE_UNUSED = Unused()
_SHARE_BY_DECADE = 0.15  # Of a variable's effect, by which it may change beyond the runs.
_BEST_RUNS = 3
_OVERFITTING = 4  # Epochs.
_LEAST_SPAN = 0.3  # Decades of compute.
_PILOT = (1, 0.01, 10, 0, 0)  # Noise of 1%, and no misfit.
_CLEAR_PLATEAU = 3  # The log evidence by which the pilot must prefer one.
# In ln(loss): how far a run may lie above the law, or above a run with no more size and data.
_HOPELESS, _BEATEN = 0.5, 0.05


def thinned(runs: Runs, most: int | None = None) -> Runs:
    """In a fixed order: the most expensive, and an even sample of the rest."""
    order = np.lexsort((runs.loss, runs.tokens, runs.params, runs.flops))
    if len(order) > (most := most or MOST_RUNS):
        if runs.is_swarm:
            return runs.select(order[np.linspace(0, len(order) - 1, most).astype(int)])
        cheaper, largest = np.split(order, [-most // 4])
        # A sweep's runs are sorted by loss within each cell, which a fixed stride could lock onto.
        strata = np.array_split(cheaper, most - len(largest))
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


def _fresh_tokens(runs: Runs, tokens: Floats, variables: Any) -> Floats:
    return tokens * fresh_share(epochs_of(runs, tokens, variables))


def _as_plain(runs: Runs, effects: Effects | None) -> Runs:
    """With the size, data and loss that they would have had with no repeats and equal variables."""
    fresh = _fresh_tokens(runs, runs.tokens, runs.variables)
    if effects is None:
        return dataclasses.replace(runs, tokens=fresh)
    params, tokens, level, _ = effects.shifted(runs.params, runs.tokens, fresh, runs.variables)
    return dataclasses.replace(runs, params=params, tokens=tokens, loss=runs.loss / np.exp(level))


def _inputs(
    runs: Runs, effects: Effects | None, pilot: PilotFit, params: Floats, tokens: Floats, given: Any
) -> Inputs:
    """Of flat arrays. The model is of ln(loss) less the `offset`."""
    fresh = _fresh_tokens(runs, tokens, given)
    if effects is None:
        return {**pilot.inputs(params, fresh), "offset": np.zeros(len(fresh))}
    size, data, level, own = effects.shifted(params, tokens, fresh, given)
    return {**pilot.inputs(size, data), **own, "offset": level - own["linear_effect"]}


def _average(model: LossModel) -> Average:
    return Average.by_evidence(model.log_evidence + np.log(model.settings.probability[:, 0]))


def _with_effects(
    runs: Runs, effects: Effects, pilot: PilotFit, settings: Hyperparameters, prior: Prior
) -> tuple[NDArray[np.intp], LossModel]:
    """Which of the `settings` each of the model's is, and the model."""

    def fit(some: Runs, chosen: NDArray[np.intp], interactions: Any) -> LossModel:
        at = _inputs(runs, effects, pilot, some.params, some.tokens, some.variables)
        own = settings.select(chosen)._replace(
            interaction=np.resize(interactions, (len(chosen), 1))
        )
        return LossModel.fit(own, prior, at, np.log(some.loss) - pilot.best - at["offset"])

    most = thinned(runs, _MOST_WITH_VARIABLES)
    first = fit(thinned(most, _RUNS_THAT_CHOOSE), np.arange(len(settings.noise)), _INTERACTIONS[1])
    count = int(np.clip((_MOST_WITH_VARIABLES / len(most)) ** 2, *_CHOSEN_SETTINGS))
    likeliest = np.argsort(-first.log_evidence - np.log(settings.probability[:, 0]))[:count]
    chosen = np.repeat(likeliest, len(_INTERACTIONS))
    return chosen, fit(most, chosen, _INTERACTIONS)


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """The model, averaged over settings of its hyperparameters. Repeated data is discounted.

    Attributes:
      runs, diverged: Those that it rests on, and the rest.
      chance: The loss of an untrained model, if it is known.
      laws: Which of `priors.LAWS` each setting has.
      backtest_widening: A deviation in ln(loss), for each decade beyond the runs.
      effects: Of further variables, if there are any.
      unused: The columns that matter and are not used, which widen the intervals.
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
    effects: Effects | None = None
    unused: Unused = _NONE_UNUSED

    @classmethod
    @one_thread()
    def of(cls, runs: Runs, prior: Prior, kind: str, chance: float | None = None) -> "Posterior":
        fit = functools.partial(cls.unchecked, prior=prior, kind=kind, chance=chance)
        whole = fit(runs)
        backtest = OwnBacktest.of(runs, np.isin(runs.loss, whole.runs.loss), fit)
        return whole.checked_by(backtest)

    def checked_by(self, backtest: OwnBacktest | None) -> "Posterior":
        if backtest is not None:
            # The language prior is of dense models on fresh text, so it vouches for no others.
            kind = "general" if self.runs.further_variables else self.kind
            widening = self.prior.carried[kind] * backtest.unexpected_error()
        else:
            span = max(np.ptp(np.log10(self.runs.flops)), _LEAST_SPAN)
            widening = self.prior.untested / span * (self.kind != "language")
        if self.effects and count_distinct(self.runs.tokens) == 1:
            widening = max(widening, _AT_ONE_LENGTH)
        return dataclasses.replace(self, backtest=backtest, backtest_widening=widening)

    @classmethod
    @one_thread()
    def unchecked(
        cls, runs: Runs, prior: Prior, kind: str, chance: float | None = None
    ) -> "Posterior":
        """Without a back-test, which changes only the intervals."""
        most = thinned(runs, _MOST_WITH_VARIABLES) if runs.variables else runs
        law = prior.language if kind == "language" else prior.general
        effects = Effects.of(most, _fresh_tokens(most, most.tokens, most.variables), law)
        plain = _as_plain(runs, effects)
        pilot = PilotFit.of(sample := thinned(plain), prior)
        diverged = find_diverged(plain, sample, pilot)
        if effects:  # A run that overfits has not diverged.
            diverged &= epochs_of(runs, runs.tokens, runs.variables) < _OVERFITTING
        if diverged.any():
            pilot = PilotFit.of(sample := thinned(plain.select(~diverged)), prior)
        inputs = pilot.inputs(sample.params, sample.tokens)
        above = chance and float(np.log(chance) - pilot.best)
        settings, laws = prior.hyperparameters(kind, inputs["excess"].max(), above)
        sound = runs.select(~diverged)
        if effects:
            chosen, model = _with_effects(sound, effects, pilot, settings, prior)
        else:
            chosen = np.arange(len(laws))
            model = LossModel.fit(settings, prior, inputs, np.log(sample.loss) - pilot.best)
        average = _average(model)
        kept = model.select(average.kept), average, np.array(laws)[chosen][average.kept]
        return cls(kind, prior, chance, sound, runs.select(diverged), pilot, *kept, effects=effects)

    @property
    def name(self) -> str:
        return f"{self.kind} prior"

    @property
    def weights(self) -> dict[str, float]:
        """The probability of each law, now that the runs are seen."""
        return {law: float(self.average.weights[self.laws == law].sum()) for law in LAWS}

    def loss(self, params: Floats, tokens: Floats, variables: Any = None) -> Floats:
        """The exponential of the expected ln(loss)."""
        blocks, shape = self._blocks(params, tokens, variables)
        means = [self.average.weights @ self.model.mean(at) + at["offset"] for at in blocks]
        return self._to_loss(np.concatenate(means), shape)

    def interval(
        self, params: Floats, tokens: Floats, variables: Any, flops: Floats | None, level: float
    ) -> tuple[Floats, Floats]:
        cost = self.runs.flops_factor * params * tokens if flops is None else flops
        missed = self.backtest_widening * decades_beyond(self.runs, params, tokens, cost)
        missed = np.sqrt(
            missed**2 + self._untried(params, tokens, variables) ** 2 + self.unused.deviation**2
        )
        (blocks, shape), ends = self._blocks(params, tokens, variables), []
        parts = np.array_split(np.broadcast_to(missed, shape).ravel(), len(blocks))
        for at, own in zip(blocks, parts, strict=True):
            means = self.model.mean(at) + at["offset"]
            # No table shows what changes beyond it, so back-tests on other sources supply that.
            beyond = self.prior.widening * means.clip(max=0)
            scales = np.sqrt(self.model.variance(at) + beyond**2 + own**2)
            ends.append(intervals.of_mixture(self.average.weights, means, scales, level))
        low, high = (self._to_loss(end, shape) for end in np.hstack(ends))
        return low, high

    def covariance(self, params: Floats, tokens: Floats, variables: Any) -> tuple[Floats, Floats]:
        """That of the expected ln(loss) at these points, and the variance of a run's noise."""
        (at,), _ = self._blocks(params, tokens, variables, np.inf)
        weights = self.average.weights
        between = self.average.disagreement(self.model.mean(at))
        noise = weights @ noise_variance(self.model.settings, at)
        return self.model.covariance(at, weights) + between, noise

    def share_unknown(self, params: float, tokens: float) -> float:
        """Of a difference between two runs of this size, as a deviation."""
        cost = self.runs.flops_factor * params * tokens
        return float(
            _SHARE_BY_DECADE * decades_beyond(self.runs, *np.array([params, tokens, cost]))
        )

    def _untried(self, params: Floats, tokens: Floats, variables: Any) -> Array:
        """A deviation in ln(loss): what is predicted of values beyond the runs' own.

        Of epochs it rests on another lab's runs. A sparsity that is not given may be any of theirs.
        """
        runs, given = self.runs, as_variables(variables)
        epochs, most = epochs_of(runs, tokens, given), most_epochs(runs)
        if np.all(epochs <= most) and not runs.further_variables:
            return 0.0
        tried = {
            name: np.clip(given[name], runs.variables[name].min(), runs.variables[name].max())
            for name in given.keys() & set(runs.further_variables) - runs.labels.keys()
        }
        others = [given | tried | {UNIQUE_TOKENS: tokens / np.minimum(epochs, most)}]
        if SPARSITY in runs.variables.keys() - given.keys():
            others += [given | {SPARSITY: end(runs.variables[SPARSITY])} for end in (min, max)]
        own, *rest = (np.log(self.loss(params, tokens, each)) for each in (given, *others))
        return np.abs(np.subtract(np.broadcast_arrays(*rest), own)).max(axis=0)

    def _blocks(
        self, params: Floats, tokens: Floats, variables: Any, most: float = _BLOCK
    ) -> tuple[list[Inputs], tuple[int, ...]]:
        given = as_variables(variables)
        points = np.array(np.broadcast_arrays(params, tokens, *given.values()), float)
        flat, blocks = points.reshape(len(points), -1), []
        for size, data, *values in np.array_split(flat, 1 + int(flat.shape[1] // most), axis=1):
            own = dict(zip(given, values, strict=True))
            blocks.append(_inputs(self.runs, self.effects, self.pilot, size, data, own))
        return blocks, points.shape[1:]

    def _to_loss(self, excess: Floats, shape: tuple[int, ...]) -> Floats:
        highest = np.inf if self.chance is None else max(self.chance, self.runs.loss.max())
        return np.exp(np.clip(self.pilot.best + excess, -300, 300)).clip(max=highest).reshape(shape)
