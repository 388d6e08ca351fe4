"""From loss to physics: how a study fine-tunes its models on top and quark/gluon tagging."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.training.config import require_range
from foretrain.training.downstream import Downstream, PageTable, Result
from foretrain.training.family import completed
from particlevit_jax import finetuning
from particlevit_jax.evaluation import published
from particlevit_jax.task import splits_from

_TASKS = {"top": "top tagging", "qg": "quark/gluon tagging"}
_FIGURES = {"loss": "Fine-tuning loss", "auc": "AUC", "r50": "R50", "r30": "R30"}
_HEADER = ("Published, on the same test jets", "Accuracy", "AUC", "R50", "R30")


def default_settings() -> dict[str, Any]:
    """`config.study.tagging`."""
    return {
        # A task's jets, and `labels` as in config.data.labels, the background first.
        **{task: {"path": "", "labels": ()} for task in _TASKS},
        "models": 14,  # Of the ladder, fine-tuned on each task that has a path.
        "jets": 16_384,  # Seen in fine-tuning, counting repeats.
        "batch_size": 64,
        "rate": 0.2,  # Of the rule's rate for a run of that width and length.
        "evaluations": 1,  # The one of lowest validation loss is the tagger.
    }


class Tagging(Downstream):
    stage, key, figure_name = "taggers", "tagging", "physics"
    result_file, figures = finetuning.RESULTS, _FIGURES
    explanation = (
        "A tagger tells one kind of jet from another. The best small models were fine-tuned into "
        "taggers on other jets. R50 is the number of background jets for each one that is let "
        "through, when half the signal is kept; R30 keeps 30%. AUC is 1 for a perfect tagger."
    )

    def __init__(self, config: ConfigDict) -> None:
        require_range(config, 1, 1000, "study.tagging.evaluations")
        require_range(config, 1, 1e18, "study.tagging.jets", "study.tagging.batch_size")
        require_range(config, 4, 1000, "study.tagging.models")
        require_range(config, 1e-6, 1e9, "study.tagging.rate")
        require_range(config, 0, 1e30, "study.simulate.jets", "study.simulate.tagging_jets")
        self._base, self._settings = config, config.study.tagging
        if config.study.simulate.tagging_jets and not self._settings.top.path:
            raise InputError("The tagging jets need a folder. Set config.study.tagging.top.path.")
        self.tasks = {task: title for task, title in _TASKS.items() if self._settings[task].path}
        self.models = self._settings.models

    def evaluate(
        self, task: str, checkpoint: epath.Path, config: ConfigDict, workdir: epath.Path
    ) -> Result:
        return finetuning.finetune(checkpoint, config.data.path, workdir, config=config)

    def config_for(self, task: str, run: ConfigDict, rate: Callable[[float], float]) -> ConfigDict:
        config, settings = self._task_config(task), self._settings
        config.model.update(run.model, classes=2)
        config.seed, config.batch_size = run.seed, settings.batch_size
        config.steps = math.ceil(settings.jets / settings.batch_size)
        config.evaluation.every = math.ceil(config.steps / settings.evaluations)
        config.optimiser.name = run.optimiser.name
        config.optimiser.learning_rate = float(f"{settings.rate * rate(settings.jets):.4g}")
        return config

    def data_files(self) -> dict[str, str]:
        return {
            f"{task}: {name}": entry.signature
            for task in self.tasks
            for name, entry in splits_from(self._task_config(task)).files.items()
        }

    def figures_of(self, result: Result) -> dict[str, float]:
        """A mere lower limit is left out."""
        seed = result.get("seeds", [{}])[0]
        return {k: v for k, v in super().figures_of(seed).items() if not seed.get(f"{k}_is_limit")}

    def counting_error(self, result: Result, figure: str) -> float | None:
        return result["seeds"][0].get(f"{figure}_error")

    def summary(self, results: Sequence[tuple[str, Result]]) -> dict[str, Any]:
        return {"benchmarks": {task: r["benchmark"] for task, r in results if r.get("benchmark")}}

    def comparisons(self, summary: Result) -> tuple[Mapping[str, PageTable], str]:
        tables = {
            t: (_HEADER, published.RESULTS[name]) for t, name in summary["benchmarks"].items()
        }
        return tables, "± is the error from counting the background jets that survive. " + (
            "The published figures are transcribed from other papers' tables."
            if tables
            else "These jets are not a public benchmark, so published results do not compare."
        )

    def _task_config(self, task: str) -> ConfigDict:
        base, config = self._base, finetuning.default_config()
        config.family = base.family
        config = completed(config)
        for section in ("model", "mesh", "logging"):
            config[section].update(base[section])
        for key in ("max_particles", "validation_jets", "skip_bad_jets", "window"):
            config.data[key] = base.data[key]
        config.data.update(self._settings[task])
        config.model.classes, config.logging.progress = 2, False
        config.checkpoint.update(every_seconds=base.checkpoint.every_seconds, at_end=False)
        return config
