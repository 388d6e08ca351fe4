"""Trains a study's runs in foretrain's own loop."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError
from foretrain.training import folder, identity
from foretrain.training.config import check_config, refuse_changes
from foretrain.training.family import Size, completed, find_family
from foretrain.training.hosts.workers import available_cores, worker_pool
from foretrain.training.resources import memory
from foretrain.training.resources.costs import flops_per_example
from foretrain.training.task import Task, network
from scaling_study import forecasts, watching
from scaling_study.runner import Pool
from scaling_study.settings import check_settings
from scaling_study.trainers.base import TARGET, TUNING, Run, Trainer

# At width 4, runs scatter by several percent between seeds.
_WIDTHS = sorted([2**k for k in range(3, 12)] + [3 * 2**k for k in range(1, 10)])


@dataclasses.dataclass(frozen=True)
class FamilyRun(Run):
    def train(self, workdir: epath.Path) -> None:
        config, build = self.config, find_family(self.config).build_task
        if limit := memory.device_memory(config):
            config = memory.fitted(config, limit, lambda c: memory.compiled(build(c), c), self.name)
        watchers = [forecasts.forecast_at_a_fifth(workdir, self)] if self.watched else []
        watchers += [watching.Watcher(workdir, self, self.sealed_loss)] if self.sealed_loss else []

        def on_step(row: Mapping[str, Any]) -> None:
            for watcher in watchers:
                watcher(row)

        training.train(
            build(config),
            config,
            workdir / self.folder,
            on_step=on_step,
            branch=(workdir / self.branch[0], self.branch[1]) if self.branch else None,
        )


class FamilyTrainer(Trainer):
    """Checks the config and opens the data, so that bad input is found before any training.

    With `stand_in`, made-up data takes its place, and the runs' lengths are approximate.
    `task` is the smallest size's.
    """

    run_type = FamilyRun

    def __init__(self, config: ConfigDict, stand_in: bool = False) -> None:
        check_settings(config)
        self.config, self.family, study = completed(config), find_family(config), config.study
        self.unit, self.first_key = self.family.unit, self.family.size_keys[0]
        self.downstream = self.family.downstream(self.config)
        self.chance_loss = self.family.chance_loss(self.config)
        self.build = self.family.stand_in_task if stand_in else self.family.build_task
        self._measured = functools.cache(self._measure)
        usual = {self.family.size_of_width(width, study.head_length) for width in _WIDTHS}
        self.sizes = sorted(list(map(tuple, study.sizes)) or usual, key=self.flops_per_datum)
        self.task = self.build(self._sized(self.sizes[0]))
        validated = study.loss == "val_loss" or study.evaluations
        if validated and not stand_in and self.task.validation is None:
            remedy = "Set config.data.hold_out" if "hold_out" in config.data else "Give it some"
            raise InputError(
                f"The task on {config.data.path} has no validation {self.unit}. {remedy}, "
                "or set config.study.loss to train_loss and config.study.evaluations to 0."
            )
        self.watches = bool(study.evaluations) and forecasts.logs_accuracy(self.task)
        self.about = self.family.about(self.config, self.task.description)

    def params(self, size: Size) -> int:
        return self._measured(size)[0]

    def flops_per_datum(self, size: Size) -> float:
        return self._measured(size)[1]

    def label(self, size: Size) -> str:
        return "-".join(f"{key[0]}{n}" for key, n in zip(self.family.size_keys, size, strict=True))

    def columns(self, size: Size) -> dict[str, Any]:
        return dict(zip(self.family.size_keys[:2], size, strict=False))

    def configure(
        self, size: Size, role: str, settings: Mapping[str, Any], typical: float
    ) -> ConfigDict:
        config, study = self._sized(size), self.config.study
        config.update({key: settings[key] for key in ("steps", "batch_size", "seed")})
        optimiser = config.optimiser
        optimiser.learning_rate = settings["rate"]
        ramps = optimiser.warmup + optimiser.cooldown * (1 - optimiser.warmup)
        summed_rate = optimiser.learning_rate * (1 - ramps / 2) * typical / config.batch_size
        optimiser.weight_decay = float(f"{study.total_decay / summed_rate:.4g}")
        if role == TUNING:
            config.evaluation.every = 0
        elif study.evaluations:
            config.evaluation.every = math.ceil(config.steps / study.evaluations)
        config.checkpoint.at_end = role == TARGET or (role != TUNING and study.save_ladder)
        config.logging.progress = False
        check_config(config)
        return config

    @contextlib.contextmanager
    def pool(self, workers: int | None, most: int) -> Iterator[Pool]:
        """Small runs cannot fill several cores each, so on a CPU they train side by side."""
        if (workers or len(available_cores())) == 1 or jax.default_backend() != "cpu":
            yield None
        else:
            with worker_pool(workers, most, saving=True) as pool:
                yield pool

    def record(self) -> dict[str, Any]:
        files = {**self.task.data_files, **self.downstream.data_files()}
        return {"data_files": files, identity.KEY: identity.name_of(self.task.model)}

    def may_change(self, record: Mapping[str, Any], workdir: epath.Path) -> bool:
        identity.require_same(record, self.task.model, workdir)
        refuse_changes(record["config"], self.config, workdir)
        folder.refuse_changed_data(record["data_files"], self.record()["data_files"], workdir)
        return False

    def _sized(self, size: Size) -> ConfigDict:
        sized = ConfigDict({k: v for k, v in self.config.to_dict().items() if k != "study"})
        sized.model.update(dict(zip(self.family.size_keys, size, strict=True)))
        return sized

    def _measure(self, size: Size) -> tuple[int, float]:
        task: Task = self.build(self._sized(size))
        if not (flops := flops_per_example(task, self.config.batch_size)):
            raise InputError("The model has no matrix product. State its task's flops_per_example.")
        return network(task.model, task.architecture).size, flops
