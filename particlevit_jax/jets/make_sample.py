"""Writes the embedded jets from simulated ones. `sample.py` has the commands."""

import sys
from pathlib import Path

import numpy as np

from particlevit_jax.jets.feed.corpus import Corpus
from particlevit_jax.jets.files import find_files
from particlevit_jax.jets.sample import PARTICLES, encode


def main(simulated: str, out: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    for split, files in find_files(simulated).items():
        corpus = Corpus.open(files, max_particles=PARTICLES)
        arrays = encode(corpus.load(), corpus.class_names)
        np.savez_compressed(Path(out, f"{split}.npz"), allow_pickle=False, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
