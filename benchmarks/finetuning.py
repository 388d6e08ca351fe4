"""`jets-small` fine-tuned on quarks and gluons, beside training from scratch and gradient boosting.

    python benchmarks/finetuning.py [--json] [--seeds 5] [--workdir DIR]

All three see the same ten particles of the same training jets, choose on the same validation jets,
and are scored on the same test jets. Boosting gets every particle's columns in order of pT, and
four sums over the jet. In the JSON, `speedup` is the baseline's 1 - AUC over ours.
"""

from pathlib import Path

import numpy as np
from measuring import option_parser, require_data
from sklearn.ensemble import HistGradientBoostingClassifier

import particlevit_jax
from foretrain.io import terminal
from particlevit_jax import finetuning
from particlevit_jax.jets.feed.splits import open_splits

FIGURES = ("accuracy", "auc", "r50", "r30")


def features(jets):
    padded = jets.padded(10)[..., :5].astype(float)
    order = np.argsort(np.where(padded[..., 2] != 0, -padded[..., 2], np.inf), axis=1)
    padded = np.take_along_axis(padded, order[..., None], axis=1)
    eta, phi, log_pt, _, kind = np.moveaxis(padded, -1, 0)
    pt, distance = np.exp(log_pt) * (log_pt != 0), np.hypot(eta, phi)
    energy, *momentum = (pt * [np.cosh(eta), np.sinh(eta), np.cos(phi), np.sin(phi)]).sum(axis=-1)
    mass = np.sqrt(np.maximum(energy**2 - np.square(momentum).sum(axis=0), 0))
    total = pt.sum(axis=1)
    sums = [mass, total, (pt * distance).sum(axis=1) / total, np.linalg.norm(pt, axis=1) / total]
    return np.column_stack([eta, phi, log_pt, kind, distance, *sums])


def boosting(data, seeds):
    sets = open_splits(data, hold_out=finetuning.default_config().data.hold_out).sets
    train, val, test = ((features(sets[n]), sets[n].labels) for n in ("train", "val", "test"))
    for seed in range(seeds):
        trees = HistGradientBoostingClassifier(
            learning_rate=0.03,
            max_iter=1000,
            max_features=0.3,
            early_stopping=True,
            random_state=seed,
        )
        trees.fit(*train, X_val=val[0], y_val=val[1])
        yield vars(particlevit_jax.metrics.tagging(test[1], trees.predict_proba(test[0])))


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workdir", type=Path, default="runs/finetuning")
    options = parser.parse_args()
    data = require_data("jets/qg_leading10.npz")

    seeds = {
        name: particlevit_jax.finetune(
            "jets-small", data, options.workdir / name, seeds=options.seeds, from_scratch=scratch
        )["seeds"]
        for name, scratch in (("fine-tuned", False), ("from-scratch", True))
    }
    seeds["boosting"] = list(boosting(data, options.seeds))
    figures = {
        name: {key: [seed[key] for seed in runs] for key in FIGURES} for name, runs in seeds.items()
    }
    if options.json:
        aucs = {name: np.mean(values["auc"]) for name, values in figures.items()}
        ours = aucs.pop("fine-tuned")
        cases = [
            {"name": data.stem, "baseline": name, "speedup": (1 - auc) / (1 - ours)}
            | {"auc": ours, "baseline_auc": auc}
            for name, auc in aucs.items()
        ]
        terminal.print_json({"cases": cases, "seeds": figures})
        return
    terminal.print_table(
        ["", *FIGURES],
        [
            [name, *(f"{np.mean(v):.4g} ± {np.std(v, ddof=1):.2g}" for v in values.values())]
            for name, values in figures.items()
        ],
    )


if __name__ == "__main__":
    main()
