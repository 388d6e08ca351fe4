"""Forecasting as a task for the training loop."""

import fnmatch
import functools
import hashlib
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError, terminal
from foretrain.logs import Log, read_log, sample
from foretrain.training.config import require_choice, require_range
from neuneu_jax.forecasting.loading import SHIPPED
from neuneu_jax.forecasting.published import MeanLosses
from neuneu_jax.networks import checkpoints, lcpfn, published
from neuneu_jax.token_losses.loss_vectors import LossInput, LossVectors
from neuneu_jax.training import episodes, published_batches, relative_batches, sibling_batches

_CACHED_BYTES = 2**30


def default_config() -> ConfigDict:
    config = checkpoints.NeuNeuWeights().default_config()
    config.family = "neuneu_jax.family:NeuNeuFamily"
    # `variant` is one of the paper's (cnn, average, noloss), relative, siblings or lcpfn.
    config.model.members = 5
    config.data = {
        "path": sample.NAME,  # Anything that `foretrain forecast` reads.
        "exclude_families": (),  # Names, which may have `*`.
        "exclude_runs": (),
        "exclude_tasks": (),
        # For the paper's variants.
        "losses": "",  # As `--losses`; by default, the runs' own folders.
        "loss_files": LossInput.files,
        "max_gap": 10,  # The farthest target, in checkpoints.
        "max_context": 512,
        "drop": 0.4,  # The chance of hiding each observation but the first and the last.
        "validation": 0.05,  # The fraction of samples.
        # For the relative variant, and the first for LC-PFN too.
        "episodes": 150_000,  # Examples, drawn once at the start.
        "invented": 0.7,  # The fraction of them that come from a prior.
        "lcpfn_share": 0.35,  # Of those, the share from LC-PFN's prior and not from ours.
        "distortion": 2.0,  # How much real runs are stretched and shifted; 0 is not at all.
        "base": SHIPPED,  # The forecaster that the siblings variant learns to correct.
    }
    return config


def build_task(config: ConfigDict) -> training.Task:
    """The task of the family that `config` names."""
    return training.find_family(config).build_task(config)


def task_of(family: training.Family, config: ConfigDict) -> training.Task:
    _check(config)
    architecture = family.architecture_of(config.model.to_dict())
    start = family.read(config.init_from) if config.init_from else None
    task = functools.partial(family.task, config, initial_params=start.params if start else {})
    description = checkpoints.describe(architecture)
    if architecture.variant == "lcpfn":
        curves = lcpfn.draw_prior(np.random.default_rng(config.seed), config.data.episodes)
        return task(
            loss=lcpfn.loss,
            batches=lcpfn.Batches(curves, config.batch_size, config.seed),
            description=description,
            flops_per_example=architecture.encoder_flops(lcpfn.OBSERVATIONS + lcpfn.QUERIES),
        )

    log = read_log(config.data.path)
    log.require_scores()
    for warning in log.warnings:
        terminal.warn(warning)
    scores = _without_excluded(log, config.data)
    inherited = start.config.get("trained_on", []) if start else []
    description["trained_on"] = sorted({*inherited, *scores["run"].unique()})
    numbers = scores.sort_values(["run", "task", "step"])[["step", "accuracy"]].to_numpy()
    signatures = {log.source: hashlib.sha256(numbers.tobytes()).hexdigest()[:16]}
    task = functools.partial(task, description=description, data_files=signatures)
    if architecture.variant == "relative":
        return task(
            loss=episodes.loss,
            batches=relative_batches.Batches.draw(scores, config),
            flops_per_example=architecture.flops(episodes.TARGETS),
        )

    if architecture.variant == "siblings":
        return task(
            loss=episodes.loss,
            batches=sibling_batches.Batches.draw(scores, log.settings, config),
            flops_per_example=architecture.flops(),
        )

    inherited_input = start.config["inputs"]["losses"] if start else {}
    loss_input = LossInput(**inherited_input | {"files": config.data.loss_files})
    parts = _published_parts(config, architecture, log, scores, loss_input)
    parts["description"] = description | parts["description"]
    parts["data_files"] |= signatures
    return task(loss=published_batches.loss, **parts)


def _published_parts(
    config: ConfigDict,
    architecture: published.Architecture,
    log: Log,
    scores: pd.DataFrame,
    loss_input: LossInput,
) -> dict[str, Any]:
    data, length = config.data, architecture.loss_values
    runs = published_batches.trajectories_of(scores)
    invented = data.path == sample.NAME and not (data.losses or log.folders)
    if data.losses:
        vectors = LossVectors.open(data.losses, [run.name for run in runs], data.loss_files)
    elif invented:
        vectors = LossVectors.from_array(
            "The sample", sample.RUNS, sample.STEPS, sample.loss_vectors()
        )
    else:
        vectors = LossVectors.in_folders(data.path, log.folders, data.loss_files)
    means = MeanLosses(log, vectors)

    @functools.lru_cache(maxsize=max(_CACHED_BYTES // (4 * length), 1))
    def encoder_input(run: int, end: int) -> np.ndarray:
        name, step = runs[run].name, runs[run].steps[end]
        if architecture.variant == "average":
            return means.average(name, step)
        losses = vectors.vector(name, step)
        if invented:  # Repeated to any length, so that a model of any size can be tried on them.
            losses = np.resize(losses, length)
        return loss_input.prepare(losses, length, f"{name} at step {step:g}")

    sources: dict[str, LossVectors | MeanLosses] = {"cnn": vectors, "average": means}
    source = sources.get(architecture.variant)
    known = {run.name: set(source.steps(run.name) if source else run.steps) for run in runs}
    listed = published_batches.list_samples(
        runs, data.max_gap, lambda run, step: step in known[run]
    )
    training_samples, held_out = published_batches.split_samples(listed, data.validation)
    if source and not any(known.values()):
        raise InputError(
            f"{vectors.source} has no losses, which the {architecture.variant} variant needs. "
            "Set config.data.losses, or config.model.variant to noloss."
        )
    if len(training_samples) < config.batch_size:
        raise InputError(
            f"{data.path} gives {len(training_samples)} training samples, fewer than one batch. "
            "Lower config.batch_size, or add runs whose tasks share their steps."
        )
    counts = [len(run.steps) for run in runs if len(run.steps) > 1]
    context = min(max(counts) - 1, data.max_context)
    batches = functools.partial(
        published_batches.Batches,
        runs,
        size=config.batch_size,
        context=context,
        encoder_input=encoder_input if source else None,
    )
    inputs = checkpoints.published_inputs(loss_input, (min(counts), max(counts)), data.max_gap)
    return {
        "batches": batches(training_samples, drop=data.drop, seed=config.seed),
        "validation": batches(held_out) if len(held_out) else None,
        "validation_batches": -(-len(held_out) // config.batch_size),
        "description": {"inputs": inputs},
        "flops_per_example": architecture.flops((1 - data.drop) * context / 2),
        "data_files": {str(file): str(file.stat().length) for file in vectors.files()},
    }


def _without_excluded(log: Log, data: ConfigDict) -> pd.DataFrame:
    excluded = np.zeros(len(log.scores), bool)
    for column, key in (("family", "families"), ("run", "runs"), ("task", "tasks")):
        names = list(log.scores[column].unique())
        for pattern in map(str, data[f"exclude_{key}"]):
            found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
            if not found:
                raise InputError(
                    f"config.data.exclude_{key} has {pattern!r}, which matches no {column} in "
                    f"{log.source}. Correct it, or what you meant to hold out is trained on."
                )
            excluded |= log.scores[column].isin(found).to_numpy()
    if excluded.all():
        raise InputError(f"config.data excludes every series of {log.source}. Exclude fewer.")
    return log.scores[~excluded]


def _check(config: ConfigDict) -> None:
    size = config.model
    require_choice(config, "model.variant", checkpoints.VARIANTS)
    require_choice(config, "model.dtype", ("float32", "bfloat16"))
    keys = ("width", "depth", "heads", "hidden", "kernel", "stride", "members")
    require_range(config, 1, 2**16, *(f"model.{key}" for key in keys))
    require_range(
        config, 1, 10**8, "model.loss_values", "data.max_gap", "data.max_context", "data.episodes"
    )
    require_range(config, 0, 1, "data.drop", "data.invented", "data.lcpfn_share")
    require_range(config, 0, 0.5, "data.validation")
    require_range(config, 0, 10, "data.distortion")
    if size.width % (2 * size.heads):
        raise InputError(
            f"config.model.width is {size.width}. Choose a multiple of {2 * size.heads}."
        )
    if not size.channels or not all(
        isinstance(count, int) and count > 0 and count % min(8, count) == 0
        for count in size.channels
    ):
        raise InputError(
            f"config.model.channels is {size.channels}. Give numbers below 8 or multiples of 8."
        )
    if not size.quantiles or not all(isinstance(q, float) and 0 < q < 1 for q in size.quantiles):
        raise InputError(
            f"config.model.quantiles is {size.quantiles}. Give levels between 0 and 1."
        )
