"""Jets from Pythia 8, written in the OmniLearned layout."""

import concurrent.futures
import dataclasses
import importlib.metadata
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import suggest
from foretrain.training.hosts.workers import worker_pool
from particlevit_jax.jets.kinematics import FOUR_VECTOR, to_jets
from particlevit_jax.jets.table import MAX_PARTICLES, Jets

FORMAT_VERSION = 1
_W_TO_QUARKS = ("24:onMode = off", "24:onIfAny = 1 2 3 4 5")
# For each class: the PDG ids that may start a jet, and the Pythia settings that produce them.
_PROCESSES = {
    "top": ({6}, ("Top:gg2ttbar = on", "Top:qqbar2ttbar = on", *_W_TO_QUARKS)),
    "W": ({24}, ("WeakDoubleBoson:ffbar2WW = on", *_W_TO_QUARKS)),
    "Z": (
        {23},
        (
            "WeakDoubleBoson:ffbar2gmZgmZ = on",
            "WeakZ0:gmZmode = 2",
            "23:onMode = off",
            "23:onIfAny = 1 2 3 4 5",
        ),
    ),
    "Higgs": (
        {25},
        (
            "HiggsSM:ffbar2HZ = on",
            "25:onMode = off",
            "25:onIfAny = 5",
            "23:onMode = off",
            "23:onIfAny = 12 14 16",
        ),
    ),
    "quark": ({1, 2, 3}, ("HardQCD:qq2qq = on",)),
    "gluon": ({21}, ("HardQCD:gg2gg = on",)),
}
CLASSES = tuple(_PROCESSES)
_MIN_PT, _MAX_PT, _MAX_ETA = 500.0, 650.0, 2.0
_HELD_OUT = {"val": 0.1, "test": 0.1}
_JETS_PER_FILE = 4_000
_MAX_JETS = 10**9


@dataclasses.dataclass(frozen=True)
class _Physics:
    radius: float
    underlying_event: bool
    particles: int


@dataclasses.dataclass(frozen=True)
class _Shard:
    """One file. It has a generator of its own, so no event spans two files or two splits."""

    path: Path
    kind: str
    jets: int
    seed: int


def simulate(
    out: paths.PathLike,
    *,
    jets: int = 60_000,
    seed: int = 0,
    classes: Sequence[str] = CLASSES,
    radius: float = 0.8,
    underlying_event: bool = False,
    particles: int = MAX_PARTICLES,
    workers: int | None = None,
) -> Path:
    """Writes `jets` jets, evenly from `classes`, under `out`/train, val and test (80, 10, 10%).

    The result depends on neither `workers` nor interruptions: finished files are kept.
    """
    for kind in classes:
        if kind not in CLASSES:
            raise InputError(f"There is no class of jets called {kind}. {suggest(kind, CLASSES)}")
    kinds = [kind for kind in CLASSES if kind in classes]
    for name, value, low, high in (
        ("jets", jets, 10 * max(len(kinds), 1), _MAX_JETS),
        ("classes", len(kinds), 1, len(CLASSES)),
        ("radius", radius, 0.2, 1.5),
        ("particles", particles, 1, MAX_PARTICLES),
        ("seed", seed, 0, 2**32 - 1),
    ):
        if not low <= value <= high:
            raise InputError(f"--{name} is {value}. Give a value from {low} to {high}.")
    try:
        pythia_version = importlib.metadata.version("pythia8mc")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(
            "Simulating needs Pythia 8. In foretrain's folder, run: pip install '.[sim]'"
        ) from None

    physics = _Physics(radius, underlying_event, particles)
    folder = Path(paths.writable_folder(out))
    settings = {"jets": jets, "seed": seed, "classes": kinds, "pythia": pythia_version}
    _record_settings(folder, settings | dataclasses.asdict(physics))
    missing = [shard for shard in _shards(folder, jets, seed, kinds) if not shard.path.exists()]
    with terminal.progress_bar() as bar, worker_pool(workers, len(missing)) as pool:
        task = bar.add_task("Simulating", total=sum(shard.jets for shard in missing))
        pending = [pool.submit(_write_shard, shard, physics) for shard in missing]
        for finished in concurrent.futures.as_completed(pending):
            bar.advance(task, finished.result())
    return folder


def _record_settings(folder: Path, settings: dict[str, Any]) -> None:
    record = folder / "simulation.json"
    if record.exists():
        stored = paths.read_versioned(record, FORMAT_VERSION)
        if changed := [key for key in settings if stored.get(key) != settings[key]]:
            was = ", ".join(f"{key} was {stored.get(key)}" for key in changed)
            raise InputError(f"{folder} holds another simulation ({was}). Choose a new --out.")
    elif any(folder.glob("*/*.h5")):
        raise InputError(f"{folder} already holds other jets. Choose a new --out.")
    else:
        paths.write_json(record, {"format_version": FORMAT_VERSION, **settings})


def _shards(folder: Path, jets: int, seed: int, kinds: Sequence[str]) -> Iterator[_Shard]:
    for position, kind in enumerate(kinds):
        share = len(range(position, jets, len(kinds)))
        held_out = {split: round(share * fraction) for split, fraction in _HELD_OUT.items()}
        sizes = {"train": share - sum(held_out.values()), **held_out}
        for split_number, (split, size) in enumerate(sizes.items()):
            for number, first in enumerate(range(0, size, _JETS_PER_FILE)):
                entropy = (seed, CLASSES.index(kind), split_number, number)
                # Pythia takes seeds up to 900 million, and reads 0 as "use the clock".
                pythia_seed = int(np.random.default_rng(entropy).integers(1, 900_000_000))
                path = folder / split / f"{kind}_{number:05d}.h5"
                yield _Shard(path, kind, min(_JETS_PER_FILE, size - first), pythia_seed)


def _write_shard(shard: _Shard, physics: _Physics) -> int:
    # Pythia's jet finder prints a banner even in quiet mode. This is a worker's own stdout.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    jets, events = _generate(shard, physics)
    with (
        paths.replacing(shard.path) as scratch,
        h5py.File(os.fspath(scratch), "w", locking=False) as file,
    ):
        data = jets.padded(physics.particles)
        chunks = (min(128, len(data)), *data.shape[1:])
        file.create_dataset("data", data=data, chunks=chunks, compression="gzip")
        file["pid"], file["event"] = jets.labels, events
        file.attrs["classes"] = CLASSES
    return len(jets)


def _start_pythia(shard: _Shard, physics: _Physics) -> Any:
    import pythia8mc

    pythia = pythia8mc.Pythia("", False)
    for setting in (
        "Print:quiet = on",
        "Beams:eCM = 14000",
        f"PhaseSpace:pTHatMin = {_MIN_PT}",
        f"PhaseSpace:pTHatMax = {_MAX_PT}",
        f"PartonLevel:MPI = {'on' if physics.underlying_event else 'off'}",
        "ParticleDecays:limitTau0 = on",
        "ParticleDecays:tau0Max = 10",
        "Random:setSeed = on",
        f"Random:seed = {shard.seed}",
        *_PROCESSES[shard.kind][1],
    ):
        if not pythia.readString(setting):  # Pythia itself would carry on without it.
            raise RuntimeError(f"Pythia refused the setting {setting!r}.")
    if not pythia.init():
        raise RuntimeError(f"Pythia could not start the process for {shard.kind} jets.")
    return pythia


def _generate(shard: _Shard, physics: _Physics) -> tuple[Jets, np.ndarray]:
    import pythia8mc

    pythia = _start_pythia(shard, physics)
    anti_kt, visible_particles, true_masses = -1, 2, 2
    finder = pythia8mc.SlowJet(
        anti_kt, physics.radius, _MIN_PT, _MAX_ETA + 2, visible_particles, true_masses
    )
    rows: list[tuple[float, ...]] = []
    counts: list[int] = []
    events: list[int] = []
    event_number = 0
    while len(counts) < shard.jets:
        if not pythia.next():
            continue
        event, event_number = pythia.event, event_number + 1
        finder.analyze(event)
        for jet in _matched(event, finder, shard.kind, physics.radius)[: shard.jets - len(counts)]:
            members = [event[index] for index in finder.constituents(jet)]
            rows += [(p.px(), p.py(), p.pz(), p.e(), p.charge(), p.idAbs()) for p in members]
            counts.append(len(members))
            events.append(event_number)
    columns = dict(zip((*FOUR_VECTOR, "charge", "pdg_id"), np.array(rows).T, strict=True))
    labels = np.full(len(counts), CLASSES.index(shard.kind))
    return to_jets(columns, np.array(counts), labels), np.array(events)


def _matched(event: Any, finder: Any, kind: str, radius: float) -> list[int]:
    """The jets that pass the cuts and lie within `radius` of a hard particle of this class."""
    outgoing = [event[5], event[6]]  # Their fixed places in the record of a 2 -> 2 process.
    # A heavy particle recoils before it decays, so its last copy gives its direction.
    origins = [
        event[particle.iBotCopyId()] if particle.isResonance() else particle
        for particle in outgoing
        if particle.idAbs() in _PROCESSES[kind][0]
    ]

    def accepted(jet: Any) -> bool:
        distances = (
            math.hypot(jet.eta() - o.eta(), math.remainder(jet.phi() - o.phi(), math.tau))
            for o in origins
        )
        inside = jet.pT() < _MAX_PT and abs(jet.eta()) < _MAX_ETA
        return inside and any(distance < radius for distance in distances)

    return [index for index in range(finder.sizeJet()) if accepted(finder.p(index))]
