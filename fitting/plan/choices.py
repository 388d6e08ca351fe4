"""The values of the further variables that a plan chooses, and what they gain."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from fitting.laws.frontier import Frontier
from fitting.predict.epochs import MOST_USEFUL_EPOCHS, most_epochs
from fitting.predict.multipliers import as_multipliers, differences
from fitting.predict.posterior import Posterior
from fitting.stats.arrays import Floats
from fitting.tables import variables as named
from fitting.tables.columns import read_positive
from fitting.tables.runs import SPARSITY, UNIQUE_TOKENS, Runs, check_variables, positive
from foretrain.io.errors import InputError, listing, suggest
from foretrain.io.tables import column_key

MAX_EPOCHS = 4  # Of a domain. Up to there, repeats are nearly as good (Muennighoff et al. 2023).
_GRID, _MOST_TRIED = 17, 64
_SIZES = np.geomspace(1 / 8, 8, 13)  # Times the size that is best for typical variables.
_STEP, _ONE_DEVIATION = 1e-4, 0.63  # The second is a level.
_FEW_VALUES = 12  # A variable that took no more, all whole, can only take those.


@dataclasses.dataclass(frozen=True)
class Gain:
    """A plan against the `obvious` choice for its budget, which has its own best size.

    `gain` is a share of the obvious choice's loss, and `compute_ratio` the compute that this would
    need to match the plan, or None for runs of one size.
    """

    obvious: str
    loss: float
    gain: float
    low: float
    high: float
    compute_ratio: float | None


class Choices(NamedTuple):
    """The user's limits. `ranges` are by variable, and `available` has each domain's tokens."""

    runs: Runs
    ranges: dict[str, Floats]
    available: Floats | None
    max_epochs: float | None
    max_total: float

    @classmethod
    def of(
        cls, runs: Runs, ranges: Any, domain_tokens: Any, max_epochs: Any, max_total: Any
    ) -> Self:
        spans = {}
        for name, ends in named.by_name(
            runs, named.read_pairs(ranges, "--range"), "--range"
        ).items():
            ends = ends.split(":") if isinstance(ends, str) else ends
            if name in runs.labels or name not in runs.further_variables or len(ends) != 2:
                raise InputError(
                    f"--range {name}: give a number's or a weight's, as NAME=LOW:HIGH."
                )
            spans[name] = np.sort([check_variables({name: end})[name] for end in ends])
        if max_total is not None and named.TOTAL_PARAMS not in runs.columns:
            raise InputError("--max-total-params needs columns of active and total parameters.")
        tokens = named.read_pairs(domain_tokens, "--domain-tokens")
        available = _available(runs, tokens) if tokens else None
        epochs = None if max_epochs is None else float(positive("max_epochs", max_epochs))
        total = np.inf if max_total is None else float(positive("max_total_params", max_total))
        return cls(runs, spans, available, epochs, total)

    def chosen(self, predictor: Posterior, frontier: Frontier, flops: float) -> Frontier:
        """With the best value of each variable that `frontier` does not hold."""
        runs = self.runs
        free = [name for name in runs.further_variables if name not in frontier.variables]
        plain = [name for name in free if name not in runs.mixture]
        values = runs.typical_variables | dict(frontier.variables)
        if plain:
            # Runs show which values go together, so the search starts from the best that was tried.
            tried = np.unique([runs.variables[name] for name in plain], axis=1)
            tried = tried[:, np.unique(np.linspace(0, tried.shape[1] - 1, _MOST_TRIED).astype(int))]
            trials = {n: row.clip(*self._span(n)) for n, row in zip(plain, tried, strict=True)}
            values = self._best(frontier, flops, values, trials)
            for name in 2 * [name for name in plain if name not in runs.labels]:
                values = self._best(frontier, flops, values, {name: self._grid(name)})
        if set(runs.mixture) & set(free):
            values = self._best_mixture(predictor, frontier, flops, values)
        return self.within_limits(frontier, values)

    def within_limits(self, frontier: Frontier, values: Mapping[str, Any]) -> Frontier:
        """With these variables, and the caps on size and data that follow from them."""
        tokens = [frontier.max_tokens]
        if UNIQUE_TOKENS in values:
            tried = most_epochs(self.runs)
            usual = np.clip(tried, MAX_EPOCHS, MOST_USEFUL_EPOCHS) if tried > MAX_EPOCHS else np.inf
            tokens.append((self.max_epochs or usual) * float(values[UNIQUE_TOKENS]))
        if self.available is not None:
            weights = np.array([values[name] for name in self.runs.mixture], float)
            tokens.append(np.min(self._most_tokens[weights > 0] / weights[weights > 0]))
        most = min(frontier.max_params, self.max_total / float(self.sparsity(values)))
        if most < frontier.min_params:
            raise InputError(
                "No such model fits in --max-total-params. Raise it, or lower --params."
            )
        return dataclasses.replace(
            frontier, variables=dict(values), max_tokens=min(tokens), max_params=most
        )

    def sparsity(self, values: Mapping[str, Any]) -> Any:
        """Total over active parameters. It follows a count of experts as in the largest runs."""
        if SPARSITY in values or not (name := self._experts()):
            return values.get(SPARSITY, 1.0)
        counts, ratios = self._ratios(name)
        beyond = np.maximum(values[name] - counts[-1], 0) * np.ptp(ratios) / max(np.ptp(counts), 1)
        return np.interp(values[name], counts, ratios) + beyond

    def shown(self, values: Mapping[str, Any], params: float, tokens: float) -> dict[str, Any]:
        """With the total parameters or the experts that follow from the other."""
        shown = named.as_shown(self.runs, values, params, tokens)
        if column := self.runs.columns.get(named.TOTAL_PARAMS):
            shown[column] = params * float(self.sparsity(values))
            if (name := self._experts()) and name not in values:
                counts, ratios = self._ratios(name)
                if np.all(np.diff(ratios) > 0):
                    shown[name] = round(np.interp(shown[column] / params, ratios, counts))
        return shown

    def gain(
        self, predictor: Posterior, given: Frontier, chosen: Frontier, flops: float, level: float
    ) -> Gain | None:
        """`given` is the frontier before anything was chosen."""
        runs, values, words = self.runs, dict(chosen.variables), []
        for name in (
            n for n in runs.further_variables if n not in (*given.variables, *runs.mixture)
        ):
            is_count = name in (SPARSITY, self._experts())
            values[name] = runs.variables[name].min() if is_count else runs.typical_variables[name]
            label = (
                runs.labels[name][int(values[name])]
                if name in runs.labels
                else f"{values[name]:.3g}"
            )
            words.append(f"{name} = {label}")
        if runs.mixture and runs.mixture[0] not in given.variables:
            is_known = self.available is not None and np.isfinite(self.available).all()
            shares: Any = self.available if is_known else np.ones(len(runs.mixture))
            values |= dict(zip(runs.mixture, shares / shares.sum(), strict=True))
            words.append("weights in proportion to the data" if is_known else "equal weights")
        obvious = self.within_limits(given, values)
        if UNIQUE_TOKENS in values and not runs.is_swarm:
            most = min(obvious.max_tokens, float(values[UNIQUE_TOKENS]))
            obvious, words = dataclasses.replace(obvious, max_tokens=most), [*words, "one epoch"]
        if not words:
            return None
        params, tokens = np.array([self.run(each, flops) for each in (obvious, chosen)]).T
        both = {name: np.array([values[name], chosen.variables[name]], float) for name in values}
        changes = differences(predictor, params, tokens, both, level)
        fresh = values | {UNIQUE_TOKENS: 1e3 * tokens[0]}
        worth = as_multipliers(predictor, params[0], tokens[0], fresh, changes)[0, 0]
        loss = runs.scale.from_loss(predictor.loss(params[0], tokens[0], values))
        gain, high, low = -np.expm1(changes[:, 0])
        ratio = None if runs.is_swarm else float(worth)
        return Gain(listing(words), float(loss), float(gain), float(low), float(high), ratio)

    def run(self, frontier: Frontier, flops: float) -> tuple[float, float]:
        """The params and tokens that are judged. Runs of one size only tell of that."""
        if self.runs.is_swarm:
            return float(self.runs.params[0]), float(self.runs.tokens[0])
        params = float(frontier.params(flops))
        return params, float(frontier.tokens(flops, params))

    @property
    def _most_tokens(self) -> Any:
        return (self.max_epochs or MAX_EPOCHS) * self.available  # type: ignore[operator]

    def _experts(self) -> str | None:
        table = self.runs.table
        has_total = table is not None and named.TOTAL_PARAMS in self.runs.columns
        return named.known_column(table, named.EXPERTS) if table and has_total else None

    def _ratios(self, column: str) -> tuple[Floats, Floats]:
        """Each count of experts, and the total over the active parameters of its largest run."""
        runs = self.runs.select(np.argsort(-self.runs.params, kind="stable"))
        assert runs.table is not None
        counts, first = np.unique(runs.table.numbers(column), return_index=True)
        total = read_positive(runs.table, runs.columns[named.TOTAL_PARAMS], "params")
        return counts, (total / runs.params)[first]

    def _span(self, name: str) -> Floats:
        tried = self.runs.variables[name]
        return self.ranges.get(name, np.array([tried.min(), tried.max()]))

    def _grid(self, name: str) -> Floats:
        tried, (low, high) = np.unique(self.runs.variables[name]), self._span(name)
        is_whole = not np.any(tried % 1)
        if is_whole and len(tried) <= _FEW_VALUES and name not in self.ranges:
            return tried
        grid = (np.geomspace if low > 0 else np.linspace)(low, high, _GRID)
        return np.union1d(grid.round() if is_whole else grid, tried).clip(low, high)

    def _sizes(self, frontier: Frontier, flops: float, values: Mapping[str, Any]) -> Floats:
        best = dataclasses.replace(frontier, variables=values).params(flops)
        return np.clip(best * _SIZES, *frontier.size_limits(flops))

    def _best(
        self, frontier: Frontier, flops: float, values: dict[str, Any], trials: dict[str, Floats]
    ) -> dict[str, Any]:
        """Each of the trials is judged at its own best size."""
        varied = values | {name: own[:, None] for name, own in trials.items()}
        if self.runs.is_swarm:
            losses = frontier.surface(*self.run(frontier, flops), varied)
        else:
            sizes = self._sizes(frontier, flops, values)
            sizes = np.minimum(sizes, self.max_total / self.sparsity(varied))
            losses = frontier.surface(sizes, frontier.tokens(flops, sizes), varied)
            losses = np.where(sizes >= frontier.min_params, losses, np.inf)
        best = losses.min(axis=1).argmin()
        return values | {name: float(own[best]) for name, own in trials.items()}

    def _best_mixture(
        self, predictor: Posterior, frontier: Frontier, flops: float, values: dict[str, Any]
    ) -> dict[str, Any]:
        """A longer run has less of a scarce domain, so each of a few lengths gets its own."""
        names, caps = self.runs.mixture, self._most_tokens if self.available is not None else np.inf
        low, high = np.array(list(map(self._span, names))).T
        if low.sum() > 1 or high.sum() < 1:
            raise InputError("No mixture fits in these --range limits. Widen them.")
        capped = dataclasses.replace(frontier, max_tokens=min(frontier.max_tokens, np.sum(caps)))
        runs: list[Any]
        if self.runs.is_swarm:
            if self.available is not None and not np.isfinite(frontier.max_tokens):
                raise InputError("--domain-tokens needs the large run's tokens. Give --max-tokens.")
            runs = [(*self.run(frontier, flops), capped.max_tokens)]
        else:
            sizes = self._sizes(capped, flops, values)
            sizes = np.unique(sizes[::2] if self.available is not None else sizes[len(sizes) // 2])
            runs = [(size, *[capped.tokens(flops, size)] * 2) for size in sizes]
        found = []
        for params, tokens, length in runs:
            most = high if self.available is None else caps / length
            # What the data allows comes before what was tried.
            upper = (
                np.minimum(high, most) if np.minimum(high, most).sum() >= 1 else np.clip(most, 0, 1)
            )
            bounds = np.minimum(low, upper), upper
            found.append(_mixture(predictor, params, tokens, values, names, bounds))
        return values | dict(zip(names, min(found, key=lambda each: each[0])[1], strict=True))


def _mixture(
    predictor: Posterior,
    params: Any,
    tokens: Any,
    values: dict[str, Any],
    names: Sequence[str],
    bounds: tuple[Floats, Floats],
) -> tuple[float, list[float]]:
    """The lowest ln(loss) plus one deviation of its difference from the usual mixture's, which
    keeps the search near the runs, and the weights that give it."""
    usual, (low, high) = np.array([values[name] for name in names]), bounds

    def cautious(weights: Floats) -> tuple[float, Floats]:
        points = np.vstack([usual, weights, weights + _STEP * np.eye(len(names))])
        varied = values | dict(zip(names, points.T, strict=True))
        risks = 100 * differences(predictor, params, tokens, varied, _ONE_DEVIATION)[2]
        return risks[0], (risks[1:] - risks[0]) / _STEP

    start = low + (high - low) * (1 - low.sum()) / max(np.sum(high - low), 1e-12)
    whole = scipy.optimize.LinearConstraint(np.ones(len(names)), 1, 1)
    limits = {"bounds": scipy.optimize.Bounds(low, high), "constraints": whole}
    found = scipy.optimize.minimize(cautious, start, jac=True, method="SLSQP", tol=1e-3, **limits)
    weights = np.where(found.x > _STEP, found.x, 0).clip(low, high)
    level = np.log(predictor.loss(params, tokens, values))
    return float(level + found.fun / 100), (weights / weights.sum()).tolist()


def _available(runs: Runs, tokens: Mapping[str, Any]) -> Floats:
    """A domain may be named without the start that all weights share. Others have no limit."""
    found = np.full(len(runs.mixture), np.inf)
    for name, count in tokens.items():
        keys = [column_key(column) for column in runs.mixture]
        own = [k for k, key in enumerate(keys) if key == column_key(name)]
        own = own or [k for k, key in enumerate(keys) if key.endswith(column_key(name))]
        if len(own) != 1:
            raise InputError(
                f"--domain-tokens {name}: name one weight. {suggest(name, runs.mixture)}"
            )
        found[own] = positive(f"--domain-tokens {name}", count)
    return found
