"""Result files of lm-evaluation-harness, before and since its version 0.4, and of lighteval."""

import collections
import dataclasses
import math
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

from foretrain.io import kinds
from foretrain.io.errors import InputError, counted, listing, suggest
from foretrain.logs import names
from foretrain.logs.records import Basis, Records, as_logged, number_in

# A task's score is the first of these that it reports.
_METRICS = (
    *("acc_norm", "acc", "exact_match", "em", "f1", "pass@1", "pass_at_1", "mc2"),
    *("prompt_level_strict_acc", "extractive_match"),
)
_STEP = re.compile(
    r"(?i)[-_. ]*(?<![a-z])(?:global[-_]?)?(?:steps?|checkpoint|ckpt|iter(?:ation)?)[-_= ]?"
    r"(\d+)(k(?![a-z]))?(?:-tokens\d+[a-z]?)?"
)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    model: tuple[str, ...]  # The model's path or id, without its step.
    step: float
    planned_end: float | None
    metrics: dict[tuple[str, str], dict[str, float]]  # By task and number of shots.
    file: str
    folder: str  # From the one that was given, without the step.
    is_trial: bool  # On only the first few examples.
    subtasks: dict[str, list[str]]  # By group.


def is_harness_result(document: Any) -> bool:
    results = document.get("results") if isinstance(document, dict) else None
    return isinstance(results, dict) and all(isinstance(r, dict) for r in results.values())


def parse_evaluation(document: Mapping[str, Any], path: str, name: str, root: str) -> Evaluation:
    """`name` is the file's path from the folder that was given, which is called `root`."""
    config, general = _mapping(document.get("config")), _mapping(document.get("config_general"))
    arguments = config.get("model_args")
    if isinstance(arguments, str):
        arguments = dict(part.strip().partition("=")[::2] for part in arguments.split(","))
    arguments = _mapping(arguments)
    given = (arguments.get(key) for key in ("peft", "pretrained", "load", "model", "path"))
    settings = _mapping(general.get("model_config"))
    named = (document.get("model_name"), general.get("model_name"), settings.get("model_name"))
    model = str(next(filter(None, (*given, *named)), ""))
    revision = str(arguments.get("revision") or settings.get("revision") or "")

    step = _number(arguments.get("iteration", arguments.get("ckpt_step")))
    for text in (revision, model, name, path):
        if step is None and (found := _STEP.findall(text)):
            step = float(found[-1][0]) * (1000 if found[-1][1] else 1)
    if step is None and (found := re.findall(r"/(\d+)/?$", model)):  # As nanotron names them.
        step, model = float(found[0]), posixpath.dirname(model.rstrip("/"))
        name = name.replace(f"{found[0]}/", "")
    if step is None:
        raise InputError(
            f"{path} does not say which step it evaluated. "
            "Put the step in the name of the file or its folder, as in step1000."
        )
    variant = "" if revision == "main" else _STEP.sub("", revision).strip("-_")
    folder = "/".join(_parts(posixpath.dirname(name)))
    # Where no model is named, the file's own place must do, as in heron_step1000.json.
    stem = _parts(posixpath.splitext(name)[0]) if _STEP.search(posixpath.basename(name)) else []
    is_telling = bool(stem) and not re.search(r"(?i)result|eval|\d{4}", stem[-1])
    parts = _parts(model) or (stem if is_telling else _parts(folder)) or [root]
    parts[-1] += f"@{variant}" if variant else ""

    shots = _mapping(document.get("n-shot"))
    metrics = {
        (task, str(shots.get(task, config.get("num_fewshot")))): {
            key.removesuffix(",none"): number
            for key, value in results.items()
            if (number := number_in(value)) is not None
        }
        for task, results in document["results"].items()
    }
    is_trial = bool(config.get("limit") or general.get("max_samples"))
    end, groups = _number(arguments.get("train_iters")), _subtasks(document)
    return Evaluation(tuple(parts), step, end, metrics, name, folder or root, is_trial, groups)


def _parts(path: str) -> list[str]:
    stripped = (_STEP.sub("", part).lstrip("-_") for part in re.split(r"[/\\]", path))
    return [part for part in stripped if part.strip(".")]


def _subtasks(document: Mapping[str, Any]) -> dict[str, list[str]]:
    tasks = list(document["results"])
    listed = _mapping(document.get("group_subtasks")).items()
    groups = {group: list(map(str, own)) for group, own in listed if isinstance(own, list)}
    for group in _mapping(document.get("groups")).keys() - groups.keys():
        groups[group] = [task for task in tasks if task.startswith(f"{group}_")]
    for group in (task for task in tasks if ":_average" in task):  # lighteval's.
        start, _, end = group.partition("_average")
        groups[group] = [t for t in tasks if t != group and t.startswith(start) and t.endswith(end)]
    return groups


def add_evaluations(records: Records, evaluations: list[Evaluation]) -> None:
    """Takes one metric per task, the same one at every step."""
    metric = records.options.metric
    shots: dict[str, set[str]] = collections.defaultdict(set)
    reported: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for evaluation in evaluations:
        for (task, count), values in evaluation.metrics.items():
            shots[task].add(count)
            reported[task] |= dict.fromkeys(values)
    chosen = {task: _choose(keys, metric) for task, keys in reported.items()}
    if metric and not any(chosen.values()):
        known = {key for keys in reported.values() for key in keys}
        raise InputError(f"{records.source} has no metric {metric!r}. {suggest(metric, known)}")
    for task, keys in reported.items():
        for key in keys.keys() - {chosen[task]}:
            name = f"{task}/{key}"
            records.left_out[name] = names.why_not_a_score(name) or "another metric (see --metric)"

    if "all" in reported and len(reported) > 1:
        records.withheld["all"] = "an average of the other tasks"

    runs = _run_names({evaluation.model for evaluation in evaluations})
    found, series = [], collections.defaultdict(list)
    for one in evaluations:
        groups = _scored_groups(one.subtasks, {t for t, _ in one.metrics if chosen[t]})
        for (task, count), values in one.metrics.items():
            if (value := values.get(chosen[task])) is None:
                continue
            name = f"{task}:{count}shot" if len(shots[task]) > 1 else task
            is_accuracy = kinds.kind_of(chosen[task]) is kinds.ACCURACY
            name += "" if is_accuracy else f"/{chosen[task]}"
            if task in groups:
                records.withheld[name] = f"counted in the group {groups[task]} (--task takes one)"
            basis = Basis.METRIC if is_accuracy else Basis.TAG
            found.append((one, name, float(as_logged(value)), basis))
            series[runs[one.model], name].append(one)
    trials = {key: _superseded_trials(own, records) for key, own in series.items()}
    rows = collections.defaultdict(list)
    for one, name, value, basis in found:
        if one.file not in trials[runs[one.model], name]:
            rows[one.folder].append((runs[one.model], name, one.step, value, basis))
    for folder, own in rows.items():
        *columns, bases = map(list, zip(*own, strict=True))
        records.add(*columns, origin=folder, basis=bases)
    if used := collections.Counter(filter(None, chosen.values())).most_common():
        each = (f"{metric} for {counted(tasks, 'task')}" for metric, tasks in used)
        records.notes.append(f"Metrics: {listing(each)}.")
    records.planned_end |= {runs[e.model]: e.planned_end for e in evaluations if e.planned_end}


def _scored_groups(subtasks: Mapping[str, list[str]], scored: set[str]) -> dict[str, str]:
    """For each task in a group that has a score of its own, that group."""
    groups: dict[str, str] = {}
    for group in scored.intersection(subtasks):
        pending = list(subtasks[group])
        while pending:
            if (task := pending.pop()) != group and task not in groups:
                groups[task] = group
                pending += subtasks.get(task, [])
    return groups


def _superseded_trials(series: list[Evaluation], records: Records) -> set[str]:
    """A trial gives way to the full evaluation, and counts only where trials are the rule."""
    full = {one.step for one in series if not one.is_trial}
    are_usual = len({one.step for one in series}) > 2 * len(full)
    if are_usual:
        records.notes.append("Most evaluations are on a part of the examples (--limit).")
    files = {one.file for one in series if one.is_trial and (one.step in full or not are_usual)}
    records.left_out |= dict.fromkeys(files, names.TRIAL)
    return files


def _choose(keys: Iterable[str], metric: str | None) -> str:
    wanted = [metric, metric.removesuffix(",none")] if metric else _METRICS
    usual = (k for name in wanted for k in keys if name in (k, k.partition(",")[0]))
    accuracies = (k for k in keys if names.is_an_accuracy(k))
    losses = (k for k in keys if names.why_not_a_score(k) in (names.LOSS, names.ERROR))
    return next(usual, "") or ("" if metric else next(accuracies, "") or next(losses, ""))


def _run_names(models: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """The shortest ending of each path that tells it from the others.

    A hub id and the one local path that ends in that id are the same model.
    """
    shortest = {model: model for model in models}
    for hub_id in (model for model in models if len(model) == 2):
        copies = [model for model in models if len(model) > 2 and model[-2:] == hub_id]
        if len(copies) == 1:
            shortest[copies[0]] = hub_id
    distinct = set(shortest.values())

    def ending(model: tuple[str, ...]) -> str:
        for length in range(1, len(model)):
            if sum(other[-length:] == model[-length:] for other in distinct) == 1:
                return "/".join(model[-length:])
        return "/".join(model)

    return {model: ending(short) for model, short in shortest.items()}


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float | None:
    number = number_in(value)
    return number if number is not None and math.isfinite(number) else None
