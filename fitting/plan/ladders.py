"""What a ladder of small runs is worth before it is trained, and which runs should join it."""

import dataclasses

import numpy as np

from fitting.predict.model import coupled_law
from fitting.predict.posterior import Posterior
from fitting.predict.priors import VAGUE, choose_kind, shipped_prior
from fitting.stats.arrays import Floats
from fitting.stats.threads import one_thread
from fitting.tables.runs import Runs

_EFFORT = (
    0.25  # The share of the spare compute that any run is charged. Else the tiniest would win.
)
_BY_DECADE = 0.005  # In ln(loss): the deviation that nothing but a larger run removes.
_USUAL_LOSS, _USUAL_NOISE = 3.0, 0.004
# Real tables misfit, and miss their own back-tests. From benchmarks/ladder_design.py.
_REAL_OVER_IDEAL = {"language": 1.0, "general": 1.9}


@one_thread()
def most_informative(
    predictor: Posterior, candidates: Runs, target: Runs, spare: float, count: int
) -> list[int]:
    """Up to `count` of the candidates, for `spare` FLOPs, that narrow the targets' intervals most.

    The predictor is taken as normal, so the gain from a run is known before its loss is. The
    losses of `candidates` and `target` are not read.
    """
    both = {
        name: np.r_[candidates.variables[name], target.variables[name]] for name in target.variables
    }
    sizes = np.r_[candidates.params, target.params], np.r_[candidates.tokens, target.tokens]
    covariance, noise = predictor.covariance(*sizes, both)
    n, costs, charge = len(candidates), candidates.flops, _EFFORT * spare
    largest, chosen = predictor.runs.flops.max(), list[int]()
    by_decade = np.hypot(predictor.backtest_widening, _BY_DECADE)

    def beyond(flops: Floats) -> Floats:
        decades = np.log10(np.maximum(target.flops / np.reshape(flops, (-1, 1)), 1))
        return np.sum((by_decade * decades) ** 2, axis=1)

    while len(chosen) < count and (affordable := costs <= spare).any():
        surprise = (noise + covariance.diagonal())[:n]
        gain = np.sum(covariance[:n, n:] ** 2, axis=1) / surprise
        gain += beyond(largest) - beyond(np.maximum(costs, largest))
        best = int(np.where(affordable, gain / (costs + charge), -1).argmax())
        covariance = covariance - np.outer(covariance[best], covariance[best]) / surprise[best]
        chosen, spare, largest = [*chosen, best], spare - costs[best], max(largest, costs[best])
    return chosen


def imagined(ladder: Runs, kind: str | None = None) -> Posterior:
    """The predictor that these runs would give if they followed the prior's law, with noise."""
    prior = shipped_prior()
    ladder = dataclasses.replace(ladder, loss=np.full(len(ladder), _USUAL_LOSS), variables={})
    kind = choose_kind(ladder, kind)
    law = {**VAGUE, **(prior.language if kind == "language" else prior.general)}
    sizes, top = np.log([ladder.params, ladder.tokens]), ladder.flops > ladder.flops.max() / 3
    centred = dict(
        zip(("log_params", "log_tokens"), (sizes.T - sizes[:, top].mean(1)).T, strict=True)
    )
    log_losses = coupled_law(np.array([law[name][0] for name in list(VAGUE)[:6]]), centred)[0]
    scatter = _USUAL_NOISE * (1 + 10 * log_losses.clip(0)) * (1 if kind == "language" else 3)
    noisy = log_losses + scatter * np.random.default_rng(0).normal(size=len(ladder))
    runs = dataclasses.replace(ladder, loss=_USUAL_LOSS * np.exp(noisy))
    return Posterior.unchecked(runs, prior, kind).checked_by(None)


def expected_half_width(predictor: Posterior, target: Runs) -> float:
    """Of the widest target's 80% interval, as a share of the loss. `predictor` is `imagined`."""
    low, high = predictor.interval(target.params, target.tokens, None, target.flops, 0.8)
    return float(_REAL_OVER_IDEAL[predictor.kind] * np.log(high / low).max() / 2)
