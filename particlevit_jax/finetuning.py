"""Puts a new head on a backbone, trains it on the shared loop, and judges it on unseen jets."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError, paths
from foretrain.training import folder
from foretrain.training.config import adopt_architecture, require_range
from foretrain.training.family import completed
from foretrain.training.hosts.feed import largest_on_any_host
from particlevit_jax import task
from particlevit_jax.evaluation import judging, published
from particlevit_jax.inference import load
from particlevit_jax.jets.feed.splits import Splits
from particlevit_jax.jets.formats import CORPUS_LABELS

FORMAT_VERSION = 1
RESULTS, REPORT = "metrics.json", "report.html"
FIGURES = ("loss", "accuracy", "auc", "r50", "r30")
_MOST_CLASSES = 2**16
_EVALUATIONS = 16


def default_config() -> ConfigDict:
    """Ours: the paper does not give its fine-tuning settings."""
    config = task.default_config()
    config.steps = 0  # From `finetune.epochs`.
    config.model.classes = 0  # From the labels.
    config.data.update(hold_out=0.1, flips=True, validation_jets=100_000)
    config.optimiser.update(learning_rate=3e-4, head_multiplier=10.0, weight_decay=0.05)
    config.evaluation.keep_best = True
    config.mesh.steps_per_dispatch = 8
    config.finetune = {
        "epochs": 8.0,
        "scratch_learning_rate": 1e-3,  # Of every layer, for the control without pre-training.
        "test_jets": 2_000_000,  # At most.
    }
    return config


def finetune(
    checkpoint: paths.PathLike,
    data: paths.PathLike,
    workdir: paths.PathLike,
    *,
    config: ConfigDict | None = None,
    seeds: int = 1,
    from_scratch: bool = False,
    background: int | str | None = None,
    working_points: Sequence[float] = (),
    against: Sequence[str] = (),
    mass: str = "mass",
) -> dict[str, Any]:
    """Trains a tagger in `workdir`, or resumes it, and returns its figures on the test jets.

    Further `seeds` go in `workdir`/seeds, and the figures are then means. `from_scratch` keeps
    the backbone's architecture and not its weights.

    The rest change only the figures, so a finished run can be asked again. Each other class is
    tagged against `background`, a label or a name: by default QCD, or else the lowest label.
    Rejections are also given at the signal efficiencies `working_points`, and across the variables
    `against`. These and `mass` are kept columns, or "pt" or "mass" from the particles.
    """
    if seeds < 1:
        raise InputError(f"--seeds is {seeds}. Give 1 or more.")
    home = paths.writable_folder(workdir)
    if not (home / folder.RECORD).exists():
        folder.refuse_foreign_files(home, RESULTS, REPORT)
    config = _resolved(completed(config or default_config()), checkpoint, data, from_scratch)
    splits = task.splits_from(config)
    if len(present := splits.labels_present) < 2:
        raise InputError(f"The jets of {data} all have label {present[0]}. Give two classes.")
    options = judging.Options.resolve(splits, background, working_points, against, mass)

    runs = {config.seed + k: home / f"seeds/{config.seed + k}" if k else home for k in range(seeds)}
    for seed, run in runs.items():
        config.seed = seed
        whole = task.build_task(config)
        backbone = {n: v for n, v in whole.initial_params.items() if not n.startswith("head.")}
        training.train(dataclasses.replace(whole, initial_params=backbone), config, run)
    results = _evaluate(runs, splits, config, options)
    largest_on_any_host([0])  # JAX lets a process that has left wait only so long for the rest.
    return results


def _resolved(
    config: ConfigDict, checkpoint: paths.PathLike, data: paths.PathLike, from_scratch: bool
) -> ConfigDict:
    """The config with everything filled in that follows from the backbone and the jets."""
    if "finetune" not in config:
        raise InputError("This config is not for fine-tuning. Copy jets_finetune and edit that.")
    require_range(config, 1e-6, 1e6, "finetune.epochs")
    require_range(config, 1, math.inf, "finetune.test_jets", "batch_size")
    stored = training.find_family(config).read(checkpoint).config["model"]
    config = adopt_architecture(config, {k: v for k, v in stored.items() if k != "classes"})
    config.data.path = str(data)
    config.init_from = "" if from_scratch else str(checkpoint)
    if from_scratch:
        config.optimiser.learning_rate = config.finetune.scratch_learning_rate
        config.optimiser.head_multiplier = 1.0
    wanted, config.model.classes = config.model.classes, config.model.classes or _MOST_CLASSES
    splits = task.splits_from(config)
    if len(splits.sets) < 3:
        raise InputError(f"{data} lacks validation or test jets. Set config.data.hold_out.")
    in_corpus = all(entry.labelling == CORPUS_LABELS for entry in splits.files.values())
    named = 0 if in_corpus and not config.data.labels else len(splits.class_names)
    config.model.classes = wanted or max(max(splits.labels_present) + 1, named)
    steps = math.ceil(config.finetune.epochs * len(splits.sets["train"]) / config.batch_size)
    config.steps = config.steps or steps
    config.evaluation.every = config.evaluation.every or max(config.steps // _EVALUATIONS, 1)
    return config


def _evaluate(
    runs: dict[int, epath.Path], splits: Splits, config: ConfigDict, options: judging.Options
) -> dict[str, Any]:
    """Only now, after every choice has been made, are the test jets looked at."""
    from particlevit_jax.evaluation.report import write_report

    per_seed, curves = [], []
    dependence: dict[str, Any] = {}  # Of the first seed's tagger.
    for seed, run in runs.items():
        test = judging.ScoredJets.of(load(run, config), splits, config, options)
        figures, rocs = judging.figures(test, options)
        dependence = dependence or judging.dependence(test, options, splits.survey.kept)
        summary = paths.read_json(run / folder.SUMMARY)
        chosen = {key: summary[key] for key in ("selected_step", "val_loss")}
        per_seed.append({"seed": seed, **chosen, **figures})
        curves.append(rocs)

    if jax.process_index():
        return {}
    keys = [key for key in FIGURES if key in per_seed[0]]
    values = {key: [one[key] for one in per_seed] for key in keys}
    is_weighted = splits.survey.weights is not None
    is_comparable = options.background == 0 and not is_weighted
    results = {
        "format_version": FORMAT_VERSION,
        **{key: float(np.mean(values[key])) for key in keys},
        "spread": {k: float(np.std(values[k], ddof=1)) for k in keys} if len(runs) > 1 else {},
        "backbone": config.init_from or None,
        "data": config.data.path,
        "jets": {name: len(jets) for name, jets in splits.sets.items()}
        | {"test": len(test.labels)},
        "class_names": test.names,
        "background": test.names[options.background],
        "features": list(splits.survey.features),
        "weighted": is_weighted,
        "reweighted": list(config.data.reweight),
        "notes": task.notes_on(config, splits),
        "benchmark": published.benchmark_of(splits, test.labels) if is_comparable else None,
        "seeds": per_seed,
        **dependence,
    }
    workdir = next(iter(runs.values()))
    write_report(workdir, results, curves)
    paths.write_json(workdir / RESULTS, results)
    return results
