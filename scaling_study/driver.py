"""Takes a study through its stages here, or says what a cluster has left to do."""

import collections
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import counted, suggest
from foretrain.training import find_family, folder
from scaling_study import seal
from scaling_study.design import sizing
from scaling_study.design.runs import RUNS, Design
from scaling_study.design.worth import worth_of
from scaling_study.recipes.study import open_study
from scaling_study.recipes.variants import variant_configs
from scaling_study.seal import RECORD, REPORT
from scaling_study.settings import check_settings, has_variants
from scaling_study.stages import Staged, UnfinishedError, is_after_the_seal, sealed_cells, slots
from scaling_study.trainers.command import is_command

ENDS = ("design", "prediction", "result")


def run_study(
    config: ConfigDict,
    workdir: paths.PathLike,
    *,
    until: str = "result",
    workers: int | None = None,
    train: bool = True,
) -> dict[str, Any]:
    """Runs what is left of a study, and returns its result, its prediction or its design.

    `workers` is how many runs train at once on a CPU, by default one per core. Without `train`,
    runs that other jobs have not finished are an error.
    """
    _check_end(until)
    preparations = _preparations(config)
    for prepare in () if (paths.writable_folder(workdir) / RECORD).exists() else preparations:
        prepare(workers)
    study = open_study(config, workdir)
    if until == "design":
        return list_runs(config)
    if is_command(config) and not (study.workdir / RUNS).exists():
        for warning in worth_of(study.designs[0])["warnings"]:
            terminal.warn(warning)

    def train_stages(sealed: bool) -> None:
        stages = [stage for stage in study.stages if is_after_the_seal(stage) == sealed]
        sizes = sum(len({cell.size for cell in design.grid.cells}) for design in study.designs)
        with study.designs[0].trainer.pool(
            workers, max(sizes, len(study.stages["targets"]))
        ) as pool:
            for stage in stages if train else ():
                left = [job for job in study.jobs(stage) if job.outcome(study.workdir) is None]
                if left:
                    terminal.say(
                        f"Training {counted(len(left), 'run')}: {stage.replace('_', ' ')}."
                    )
                    study.train(stage, pool)

    with folder.sole_writer(study.workdir):
        if not study.is_sealed:
            train_stages(sealed=False)
        document = study.seal()
        terminal.say(f"The prediction is sealed in {study.workdir / seal.PREDICTION}.")
        if until == "result":
            train_stages(sealed=True)
            document = study.score()
        study.write_report()
    terminal.say(f"The report is {study.workdir / REPORT}.")
    return document


def list_runs(config: ConfigDict, *, accelerator: str = "", devices: int = 8) -> dict[str, Any]:
    """The runs that the config fixes, each stage's FLOPs, and notes. Nothing is written.

    With an `accelerator`, each run also has the `accumulation` and `remat` that it would need on
    so many `devices`, and their `hours`. A run that cannot fit is refused.
    """
    accelerator *= not is_command(config)
    previews = {name: _previewed(each) for name, each in _recipes(config).items()}
    stages = slots(*(design for design, _ in previews.values()))
    numbers, runs, notes = {stage: iter(own) for stage, own in stages.items()}, [], []
    for name, (design, own_notes) in previews.items():
        runs += [
            {
                "number": next(numbers[run["stage"]]),
                **run,
                "run": f"{name}/{run['run']}".lstrip("/"),
            }
            for run in _known_runs(design, accelerator, devices)
        ]
        notes += [note for note in own_notes if note not in notes]
    runs.sort(key=lambda run: run["number"])
    known = {run["stage"] for run in runs}
    if later := [f"{s} (up to {len(n)})" for s, n in stages.items() if s not in known]:
        notes.append(f"The losses decide these further runs: {', '.join(later)}.")
    if any(isinstance(target, int | float) for target in config.study.targets):
        notes.append("The targets' sizes are guesses, until the fit chooses them.")
    if accelerator:
        notes.append(sizing.assumptions(accelerator, devices))
    totals = {s: sum(r["flops"] for r in runs if r["stage"] == s) for s in stages if s in known}
    listed = {"runs": runs, "flops": totals, "unit": design.trainer.unit, "notes": notes}
    return listed | worth_of(next(iter(previews.values()))[0])


def _known_runs(design: Design, accelerator: str, devices: int) -> list[dict[str, Any]]:
    rule = design.first_rule
    ladder = design.ladder(rule)
    known = {
        "tuning": design.tuning(),
        "ladder": [run for run in ladder if run.branch is None],
        "cooldowns": [run for run in ladder if run.branch],
        "targets": design.targets(rule, design.target_cells()),
    }
    listed = [run for own in known.values() for run in own]
    sized = sizing.size_up(design, listed, accelerator, devices) if accelerator else {}
    return [
        {
            "stage": stage,
            "run": run.name,
            "params": run.params,
            "tokens": run.tokens,
            "flops": run.flops * (1 - run.branch[1] / run.config.steps if run.branch else 1),
            **sized.get(run.name, {}),
        }
        for stage, own in known.items()
        for run in own
    ]


def jobs_left(
    config: ConfigDict, workdir: paths.PathLike, until: str, start: bool
) -> list[tuple[str, list[int]]]:
    """In order, each stage with the numbers of its jobs that have yet to end, and each of `ENDS`
    that is still to be reached, with none. Without `start`, a new study's folder is not made."""
    _check_end(until)
    if until == "design":
        return [("design", [])]
    preparations = _preparations(config)
    started = (paths.as_path(workdir) / RECORD).exists()
    if start and not started and preparations:
        raise InputError(
            "This study makes its own data, which decides its runs. Submit it with --until design "
            "first, and again without once that job has ended."
        )
    if not (start or started):
        designs, notes = zip(*map(_previewed, _recipes(config).values()), strict=True)
        for note in notes[0]:
            terminal.say(note)
        left, sealed = {stage: list(numbers) for stage, numbers in slots(*designs).items()}, False
    else:
        study = open_study(config, workdir)
        left, sealed = {stage: _left(study, stage) for stage in study.stages}, study.is_sealed
    before = [(s, n) for s, n in left.items() if n and not is_after_the_seal(s)]
    after = [(s, n) for s, n in left.items() if n and is_after_the_seal(s)]
    steps = [] if sealed else [*before, ("prediction", [])]
    return [*steps, *after, ("result", [])] if until == "result" else steps


def needs_of(config: ConfigDict, workdir: paths.PathLike) -> dict[int, list[tuple[int, str]]]:
    """For a study of a command, by job: the GPUs and the time of each size that it may have."""
    designs = [Design(each) for each in _recipes(config).values()]
    stages, grid, found = slots(*designs), designs[0].grid, {}
    known = collections.defaultdict[str, list[Any]](list)
    for design in designs:
        known["tuning"] += [run.cell for run in design.tuning()]
        known["ladder"] += [run.cell for run in design.ladder(design.first_rule)]
    if (paths.as_path(workdir) / seal.PREDICTION).exists():
        known["targets"] = sealed_cells(seal.read_prediction(paths.as_path(workdir))) * len(designs)
    most = min(cell.budget for cell in designs[0].target_cells()) / config.study.reach
    small = [
        *grid.cells,
        *grid.candidates(min(most, config.study.budget))[: config.study.per_slice],
    ]
    for stage, numbers in stages.items():
        possible = grid.sizes if is_after_the_seal(stage) else [cell.size for cell in small]
        for place, number in enumerate(numbers):
            sizes = [known[stage][place].size] if known[stage] else possible
            found[number] = [(config.mesh.gpus[k], config.mesh.time[k]) for _, k in sizes]
    return found


def _left(study: Staged, stage: str) -> list[int]:
    try:
        jobs = zip(study.stages[stage], study.jobs(stage), strict=False)
    except UnfinishedError:
        return list(study.stages[stage])
    return [number for number, job in jobs if job.outcome(study.workdir) is None]


def _recipes(config: ConfigDict) -> dict[str, ConfigDict]:
    """The checked config of each variant, or else the config itself, with no name."""
    if not is_command(config):
        check_settings(config)
    return variant_configs(config) if has_variants(config) else {"": config}


def _preparations(config: ConfigDict) -> list[Callable[[int | None], None]]:
    """Variants with the same data prepare it once."""
    recipes = [each for each in _recipes(config).values() if not is_command(each)]
    distinct = {str(each.data): each for each in recipes}.values()
    return [prepare for each in distinct if (prepare := find_family(each).preparation(each))]


def _previewed(config: ConfigDict) -> tuple[Design, list[str]]:
    if is_command(config) or (family := find_family(config)).has_data(config):
        return Design(config), []
    note = f"There is no {config.data.path} here, so the runs are laid out for {family.stand_in}."
    return Design(config, stand_in=True), [note]


def _check_end(until: str) -> None:
    if until not in ENDS:
        raise InputError(f"--until cannot be {until}. {suggest(until, ENDS)}")
