"""Backbones on 2,000 real top-tagging jets, beside training from scratch and gradient boosting.

    python benchmarks/top_tagging.py [--json] [--backbones jets-base,jets-small] [--workdir DIR]

The jets are written as ROOT ntuples in MeV, and read through a description. In each of five folds,
400 jets are the test, and the rest train, less the tenth that chooses when to stop. Boosting gets
the mass, pT, multiplicity, girth, pT dispersion, N-subjettiness and energy correlations.

`--simulated DIR` uses the jets of `foretrain jets simulate --classes top,quark,gluon` instead, made
to look measured. Backbones are chosen on those. In the JSON, `speedup` is the baseline's 1 - AUC
over that of the first backbone.
"""

from pathlib import Path

import awkward
import numpy as np
import uproot
from measuring import option_parser, require_data
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingClassifier

import particlevit_jax
from foretrain.io import terminal
from particlevit_jax import finetuning
from particlevit_jax.jets.feed.splits import open_splits
from particlevit_jax.jets.kinematics import pt_and_mass
from particlevit_jax.jets.table import TYPES

FOLDS, JETS = 5, 2000
DESCRIPTION = """files = "*.root"
tree = "Analysis"
unit = "MeV"
keep = ["event_number", "jet_pt"]

[particles]
pt = "c_pt"
eta = "c_eta"
phi = "c_phi"
energy = "c_e"

[classes]
QCD = "truth == 0"
top = "truth == 1"
"""


def real_jets():
    """Each jet's particles as rows of pT, eta, phi and energy in GeV, and the labels."""
    arrays, jets = np.load(require_data("jets/top_2000.npz")), []
    for vectors in arrays["four_vectors"].astype(float):
        px, py, pz, energy = vectors[vectors[:, 3] > 0].T
        pt = np.hypot(px, py)
        jets.append(np.column_stack([pt, np.arcsinh(pz / pt), np.arctan2(py, px), energy]))
    return jets, arrays["labels"]


def simulated_jets(folder):
    """Without types, with a tenth of the tracks lost, and with neutrals in calorimeter cells."""
    random, simulated, jets = np.random.default_rng(0), particlevit_jax.read_jets(folder), []
    is_top = simulated.labels == 0
    chosen = [random.choice(np.flatnonzero(is_top == k), JETS // 2, replace=False) for k in (0, 1)]
    for row in (rows := np.concatenate(chosen)):
        eta, phi, log_pt, log_energy, kind = simulated.take(np.array([row])).particles[:, :5].T
        pt, eta = np.exp(log_pt), eta + np.arccosh(max(np.exp(log_energy[0] - log_pt[0]), 1))
        is_photon = kind == TYPES.index("photon")
        is_track = (
            ~is_photon & (kind != TYPES.index("neutral hadron")) & (random.random(len(pt)) < 0.9)
        )
        cell = np.where(is_track, 1e-6, np.where(is_photon, 0.02, 0.1))
        keys = np.column_stack([np.round(eta / cell) * cell, np.round(phi / cell) * cell, cell])
        cells, members = np.unique(keys, axis=0, return_inverse=True)
        pt = np.bincount(members, pt)
        pt *= random.lognormal(0, np.where(cells[:, 2] < 0.1, 0.02, 0.6 / np.sqrt(pt + 1)))
        eta, phi = cells[:, :2].T
        jets.append(np.column_stack([pt, eta, phi, pt * np.cosh(eta)])[pt > 0.5])
    return jets, is_top[rows].astype(np.int8)


def write_ntuple(path, jets, labels, rows):
    own = [jets[row] for row in rows]
    columns, counts = np.concatenate(own) * [1e3, 1, 1, 1e3], [len(jet) for jet in own]
    branches = {
        name: awkward.unflatten(values.astype(np.float32), counts)
        for name, values in zip(("c_pt", "c_eta", "c_phi", "c_e"), columns.T, strict=True)
    }
    pt = [1e3 * abs(jet[:, 0] @ np.exp(1j * jet[:, 2])) for jet in own]
    with uproot.recreate(path) as file:
        about = {"event_number": rows, "jet_pt": np.float32(pt), "truth": labels[rows]}
        file.mktree("Analysis", about | branches)


def write_folds(workdir, jets, labels):
    order = np.random.default_rng(0).permutation(len(jets))
    for fold, test in enumerate(np.array_split(order, FOLDS)):
        if not (path := workdir / f"fold_{fold}" / "jets.toml").exists():
            write_ntuple(path.with_name("test.root"), jets, labels, test)
            write_ntuple(path.with_name("train.root"), jets, labels, order[~np.isin(order, test)])
            path.write_text(DESCRIPTION)
        yield path


def shapes(jet):
    places, pt = jet.particles[:, :2].astype(float), np.exp(jet.particles[:, 2].astype(float))
    share, radius = pt / pt.sum(), np.hypot(*places.T)
    taus = [share @ radius]
    for prongs in (2, 3, 4):
        axes = KMeans(min(prongs, len(pt)), n_init=3, random_state=0).fit(places, sample_weight=pt)
        taus.append(share @ axes.transform(places).min(axis=1) + 1e-9)
    pairs = np.linalg.norm(places[:, None] - places, axis=-1) * share
    e2, e3 = share @ pairs.sum(axis=1) / 2, np.trace(pairs @ pairs @ pairs) / 6
    ratios = [*np.divide(taus[1:], taus[:-1]), e3 / e2**2, e3 / e2**3]
    sums = np.concatenate(list(pt_and_mass(jet).values()))
    return [*sums, len(pt), np.linalg.norm(share), e2, *taus, *ratios]


def boosting(folds):
    known = {}

    def table(jets):
        for row, event in enumerate(events := jets.kept["event_number"]):
            known[event] = known.get(event) or shapes(jets.take(np.array([row])))
        return np.array([known[event] for event in events]), jets.labels

    for path in folds:
        sets = open_splits(path, hold_out=finetuning.default_config().data.hold_out).sets
        train, val, test = (table(sets[name]) for name in ("train", "val", "test"))
        trees = HistGradientBoostingClassifier(
            learning_rate=0.03, max_iter=1000, max_depth=4, early_stopping=True, random_state=0
        ).fit(*train, X_val=val[0], y_val=val[1])
        yield particlevit_jax.metrics.tagging(test[1], trees.predict_proba(test[0])).auc


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--backbones", default="jets-base,jets-small")
    parser.add_argument("--simulated", type=Path)
    parser.add_argument("--workdir", type=Path, default="runs/top-tagging")
    options = parser.parse_args()
    workdir = options.workdir / ("simulated" if options.simulated else "real")
    jets = simulated_jets(options.simulated) if options.simulated else real_jets()
    folds, backbones = list(write_folds(workdir, *jets)), options.backbones.split(",")

    def tuned(backbone, name):
        scratch = name == "from-scratch"
        for path in folds:
            run = path.with_name(Path(name).name)
            yield particlevit_jax.finetune(backbone, path, run, from_scratch=scratch)["auc"]

    aucs = {backbone: list(tuned(backbone, backbone)) for backbone in backbones}
    aucs |= {
        "from-scratch": list(tuned(backbones[0], "from-scratch")),
        "boosting": list(boosting(folds)),
    }
    ours = np.array(aucs[backbones[0]])
    if options.json:
        cases = [
            {
                "name": backbones[0],
                "baseline": name,
                "speedup": (1 - np.mean(v)) / (1 - ours.mean()),
            }
            | {"auc": ours.mean(), "baseline_auc": np.mean(v)}
            for name, v in list(aucs.items())[1:]
        ]
        terminal.print_json({"cases": cases, "folds": aucs})
        return

    def mean(values):
        return f"{np.mean(values):.4f} ± {np.std(values, ddof=1) / np.sqrt(FOLDS):.4f}"

    terminal.print_table(
        ["", "AUC ± error of the mean", f"below {backbones[0]}, fold by fold"],
        [[name, mean(v), mean(ours - v)] for name, v in aucs.items()],
    )


if __name__ == "__main__":
    main()
