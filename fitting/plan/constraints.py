"""What a plan's constraints cost, against the free optimum."""

import dataclasses

from fitting.laws.frontier import Frontier, crossing


@dataclasses.dataclass(frozen=True)
class Constraints:
    """A plan against the runs that would be best with no constraint, and nothing to serve.

    Attributes:
      free_params, free_tokens, free_loss: The best run for the plan's training compute.
      extra_loss: The plan's loss minus that.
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
    def of(cls, frontier: Frontier, params: float, tokens: float) -> "Constraints":
        free, flops = frontier.free, frontier.factor * params * tokens
        loss = float(frontier.surface(params, tokens, frontier.unique_tokens))
        best = float(free.params(flops))
        best_loss = min(float(free.loss(flops, best)), loss)
        enough = (
            crossing(lambda c: free.loss(c, free.params(c)) <= loss, free.factor, flops) or flops
        )
        matching = float(free.params(enough))
        return cls(
            free_params=best,
            free_tokens=float(free.tokens(flops, best)),
            free_loss=best_loss,
            extra_loss=loss - best_loss,
            matching_params=matching,
            matching_tokens=float(free.tokens(enough, matching)),
            matching_flops=enough,
            compute_ratio=flops / enough,
            total_ratio=(flops + frontier.serving(params)) / (enough + frontier.serving(matching)),
        )
