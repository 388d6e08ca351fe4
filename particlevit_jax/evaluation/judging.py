"""A tagger's figures on its test jets, which nothing else looks at."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from foretrain.io import InputError
from foretrain.io.errors import listing
from particlevit_jax import metrics, weighting
from particlevit_jax.inference import Tagger, softmax
from particlevit_jax.jets.feed.splits import Splits
from particlevit_jax.jets.feed.stream import Stream
from particlevit_jax.jets.formats import SCAN_JETS
from particlevit_jax.jets.table import Jets

WORKING_POINTS = (0.5, 0.8)
_MOST_VARIABLES, _MOST_SIGNALS = 3, 6  # That are followed when the user names none.
_JETS_PER_BIN, _MOST_BINS, _MOST_MASS_BINS = 100, 10, 40
_RANDOM_CUTS = 20


@dataclasses.dataclass(frozen=True)
class Options:
    """What is asked of a trained tagger. None of it changes the training."""

    background: int
    working_points: tuple[float, ...]
    against: tuple[str, ...]
    mass: str
    compare: tuple[tuple[str, int], ...] = ()  # A column of stored scores, and its signal.

    @classmethod
    def resolve(
        cls,
        survey: Jets,
        names: Mapping[int, str],
        background: int | str | None,
        working_points: Sequence[float],
        against: Sequence[str],
        mass: str,
        compare: Sequence[str] = (),
    ) -> "Options":
        """With the defaults filled in, and checked before anything trains.

        `names` are those of the labels that the jets have.
        """
        for point in working_points:
            metrics.check_efficiency(point)
        usual = (k for k, name in names.items() if name.lower() in ("qcd", "background", "bkg"))
        label = (
            next(usual, min(names))
            if background is None
            else _label(names, background, "--background")
        )
        signals = {k: name for k, name in names.items() if k != label}
        stored = tuple(_stored(each, signals) for each in compare)
        continuous = [name for name in _continuous(survey, mass) if name not in dict(stored)]
        against = tuple(against or continuous[:_MOST_VARIABLES]) or ("pt",)
        points = tuple(dict.fromkeys(map(float, working_points))) or WORKING_POINTS
        options = cls(label, points, against, mass, stored)
        weighting.variables(survey.take(np.arange(1)), options.variables)
        return options

    @property
    def variables(self) -> list[str]:
        return [*self.against, self.mass, *dict(self.compare)]


def _continuous(jets: Jets, mass: str) -> tuple[str, ...]:
    """The kept columns that are measurements, and not event numbers, flags, scores or weights."""
    return tuple(
        name
        for name, values in jets.kept.items()
        if name != mass
        and not 0 <= values.min(initial=0) <= values.max(initial=0) <= 1
        and (np.nan_to_num(values) % 1).any()
        and len(np.unique(values)) > _MOST_BINS
        if jets.weights is None or not np.array_equal(values, jets.weights)
    )


def _label(names: Mapping[int, str], given: int | str, flag: str) -> int:
    for spell in (str, names.get):
        for label in (label for label in names if spell(label) == str(given)):
            return label
    choices = ", ".join(name if name == str(k) else f"{k} ({name})" for k, name in names.items())
    raise InputError(f"{flag} is {given}. Choose from the labels {choices}.")


def _stored(given: str, signals: Mapping[int, str]) -> tuple[str, int]:
    column, _, signal = given.partition(":")
    if not signal and len(signals) > 1:
        raise InputError(
            f"Say which class {column} tags, as in --compare {column}:{[*signals.values()][-1]}."
        )
    return column, _label(signals, signal or next(iter(signals)), "The class of --compare")


def test_parts(
    splits: Splits, config: ConfigDict, hosts: int = 1
) -> Iterator[tuple[Jets, np.ndarray]]:
    """This process's share of the test jets, a part at a time, with their places in that part."""
    stream = Stream(splits.sets["test"], seed=0, window=config.data.window)
    total = min(len(splits.sets["test"]), config.finetune.test_jets)
    for start in range(0, total, SCAN_JETS):
        stop = min(start + SCAN_JETS, total)
        jets, positions = stream.take(start, stop, jax.process_index() % hosts, hosts)
        yield jets.take(real := np.flatnonzero(jets.counts)), positions[real] - start


def check_classes(parts: Iterable[Jets], names: Mapping[int, str], background: int) -> list[str]:
    """Refuses test jets that can give no figure. Returns a note for each signal that they lack."""
    totals = dict.fromkeys(names, 0.0)
    for jets in parts:
        for label in totals:
            own = jets.labels == label
            totals[label] += own.sum() if jets.weights is None else jets.weights[own].sum()
        if min(totals.values()) > 0:
            break
    lacking = [label for label, total in totals.items() if total <= 0]
    if background in lacking or len(totals) - len(lacking) < 2:
        raise InputError(
            f"The test jets lack the class {listing(names[k] for k in lacking)}, or its weights "
            "add up to 0 or less. Give more jets of it."
        )
    return [f"No test jet is in the class {names[label]}." for label in lacking]


@dataclasses.dataclass(frozen=True)
class ScoredJets:
    """The test jets."""

    names: list[str]  # Of the classes.
    labels: np.ndarray
    weights: np.ndarray
    variables: dict[str, np.ndarray]
    logits: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], names: list[str], options: Options) -> "ScoredJets":
        """From the tables that `rows_of` gives."""
        labels, weights, *rest = (table := np.concatenate(rows).astype(np.float64)).T
        variables = dict(zip(options.variables, rest, strict=False))
        logits = table[:, 2 + len(options.variables) :]
        return cls(names, labels.astype(int) - 1, weights, variables, logits)

    def signals(self, background: int) -> list[int]:
        signals = [label for label in np.unique(self.labels).tolist() if label != background]
        if not signals or background not in self.labels:
            raise InputError(
                f"The {len(self.labels)} test jets lack the signal or the background. "
                "Give more jets."
            )
        return signals

    def margins(self, signal: int, background: int) -> np.ndarray:
        """They rank as p_signal / (p_signal + p_background) does, but never round to a tie at 1."""
        return self.logits[:, signal] - self.logits[:, background]

    def pair(self, signal: int, background: int, scores: Any = None) -> dict[str, np.ndarray]:
        """The arguments of `metrics` for the jets of those two classes."""
        both = (self.labels == signal) | (self.labels == background)
        scores = (self.margins(signal, background) if scores is None else scores)[both]
        return {
            "labels": self.labels[both] == signal,
            "scores": scores,
            "weights": self.weights[both],
        }


def rows_of(jets: Jets, logits: np.ndarray, options: Options) -> np.ndarray:
    weights = np.ones(len(jets)) if jets.weights is None else jets.weights
    columns = [jets.labels + 1, weights, *weighting.variables(jets, options.variables), logits]
    return np.column_stack(columns).astype(np.float32)


def test_rows(
    tagger: Tagger, splits: Splits, config: ConfigDict, options: Options
) -> list[np.ndarray]:
    """Every process scores a share, and gets all."""
    parts, hosts = [], jax.process_count()
    for jets, places in test_parts(splits, config, hosts):
        rows = rows_of(jets, tagger(jets), options)
        part = np.zeros((SCAN_JETS, rows.shape[1]), np.float32)
        part[places] = rows
        part = multihost_utils.process_allgather(part).sum(axis=0) if hosts > 1 else part
        parts.append(part[part[:, 0] > 0])
    return parts


def stored_figures(
    test: ScoredJets, options: Options
) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """Of the scores that came with the jets. A jet without one fails every cut."""
    found, curves = [], {}
    for column, signal in (each for each in options.compare if each[1] in test.labels):
        scores = np.where(np.isnan(test.variables[column]), -np.inf, test.variables[column])
        pair = test.pair(signal, options.background, scores)
        tagging = dataclasses.asdict(metrics.tagging(threshold=0.5, **pair)) | {"accuracy": None}
        points = (metrics.rejection(efficiency=e, **pair) for e in options.working_points)
        title = {"name": column, "signal": test.names[signal]}
        found.append(title | tagging | {"rejections": list(map(dataclasses.asdict, points))})
        curves[column, test.names[signal]] = metrics.roc(**pair)
    return found, curves


def figures(test: ScoredJets, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures of one tagger, and the ROC curve of each signal class."""
    labels, logits = test.labels, test.logits
    losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(labels)), labels]
    per_class: dict[str, dict[str, Any]] = {}
    curves = {}
    for signal in test.signals(options.background):
        pair = test.pair(signal, options.background)
        tagging = dataclasses.asdict(metrics.tagging(threshold=0.0, **pair))
        points = [
            dataclasses.asdict(metrics.rejection(efficiency=e, **pair))
            for e in options.working_points
        ]
        for point in points:  # From a margin to a probability.
            point["threshold"] = (1 + float(np.tanh(point["threshold"] / 2))) / 2
        per_class[test.names[signal]] = tagging | {"rejections": points}
        curves[test.names[signal]] = metrics.roc(**pair)
    overall: dict[str, Any] = {"loss": float(np.average(losses, weights=test.weights))}
    if len(per_class) == 1:
        overall |= next(iter(per_class.values()))
    else:
        overall["accuracy"] = float(np.average(logits.argmax(1) == labels, weights=test.weights))
        overall["auc"] = metrics.one_versus_one_auc(labels, softmax(logits), test.weights)
    return overall | {"signals": per_class}, curves


def dependence(test: ScoredJets, options: Options, kept: Collection[str]) -> dict[str, Any]:
    """How fixed cuts fare across each variable, and what they do to the background's mass."""
    signals = test.signals(options.background)[:_MOST_SIGNALS]
    points = options.working_points if len(signals) == 1 else options.working_points[:1]
    is_background = test.labels == options.background
    cuts = []
    for signal in signals:
        for point in points:
            found = metrics.rejection(efficiency=point, **test.pair(signal, options.background))
            passes = test.margins(signal, options.background) >= found.threshold
            title = {"signal": test.names[signal], "efficiency": point}
            cuts.append((title, test.labels == signal, passes))
    profiles = {
        name: _profile(test.variables[name], test.weights, is_background, cuts)
        for name in options.against
    }
    sculpting = _sculpting(test.variables[options.mass], test.weights, is_background, cuts)
    titles = {n: n if n in kept else f"Jet {n}, from its particles (GeV)" for n in test.variables}
    return {
        "profiles": {n: {"title": titles[n], **one} for n, one in profiles.items() if one},
        "sculpting": sculpting and {"title": titles[options.mass], **sculpting},
    }


_Cuts = Sequence[tuple[dict[str, Any], np.ndarray, np.ndarray]]  # Title, is signal, passes.


def _profile(
    values: np.ndarray, weights: np.ndarray, is_background: np.ndarray, cuts: _Cuts
) -> dict[str, Any] | None:
    """In bins of equally many background jets."""
    known = values[is_background & np.isfinite(values)]
    if len(np.unique(known)) < 2:
        return None
    count = int(np.clip(len(known) // _JETS_PER_BIN, 3, _MOST_BINS))
    edges = np.unique(np.quantile(known, np.linspace(0, 1, count + 1)))
    bins = [(values >= low) & (values < high) for low, high in itertools.pairwise(edges)]
    bins[-1] |= values == edges[-1]

    def share(members: np.ndarray, passes: np.ndarray) -> dict[str, Any] | None:
        if weights[members].sum() <= 0:
            return None
        return metrics.passing(passes[members], weights[members])._asdict()

    return {
        "edges": edges.tolist(),
        "cuts": [
            title
            | {"background_passing": [share(one & is_background, passes) for one in bins]}
            | {"signal_passing": [share(one & is_signal, passes) for one in bins]}
            for title, is_signal, passes in cuts
        ],
    }


def _sculpting(
    mass: np.ndarray, weights: np.ndarray, is_background: np.ndarray, cuts: _Cuts
) -> dict[str, Any] | None:
    finite = np.isfinite(mass)
    (background,) = np.nonzero(is_background & finite)
    if len(np.unique(mass[background])) < 2:
        return None
    count = int(np.clip(np.sqrt(len(background)), 8, _MOST_MASS_BINS))
    low, high = np.quantile(mass[finite], [0.002, 0.998]).tolist()
    edges = np.histogram_bin_edges(mass[finite], count, (low, high))

    def spectrum(jets: np.ndarray) -> np.ndarray:
        inside = mass[jets].clip(edges[0], edges[-1])
        sums = np.histogram(inside, edges, weights=weights[jets])[0].clip(0)
        return sums / (sums.sum() or 1)

    before, random, after = spectrum(background), np.random.default_rng(0), []
    for title, is_signal, passes in cuts:
        left = background[passes[background]]
        draws = (random.choice(background, len(left), replace=False) for _ in range(_RANDOM_CUTS))
        by_chance = float(np.mean([_jensen_shannon(before, spectrum(one)) for one in draws]))
        after.append(
            title
            | {"jets": len(left), "spectrum": spectrum(left).tolist()}
            | {"signal_spectrum": spectrum(is_signal & finite).tolist()}
            | {"divergence": _jensen_shannon(before, spectrum(left)) if len(left) else None}
            | {"divergence_by_chance": by_chance if len(left) else None}
        )
    return {
        "edges": edges.tolist(),
        "jets": len(background),
        "before": before.tolist(),
        "cuts": after,
    }


def _jensen_shannon(one: np.ndarray, other: np.ndarray) -> float:
    """Jensen and Shannon's, in bits: 0 for equal spectra, and 1 for those that do not overlap."""
    mean = (one + other) / 2
    return sum(float(p[p > 0] @ np.log2(p[p > 0] / mean[p > 0])) for p in (one, other)) / 2
