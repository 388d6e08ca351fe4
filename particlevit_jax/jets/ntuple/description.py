"""A description: the TOML file that says how a user's own files hold jets. See docs/ntuples.md."""

import dataclasses
import functools
import hashlib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foretrain.io import InputError
from foretrain.io.errors import listing, suggest
from foretrain.io.text_files import open_text
from particlevit_jax.jets.kinematics import CARTESIAN, FLAGS, POLAR, TRACK

SUFFIX = ".toml"
FORMAT_VERSION = 1
PER_GEV = {"GeV": 1.0, "MeV": 1e3, "keV": 1e6, "TeV": 1e-3}
PER_MM = {"mm": 1.0, "cm": 0.1, "um": 1e3, "m": 1e-3}
_IDENTITY = ("pdg_id", "charge", *FLAGS)
_PARTICLE_KEYS = (
    *POLAR,
    *CARTESIAN,
    "energy",
    "mass",
    *_IDENTITY,
    *TRACK,
    "select",
    "jet",
    "members",
)
_SETTINGS = ("format_version", "files", "tree", "unit", "length_unit", "select", "weight", "keep")
_LATER_SETTINGS = ("jets", "event")  # A table may have these as names of its own.
_TABLES = ("particles", "features", "classes")
# What a file of scores holds besides the kept columns.
_TAKEN = ("probabilities", "embeddings", "format_version", "class_names", "files", "jets_per_file")
_MOST_CHARACTERS = 2**20
EVENT = "event"  # The kept column that has the event's number.

Named = tuple[tuple[str, str], ...]  # A name and an expression each, in the file's order.


class MissingBranchError(InputError):
    """An expression names something that a file lacks."""


class Share(NamedTuple):
    """The events of one split.

    With `folds`, an event is for testing if its number modulo that is `fold`. Of the other events,
    a fraction goes to each of the splits `held_out`, by a hash, since numbers follow patterns.
    """

    split: str
    held_out: tuple[str, ...]
    fraction: float
    folds: int = 0
    fold: int = 0

    def holds(self, events: np.ndarray) -> np.ndarray:
        mixed = events.astype(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's.
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(multiplier)
        slots = np.minimum(mixed / 2.0**64 / self.fraction, len(self.held_out)).astype(int)
        splits = np.array([*self.held_out, "train"], "U5")[slots]
        if self.folds:
            splits[events % self.folds == self.fold] = "test"
        return splits == self.split


@dataclasses.dataclass(frozen=True)
class Description:
    path: Path
    files: tuple[str, ...]
    tree: str
    unit: str
    length_unit: str
    select: str
    weight: str
    keep: Named
    particles: Named
    features: Named
    classes: Named
    only_classed: bool = False  # Training leaves out the jets in no class, and scoring does not.
    jets: str = ""
    event: str = ""
    share: Share | None = None

    @property
    def is_linked(self) -> bool:
        """Whether its jets are listed apart from their particles, so that some may have none."""
        return bool(self.jets) or "members" in dict(self.particles)

    @functools.cached_property
    def digest(self) -> str:
        """Of all that decides which jets a file gives. Comments and spacing do not."""
        settings = dataclasses.asdict(self) | {"particles": sorted(self.particles)}
        del settings["path"], settings["files"]
        for key in (*_LATER_SETTINGS, "share"):  # Runs that began without them still resume.
            if not settings[key]:
                del settings[key]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]

    def for_training(self) -> "Description":
        return dataclasses.replace(self, only_classed=bool(self.classes))

    def without_truth(self) -> "Description":
        """For recorded data, which has neither."""
        return dataclasses.replace(self, classes=(), weight="", only_classed=False)


@dataclasses.dataclass(frozen=True)
class Described:
    """One of a description's files."""

    path: Path
    description: Description

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def read_description(path: Path) -> Description:
    with open_text(path, None) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} is over a megabyte, so it is no description. Check the path.")
    try:
        document = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # As pasted from a page.
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Text needs straight quotes, as in unit = "MeV".'
        ) from None
    try:
        return _description(path, _known(document, (*_SETTINGS, *_LATER_SETTINGS, *_TABLES), ""))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _description(path: Path, document: Mapping[str, Any]) -> Description:
    if document.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"this foretrain reads format_version {FORMAT_VERSION}. Upgrade it.")
    document = _with_collections_joined(document)
    tables = {name: _named(document.get(name, {}), name) for name in (*_TABLES, "keep")}
    for table, named in tables.items():
        own = {"particles": ("select",), "keep": ("weight",)}.get(table, ())
        for key in (key for key, _ in named if key in _SETTINGS and key not in own):
            if isinstance(document[table], dict):
                raise InputError(_misplaced(key, table))
    if isinstance(document.get("classes", {}), list | str):
        raise InputError('classes must be a table: [classes], then lines like top = "truth == 6".')
    for name in (name for name, _ in tables["keep"] if name in _TAKEN):
        raise InputError(f"scores use the name {name}. Keep it under another, in a [keep] table.")
    files = document.get("files")
    files = [files] if isinstance(files, str) else files
    if not (isinstance(files, list) and files and all(isinstance(f, str) and f for f in files)):
        raise InputError('it names no files. Start it with a line like files = "ntuples/*.root".')
    if not isinstance(tree := document.get("tree", ""), str):
        raise InputError(f"tree is {tree!r}. Give its name, in quotes.")
    jets, event = (_expression(document.get(key, ""), key) for key in _LATER_SETTINGS)
    if event and dict(tables["keep"]).setdefault(EVENT, event) != event:
        raise InputError("`event` is kept under that name. Give the other column another.")
    return Description(
        path=path,
        files=tuple(files),
        tree=tree,
        unit=_unit(document, "unit", PER_GEV),
        length_unit=_unit(document, "length_unit", PER_MM),
        select=_cuts(document.get("select", "")),
        weight=_expression(document.get("weight", ""), "weight"),
        keep=tuple((dict([(EVENT, event)] * bool(event)) | dict(tables["keep"])).items()),
        particles=_particles(_known(dict(tables["particles"]), _PARTICLE_KEYS, " in [particles]")),
        features=tables["features"],
        classes=tables["classes"],
        jets=jets,
        event=event,
    )


def _with_collections_joined(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """Where the momenta are lists, any key of a particle has an item for each collection."""
    particles = document.get("particles")
    given = {k.lower(): v for k, v in particles.items()} if isinstance(particles, dict) else {}
    if not isinstance(momenta := given.get("pt", given.get("px")), list):
        return document

    def joined(key: str, value: Any) -> Any:
        if not isinstance(value, list) or key.lower() in (*_SETTINGS, "members"):
            return value
        if len(value) != len(momenta):
            raise InputError(f"{key} has {len(value)} items. Give one for each of the momenta's.")
        parts = (
            f"fill({_bracketed(own, key)}, {_bracketed(momentum, key)})"
            for own, momentum in zip(value, momenta, strict=True)
        )
        return f"join({', '.join(parts)})"

    tables = [name for name in ("particles", "features") if isinstance(document.get(name), dict)]
    return {**document, **{t: {k: joined(k, v) for k, v in document[t].items()} for t in tables}}


def _misplaced(key: str, table: str) -> str:
    return (
        f"{key} stands below [{table}], and so belongs to that table. Move it above the first "
        "table, or give it another name."
    )


def _known(table: Mapping[str, Any], keys: tuple[str, ...], where: str) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise InputError(f"a key{where} is given twice, in different letter case. Remove one.")
    if "reweight" in lowered:
        raise InputError("reweighting is a choice of the training. Give finetune --reweight NAMES.")
    for key in (key for key in lowered if key not in keys):
        raise InputError(f"there is no key {key}{where}. {suggest(key, keys)}")
    return lowered


def _named(given: Any, table: str) -> Named:
    """A table of expressions, or a list of branches, which keep their names."""
    if isinstance(given, dict):
        for key, value in given.items():
            if key in (*_SETTINGS, *_TABLES) and isinstance(value, list) and key != "select":
                raise InputError(_misplaced(key, table))
        pairs = list(given.items())
    else:
        pairs = [(str(one).strip(), one) for one in (given if isinstance(given, list) else [given])]
    named = {
        name: _cuts(value) if name == "select" else _expression(value, f"{table}.{name}")
        for name, value in pairs
    }
    for name in (name for name, text in named.items() if not (name and text)):
        raise InputError(
            f"{table}.{name} is empty. Give it a name and an expression, or remove it."
        )
    return tuple(named.items())


def _expression(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{key} is {value!r}. Give a branch or an expression, in quotes.")
    return str(value).strip()


def _bracketed(value: Any, key: str) -> str:
    text = _expression(value, key)
    return f"({text}\n)" if "#" in text else f"({text})"  # A comment ends with its line.


def _cuts(value: Any) -> str:
    if isinstance(value, list):
        return " and ".join(_bracketed(cut, "select") for cut in value)
    return _expression(value, "select")


def _unit(document: Mapping[str, Any], key: str, known: Mapping[str, float]) -> str:
    given = str(document.get(key, next(iter(known)))).strip()
    for unit in known:
        if unit.lower() == given.lower().replace("\N{MICRO SIGN}", "u"):
            return unit
    raise InputError(f"{key} is {given!r}. Choose from: {listing(known)}.")


def _particles(given: Mapping[str, str]) -> Named:
    direction = set(given).intersection((*POLAR, *CARTESIAN))
    if direction not in (set(POLAR), set(CARTESIAN)) or ("energy" in given) == ("mass" in given):
        has = listing([key for key in given if key in (*direction, "energy", "mass")], 8)
        raise InputError(
            f"[particles] has {has or 'no momenta'}. Give pt, eta and phi, or px, py and pz, and "
            "with them an energy or a mass (mass = 0 for massless particles)."
        )
    if "jet" in given and "members" in given:
        raise InputError("[particles] has both jet and members. Remove one.")
    if 0 < len(missing := [key for key in TRACK if key not in given]) < len(TRACK):
        raise InputError(
            f"[particles] lacks {listing(missing)}. Give all four track parameters, with 0 for "
            "those that the files do not have."
        )
    if flags := [key for key in FLAGS if key in given]:
        if "pdg_id" in given:
            raise InputError(f"[particles] has both pdg_id and {flags[0]}. Remove one.")
        if "charge" not in given:
            raise InputError(f"[particles] has {flags[0]}, which needs a charge. Add it.")
    return tuple(given.items())
