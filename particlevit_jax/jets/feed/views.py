"""Jets that are only located, in memory or in mapped files, so that a batch copies each once."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from particlevit_jax.jets.table import Jets, about, ranks

_MANY_JETS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class JetViews:
    """A jet is `counts` rows of `particles`, from the row `starts`."""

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
        return cls(jets.particles, jets.starts, jets.counts, *about(jets))

    @classmethod
    def join(cls, parts: Sequence["JetViews"]) -> "JetViews":
        return parts[0] if len(parts) == 1 else cls.of(Jets.join([p.gathered() for p in parts]))

    def take(self, indices: np.ndarray) -> "JetViews":
        return JetViews(
            self.particles, self.starts[indices], self.counts[indices], *about(self, indices)
        )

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
        order = np.argsort(
            self.counts.astype(np.min_scalar_type(self.counts.max())), kind="stable"
        )  # A radix sort.
        starts, places, first = self.starts[order], places[order], 0
        for count, jets in enumerate(np.bincount(self.counts).tolist()):
            if count and jets:
                alike = slice(first, first + jets)
                _stretches(target, count)[places[alike]] = _stretches(source, count)[starts[alike]]
            first += jets
        return target

    def gathered(self) -> Jets:
        ends = np.cumsum(self.counts)
        particles = self.laid_out(ends - self.counts, int(self.counts.sum()))
        return Jets(particles, self.counts, *about(self))


def _stretches(table: np.ndarray, rows: int) -> np.ndarray:
    """A view whose k-th item is the bytes of `rows` rows of `table`, from the k-th."""
    width = table.shape[1] * table.itemsize
    return np.ndarray(len(table) + 1 - rows, f"V{rows * width}", table, 0, (width,))
