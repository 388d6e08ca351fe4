"""Jet classification as a task for the training loop."""

import functools

import jax
import numpy as np
from ml_collections import ConfigDict

from foretrain import training
from foretrain.io import InputError, terminal
from foretrain.training.config import require_choice, require_range
from particlevit_jax import checkpoints, features
from particlevit_jax.attention import KERNELS
from particlevit_jax.jets import sample, scales
from particlevit_jax.jets.faults import plausibility_warnings
from particlevit_jax.jets.feed.splits import Splits, open_splits
from particlevit_jax.jets.feed.stream import LANES, WINDOW_JETS, Stream
from particlevit_jax.jets.files import split_of
from particlevit_jax.jets.table import (
    COLUMNS,
    ETA,
    MAX_PARTICLES,
    NO_TYPE,
    PHI,
    TYPE,
    Jets,
    JetViews,
)
from particlevit_jax.losses import CrossEntropy, by_class
from particlevit_jax.model import ParticleViT
from particlevit_jax.packing import Packer
from particlevit_jax.weighting import Weighting, weighting_for

_SMALLEST_EVALUATION_BATCH, _MOST_FOLDS = 256, 20


def default_config() -> ConfigDict:
    config = checkpoints.ParticleViTWeights().default_config()
    config.family = "particlevit_jax.family:ParticleViTFamily"
    config.data = {
        "path": sample.NAME,  # A file, a folder, a glob, a description, or the embedded jets.
        "datasets": (),  # The subfolders of `path` to use; all by default.
        # For each class, the files' labels that make it up, as in ((4, 5), (0,)). Jets with other
        # labels are left out. By default each label is a class.
        "labels": (),
        "max_particles": MAX_PARTICLES,  # The hardest are kept.
        "row_length": 0,  # Slots per row; 0 is the shortest that holds any jet.
        "validation_jets": 20_000,  # At most.
        "hold_out": 0.0,  # The fraction for validation, and for test, where the files have none.
        "folds": 0,  # With so many, the test jets are those whose event modulo this is `fold`.
        "fold": 0,
        "skip_bad_jets": False,
        "flips": False,  # Mirror each training jet in eta and in phi, at random.
        "particle_limits": (),  # Cut each training jet to one of these numbers, at random.
        "hide_types": 0.0,  # The share of training jets whose particles lose their types.
        # Variables in which the classes get one spectrum: kept columns, "pt" or "mass".
        "reweight": (),
        "reweight_bins": 0,  # For each variable. 0 takes as many as the jets can fill.
        "window": WINDOW_JETS,  # Jets shuffled together. Two windows are held in memory.
        "prepare": True,  # Keep a copy of a large corpus in the cache, which is faster to read.
    }
    return config


def build_task(config: ConfigDict) -> training.Task:
    """The task of the family that `config` names."""
    return training.find_family(config).build_task(config)


@functools.cache
def stand_in_splits(max_particles: int) -> Splits:
    counts = np.random.default_rng(0).gamma(5, 8, 20_000).round().astype(int)
    counts = np.append(counts, MAX_PARTICLES).clip(1, max_particles)
    particles = np.ones((counts.sum(), len(COLUMNS)), np.float32)
    jets = Jets(particles, counts, np.zeros_like(counts))
    return Splits({"train": jets}, {}, jets)


def training_counts(config: ConfigDict, splits: Splits) -> np.ndarray:
    """The particles in a sample of jets, as training sees them."""
    counts, limits = splits.survey.counts[splits.survey.counts > 0], config.data.particle_limits
    return np.minimum.outer(counts, limits).ravel() if limits else counts


def task_on(family: training.Family, config: ConfigDict, splits: Splits) -> training.Task:
    config, initial_params = features.with_features(family, config, splits.survey)
    weighting = weighting_of(config, splits)
    if splits.files and not jax.process_index():
        _warn_once(splits, tuple(notes_on(config, splits)))
    architecture, data = family.architecture_of(config.model.to_dict()), config.data
    counts = splits.survey.counts[splits.survey.counts > 0]
    longest = data.max_particles
    if all(isinstance(jets, Jets) for jets in splits.sets.values()):
        longest = max(int(jets.counts.max()) for jets in splits.sets.values())  # type: ignore[union-attr]
    if 0 < data.row_length <= longest:
        raise InputError(
            f"config.data.row_length is {data.row_length}, but a jet and its class token need up "
            f"to {longest + 1} slots. Raise it, or lower config.data.max_particles."
        )
    validation, validation_batches = None, 0
    size = max(config.batch_size, _SMALLEST_EVALUATION_BATCH)
    if "val" in splits.sets and data.validation_jets:
        total = min(len(splits.sets["val"]), data.validation_jets)
        stream = Stream(splits.sets["val"], seed=0, window=min(total, data.window))
        packer = Packer.for_jets(counts, longest, data.row_length)
        validation = functools.partial(_validation_batch, stream, packer, weighting, size, total)
        validation_batches = -(-total // size)

    counts = training_counts(config, splits)
    stream = Stream(splits.sets["train"], config.seed, data.window)
    longest = min(longest, max(data.particle_limits, default=longest))
    packer = Packer.for_jets(counts, longest, data.row_length)
    description = checkpoints.describe(architecture, splits.class_names, data.max_particles)
    description["inputs"]["summary"] = summary = scales.summary(splits.survey)
    if data.get("hide_types"):
        del summary["type"]  # It learns both with them and without.
    stated = architecture.flops_per_jet(counts.mean(), np.square(counts).mean())
    return family.task(
        config,
        loss=CrossEntropy(size),
        batches=_TrainingBatches(stream, packer, weighting, config),
        initial_params=initial_params,
        description=description,
        validation=validation,
        validation_batches=validation_batches,
        details=functools.partial(by_class, description["class_names"]),
        flops_per_example=stated if family.model is ParticleViT else 0.0,
        unpadded=functools.partial(_unpadded, counts, splits.survey.particles.shape[1]),
        cpu_rows=packer.cpu_rows,
        kernels=_kernels(config),
        data_files={name: entry.signature for name, entry in splits.files.items()},
    )


def notes_on(config: ConfigDict, splits: Splits) -> list[str]:
    """What a user should know of these jets before trusting a model trained on them."""
    notes = plausibility_warnings(splits.survey)
    if no_class := sum(entry.left_out.get("no_class", 0) for entry in splits.files.values()):
        notes.append(f"{no_class:,} jets are in no class, and are left out.")
    if empty := sum(entry.left_out.get("empty", 0) for entry in splits.files.values()):
        notes.append(f"{empty:,} jets have no particles, and are left out.")
    if config.init_from:
        inputs = training.find_family(config).read(config.init_from).config["inputs"]
        notes += scales.differences(inputs, splits.survey, config.init_from, can_learn=True)
    shared = (
        e.shares_events and not e.description.event for e in splits.files.values() if e.description
    )
    if config.data.hold_out and any(shared) and not any(map(split_of, splits.files)):
        notes.append(
            "Jets of one event can be on both sides of the split. To split by events, add a line "
            'like event = "event" to the description.'
        )
    if any(entry.description for entry in splits.files.values()):
        absent = set(range(len(splits.class_names))).difference(splits.labels_present)
        notes += [f"No training jet is in the class {splits.name_of(k)}." for k in sorted(absent)]
    if weighting := weighting_of(config, splits):
        notes += weighting.notes(splits)
    return notes


def weighting_of(config: ConfigDict, splits: Splits) -> Weighting | None:
    names, bins = config.data.get("reweight", ()), config.data.get("reweight_bins", 0)
    if not 0 <= bins <= 1000:
        raise InputError(f"config.data.reweight_bins is {bins}. Give a value from 0 to 1000.")
    return _weighting(splits, config.model.classes, tuple(dict.fromkeys(map(str, names))), bins)


@functools.lru_cache(maxsize=2)  # Seeds, and a study's runs, follow each other on the same jets.
def _warn_once(splits: Splits, notes: tuple[str, ...]) -> None:
    for note in notes:
        terminal.warn(note)


_weighting = functools.lru_cache(maxsize=2)(weighting_for)


def _unpadded(counts: np.ndarray, columns: int) -> list[tuple[float, training.Batch]]:
    """Three lone jets, weighted so that any cost up to quadratic in the length has its mean."""
    step = max(1, round(counts.std()))
    lengths = max(round(counts.mean()), step + 1) + step * np.array([-1, 0, 1])
    moments = [1, counts.mean(), np.square(counts).mean()]
    shares = np.linalg.solve(np.vander(lengths, increasing=True).T, moments).tolist()
    jets = (Jets(np.ones((n, columns), np.float32), np.array([n]), np.zeros(1)) for n in lengths)
    batches = (Packer(int(one.counts[0]) + 1, 1, 0, 0).pack(one)[0] for one in jets)
    return list(zip(shares, batches, strict=True))


def check_model(config: ConfigDict) -> None:
    model = config.model
    require_range(config, 1, 2**16, "model.width", "model.depth", "model.heads", "model.classes")
    require_choice(config, "model.init", ("fan_in", "original"))
    require_choice(config, "model.dtype", ("float32", "bfloat16"))
    require_choice(config, "model.attention", KERNELS)
    if model.width % model.heads:
        raise InputError(
            f"config.model.heads is {model.heads}. Choose a divisor of the width, {model.width}."
        )
    for key in ("input_shift", "input_scale"):
        numbers = all(isinstance(value, int | float) for value in model[key])
        if len(model[key]) != 4 or not numbers or (key == "input_scale" and 0 in model[key]):
            raise InputError(f"config.model.{key} is {model[key]}. Give four numbers, no scale 0.")
    if model.attention == "cudnn" and config.data.row_length % 2:
        raise InputError("cuDNN attention trains on even rows only. Change config.data.row_length.")
    if model.attention == "cudnn" and not _kernels(config)["gpu"]:
        raise InputError(
            "cuDNN attention needs a GPU, bfloat16 and a head length of 8, 16, ... 128. "
            "Provide those, or set config.model.attention to auto."
        )


def _kernels(config: ConfigDict) -> dict[str, list[str]]:
    """The fused attention that each platform has for this model."""
    model = config.model
    fits = model.dtype == "bfloat16" and model.width // model.heads in range(8, 129, 8)
    return {"gpu": ["cudnn"] * (fits and not config.data.row_length % 2), "tpu": ["splash"]}


def splits_from(config: ConfigDict) -> Splits:
    data = config.data
    require_range(config, 1, 4095, "data.max_particles")
    require_range(config, 0, 4096, "data.row_length")
    require_range(config, 0, 10**9, "data.validation_jets")
    require_range(config, 0, 0.45, "data.hold_out")
    if "hide_types" in data:
        require_range(config, 0, 1, "data.hide_types")
    folds, fold = data.get("folds", 0), data.get("fold", 0)
    if folds and not (2 <= folds <= _MOST_FOLDS and 0 <= fold < folds):
        raise InputError(f"There is no fold {fold} of {folds}. Give 2 to {_MOST_FOLDS} folds.")
    require_range(config, LANES, 10**9, "data.window")
    if not all(isinstance(limit, int) and limit > 0 for limit in data.particle_limits):
        raise InputError("config.data.particle_limits must be positive whole numbers. Correct it.")
    groups = tuple(tuple(g) if isinstance(g, tuple | list) else (g,) for g in data.labels)
    labels = [label for group in groups for label in group]
    if not all(groups) or len({k for k in labels if isinstance(k, int) and k >= 0}) < len(labels):
        raise InputError(
            f"config.data.labels is {data.labels}. Give each class's labels, none of them twice, "
            "as in ((4, 5), (0,))."
        )
    if len(groups) > config.model.classes:
        raise InputError(f"config.data.labels has {len(groups)} classes. Raise model.classes.")
    return open_splits(
        data.path,
        datasets=tuple(map(str, data.datasets)),
        labels=groups,
        hold_out=data.hold_out,
        max_particles=data.max_particles,
        classes=config.model.classes,
        skip_bad_jets=data.skip_bad_jets,
        window=data.window,
        folds=folds,
        fold=fold,
    )


class _TrainingBatches:
    def __init__(
        self, stream: Stream, packer: Packer, weighting: Weighting | None, config: ConfigDict
    ) -> None:
        self.stream, self.packer, self.weighting = stream, packer, weighting
        self.size, self.seed = config.batch_size, config.seed
        self.flips, self.particle_limits = config.data.flips, tuple(config.data.particle_limits)
        self.prepare = config.data.get("prepare", True)
        self.hide_types = config.data.get("hide_types", 0.0)

    def __call__(self, step: int, host: int, hosts: int) -> training.Batch:
        if step and self.prepare:  # The first batch alone is asked for to size a run.
            self.stream.prepare()
        first, share = step * self.size, -(-self.size // hosts)
        views, positions = self.stream.locate(first, first + self.size, host, hosts)
        batch, places = self.packer.pack(self._altered(views, step, positions - first), share)
        return batch | _importance(self.weighting, views, batch, places)

    def _altered(self, views: JetViews, step: int, mine: np.ndarray) -> Jets | JetViews:
        if not (self.particle_limits or self.flips or self.hide_types):
            return views
        # Drawn for the whole batch, so that a jet's luck does not depend on its host.
        random = np.random.default_rng((self.seed, step, 1, 1))
        jets = views.gathered()
        if self.particle_limits:
            jets = jets.hardest(random.choice(self.particle_limits, self.size)[mine])
        if self.flips:
            signs = 1 - 2 * random.integers(2, size=(self.size, 2)).astype(np.float32)
            for column in (ETA, PHI):
                jets.particles[:, column] *= np.repeat(signs[mine, column - ETA], jets.counts)
        if self.hide_types:
            hidden = (random.random(self.size) < self.hide_types)[mine]
            jets.particles[np.repeat(hidden, jets.counts), TYPE] = NO_TYPE
        return jets


def _importance(
    weighting: Weighting | None, jets: JetViews, batch: training.Batch, places: np.ndarray
) -> training.Batch:
    if weighting is None:
        return {}
    importance = np.zeros_like(batch["weights"])
    importance.flat[places[places >= 0]] = weighting(jets)[places >= 0]
    return {"importance": importance}


def _validation_batch(
    stream: Stream,
    packer: Packer,
    weighting: Weighting | None,
    size: int,
    total: int,
    number: int,
    host: int,
    hosts: int,
) -> training.Batch:
    jets, positions = stream.locate(number * size, min((number + 1) * size, total), host, hosts)
    batch, places = packer.pack(jets, -(-size // hosts))
    numbers = np.zeros_like(batch["labels"])
    numbers.flat[places[places >= 0]] = positions[places >= 0] % size
    return batch | {"numbers": numbers} | _importance(weighting, jets, batch, places)
