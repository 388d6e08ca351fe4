"""Result files of lm-evaluation-harness, before and since its version 0.4."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from foretrain.io.errors import InputError, listing, suggest
from neuneu_jax.logs import names
from neuneu_jax.logs.records import Records

# A task's score is the first of these that it reports.
_METRICS = (
    *("acc_norm", "acc", "exact_match", "em", "f1", "pass@1", "pass_at_1", "mc2"),
    "prompt_level_strict_acc",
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


def is_harness_result(document: Any) -> bool:
    results = document.get("results") if isinstance(document, dict) else None
    return isinstance(results, dict) and all(isinstance(r, dict) for r in results.values())


def parse_evaluation(document: Mapping[str, Any], path: str, run: str) -> Evaluation:
    """`path` is the file's, from the folder given. `run` stands in where no model is named."""
    config = _mapping(document.get("config"))
    arguments = config.get("model_args")
    if isinstance(arguments, str):
        arguments = dict(part.strip().partition("=")[::2] for part in arguments.split(","))
    arguments = _mapping(arguments)
    given = (arguments.get(key) for key in ("peft", "pretrained", "load", "model", "path"))
    model = str(next(filter(None, (*given, document.get("model_name"))), ""))
    revision = str(arguments.get("revision") or "")

    step = _number(arguments.get("iteration"))
    for text in (revision, model, path):
        if step is None and (found := _STEP.findall(text)):
            step = float(found[-1][0]) * (1000 if found[-1][1] else 1)
    if step is None:
        raise InputError(
            f"{path} does not say which step it evaluated. "
            "Put the step in the name of the file or its folder, as in step1000."
        )
    variant = "" if revision == "main" else _STEP.sub("", revision).strip("-_")
    parts = [part for part in _STEP.sub("", model).split("/") if part.strip(".")] or [run]
    parts[-1] += f"@{variant}" if variant else ""

    shots = _mapping(document.get("n-shot"))
    metrics = {
        (task, str(shots.get(task, config.get("num_fewshot")))): {
            key.removesuffix(",none"): number
            for key, value in results.items()
            if (number := _number(value)) is not None
        }
        for task, results in document["results"].items()
    }
    return Evaluation(tuple(parts), step, _number(arguments.get("train_iters")), metrics)


def add_evaluations(records: Records, evaluations: list[Evaluation], metric: str | None) -> None:
    """Takes one metric per task, the same one at every step."""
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

    runs = _run_names({evaluation.model for evaluation in evaluations})
    rows = [
        (runs[one.model], f"{task}:{count}shot" if len(shots[task]) > 1 else task, one.step, value)
        for one in evaluations
        for (task, count), values in one.metrics.items()
        if (value := values.get(chosen[task])) is not None
    ]
    if rows:
        records.add(*map(list, zip(*rows, strict=True)), is_score=True)
        used = collections.Counter(filter(None, chosen.values())).most_common()
        records.notes.append(f"Metrics: {listing(f'{k} for {n} task(s)' for k, n in used)}.")
    records.planned_end |= {runs[e.model]: e.planned_end for e in evaluations if e.planned_end}


def _choose(keys: Iterable[str], metric: str | None) -> str:
    wanted = [metric, metric.removesuffix(",none")] if metric else _METRICS
    return next((k for name in wanted for k in keys if name in (k, k.partition(",")[0])), "")


def _run_names(models: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """The shortest ending of each path that tells it from the others.

    A hub id and a local path that ends in that id are the same model.
    """
    shortest = {
        model: min((other for other in models if model[-len(other) :] == other), key=len)
        for model in models
    }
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
    return float(value) if type(value) in (int, float) else None
