"""A plan's constraints, and what they cost against the free optimum."""

import dataclasses
from typing import Any

from fitting.laws.frontier import Frontier, crossing
from fitting.tables.runs import positive
from fitting.tables.scales import Scale
from foretrain.io import InputError
from foretrain.io.numbers import as_number


def constrained(free: Frontier, limits: dict[str, Any]) -> Frontier:
    """`limits` are the frontier's fields, or None. `params` fixes the size."""
    limits = limits | {"serve_tokens": as_number(limits["serve_tokens"], "serve_tokens") or None}
    given: dict[str, Any] = {
        name: float(positive(name, value)) for name, value in limits.items() if value is not None
    }
    for name in ("max_tokens", "params", "max_params"):
        if given.get(name, 1) < 1:
            raise InputError(f"{name} is {given[name]:g}. Give a count, such as 2e9.")
    if "params" in given:
        if given.keys() & {"max_params", "tokens_per_param"}:
            raise InputError(
                "--params fixes the size, and the goal then fixes the data. Leave out "
                "--max-params and --tokens-per-param."
            )
        given["min_params"] = given["max_params"] = given.pop("params")
    return dataclasses.replace(free, **given)


@dataclasses.dataclass(frozen=True)
class Constraints:
    """A plan against the runs that would be best with no constraint, and nothing to serve.

    Attributes:
      free_params, free_tokens, free_loss: The best run for the plan's training compute.
      extra_loss: How much worse the plan's loss is.
      matching_params, matching_tokens, matching_flops: The cheapest run with the plan's loss.
      compute_ratio: The plan's training compute over that run's.
      total_ratio: The same for training and serving together. Under 1, the plan saves.
    """

    free_params: float
    free_tokens: float
    free_loss: float
    extra_loss: float
    matching_params: float
    matching_tokens: float
    matching_flops: float
    compute_ratio: float
    total_ratio: float

    @classmethod
    def of(cls, frontier: Frontier, params: float, tokens: float, scale: Scale) -> "Constraints":
        free, flops = frontier.free, frontier.factor * params * tokens
        loss = float(frontier.surface(params, tokens, frontier.variables))
        best = float(free.params(flops))
        best_loss = min(float(free.loss(flops, best)), loss)
        enough = (
            crossing(lambda c: free.loss(c, free.params(c)) <= loss, free.factor, flops) or flops
        )
        matching = float(free.params(enough))
        return cls(
            free_params=best,
            free_tokens=float(free.tokens(flops, best)),
            free_loss=scale.from_loss(best_loss),
            extra_loss=abs(scale.from_loss(loss) - scale.from_loss(best_loss)),
            matching_params=matching,
            matching_tokens=float(free.tokens(enough, matching)),
            matching_flops=enough,
            compute_ratio=flops / enough,
            total_ratio=(flops + frontier.serving(params)) / (enough + frontier.serving(matching)),
        )
