"""The large run that a decision is for."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fitting.laws.frontier import Frontier
from fitting.stats.arrays import Floats
from fitting.tables.runs import positive
from foretrain.io import InputError


@dataclasses.dataclass(frozen=True)
class Target:
    """Either `params` and `tokens`, or `flops`. The others are None. Text such as "7B" is read."""

    params: Any
    tokens: Any
    flops: Any

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if given.keys() not in ({"params", "tokens"}, {"flops"}):
            raise InputError("Give either --params and --tokens, or a budget as --flops.")
        for name, value in given.items():
            if (number := positive(name, value)).ndim:
                raise InputError(f"{name} must be one number. Ask about one run at a time.")
            vars(self)[name] = float(number)

    def run(self, surface: Callable[..., Floats], factor: float) -> tuple[float, float]:
        """Its params and tokens. A budget goes to the size of lowest loss."""
        if self.params is not None and self.tokens is not None:
            return self.params, self.tokens
        require_budget(self.flops, factor)
        params = float(Frontier(surface, factor).params(self.flops))
        return params, self.flops / factor / params


def require_budget(flops: float, factor: float) -> None:
    if flops < 100 * factor:
        raise InputError(f"A budget of {flops:g} FLOPs trains nothing. Write it like 1e21.")
