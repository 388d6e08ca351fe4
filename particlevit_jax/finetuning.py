"""Puts a new head on a backbone, trains it on the shared loop, and judges it on unseen jets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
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
from particlevit_jax.evaluation.results import REPORT, RESULTS, write_results
from particlevit_jax.inference import FOLDS, FOLDS_VERSION, is_folded, load
from particlevit_jax.jets.feed.splits import Splits
from particlevit_jax.jets.formats import CORPUS_LABELS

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
    folds: int = 0,
    compare: Sequence[str] = (),
) -> dict[str, Any]:
    """Trains a tagger in `workdir`, or resumes it, and returns its figures on the test jets.

    Further `seeds` go in `workdir`/seeds, and the figures are then means. `from_scratch` keeps
    the backbone's architecture and not its weights. With `folds`, there is a tagger for each, by
    event number, and every jet is a test jet of one of them.

    The rest change only the figures, so a finished run can be asked again. Each other class is
    tagged against `background`, a label or a name: by default QCD, or else the lowest label.
    Rejections are also given at the signal efficiencies `working_points`, and across the variables
    `against`. These and `mass` are kept columns, or "pt" or "mass" from the particles.
    `compare` names kept columns of stored scores to show too, each as COLUMN or COLUMN:SIGNAL.
    """
    if seeds < 1:
        raise InputError(f"--seeds is {seeds}. Give 1 or more.")
    home, config = paths.writable_folder(workdir), completed(config or default_config())
    _check_folder(home, folds)
    each_fold = [
        _resolved(config, checkpoint, data, from_scratch, folds, k) for k in range(folds or 1)
    ]
    splits = task.splits_from(each_fold[0])
    names = {label: splits.name_of(label) for label in splits.labels_present}
    if len(names) < 2:
        raise InputError(f"The jets of {data} all have label {min(names)}. Give two classes.")
    options = judging.Options.resolve(
        splits.survey, names, background, working_points, against, mass, compare
    )
    tests = (jets for c in each_fold for jets, _ in judging.test_parts(task.splits_from(c), c))
    lacking = judging.check_classes(tests, names, options.background)

    scored = []
    for k in range(seeds):
        folder_of_seed = home / f"seeds/{config.seed + k}" if k else home
        scored.append(_trained(folder_of_seed, each_fold, config.seed + k, options))
    results = {}
    if not jax.process_index():
        about = _about(each_fold[0], splits, scored[0][1], options)
        about |= {"folds": folds, "notes": about["notes"] + lacking}
        results = write_results(home, scored, options, splits.survey.kept, about)
    largest_on_any_host([0])  # JAX lets a process that has left wait only so long for the rest.
    return results


def _check_folder(home: epath.Path, folds: int) -> None:
    if not ((home / folder.RECORD).exists() or (home / FOLDS).exists()):
        folder.refuse_foreign_files(home, RESULTS, REPORT)
        return
    has = paths.read_versioned(home / FOLDS, FOLDS_VERSION)["folds"] if is_folded(home) else 0
    if has != folds:
        raise InputError(f"{home} was started with --folds {has}. Choose a new --workdir.")


def _trained(
    home: epath.Path, each_fold: Sequence[ConfigDict], seed: int, options: judging.Options
) -> tuple[Mapping[str, Any], judging.ScoredJets]:
    """One seed's tagger. Only once it has been chosen does it see its test jets."""
    rows, summaries, has_folds = [], [], len(each_fold) > 1
    if has_folds and not jax.process_index():
        paths.write_json(home / FOLDS, {"format_version": FOLDS_VERSION, "folds": len(each_fold)})
    for fold, config in enumerate(each_fold):
        config.seed, run = seed, home / "folds" / str(fold) if has_folds else home
        whole = task.build_task(config)
        backbone = {n: v for n, v in whole.initial_params.items() if not n.startswith("head.")}
        training.train(dataclasses.replace(whole, initial_params=backbone), config, run)
        tagger = load(run, config)
        rows += judging.test_rows(tagger, task.splits_from(config), config, options)
        summaries.append(paths.read_json(run / folder.SUMMARY))
    chosen = {"seed": seed, "selected_step": summaries[0]["selected_step"]}
    chosen["val_loss"] = float(np.mean([summary["val_loss"] for summary in summaries]))
    return chosen, judging.ScoredJets.of(rows, tagger.class_names, options)


def _resolved(
    config: ConfigDict,
    checkpoint: paths.PathLike,
    data: paths.PathLike,
    from_scratch: bool,
    folds: int,
    fold: int,
) -> ConfigDict:
    """The config with everything filled in that follows from the backbone and the jets."""
    if "finetune" not in config:
        raise InputError("This config is not for fine-tuning. Copy jets_finetune and edit that.")
    require_range(config, 1e-6, 1e6, "finetune.epochs")
    require_range(config, 1, math.inf, "finetune.test_jets", "batch_size")
    stored = training.find_family(config).read(checkpoint).config["model"]
    config = adopt_architecture(config, {k: v for k, v in stored.items() if k != "classes"})
    config.data.path = str(data)
    if folds:
        with config.unlocked():
            config.data.update(folds=folds, fold=fold)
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


def _about(
    config: ConfigDict, splits: Splits, test: judging.ScoredJets, options: judging.Options
) -> dict[str, Any]:
    is_weighted = splits.survey.weights is not None
    is_comparable = options.background == 0 and not is_weighted
    return {
        "backbone": config.init_from or None,
        "data": config.data.path,
        "jets": {name: len(jets) for name, jets in splits.sets.items()}
        | {"test": len(test.labels)},
        "features": list(splits.survey.features),
        "weighted": is_weighted,
        "reweighted": list(config.data.reweight),
        "notes": task.notes_on(config, splits),
        "benchmark": published.benchmark_of(splits, test.labels) if is_comparable else None,
    }
