"""A first description of a file: that of its format, or else a guess for a user to edit."""

import collections
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import awkward
import numpy as np

from foretrain.io.errors import listing, printable
from particlevit_jax.jets import formats
from particlevit_jax.jets.kinematics import CARTESIAN, FLAGS, FOUR_VECTOR, POLAR, TRACK
from particlevit_jax.jets.ntuple.branches import Ntuple, open_ntuple
from particlevit_jax.jets.ntuple.known_formats import Draft, recognised

# How the last word or two of a branch's name spell each key of [particles].
_SPELLINGS = {
    **{key: key for key in (*POLAR, *CARTESIAN)},
    "energy": "e|energy",
    "mass": "m|mass",
    "pdg_id": "pdg_?id|pdg|pid",
    "charge": "charge|q",
    **{flag: flag.replace("_", "_?") for flag in FLAGS},
    "d0": "d0|d0val|dxy",
    "d0_error": "(?:d0|dxy)_?(?:err|error|sigma|uncertainty)",
    "dz": "dz|dzval|z0",
    "dz_error": "(?:dz|z0)_?(?:err|error|sigma|uncertainty)",
    "jet": "jet_?(?:idx|index)",
}
_TRUTH = re.compile("truth|label|flavou?r|signal|class|target|^y$|^is_?[a-z]", re.IGNORECASE)
_WORTH_KEEPING = re.compile(
    r"^(event|evt|run|lumi)[a-z_]*$|(event|run)[_./]?(number|no|id)$|(?<!gen)jets?[_./](pt|m|mass|sdmass)$",
    re.IGNORECASE,
)
_MOST_CLASSES, _LISTED = 12, 60
_CONSTITUENTS = re.compile("part|const|cand|pf|clus|track|flow|^c[_.]")
# An event's other objects, whose momenta are no jet's particles.
_OBJECTS = re.compile(r"jets?[^a-z]*$|muon|electron|photon|tau|iso_?track|trig|lhe|vertex|^sv_")
_NO_PARTICLES = [f'# {key} = "..."' for key in (*POLAR, "energy")]
_NO_CLASSES = ['# background = "..."', '# signal = "..."']


def draft(path: Path, files: str) -> str:
    """The TOML text, with `files` as its pattern."""
    with open_ntuple(path, _largest_tree(path)) as ntuple:
        if known := recognised(ntuple):
            return _written(known, files, ntuple.tree)
        types = _types(ntuple)
        particles, others = _particles(types)
        depth = types[next(iter(particles.values()))].ndim if particles else 2
        depth += "jet" in particles
        per_jet = [n for n, a in types.items() if a.ndim < depth and n not in particles.values()]
        particles = particles or _from_columns(ntuple, types)
        unit, classes = _unit(ntuple, particles), _classes(ntuple, per_jet)
        tree = ntuple.tree
    weights = [name for name in per_jet if "weight" in name.lower()]
    lists = [n for n, a in types.items() if n not in per_jet and n not in particles.values()]
    lines = [
        "# A draft, guessed from names and values. Check every line: docs/ntuples.md has the keys.",
        f"files = {_quoted(files)}",
        *([f"tree = {_quoted(tree)}"] if tree else []),
        f'unit = "{unit}"  # Guessed from the size of the momenta.',
        f"keep = {_quoted([name for name in per_jet if _WORTH_KEEPING.search(name)])}",
        '# select = "..."',
        *(f"# weight = {_quoted(name)}" for name in weights[:3]),
        f"# One for each jet: {listing(per_jet, _LISTED) or 'none'}",
        "",
        "[particles]" + (f"  # Or those of {listing(others)}" if others else ""),
        *(f"{key} = {_quoted(name)}" for key, name in particles.items()),
        *([] if particles else _NO_PARTICLES),
        *([f"# Further lists, for a [features] table: {listing(lists, _LISTED)}"] if lists else []),
        "",
        "[classes]  # Name them, in label order, with the background first.",
        *(f"{name} = {_quoted(text)}" for name, text in classes.items()),
        *([] if classes else _NO_CLASSES),
    ]
    return "\n".join(map(printable, lines))


def _written(known: Draft, files: str, tree: str) -> str:
    def assigned(table: Mapping[str, Any]) -> list[str]:
        return [f"{key} = {_quoted(value)}" for key, value in table.items()]

    has_tracks = known.particles.keys() & set(TRACK)
    missing = {key: 0 for key in TRACK if has_tracks and key not in known.particles}
    lines = [
        *(f"# {note}" for note in known.notes),
        *assigned(
            {"files": files} | ({"tree": tree} if tree else {}) | {"unit": "GeV"} | known.settings
        ),
        "",
        "[particles]",
        *(assigned(known.particles | missing) or _NO_PARTICLES),
        "",
        "[keep]",
        *assigned(known.keep),
        "",
        "[classes]  # In label order, with the background first. Scoring needs none.",
        *(assigned(known.classes) or _NO_CLASSES),
    ]
    return "\n".join(map(printable, lines))


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON's strings and lists are TOML's too.


def _largest_tree(path: Path) -> str:
    if path.suffix.lower() != ".root":
        return ""
    with formats.reading(path), path.open("rb") as handle:
        file, trees = formats.root_trees(handle)
        if len(trees) == 1 or "Events" in trees:  # Listing an RNTuple's fields is slow.
            return "Events" if "Events" in trees else trees[0]
        return max(trees, key=lambda name: len(file[name].keys()), default="")


def _types(ntuple: Ntuple) -> dict[str, Any]:
    """An empty array for each branch of numbers, under its first spelling."""
    types, seen = {}, set()
    for name, place in ntuple.names.items():
        if id(place) in seen:
            continue
        seen.add(id(place))
        try:
            (array,) = ntuple.empty([name]).values()
        except Exception:  # An experiment's own class, which uproot cannot read.
            continue
        if re.search(r"\b(bool|u?int\d+|float\d+)$", str(array.type)):
            types[name] = array
    return types


def _particles(types: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """The likeliest collection's branch for each key, and the prefixes of other collections."""
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in (name for name, array in types.items() if array.ndim in (2, 3)):
        words = re.sub("(?<=[a-z]{2})(?=[A-Z])", "_", name).lower()
        for key, spelling in _SPELLINGS.items():
            if found := re.fullmatch(rf"(|.*[^a-z0-9])(?:{spelling})", words):
                groups[found[1]].setdefault(key, name)
    whole = {
        prefix: {key: keys[key] for key in axes} | {k: v for k, v in keys.items() if k not in other}
        for prefix, keys in groups.items()
        for axes, other in ((CARTESIAN, POLAR), (POLAR, CARTESIAN))
        if set(axes) <= set(keys) and not _OBJECTS.search(prefix)
    }
    if not whole:
        return {}, []

    def likelihood(prefix: str) -> tuple[int, bool, bool, int]:
        is_truth = re.search("gen|truth|aux", prefix) is not None
        named = _CONSTITUENTS.search(prefix) is not None
        depth = types[next(iter(whole[prefix].values()))].ndim
        return depth, not is_truth, named, len(whole[prefix])

    best, *others = sorted(whole, key=likelihood, reverse=True)
    keys = whole[best]
    keys.pop("mass", None) if "energy" in keys else keys.setdefault("mass", "0")
    unusable = FLAGS if "pdg_id" in keys or "charge" not in keys else ()
    keys |= {key: "0" for key in TRACK if key not in keys and set(keys) & set(TRACK)}
    return {key: name for key, name in keys.items() if key not in unusable}, others


def _from_columns(ntuple: Ntuple, types: dict[str, Any]) -> dict[str, str]:
    """An array (jets, slots, 4), whose energy is the first or the last column, and nearly |p|."""
    for name in (n for n, array in types.items() if array.ndim == 3 and "float" in str(array.type)):
        if awkward.all(awkward.num(values := _first(ntuple, name), 2) == 4):
            vectors = np.nan_to_num(awkward.to_numpy(awkward.ravel(values))).reshape(-1, 4)
            vectors = vectors[vectors.any(axis=1)]
            for order in ((0, 1, 2, 3), (1, 2, 3, 0)) * bool(len(vectors)):
                energy, momentum = (
                    vectors[:, order[3]],
                    np.linalg.norm(vectors[:, order[:3]], axis=1),
                )
                if (energy >= 0.99 * momentum).all() and np.median(momentum / energy) > 0.9:
                    keys = zip(FOUR_VECTOR, order, strict=True)
                    return {key: f"{name}[{column}]" for key, column in keys}
    return {}


def _first(ntuple: Ntuple, name: str) -> Any:
    return next(ntuple.chunks([name]), ntuple.empty([name]))[name]


def _unit(ntuple: Ntuple, particles: dict[str, str]) -> str:
    name = particles.get("pt") or particles.get("px", "")
    if (name := name if name in ntuple.names else name.rpartition("[")[0]) not in ntuple.names:
        return "GeV"
    sizes = np.abs(awkward.to_numpy(awkward.ravel(_first(ntuple, name))))
    # Most of a jet's particles have between 0.1 and 100 GeV.
    return "MeV" if (sizes > 0).any() and np.median(sizes[sizes > 0]) > 150 else "GeV"


def _classes(ntuple: Ntuple, per_jet: Sequence[str]) -> dict[str, str]:
    one_hot = [name for name in per_jet if re.fullmatch(r"label_\w+", name, re.ASCII)]
    if len(one_hot) > 1:
        return {name.removeprefix("label_"): f"{name} == 1" for name in one_hot}
    for name in filter(_TRUTH.search, per_jet):
        values: set[float] = set()
        for arrays in ntuple.chunks([name]):  # A file may be sorted by class.
            values.update(np.unique(awkward.to_numpy(awkward.ravel(arrays[name]))).tolist())
            if len(values) > _MOST_CLASSES:
                break
        if 0 < len(values) <= _MOST_CLASSES and all(value % 1 == 0 for value in values):
            return {f"class_{value:.0f}": f"{name} == {value:.0f}" for value in sorted(values)}
    return {}
