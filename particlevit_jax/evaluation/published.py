"""Published results on the two tagging benchmarks, and whether a set of jets is one of them.

The figures are transcribed from other papers' tables, not from the originals.
"""

from typing import NamedTuple

import numpy as np

from particlevit_jax.jets.feed.splits import Splits
from particlevit_jax.jets.table import NO_TYPE, TYPE


class Published(NamedTuple):
    model: str
    accuracy: float
    auc: float
    r50: float
    r30: float


RESULTS = {
    "top": (
        Published("Plain transformer, 2M", 0.9393, 0.9855, 389, 1613),
        Published("ParticleNet", 0.940, 0.9858, 397, 1615),
        Published("ParT", 0.940, 0.9858, 413, 1602),
        Published("L-GATr", 0.9423, 0.9870, 540, 2240),
        Published("ParT, fine-tuned", 0.944, 0.9877, 691, 2766),
        Published("OmniLearned-m", 0.944, 0.9880, 656, 3208),
        Published("OmniLearned-l", 0.944, 0.9880, 688, 3486),
    ),
    # With the particle types that a detector can tell apart, as ours are.
    "quark/gluon": (
        Published("ParticleNet", 0.840, 0.9116, 39.8, 98.6),
        Published("ParT", 0.840, 0.9121, 41.3, 101.2),
        Published("ParT, fine-tuned", 0.843, 0.9151, 42.4, 107.9),
        Published("OmniLearned-m", 0.845, 0.9162, 43.2, 111.2),
    ),
}
_SLACK = 20  # ParT's conversions lose the last jet of each file.


def benchmark_of(splits: Splits, test_labels: np.ndarray) -> str | None:
    """The benchmark whose full test set this is. A subset, a cut or a relative is none."""
    if splits.survey.counts.max() < 80 or set(np.unique(test_labels).tolist()) != {0, 1}:
        return None
    tested, signal = len(test_labels), int(test_labels.sum())
    if abs(tested - 404_000) <= _SLACK and abs(signal - 202_086) <= _SLACK:
        return "top"
    total = sum(entry.jets for entry in splits.files.values())
    typed = (splits.survey.particles[:, TYPE] != NO_TYPE).all()
    relative = any(word in name.lower() for name in splits.files for word in ("withbc", "herwig"))
    whole = abs(total - 2_000_000) <= _SLACK and abs(tested - 200_000) <= 1000
    return "quark/gluon" if whole and typed and not relative else None
