"""A run's learning rate at every step."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

# The share of the fall that is still to come, at a fraction of the decay.
DECAYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda u: 1 - u,
    "cosine": lambda u: (1 + np.cos(np.pi * u)) / 2,
    "sqrt": lambda u: 1 - np.sqrt(u),
    "halving": lambda u: 2 * 0.5**u - 1,  # What Megatron's WSD calls exponential.
}
EXPONENTIAL, INVERSE_SQRT, POLYNOMIAL = "exponential", "inverse_sqrt", "polynomial"
SHAPES = (*DECAYS, EXPONENTIAL, INVERSE_SQRT, POLYNOMIAL)


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Straight lines between rates, from step 0 to the run's end. After that the rate stays."""

    step: np.ndarray
    rate: np.ndarray
    has_unit: bool = True  # False if only the shape is known.

    @classmethod
    def shaped(
        cls,
        end: float,
        warmup: float,
        decay_start: float,
        decay: str,
        final: float,
        power: float = 1.0,
        timescale: float | None = None,
    ) -> "Schedule":
        """With a peak of 1. An inverse square root stops at `final`, and others end there."""
        u, start = np.linspace(0, 1, 101), max(decay_start, warmup)
        if decay == INVERSE_SQRT:
            scale = max(timescale or start, 1e-9 * end)
            u = np.expm1(u * np.log1p((end - start) / scale)) * scale / max(end - start, 1e-300)
            falling = np.maximum((1 + u * (end - start) / scale) ** -0.5, final)
        elif decay == EXPONENTIAL:
            falling = final**u
        else:
            left = (1 - u) ** power if decay == POLYNOMIAL else DECAYS[decay](u)
            falling = final + (1 - final) * left
        step = np.concatenate([[0, warmup], start + u * (end - start)])
        rate = np.concatenate([[0, 1], falling])
        return cls(step, rate, has_unit=False)

    @classmethod
    def through(cls, points: np.ndarray, end: float) -> "Schedule":
        """Through these steps and rates, after a warm-up if they do not start at step 0."""
        step, rate = points
        if step[0] == 0:
            return cls(step, rate)
        is_rising = len(rate) > 1 and rate[1] > rate[0]
        warmup = step[0] if is_rising else min(step[0], 0.1 * end)
        return cls(np.r_[0, warmup, step], np.r_[0, rate[0], rate])

    @property
    def end(self) -> float:
        return float(self.step[-1])

    @property
    def peak(self) -> float:
        return float(self.rate.max())

    @property
    def warmup(self) -> float:
        return float(self.step[np.argmax(self.rate >= 0.98 * self.peak)])

    def at(self, steps: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(steps, float), self.step, self.rate)

    def with_peak(self, peak: float) -> "Schedule":
        return Schedule(self.step, self.rate * peak / self.peak)

    def then(self, later: "Schedule", step: float) -> "Schedule":
        """This one up to `step`, and `later` from there on."""
        before, after = self.step < step, later.step > step
        return Schedule(
            np.r_[self.step[before], step, np.nextafter(step, np.inf), later.step[after]],
            np.r_[self.rate[before], self.at(step), later.at(step), later.rate[after]],
            self.has_unit,
        )
