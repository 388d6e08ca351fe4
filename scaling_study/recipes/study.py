"""A study of recipes: one study for each variant, under one seal of their differences."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from foretrain.io import InputError, paths
from foretrain.training import folder
from foretrain.training.checkpoints import refuse_patterns
from scaling_study import seal
from scaling_study.design.runs import RUNS, Design
from scaling_study.recipes import differences
from scaling_study.recipes.variants import share_validation, variant_configs
from scaling_study.runner import Job
from scaling_study.seal import VARIANTS
from scaling_study.settings import has_variants
from scaling_study.stages import OWN_FILES, Staged, Study, is_after_the_seal, sealed_cells, slots


@dataclasses.dataclass(frozen=True)
class VariantJob(Job):
    """A variant's `job`, as the whole study sees it."""

    variant: str
    number: int
    job: Job

    @property
    def result(self) -> str:
        return self.job.result

    @property
    def shape(self) -> tuple[tuple[int, ...], int]:
        size, params = self.job.shape
        return (*size, self.number), params

    @property
    def name(self) -> str:
        return f"{self.variant}/{self.job.name}"

    def request(self, workdir: epath.Path) -> dict[str, Any] | None:
        row = self.job.request(workdir / VARIANTS / self.variant)
        return row and {"variant": self.variant, **row}

    def train(self, workdir: epath.Path) -> None:
        self.job.train(workdir / VARIANTS / self.variant)


class RecipeStudy(Staged):
    """Like `Study`, for a config with `study.variants`. `studies` has each variant's own."""

    def __init__(self, config: ConfigDict, workdir: paths.PathLike) -> None:
        configs = variant_configs(config)
        self.designs = [Design(each) for each in configs.values()]
        refuse_patterns(workdir)
        self.config, self.workdir = config, paths.writable_folder(workdir)
        found = [name for name in (*OWN_FILES, VARIANTS) if (self.workdir / name).exists()]
        if (path := self.workdir / seal.RECORD).exists():
            stored = paths.read_versioned(path, seal.FORMAT_VERSION).get(VARIANTS, [])
            if stored != list(configs):
                raise InputError(
                    f"{self.workdir} was started with the variants {stored}, and these are "
                    f"{list(configs)}. Restore them to resume, or choose a new --workdir."
                )
        else:
            folder.refuse_foreign_files(self.workdir, *found)
            paths.write_json(path, {"format_version": seal.FORMAT_VERSION, VARIANTS: list(configs)})
        self.studies = {
            name: Study(each, self.workdir / VARIANTS / name, design)
            for (name, each), design in zip(configs.items(), self.designs, strict=True)
        }
        self.stages = slots(*self.designs)

    def jobs(self, stage: str) -> Sequence[Job]:
        self._require_stage(stage)
        if is_after_the_seal(stage):
            self._require_seal()
            differences.read_intact(self.workdir)
        return [
            VariantJob(f"{VARIANTS}/{name}/{job.folder}", job.config, name, number, job)
            for number, (name, study) in enumerate(self.studies.items())
            if stage in study.stages
            for job in study.jobs(stage)
        ]

    def seal(self) -> dict[str, Any]:
        """The predicted differences. The baseline's law chooses the targets' sizes for all."""
        if not self.is_sealed:
            self._refuse_late_seal(f"{VARIANTS}/*/{RUNS}/target_*")
            first, *others = self.studies.values()
            cells = sealed_cells(first.seal())
            for study in others:
                study.seal(cells)
            is_fair = share_validation({name: each.config for name, each in self.studies.items()})
            differences.write_prediction(
                self.workdir, list(self.studies), self.config.study, is_fair
            )
        return differences.read_intact(self.workdir)

    def score(self) -> dict[str, Any]:
        self._require_seal()
        results = {name: study.score() for name, study in self.studies.items()}
        return differences.write_result(self.workdir, results)

    def write_report(self) -> None:
        from scaling_study.recipes.report import write_report  # Matplotlib is slow to import.

        for study in self.studies.values():
            study.write_report()
        write_report(self.workdir, self.config, self.designs[0].trainer.unit)


def open_study(config: ConfigDict, workdir: paths.PathLike) -> Study | RecipeStudy:
    """Whichever the config describes."""
    return (RecipeStudy if has_variants(config) else Study)(config, workdir)
