"""A trained network, with what it takes to put questions to it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from foretrain.io.weights import Weights
from foretrain.logs import Log
from foretrain.logs.histories import Histories
from neuneu_jax.networks.features import describe
from neuneu_jax.networks.shipped import Member

if TYPE_CHECKING:
    from foretrain.training.task import Network


@dataclasses.dataclass(frozen=True)
class Questions:
    """Where will each `series` be at its `step`? Every step is after the series' last."""

    histories: Histories
    names: pd.Index  # The (run, task) of each history.
    series: np.ndarray  # (questions,)
    step: np.ndarray  # (questions,)
    log: Log | None = None  # Where the losses are looked for, if `losses` is None.
    losses: Any = None
    # How many checkpoints on each step is. Given this, a history is never resampled.
    ahead: np.ndarray | None = None

    @property
    def ratio(self) -> np.ndarray:
        return self.step / self.histories.step[self.histories.last][self.series]

    @property
    def end(self) -> np.ndarray:
        """Each series' farthest target, which stands for the end of its run."""
        end = self.histories.step[self.histories.last]
        np.maximum.at(end, self.series, self.step)
        return end


def tidy_quantiles(answers: np.ndarray) -> np.ndarray:
    """In order and from 0 to 1, and without the noise that float32 leaves in the decimals."""
    return np.clip(np.sort(answers, axis=1), 0, 1).astype(float).round(7)


class Forecaster(abc.ABC):
    """What `neuneu_jax.load` returns. Pass it as `model` to `forecast`, `rank` or `evaluate`."""

    # The farthest target that it was tested on, as a multiple of the last observed step.
    tested_ratio = 5.0

    def __init__(self, name: str, weights: Weights, network: "Network | None") -> None:
        self.name, self.config = name, weights.config
        self._network, self._weights = network, weights

    @abc.abstractmethod
    def answer(self, questions: Questions) -> np.ndarray:
        """The quantiles (questions, 5) as the network gives them."""

    def model(
        self,
        probabilities: ArrayLike | None,
        accuracies: ArrayLike,
        gaps: ArrayLike,
        mask: ArrayLike | None = None,
    ) -> Any:
        """The bare network: quantiles (batch, 5), unsorted and unclipped.

        Args:
          probabilities: (batch, values) for the loss encoder. A network without one ignores it.
          accuracies: (batch, observations), oldest first, padded on the right.
          gaps: Checkpoints from each observation to the next, and lastly to the target.
          mask: 1 where an observation is real.
        """
        accuracies = np.asarray(accuracies, float)
        real = np.ones(accuracies.shape, bool) if mask is None else np.asarray(mask, bool)
        gaps, rows = np.asarray(gaps) * real, np.arange(len(real))
        following = 1.0 + np.cumsum(gaps, axis=1)  # The first observation is checkpoint 1.
        histories = Histories(real.nonzero()[0], (following - gaps)[real], accuracies[real], rows)
        return self.answer(Questions(histories, pd.Index(rows), rows, following[:, -1]))

    @functools.cached_property
    def _params(self) -> Any:
        import jax

        return jax.device_put(self._weights.params)

    def _run(self, method: str, *inputs: Any) -> Any:
        return _compiled(self._network, method)(self._params, *inputs)

    def _in_chunks(
        self, method: str, count: int, size: int, inputs: Callable[[np.ndarray], tuple[Any, ...]]
    ) -> np.ndarray:
        """Runs `method` on the inputs of each row, in chunks of one shape that compile once."""
        chunks = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
        return np.concatenate([np.asarray(self._run(method, *inputs(c))) for c in chunks])[:count]


@functools.cache
def _compiled(network: "Network", method: str) -> Callable[..., Any]:
    import jax

    from foretrain.io.compilation import enable_compilation_cache

    def run(params: Mapping[str, jax.Array], *inputs: Any) -> jax.Array:
        # GPUs and TPUs would otherwise round the products' inputs.
        with jax.default_matmul_precision("float32"):
            return getattr(network.bind(params), method)(*inputs)

    enable_compilation_cache()
    return jax.jit(run)


class RelativeForecaster(Forecaster):
    tested_ratio = 10.0

    def answer(self, questions: Questions) -> np.ndarray:
        features = describe(questions.histories)._asdict()
        ratio = np.minimum(questions.ratio, 1e9).astype(np.float32)

        def inputs(rows: np.ndarray) -> tuple[dict[str, np.ndarray]]:
            chosen = {name: values[questions.series[rows]] for name, values in features.items()}
            return (chosen | {"ratio": ratio[rows, None]},)

        return self._in_chunks("__call__", len(ratio), 512, inputs)[:, 0]


class ShippedForecaster(RelativeForecaster):
    """The same answers, without JAX."""

    def answer(self, questions: Questions) -> np.ndarray:
        size, features = self.config["model"], describe(questions.histories)
        members = [Member(self._weights.params, k, size["heads"]) for k in range(size["members"])]
        series, ratio = questions.series, questions.ratio
        answers = np.empty((len(series), 5), np.float32)
        for start in range(0, len(series), 512):
            rows = slice(start, start + 512)
            answers[rows] = np.mean(
                [one(features, series[rows], ratio[rows]) for one in members], 0
            )
        return answers


class LCPFNForecaster(Forecaster):
    def answer(self, questions: Questions) -> np.ndarray:
        from neuneu_jax.networks import lcpfn

        histories, scale = questions.histories, lcpfn.LENGTH / questions.end
        index, real = lcpfn.newest_first(histories.count)
        index += histories.first[:, None]
        observed = {"x": histories.step[index] * scale[:, None], "y": histories.value[index]}

        # Queries cannot see each other, so a series' targets share rows.
        order = np.argsort(questions.series, kind="stable")
        series = questions.series[order]
        slot = (np.arange(len(series)) - np.searchsorted(series, series)) % lcpfn.OBSERVATIONS
        row, owner = np.cumsum(slot == 0) - 1, series[slot == 0]
        query = np.ones((len(owner), lcpfn.OBSERVATIONS), np.float32)
        query[row, slot] = questions.step[order] * scale[series]

        def inputs(rows: np.ndarray) -> tuple[dict[str, np.ndarray]]:
            chosen = {name: v[owner[rows]].astype(np.float32) for name, v in observed.items()}
            return (chosen | {"real": real[owner[rows]], "query": query[rows]},)

        answers = self._in_chunks("quantiles", len(owner), 64, inputs)[row, slot]
        return answers[np.argsort(order)]
