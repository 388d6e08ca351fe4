"""Reading, mixing and packing OmniLearned HDF5, beside a loader that asks h5py for each jet.

    python benchmarks/readers.py [--json] [--storage uncompressed,gzip] [--release CHECKOUT]

The files are written here: one class each, 150 slots, 40 particles a jet on average. They are in
the page cache, so this measures the CPU and not the disk. Ours is timed after a first pass, which
prepares them. The baseline keeps its files open, reads one shuffled row at a time and pads to the
batch's longest jet. `--release` times another checkout of foretrain on the same files.

The `described` cases read a file of ROOT and of Parquet for the first time, indexing included: in
JetClass's layout, and the same jets as pT, eta, phi and energy in MeV, through a description with a
cut, a weight and a kept column. `--storage ""` runs only those.
"""

import collections
import itertools
import os
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measuring import cpu_seconds, option_parser, run_python, wall_seconds

from foretrain.io import terminal

FILES, JETS_PER_FILE, BATCH = 8, 40_000, 4096
# The compressed files have small chunks, the kindest layout for the baseline.
STORAGE = {
    "uncompressed": {},
    "gzip": {"compression": "gzip", "chunks": (16, 150, 9)},
    "blosc": {"compression": "blosc", "chunks": (16, 150, 9)},
}
DESCRIPTION = """files = "own.{suffix}"
unit = "MeV"
select = "jet_pt > 0"
weight = "w"
keep = ["event_number"]
particles = {{ pt = "c_pt", eta = "c_eta", phi = "c_phi", energy = "c_e" }}
classes = {{ gluon = "truth == 0", quark = "truth == 1" }}
"""


def write_corpus(folder, storage):
    if storage.get("compression") == "blosc":
        import hdf5plugin

        storage = {**storage, **hdf5plugin.Blosc()}
    random = np.random.default_rng(0)
    real = np.arange(150) < random.gamma(5, 8, (JETS_PER_FILE, 1)).clip(1, 150)
    data = np.zeros((JETS_PER_FILE, 150, 9), np.float32)
    data[real] = random.normal(size=(real.sum(), 9))
    data[real, 4] = random.choice([0, 6, 7, 8], real.sum())
    folder.mkdir()
    for label in range(FILES):
        with h5py.File(folder / f"class_{label}.h5", "w") as file:
            file.create_dataset("data", data=data, **storage)
            file["pid"] = np.full(JETS_PER_FILE, label)


def batches_of(folder):
    import particlevit_jax

    config = particlevit_jax.default_config()
    config.batch_size, config.data.path = BATCH, str(folder)
    return particlevit_jax.build_task(config).batches


def ours(folder, passes):
    """Jets per CPU second, all threads counted."""
    batches, steps = batches_of(folder), FILES * JETS_PER_FILE // BATCH

    def read(first, last):
        return sum(batches(step, 0, 1)["weights"].sum() for step in range(first, last))

    read(0, steps)
    seconds, jets = cpu_seconds(lambda: read(steps, steps * (1 + passes)))
    return float(jets / seconds)


def with_workers(folder, workers):
    """Jets per second of the wall clock, in spans of eight steps."""
    from foretrain.training.hosts.readers import read_ahead

    spans = read_ahead(
        batches_of(folder), (range(k, k + 8) for k in range(0, 800, 8)), 0, 1, workers
    )
    collections.deque(itertools.islice(spans, 20), 0)
    seconds, jets = wall_seconds(lambda: sum(b["weights"].sum() for _, own in spans for b in own))
    return float(jets / seconds)


def per_jet(folder):
    files = [h5py.File(path) for path in sorted(folder.iterdir())]
    sets, random = [(file["data"], file["pid"]) for file in files], np.random.default_rng(0)

    def read_batch():
        places = random.integers((FILES, JETS_PER_FILE), size=(BATCH, 2)).tolist()
        jets = [(sets[file][0][row], sets[file][1][row]) for file, row in places]
        particles, labels = map(np.stack, zip(*jets, strict=True))
        return particles[:, : np.count_nonzero(particles[..., 2], axis=1).max()], labels

    return BATCH / cpu_seconds(read_batch)[0]


def linked(folder, times):
    (larger := folder.with_name(f"{folder.name}-{times}")).mkdir()
    for path in folder.iterdir():
        for copy in range(times):
            (larger / f"{path.stem}_{copy}.h5").hardlink_to(path)
    return larger


def write_both_layouts(folder, suffix):
    import awkward
    import uproot

    random, size = np.random.default_rng(0), 2 * JETS_PER_FILE
    counts, truth = random.gamma(5, 8, size).clip(1, 150).astype(int), random.integers(2, size=size)
    owners = np.repeat(np.arange(size), counts)
    pt = random.lognormal(1.3, 1.4, len(owners))
    pt = pt[np.lexsort((-pt, owners))]
    eta, phi = random.uniform(-2, 2, (2, size))[:, owners] + random.normal(0, 0.2, (2, len(pt)))
    vector = pt * np.cos(phi), pt * np.sin(phi), pt * np.sinh(eta), pt * np.cosh(eta)

    def lists(names, columns):
        jagged = (awkward.unflatten(column.astype(np.float32), counts) for column in columns)
        return dict(zip(names.split(), jagged, strict=True))

    own = lists("c_pt c_eta c_phi c_e", (1e3 * pt, eta, phi, 1e3 * vector[3]))
    own |= {"truth": truth, "w": random.random(size), "event_number": np.arange(size)}
    own |= {"jet_pt": 1e3 * np.bincount(owners, pt)}
    built_in = lists("part_px part_py part_pz part_energy", vector) | {"label": truth}
    for name, table in (("own", own), ("built_in", built_in)):
        if suffix == "parquet":
            awkward.to_parquet(awkward.Array(table), folder / f"{name}.parquet")
            continue
        with uproot.recreate(folder / f"{name}.root") as file:
            file.mktree("tree", {key: values[:4000] for key, values in table.items()})
            for start in range(4000, size, 4000):
                file["tree"].extend({key: v[start : start + 4000] for key, v in table.items()})
    (folder / "own.toml").write_text(DESCRIPTION.format(suffix=suffix))


def described(folder, suffix):
    """The best of five first readings, taken in turns."""
    import particlevit_jax

    write_both_layouts(folder, suffix)
    speeds = collections.defaultdict(list)
    for _, name in itertools.product(range(5), ("own.toml", f"built_in.{suffix}")):
        for path in folder.glob(f"*.{suffix}"):
            path.touch()  # So that it is indexed anew.
        seconds, jets = cpu_seconds(lambda name=name: particlevit_jax.read_jets(folder / name))
        speeds[name].append(len(jets) / seconds)
    ours, theirs = map(max, speeds.values())
    return {
        "name": f"described {suffix}",
        "baseline": "built-in layout",
        "jets_per_second": ours,
        "baseline_jets_per_second": theirs,
        "speedup": ours / theirs,
    }


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--storage", default=",".join(STORAGE))
    parser.add_argument("--release", type=Path, help="another checkout, as a second baseline")
    parser.add_argument("--one", nargs=2, metavar=("FOLDER", "PASSES"), help="time our reader")
    options = parser.parse_args()
    if options.one:
        print(ours(options.one[0], int(options.one[1])))
        return

    cases = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folders = {name: Path(scratch, name) for name in options.storage.split(",") if name}
        for name, folder in folders.items():
            write_corpus(folder, STORAGE[name])
        for name, first in list(folders.items())[:1]:
            folders[f"{name}, 8 times the files"] = linked(first, 8)
        for name, folder in folders.items():
            cost, output = run_python(__file__, "--one", folder, 8 if "times" in name else 3)
            baselines = {"h5py per jet": per_jet(folder)}
            if options.release:
                theirs = run_python(__file__, "--one", folder, 1, PYTHONPATH=str(options.release))
                baselines["release"] = float(theirs[1])
            own = {"name": name, "jets_per_second": float(output), "megabytes": cost["megabytes"]}
            cases += [
                own | {"baseline": k, "baseline_jets_per_second": v, "speedup": float(output) / v}
                for k, v in baselines.items()
            ]
        workers = {count: with_workers(first, count) for count in (1, 2) if folders}
        cases += [described(Path(scratch), suffix) for suffix in ("root", "parquet")]
    if options.json:
        terminal.print_json({"cases": cases, "workers": workers})
        return
    keys = ("jets_per_second", "megabytes", "baseline_jets_per_second")
    terminal.print_table(
        ("files", "baseline", "jets per CPU second", "peak MB", "the baseline's", "speed-up"),
        [
            (
                c["name"],
                c["baseline"],
                *(f"{c[k]:,.0f}" if k in c else "" for k in keys),
                f"{c['speedup']:.2f}",
            )
            for c in cases
        ],
    )
    if workers:
        print(f"\nJets a second: one worker {workers[1]:,.0f}, and two {workers[2]:,.0f}.")


if __name__ == "__main__":
    main()
