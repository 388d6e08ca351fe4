"""Lays jets out in rows, several to a row, as the model takes them."""

import bisect
import dataclasses
import math

import numpy as np

from foretrain.training.task import Batch
from particlevit_jax.jets.table import Jets, JetViews, ranks

_SLOT_MULTIPLE = 8  # Vector units like it, and cuDNN needs an even length.


@dataclasses.dataclass(frozen=True)
class Packer:
    """Packs any jets into one of a few shapes, since each new shape is compiled anew."""

    row_length: int
    jets_per_row: int
    mean_slots: float  # Per jet, with its class token.
    deviation_slots: float

    @classmethod
    def for_jets(cls, counts: np.ndarray, max_particles: int, row_length: int = 0) -> "Packer":
        """For jets like those with `counts` particles. Rows are by default as short as possible,
        because attention costs each slot in proportion to the row's length."""
        slots = np.minimum(counts, max_particles) + 1
        row_length = row_length or _SLOT_MULTIPLE * math.ceil((max_particles + 1) / _SLOT_MULTIPLE)
        short_jet = np.quantile(slots, 0.2)
        return cls(row_length, int(row_length // short_jet), slots.mean(), slots.std())

    @property
    def cpu_rows(self) -> int:
        """How many rows keep their activations and their attention weights in a core's cache."""
        return max(1, min(512 // self.row_length, 100_000 // self.row_length**2))

    def pack(self, jets: Jets | JetViews, usual_count: int = 0) -> tuple[Batch, np.ndarray]:
        """The batch, and each jet's flat index in its (rows, jets per row) outputs.

        A jet without particles gets no place, and the index -1. With `usual_count`, a short
        batch takes the shape that full ones have.
        """
        views = JetViews.of(jets) if isinstance(jets, Jets) else jets
        (present,) = views.counts.nonzero()
        row, column, offset = self._place(views.counts[present] + 1)
        rows = self._row_count(row.max(initial=0) + 1, max(len(views), usual_count))

        first_slots, slots = row * self.row_length + offset, rows * self.row_length
        counts = views.counts[present]
        particles = views.take(present).laid_out(first_slots + 1, slots)
        changes = np.zeros(slots + 1, np.int32)
        changes[first_slots] = column + 1
        changes[first_slots + 1 + counts] -= column + 1
        segments = np.cumsum(changes[:-1], dtype=np.int32)

        places = np.full(len(views), -1)
        places[present] = row * self.jets_per_row + column
        labels = np.zeros(rows * self.jets_per_row, np.int32)
        weights = np.zeros(rows * self.jets_per_row, np.float32)
        labels[places[present]], weights[places[present]] = views.labels[present], 1
        batch = {
            "particles": particles.reshape(rows, self.row_length, -1),
            "segments": segments.reshape(rows, -1),
            "labels": labels.reshape(rows, -1),
            "weights": weights.reshape(rows, -1),
        }
        return batch, places

    def _place(self, sizes: np.ndarray) -> np.ndarray:
        """Each jet's row, its number in the row and its first slot: best fit, largest first."""
        if self.jets_per_row == 1:
            return np.stack([np.arange(len(sizes)), 0 * sizes, 0 * sizes])
        # Rows that are alike and adjacent are filled together, so the loop is not over jets.
        open_rows: list[tuple[int, int, int, int]] = []  # Free slots, first row, rows, jets held.
        moves: list[int] = []
        length, most, next_row = self.row_length, self.jets_per_row, 0
        tally = np.bincount(sizes).tolist()
        present = np.flatnonzero(tally).tolist()
        for size in reversed(present):
            left, wanted = tally[size], (size,)
            while left:
                tightest = bisect.bisect_left(open_rows, wanted)
                is_new = tightest == len(open_rows)
                free, first, count, held = (
                    (length, next_row, left, 0) if is_new else open_rows.pop(tightest)
                )
                each = 1 if free < 2 * size else min(free // size, most - held, left)
                filled = count if count * each <= left else left // each
                moves += filled * each, each, first, held, length - free, size
                left -= filled * each
                if free - each * size >= present[0] and held + each < most:
                    bisect.insort(open_rows, (free - each * size, first, filled, held + each))
                if is_new:
                    next_row += filled
                elif filled < count:
                    bisect.insort(open_rows, (free, first + filled, count - filled, held))
        jets, *move = np.array(moves, np.int64).reshape(-1, 6).T
        each_J, first_J, held_J, used_J, size_J = np.repeat(move, jets, axis=1)
        down, along = np.divmod(ranks(jets), each_J)
        places = np.empty((3, len(sizes)), np.int64)
        order = np.argsort(-sizes.astype(np.int16), kind="stable")  # A radix sort.
        places[:, order] = first_J + down, held_J + along, used_J + along * size_J
        return places

    def _row_count(self, needed: int, jets: int) -> int:
        """The first rung that holds `needed` rows. Most batches fit the lowest one."""
        if self.jets_per_row == 1:
            return max(jets, 1)
        typical = max(jets * self.mean_slots / self.row_length * 1.02, jets / self.jets_per_row)
        spread = math.sqrt(jets) * self.deviation_slots / self.row_length
        rung, gap = math.ceil(typical + spread / 2), max(2.5 * spread, 0.04 * typical, 1)
        while rung < needed:
            rung, gap = math.ceil(rung + gap), 2 * gap
        return max(min(rung, jets), 1)
