"""A study's folder, and its stages. Each stage's jobs follow from how the earlier ones ended."""

import abc
import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from foretrain.io import InputError, paths
from foretrain.io.errors import counted, suggest
from foretrain.io.tables import write_csv
from foretrain.training import folder
from foretrain.training.checkpoints import refuse_patterns
from foretrain.training.config import recorded
from scaling_study import cost, downstream, forecasts, runner, seal
from scaling_study.design import refinement, tuning
from scaling_study.design.runs import RUNS, Design
from scaling_study.runner import Job, Pool
from scaling_study.seal import DECISIONS, FIGURES, RECORD, REPORT
from scaling_study.settings import has_variants
from scaling_study.trainers.base import Cell, Run
from scaling_study.trainers.command import is_command

_RECORDS = (seal.TABLE, seal.PREDICTION, seal.RESULT, folder.RECORD)
OWN_FILES = (*_RECORDS, REPORT, RUNS, DECISIONS, FIGURES)


def is_after_the_seal(stage: str) -> bool:
    return stage.startswith("target")


class UnfinishedError(InputError):
    """An earlier stage has jobs that have not ended."""


def slots(*designs: Design) -> dict[str, range]:
    """The stages in order, and the numbers of their jobs, before any loss is known.

    A stage that is decided later may leave its last numbers unused. With several designs, a stage
    has the jobs of each in turn.
    """
    counts, numbers, first = list(map(_counts, designs)), {}, 0
    if any(own.keys() != counts[0].keys() for own in counts):
        raise InputError("The variants' families have other downstream stages. Give them the same.")
    for stage in counts[0]:
        if count := sum(own[stage] for own in counts):
            numbers[stage], first = range(first, first + count), first + count
    return numbers


def _counts(design: Design) -> dict[str, int]:
    study, ladder = design.settings, design.ladder(design.first_rule)
    cooldowns, tasks = sum(run.branch is not None for run in ladder), len(design.downstream.tasks)
    in_a_round = 0 if study.branches else refinement.most_runs(design.grid, study)
    return {
        "tuning": len(design.tuning()),
        "ladder": len(ladder) - cooldowns,
        "cooldowns": cooldowns,
        **{f"round_{number + 1}": in_a_round for number in range(study.rounds)},
        design.downstream.stage: tasks * design.downstream.models,
        "forecaster": int(design.trainer.watches and study.forecaster_steps > 0),
        "targets": len(study.targets),
        f"target_{design.downstream.stage}": tasks * len(study.targets),
    }


class Staged(abc.ABC):
    """What a study and a study of recipes share: numbered jobs, in stages either side of a seal."""

    workdir: epath.Path
    designs: list[Design]
    stages: dict[str, range]

    @property
    def is_sealed(self) -> bool:
        return (self.workdir / seal.PREDICTION).exists()

    @abc.abstractmethod
    def jobs(self, stage: str) -> Sequence[Job]:
        """The jobs of one of `stages`. Those that it depends on must have ended."""

    def train(self, stage: str, pool: Pool = None) -> None:
        label = stage.replace("_", " ").capitalize()
        runner.train_jobs(self.workdir, self.jobs(stage), pool, label)

    def train_run(self, name: str) -> None:
        """One job alone, by its name or its number from 0, in all the processes of this one."""
        for stage, numbers in self.stages.items():
            if name.isdecimal() and int(name) not in numbers:
                continue
            try:
                jobs = self.jobs(stage)
            except UnfinishedError as error:
                raise InputError(f"No run {name} is ready to train. {error}") from None
            pairs = zip(numbers, jobs, strict=False)
            chosen = [job for number, job in pairs if name in (job.name, str(number))]
            if chosen or name.isdecimal():
                return runner.train_jobs(self.workdir, chosen, None, name)
        raise InputError(f"The study has no run called {name}. `--print` lists the runs.")

    def _require_stage(self, stage: str) -> None:
        if stage not in self.stages:
            raise InputError(f"The study has no stage {stage}. {suggest(stage, self.stages)}")

    def _require_seal(self) -> None:
        if not self.is_sealed:
            raise UnfinishedError(
                f"{self.workdir} has no sealed prediction, so no target may train yet. "
                "Run the study --until prediction first."
            )

    def _refuse_late_seal(self, targets: str) -> None:
        if paths.matching(self.workdir, targets):
            raise InputError(
                f"{self.workdir / seal.PREDICTION} is gone, but the targets have started, so a "
                "new one would be no prediction. Restore it, or choose a new --workdir."
            )


class Study(Staged):
    """Each stage can be called alone, any number of times: it does only what is left to do."""

    def __init__(
        self, config: ConfigDict, workdir: paths.PathLike, design: Design | None = None
    ) -> None:
        if has_variants(config):
            raise InputError("This config has study.variants. Open it with open_study.")
        self.config, self.design = config, design or Design(config)
        self.designs, self.stages = [self.design], slots(self.design)
        trainer = self.design.trainer
        own = {
            "format_version": seal.FORMAT_VERSION,
            "config": recorded(config),
            **trainer.record(),
        }
        refuse_patterns(workdir)
        if is_command(config) and paths.is_remote(workdir):
            raise InputError("A study of a command needs a --workdir on a disk, and not a bucket.")
        self.workdir = paths.writable_folder(workdir)
        # Looked for first, since another process may be starting this same study.
        found = [name for name in OWN_FILES if (self.workdir / name).exists()]
        if (self.workdir / RECORD).exists():
            record = paths.read_versioned(self.workdir / RECORD, seal.FORMAT_VERSION)
            seal.refuse_variants(record, self.workdir)
            if not trainer.may_change(record, self.workdir):
                return
        else:
            folder.refuse_foreign_files(self.workdir, *found)
        paths.write_json(self.workdir / RECORD, own)

    def jobs(self, stage: str) -> Sequence[Job]:
        self._require_stage(stage)
        if stage == self.design.downstream.stage:
            return self._evaluations()
        if stage == f"target_{self.design.downstream.stage}":
            return self._evaluations_of_targets()
        if stage == "forecaster":
            self._outcomes(self._ladder())
            return [forecasts.ladder_forecaster(self.design.config)]
        return self._runs(stage)

    def seal(self, targets: Sequence[Cell] | None = None) -> dict[str, Any]:
        """The prediction. It is written once, before any target trains, and never again.

        `targets` take the place of those that the law would choose.
        """
        if not self.is_sealed:
            self._refuse_late_seal(f"{RUNS}/target_*")
            seal.write_prediction(self.workdir, self._predict(targets))
        return seal.read_intact(self.workdir)

    def score(self) -> dict[str, Any]:
        targets, evaluated = self._runs("targets"), self._evaluations_of_targets()
        outcomes = self._outcomes([*targets, *evaluated])
        spent = self._spent(list(filter(is_after_the_seal, self.stages)))
        return seal.write_result(self.workdir, self.design, targets, evaluated, outcomes, spent)

    def write_report(self) -> None:
        from scaling_study.report import write_report  # Matplotlib is slow to import.

        write_report(self.workdir, self.design)

    def _runs(self, stage: str) -> list[Run]:
        if stage == "tuning":
            return self.design.tuning()
        if stage == "targets":
            self._require_seal()
            return self.design.targets(self._rule(), sealed_cells(seal.read_intact(self.workdir)))
        rule = self._rule()
        if stage.startswith("round"):
            added = self._decided(stage, lambda: self._refine(stage))["runs"]
            return [
                self.design.repeat(refinement.cell_of(run), run["repeat"], rule) for run in added
            ]
        ladder = self.design.ladder(rule)
        trunks = [run for run in ladder if run.branch is None]
        if stage == "ladder":
            return trunks
        outcomes = self._outcomes(trunks)
        sound = {run.folder for run in trunks if "diverged" not in outcomes[run.name]}
        return [run for run in ladder if run.branch and run.branch[0] in sound]

    def _ladder(self, before: str = "") -> list[Run]:
        """The runs that the law is fitted to, or those of them that come `before` a stage."""
        stages = [s for s in self.stages if s.startswith(("ladder", "cooldowns", "round"))]
        return [
            run for s in stages[: stages.index(before) if before else None] for run in self._runs(s)
        ]

    def _evaluations(self) -> list[downstream.DownstreamJob]:
        ladder = self._ladder()
        chosen = downstream.representatives(
            ladder, self._losses(ladder), self.design.downstream.models
        )
        return downstream.jobs(self.design, self._rule(), chosen)

    def _evaluations_of_targets(self) -> list[downstream.DownstreamJob]:
        targets = self._runs("targets")
        losses = self._losses(targets)
        sound = [run for run in targets if math.isfinite(losses[run.name])]
        return downstream.jobs(self.design, self._rule(), sound)

    def _rule(self) -> tuning.Rule:
        tuned = self._tuning()
        return (
            tuning.Rule.read(tuned["rule"], self.design.trainer.unit)
            if tuned
            else self.design.first_rule
        )

    def _tuning(self) -> dict[str, Any] | None:
        def tune() -> dict[str, Any]:
            runs, unit = self.design.tuning(), self.design.trainer.unit
            outcomes = self._outcomes(runs)
            trials = [
                {
                    "cell": self.design.grid.name(run.cell),
                    "width": run.cell.size[0],
                    unit: run.tokens,
                    "rate": run.config.optimiser.learning_rate,
                    "loss": outcomes[run.name].get(self.config.study.loss),
                }
                for run in runs
            ]
            return tuning.tune(self.design.first_rule, trials, unit)

        return self._decided("tuning", tune) if "tuning" in self.stages else None

    def _refine(self, stage: str) -> dict[str, Any]:
        study, ladder = self.design.settings, self._ladder(before=stage)
        table = seal.ladder_table(self.design, ladder, [], self._outcomes(ladder))
        fit, cells = seal.fit_table(table, self.design, 0), {run.name: run.cell for run in ladder}
        misfits = {cells[n]: miss for n, miss in zip(fit.runs.names, fit.residuals, strict=True)}
        spent = sum(run.flops for run in (*self.design.tuning(), *ladder))
        spare = study.budget - spent if study.budget else math.inf
        losses = self._by_cell(ladder)
        if study.narrow and study.budget:
            predictor: Any = getattr(fit.predictor, "posterior", fit.predictor)
            # The last round has most, for the largest run, once the others have placed it.
            share = 1 if stage == f"round_{study.rounds}" else 0.2
            targets, repeats = self.design.target_cells(fit), collections.Counter(cells.values())
            runs = refinement.narrowing_runs(
                self.design.grid, study, predictor, targets, share * spare
            )
            for run in runs:
                run["repeat"] = repeats[refinement.cell_of(run)]
                repeats[refinement.cell_of(run)] += 1
            return {"runs": runs}
        return {"runs": refinement.further_runs(self.design.grid, study, losses, misfits, spare)}

    def _predict(self, cells: Sequence[Cell] | None) -> dict[str, Any]:
        study, ladder, evaluated = self.config.study, self._ladder(), self._evaluations()
        spent = self._spent([stage for stage in self.stages if not is_after_the_seal(stage)])
        table = seal.ladder_table(
            self.design, ladder, evaluated, self._outcomes([*ladder, *evaluated])
        )
        write_csv(self.workdir / seal.TABLE, table)
        fit, tuned = seal.fit_table(table, self.design, study.resamples), self._tuning()
        targets = self.design.targets(self._rule(), cells or self.design.target_cells(fit))
        prediction = seal.predict(fit, table, targets, self.design)
        prediction["warnings"] += tuned["warnings"] if tuned else []
        edges = refinement.open_edges(self.design.grid, self._by_cell(ladder))
        return prediction | {
            "open_slices": [cell.budget for cell, _ in edges],
            "tuning": tuned,
            "cost": spent,
            "expected_cost": cost.expected(self.workdir, ladder, targets),
        }

    def _decided(self, name: str, decide: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Recorded once, so that every job agrees on it, on any machine and in any release."""
        path = self.workdir / DECISIONS / f"{name}.json"
        if not path.exists():
            paths.write_json(path, {"format_version": seal.FORMAT_VERSION} | decide())
        return paths.read_versioned(path, seal.FORMAT_VERSION)

    def _spent(self, stages: Sequence[str]) -> dict[str, dict[str, float]]:
        jobs = {stage: self.jobs(stage) for stage in stages}
        self._outcomes([job for own in jobs.values() for job in own])
        return {stage: cost.spent(self.workdir, own) for stage, own in jobs.items() if own}

    def _by_cell(self, runs: Sequence[Run]) -> refinement.Losses:
        losses, cells = self._losses(runs), collections.defaultdict(list)
        for run in runs:
            cells[run.cell].append(losses[run.name])
        return cells

    def _losses(self, runs: Sequence[Run]) -> dict[str, float]:
        outcomes = self._outcomes(runs).items()
        return {name: outcome.get(self.config.study.loss, math.nan) for name, outcome in outcomes}

    def _outcomes(self, jobs: Sequence[Job]) -> dict[str, Any]:
        outcomes = {job.name: job.outcome(self.workdir) for job in jobs}
        if unfinished := [name for name, outcome in outcomes.items() if outcome is None]:
            raise UnfinishedError(
                f"{self.workdir} has not finished {counted(len(unfinished), 'run')}, such as "
                f"{unfinished[0]}. Repeat one with --run NAME, or run the study again."
            )
        return outcomes


def sealed_cells(prediction: dict[str, Any]) -> list[Cell]:
    return list(map(refinement.cell_of, prediction["targets"]))
