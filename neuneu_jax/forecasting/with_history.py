"""A forecaster of scores that also reads the finished runs of the family."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from foretrain.io.errors import InputError, listing
from foretrain.logs import Log
from foretrain.logs.histories import SERIES
from foretrain.logs.settings import Settings
from loss_curves import earlier
from neuneu_jax.forecasting.forecaster import Forecaster, Questions, tidy_quantiles
from neuneu_jax.networks.comparisons import Comparison, Finished, compare, sizes_of

_WIDENING = 1.1  # On a lineage that it has not seen, the network's own band holds only 75%.


class SiblingForecaster(Forecaster):
    def answer(self, questions: Questions) -> np.ndarray:
        raise InputError(
            f"{self.name} corrects a forecast by finished runs. Give it as --history-model, "
            "with --history."
        )

    def correct(self, alone: np.ndarray, found: Comparison) -> tuple[np.ndarray, np.ndarray]:
        """The quantiles (questions, 5), and the weight of each sibling."""
        inputs = found._asdict() | {"alone": tidy_quantiles(alone).astype(np.float32)}

        def rows_of(rows: np.ndarray) -> tuple[Any]:
            return ({name: values[rows] for name, values in inputs.items()},)

        answers = self._in_chunks("__call__", len(alone), 512, rows_of)
        median = answers[:, 2:3]
        return median + _WIDENING * (answers[:, :5] - median), answers[:, 5:]


@dataclasses.dataclass(frozen=True)
class History:
    finished: Finished
    network: SiblingForecaster
    warnings: list[str]

    @classmethod
    def of(cls, history: Log, log: Log, network: Forecaster) -> "History":
        if not isinstance(network, SiblingForecaster):
            raise InputError(f"{network.name} reads no siblings. Give one of the siblings variant.")
        history.require_scores()
        scores = history.scores[~history.scores["run"].isin(history.diverged)]
        both = set(scores["run"]) & set(log.scores["run"])
        same = [run for run in sorted(both) if _is_same(scores, log.scores, run)]
        scores = scores[~scores["run"].isin(same) & scores["task"].isin(log.scores["task"])]
        if scores.empty:
            raise InputError(
                f"The history {history.source} has no other sound run of "
                f"{listing(log.scores['task'].unique())}. Name its tasks as the log does, or leave "
                "out --history."
            )
        warnings = [earlier.LEFT_OUT.format(listing(same))] * bool(same)
        if lacking := sorted(set(log.scores["task"]) - set(scores["task"])):
            warnings.append(f"Forecast without the history, which lacks them: {listing(lacking)}.")
        return cls(Finished.of(scores, history.settings), network, warnings)

    def correct(
        self, questions: Questions, alone: np.ndarray
    ) -> tuple[np.ndarray, dict[str, dict[str, float]]]:
        """Better quantiles than those `alone`, and by run, the weight of each finished one."""
        finished, log = self.finished, questions.log
        answers, leans_on = alone.copy(), {}
        runs, tasks = (questions.names.get_level_values(name) for name in SERIES)
        stated = runs.map(log.planned_end if log else {}).to_numpy(float)
        ends, numbers = np.fmax(questions.end, stated), finished.tasks.get_indexer(tasks)
        by_run = pd.Series(questions.series).groupby(runs[questions.series]).indices
        for run, rows in by_run.items():
            mine = np.flatnonzero(runs == run)
            asked = np.searchsorted(mine, questions.series[rows]), questions.step[rows]
            size = sizes_of(run, ends[mine].max(), log.settings if log else Settings())
            own, everyone = questions.histories.take(mine), np.arange(len(finished.runs))
            found = compare(own, numbers[mine], ends[mine], asked, size, finished, everyone)
            corrected, weights = self.network.correct(alone[rows], found)
            helped, real = found.sibling[:, 0] >= 0, found.sibling >= 0
            answers[rows[helped]] = corrected[helped]
            totals = np.bincount(found.sibling[real], weights[real], len(finished.runs))
            leans_on[run] = dict(zip(finished.runs, totals / max(helped.sum(), 1), strict=True))
        return answers, leans_on


def _is_same(history: pd.DataFrame, scores: pd.DataFrame, run: str) -> bool:
    both = history[history["run"] == run].merge(scores[scores["run"] == run], on=["task", "step"])
    return len(both) > 0 and np.allclose(both["accuracy_x"], both["accuracy_y"], rtol=0, atol=1e-9)
