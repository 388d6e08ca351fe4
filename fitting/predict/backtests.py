"""What a user would have predicted from each smaller part of the table, and what happened."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fitting.predict.prediction import Prediction
from fitting.stats.arrays import Floats
from fitting.tables.runs import Runs

if TYPE_CHECKING:
    from fitting.fits import Fit


@dataclasses.dataclass(frozen=True, eq=False)
class Backtest:
    """A fit of the runs up to 1 / `reach` of the largest compute, which never saw `held_out`."""

    reach: float
    fit: "Fit"
    held_out: Runs
    prediction: Prediction

    @property
    def errors(self) -> Floats:
        """Predicted over observed, less 1."""
        return self.prediction.loss / self.held_out.loss - 1

    @property
    def covered(self) -> NDArray[np.bool_]:
        observed = self.held_out.loss
        return (self.prediction.low <= observed) & (observed <= self.prediction.high)

    @property
    def half_width(self) -> float:
        """The median half-width of the intervals, as a share of the loss."""
        prediction = self.prediction
        return float(np.median((prediction.high - prediction.low) / (2 * prediction.loss)))

    def to_dict(self) -> dict[str, Any]:
        rows = zip(
            self.held_out.names,
            self.prediction.to_dict()["predictions"],
            self.held_out.loss.tolist(),
            self.covered.tolist(),
            strict=True,
        )
        return {
            "reach": self.reach,
            "runs": len(self.fit.runs),
            "max_flops": float(self.fit.runs.flops.max()),
            "law": dict(self.fit.law),
            "predictor": self.prediction.predictor,
            "backtested": self.prediction.backtested,
            "coverage": float(self.covered.mean()),
            "median_error": float(np.median(np.abs(self.errors))),
            "half_width": self.half_width,
            "predictions": [
                {"run": name, **row, "observed": observed, "covered": covered}
                for name, row, observed, covered in rows
            ],
        }
