"""The seeded order of jets: each once per pass, mixed across files, and the same for any hosts.

The jet at a position is a pure function of the seed, so resuming reads nothing that came before.
"""

import concurrent.futures
import functools
from typing import Any

import numpy as np

from foretrain.io import InputError
from particlevit_jax.jets.feed.corpus import COUNT, FILE, START, Corpus
from particlevit_jax.jets.feed.prepared import prepare_if_there_is_room
from particlevit_jax.jets.table import Jets, JetViews, ranks

# A window is read as this many lanes, which take turns to supply a jet. Hosts share out the
# lanes, so each reads only its own jets, and the order does not depend on how many there are.
LANES = 256
WINDOW_JETS = 2**17


class Stream:
    """Jets in memory are shuffled whole. A corpus is shuffled a window of blocks at a time."""

    def __init__(self, jets: Jets | Corpus, seed: int, window: int = WINDOW_JETS) -> None:
        self._jets, self._seed, self._size, self._window_jets = jets, seed, len(jets), window
        self._windows = 1 if isinstance(jets, Jets) else -(-self._size // window)
        self._loader = concurrent.futures.ThreadPoolExecutor(1)
        self._loaded: dict[tuple[int, int, int], concurrent.futures.Future] = {}
        self._block_order = functools.lru_cache(1)(self._draw_block_order)
        self._tried_to_prepare = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._jets, self._seed, self._window_jets)

    def prepare(self) -> None:
        """Makes later windows of a corpus quick to read, if there is room."""
        if isinstance(self._jets, Corpus) and not self._tried_to_prepare:
            self._tried_to_prepare = True
            prepare_if_there_is_room(self._jets.entries)

    def take(self, start: int, stop: int, host: int = 0, hosts: int = 1) -> tuple[Jets, np.ndarray]:
        """This host's jets among the positions `start` to `stop`, and the position of each."""
        views, positions = self.locate(start, stop, host, hosts)
        return views.gathered(), positions

    def locate(self, start: int, stop: int, host: int, hosts: int) -> tuple[JetViews, np.ndarray]:
        if hosts > LANES and isinstance(self._jets, Corpus):
            raise InputError(
                f"{hosts} processes is more than the {LANES} that can share a corpus. "
                "Give each process more devices."
            )
        parts, positions = [], []
        while start < stop:
            window = self._window_at(start)
            first, last = self._edge(window), self._edge(window + 1)
            wanted = np.arange(start, min(stop, last))
            offsets = wanted - first
            turn = offsets % LANES if isinstance(self._jets, Corpus) else wanted
            mine = turn % hosts == host
            jets, rows = self._window(window, host, hosts)
            parts.append(jets.take(rows[offsets[mine]]))
            positions.append(wanted[mine])
            start = last
        return JetViews.join(parts), np.concatenate(positions)

    def _edge(self, window: int) -> int:
        """The first position of a window. Windows count on through the passes."""
        return window * self._size // self._windows

    def _window_at(self, position: int) -> int:
        return ((position + 1) * self._windows - 1) // self._size

    def _window(self, window: int, host: int, hosts: int) -> tuple[JetViews, np.ndarray]:
        """Keeps two windows in memory: this one, and the next as it loads."""
        keys = [(window, host, hosts), (window + 1, host, hosts)]
        self._loaded = {key: self._loaded[key] for key in keys if key in self._loaded}
        for key in keys:
            if key not in self._loaded:
                self._loaded[key] = self._loader.submit(self._load, *key)
        return self._loaded[keys[0]].result()

    def _load(self, window: int, host: int, hosts: int) -> tuple[JetViews, np.ndarray]:
        """This host's jets of a window, and the row among them of each offset that is its own."""
        if isinstance(self._jets, Jets):
            order = np.random.default_rng((self._seed, window)).permutation(self._size)
            return JetViews.of(self._jets), order
        epoch = window // self._windows
        blocks, ends = self._block_order(epoch)
        size = self._edge(window + 1) - self._edge(window)
        lane_sizes = (size - np.arange(LANES) + LANES - 1) // LANES
        lane_starts = self._edge(window) - epoch * self._size + np.cumsum(lane_sizes) - lane_sizes

        rows, held = np.zeros(size, np.int64), 0
        for lane, count in list(enumerate(lane_sizes.tolist()))[host::hosts]:
            shuffle = np.random.default_rng((self._seed, window, lane))
            rows[lane::LANES] = held + shuffle.permutation(count)
            held += count
        pieces = _cut(blocks, ends, lane_starts[host::hosts], lane_sizes[host::hosts])
        return self._jets.locate(pieces), rows

    def _draw_block_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in the order of one pass, and the position at which each ends.

        Each file is spread evenly over the pass, so that every window holds the classes in their
        true proportions even when a file holds only one.
        """
        assert isinstance(self._jets, Corpus)
        blocks, random = self._jets.blocks, np.random.default_rng((self._seed, epoch, LANES))
        per_file = np.bincount(blocks[:, FILE])
        times = [(random.permutation(n) + random.random(n)) / n for n in per_file if n]
        blocks = blocks[np.argsort(np.concatenate(times))]
        return blocks, np.cumsum(blocks[:, COUNT], dtype=np.int64)


def _cut(blocks: np.ndarray, ends: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The pieces of `blocks` that hold `sizes` positions from each of `starts` in turn."""
    starts, stops = starts[sizes > 0], (starts + sizes)[sizes > 0]
    first, last = np.searchsorted(ends, [starts, stops - 1], side="right")
    spanned = last + 1 - first
    chosen = np.repeat(first, spanned) + ranks(spanned)
    pieces, end = blocks[chosen], ends[chosen]
    begin = np.maximum(end - pieces[:, COUNT], np.repeat(starts, spanned))
    pieces[:, START] += begin - (end - pieces[:, COUNT])
    pieces[:, COUNT] = np.minimum(end, np.repeat(stops, spanned)) - begin
    return pieces
