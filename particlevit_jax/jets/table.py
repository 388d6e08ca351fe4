"""Jets in memory: every particle in one array, without padding."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# The nine OmniLearned columns.
COLUMNS = (
    "delta_eta", "delta_phi", "log_pt", "log_energy", "type",
    "tanh_d0", "d0_error", "tanh_dz", "dz_error",
)  # fmt: skip
ETA, PHI, LOG_PT, LOG_ENERGY, TYPE, D0, D0_ERROR, DZ, DZ_ERROR = range(len(COLUMNS))
TYPES = (
    "hadron-", "muon+", "electron+", "none", "electron-",
    "muon-", "photon", "neutral hadron", "hadron+",
)  # fmt: skip
NO_TYPE = TYPES.index("none")  # Padding, and particles of a set that records no types.
NO_LABEL, BAD_LABEL = -1, -2
MAX_PARTICLES = 150
ORIGINS = ("<entry>", "<jet>")  # Kept columns that say where in its file a jet is, if asked for.
_MANY_JETS = 512


def ranks(counts: np.ndarray) -> np.ndarray:
    """0, 1, ..., count - 1 for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Jets:
    """Jets as the nine OmniLearned columns, one jet's particles after another's.

    The last three fields come from a description. Each of `features` is one more column.
    """

    particles: np.ndarray  # float32 (particles, 9 + features)
    counts: np.ndarray  # int (jets,)
    labels: np.ndarray  # int (jets,); -1 where there is none
    weights: np.ndarray | None = None  # float64 (jets,)
    kept: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Each (jets,).
    features: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.counts)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @property
    def owners(self) -> np.ndarray:
        """The jet that each particle belongs to."""
        return np.repeat(np.arange(len(self)), self.counts)

    def take(self, indices: np.ndarray) -> "Jets":
        counts = self.counts[indices]
        sources = np.repeat(self.starts[indices], counts) + ranks(counts)
        return Jets(self.particles.take(sources, axis=0), counts, *_per_jet(self, indices))

    def hardest(self, limit: int | np.ndarray) -> "Jets":
        """Each jet's `limit` particles of highest pT, whatever order they were stored in."""
        if (self.counts <= limit).all():
            return self
        counts = np.minimum(self.counts, limit)
        sources = np.repeat(self.starts, counts) + ranks(counts)
        if rises_in_pt(self).any():
            sources = np.lexsort((-self.particles[:, LOG_PT], self.owners))[sources]
        return Jets(self.particles.take(sources, axis=0), counts, *_per_jet(self))

    def with_features(self, names: Sequence[str]) -> "Jets":
        """With only these features, in this order."""
        if tuple(names) == self.features:
            return self
        columns = [*range(len(COLUMNS)), *(len(COLUMNS) + self.features.index(n) for n in names)]
        particles = self.particles.take(columns, axis=1)
        return dataclasses.replace(self, particles=particles, features=tuple(names))

    def padded(self, slots: int = MAX_PARTICLES) -> np.ndarray:
        """The (jets, slots, 9) array that OmniLearned stores, and after those any features."""
        jets = self.hardest(slots)
        array = np.zeros((len(jets), slots, self.particles.shape[1]), np.float32)
        array[..., TYPE] = NO_TYPE
        array[np.arange(slots) < jets.counts[:, None]] = jets.particles
        return array

    @classmethod
    def from_padded(
        cls, array: np.ndarray, labels: np.ndarray | None = None, features: Sequence[str] = ()
    ) -> "Jets":
        """From (jets, slots, 4, 5 or 9 + features). A slot is real when its log pT is not 0."""
        real = array[..., LOG_PT] != 0
        width = array.shape[-1]
        particles = np.compress(real.ravel(), array.reshape(-1, width), axis=0)
        if width < len(COLUMNS):
            particles = np.pad(particles, ((0, 0), (0, len(COLUMNS) - width)))
        if width <= TYPE:
            particles[:, TYPE] = NO_TYPE
        return cls(
            particles.astype(np.float32, copy=False),
            real.sum(axis=1),
            np.full(len(array), NO_LABEL) if labels is None else labels,
            features=tuple(features),
        )

    @classmethod
    def join(cls, parts: Sequence["Jets"]) -> "Jets":
        parts = parts or [cls.from_padded(np.zeros((0, 1, len(COLUMNS))))]
        first, weights = parts[0], [part.weights for part in parts if part.weights is not None]
        return cls(
            np.concatenate([part.particles for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate(weights) if weights else None,
            {name: _concatenate([part.kept[name] for part in parts]) for name in first.kept},
            first.features,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class JetViews:
    """Jets that are only located, in memory or in mapped files, so that a batch copies each once.

    A jet is `counts` rows of `particles`, from the row `starts`.
    """

    particles: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None
    kept: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    features: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.counts)

    @classmethod
    def of(cls, jets: Jets) -> "JetViews":
        return cls(jets.particles, jets.starts, jets.counts, *_per_jet(jets))

    @classmethod
    def join(cls, parts: Sequence["JetViews"]) -> "JetViews":
        return parts[0] if len(parts) == 1 else cls.of(Jets.join([p.gathered() for p in parts]))

    def take(self, indices: np.ndarray) -> "JetViews":
        starts, counts = self.starts[indices], self.counts[indices]
        return JetViews(self.particles, starts, counts, *_per_jet(self, indices))

    def laid_out(self, places: np.ndarray, rows: int) -> np.ndarray:
        """`rows` of zeros, with each jet's particles from its row in `places`."""
        source = np.ascontiguousarray(self.particles)
        target = np.zeros((rows, *source.shape[1:]), source.dtype)
        if len(self) < _MANY_JETS:
            within = ranks(self.counts)
            sources = np.repeat(self.starts, self.counts) + within
            target[np.repeat(places, self.counts) + within] = source.take(sources, axis=0)
            return target
        # Jets of one length are copied whole, which is quicker than a particle at a time.
        narrow = self.counts.astype(np.min_scalar_type(self.counts.max()))
        order = np.argsort(narrow, kind="stable")  # A radix sort.
        starts, places, first = self.starts[order], places[order], 0
        for count, jets in enumerate(np.bincount(self.counts).tolist()):
            if count and jets:
                alike = slice(first, first + jets)
                _row_spans(target, count)[places[alike]] = _row_spans(source, count)[starts[alike]]
            first += jets
        return target

    def gathered(self) -> Jets:
        ends = np.cumsum(self.counts)
        particles = self.laid_out(ends - self.counts, int(self.counts.sum()))
        return Jets(particles, self.counts, *_per_jet(self))


def rises_in_pt(jets: Jets) -> np.ndarray:
    """For each particle but the first: whether it follows a softer one of its own jet."""
    owners, log_pt = jets.owners, jets.particles[:, LOG_PT]
    return (log_pt[1:] > log_pt[:-1]) & (owners[1:] == owners[:-1])


def _row_spans(table: np.ndarray, rows: int) -> np.ndarray:
    """A view whose k-th item is the bytes of `rows` rows of `table`, from the k-th."""
    width = table.shape[1] * table.itemsize
    return np.ndarray(len(table) + 1 - rows, f"V{rows * width}", table, 0, (width,))


def _per_jet(jets: Jets | JetViews, indices: np.ndarray | slice = slice(None)) -> tuple[Any, ...]:
    """The fields that follow `counts`, for those of the jets."""
    weights = None if jets.weights is None else jets.weights[indices]
    kept = {name: values[indices] for name, values in jets.kept.items()}
    return jets.labels[indices], weights, kept, jets.features


def _concatenate(columns: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(columns, dtype=common_type([c.dtype for c in columns]), casting="unsafe")


def common_type(kinds: Sequence[Any]) -> np.dtype:
    """NumPy would mix int64 and uint64 as floats, and round the event numbers."""
    common = np.result_type(*kinds)
    whole = all(np.dtype(kind).kind != "f" for kind in kinds)
    return np.dtype(np.int64) if whole and common.kind == "f" else common
