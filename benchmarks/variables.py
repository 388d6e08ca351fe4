"""Predictions from tables with further variables, beside each paper's own law on the same runs.

    python benchmarks/variables.py [--json] [--only NAME]

Errors are the mean of |predicted / observed - 1|. In the JSON, `speedup` is the baseline's error
over ours, or for an order, our rank correlation over its.
"""

import time

import numpy as np
import pandas as pd
from measuring import option_parser, require_data
from scipy import optimize, stats
from sklearn.ensemble import HistGradientBoostingRegressor

import fitting
from foretrain.io import terminal


def table(name):
    return pd.read_csv(require_data(name if "/" in name else f"variables/{name}.csv"))


def least_squares(law, start, known, asked):
    def residuals(x):
        return np.log(np.maximum(law(x, known), 1e-9) / known["loss"])

    found = optimize.least_squares(residuals, start, loss="huber", f_scale=1e-2, max_nfev=300)
    return np.asarray(law(found.x, asked))


def data_constrained(known, asked):
    """Muennighoff et al. (2023)."""
    found = fitting.fit(known, law="data-constrained", resamples=0)
    return found.loss(asked["params"], asked["tokens"], asked["unique_tokens"])


def routed(known, asked):
    """Clark et al. (2022): bilinear in the logarithms of size and of a saturating expert count."""

    def law(x, runs):
        first, most = np.exp(x[4:])
        experts = -np.log(1 / (runs["experts"] - 1 + 1 / (1 / first - 1 / most)) + 1 / most)
        size = np.log(runs["params"] / 1e8)
        return np.exp(x[0] + x[1] * size + x[2] * experts + x[3] * size * experts)

    return least_squares(law, [1, -0.08, -0.03, 0.002, 0.6, 6], known, asked)


def additive_mixture(known, asked):
    """Shukor et al. (2025): Chinchilla's law, plus the inverse of a sum of powers of weights."""
    count = known.filter(regex="^w_").shape[1]

    def law(x, runs):
        floor, a, alpha, b, beta, *rest = np.exp(x)
        mixed = runs.filter(regex="^w_").to_numpy() ** rest[count:] @ rest[:count]
        sizes = a * (runs["params"] / 1e8) ** -alpha + b * (runs["tokens"] / 1e9) ** -beta
        return floor + sizes + 1 / mixed

    return least_squares(
        law, np.log([1, 0.5, 0.3, 1, 0.4, *[1] * count, *[0.5] * count]), known, asked
    )


def boosted(known, asked):
    """RegMix's regression, with scikit-learn's trees in place of LightGBM's."""
    trees = HistGradientBoostingRegressor(max_iter=1000, learning_rate=0.01, min_samples_leaf=5)
    trees.fit(known.filter(regex="^w_"), known["loss"])
    return trees.predict(asked.filter(regex="^w_"))


def unaware(known, asked):
    plain = ["params", "tokens", "loss"]
    return fitting.fit(known[plain], resamples=0).predict_table(asked[plain]).loss


def split(runs, is_known, is_asked=None):
    return runs[is_known], runs[~is_known if is_asked is None else is_asked]


def cases():
    """A name, the runs that are known and those that are asked, options, and the baseline."""
    runs = table("runs/datablations_repeated.csv")
    share = runs["flops"] / runs["flops"].max()
    for reach in (10, 30):
        parts = split(runs, share <= 1.02 / reach, share > 1 / 3)
        yield f"repeated text, {reach} times", *parts, {}, data_constrained
    overfit = (runs["params"] > 2e9) & (runs["tokens"] > 20 * runs["unique_tokens"])
    yield (
        "repeated text, large models at over 20 epochs",
        *split(runs, ~overfit),
        {},
        data_constrained,
    )
    runs = table("moe_clark").query("main == 1")
    for name, using in (("Clark", ["experts", "router_type"]), ("Clark, experts alone", "experts")):
        yield name, *split(runs, runs["params"] < 1e9), {"using": using}, routed
    for router in ("S-Base", "Hash", "RL-R"):
        own = runs[runs["router_type"].isin(["Dense", router])]
        yield f"Clark, {router}", *split(own, own["params"] < 1e9), {"using": "experts"}, routed
    runs = table("moe_steplaw")
    yield "Step Law's experts", *split(runs, runs["tokens"] < 1e10), {}, unaware
    runs = table("mix_slimpajama_dmsl").sort_values("tokens")
    runs, sizes = runs.groupby(["params", "mixture"]).tail(1), np.unique(runs["params"])
    for count in (3, 4):
        parts = split(runs, runs["params"] <= sizes[count - 1], runs["params"] >= sizes[-2])
        yield f"SlimPajama, from {count} sizes", *parts, {"mixture": "w_*"}, additive_mixture
    runs = table("mix_regmix")
    for name in sorted(set(runs["split"]) - {"train_1m"}):
        parts = split(runs, runs["split"] == "train_1m", runs["split"] == name)
        yield f"RegMix, {name}", *parts, {"mixture": "w_*"}, boosted
    runs = table("mix_olmix_dclm")
    runs = runs.filter(regex="^w_|^params").assign(loss=runs.filter(regex="^loss_").mean(axis=1))
    yield "Olmix, a third", *split(runs, runs.index % 3 > 0), {"mixture": "w_*"}, boosted
    runs = table("precision_quest").query("w_quant.str.contains('HadamardTrust|NoQuant')")
    runs = runs[~runs["w_quant"].str.contains("FP4|Four|Half")]
    parts = split(runs, runs["params"] < 1.2e8)
    yield "QuEST's precision", *parts, {"using": ["w_bits", "a_bits"]}, unaware
    runs = table("repeat_openclip")
    yield "OpenCLIP's repeats", *split(runs, runs["flops"] < runs["flops"].max() / 5), {}, unaware


def measure(name, known, asked, options, baseline):
    start = time.process_time()
    found = fitting.fit(known, resamples=0, **options).predict_table(asked)
    case = {"name": name, "runs": len(known), "asked": len(asked), "baseline": baseline.__name__}
    case["seconds"], truth = time.process_time() - start, asked["loss"].to_numpy()
    theirs = baseline(known, asked)
    if "mixture" in options:
        cells = asked.assign(ours=found.loss).groupby("params")
        case["given_up"] = max(g.loss[g.ours.idxmin()] / g.loss.min() - 1 for _, g in cells)
    if known["params"].nunique() == 1:
        case["order"], case["its_order"] = (
            stats.spearmanr(x, truth)[0] for x in (found.loss, theirs)
        )
        case["speedup"] = case["order"] / case["its_order"]
    if known["params"].nunique() > 1 or set(asked["params"]) == set(known["params"]):
        case["error"], case["its_error"] = (
            np.abs(x / truth - 1).mean() for x in (found.loss, theirs)
        )
        case["bias"] = np.mean(found.loss / truth - 1)
        case["covers"] = np.mean((found.low <= truth) & (truth <= found.high))
        case["half_width"] = np.median(np.log(found.high / found.low)) / 2
        case.setdefault("speedup", case["its_error"] / case["error"])
    return case


def noise_column():
    """How far it moves a prediction at 30 times the compute, in widths of its interval."""
    random, moves = np.random.default_rng(0), []
    for name in ("chinchilla_epoch", "kempner_fineweb", "porian_refinedweb", "overtraining_c4"):
        runs = table(f"runs/{name}.csv")[["params", "tokens", "loss"]]
        target = runs.loc[runs["loss"].idxmin(), ["params", "tokens"]] * 30**0.5
        plain = fitting.fit(runs, resamples=0).predict(*target)
        for _ in range(3):
            noisy = runs.assign(noise=random.random(len(runs)))
            found = fitting.fit(noisy, using="noise", resamples=0)
            loss = found.predict(*target, variables={"noise": random.random()}).loss
            moves.append(abs(loss - plain.loss) / (plain.high - plain.low))
    return {"median_move": np.median(moves), "largest_move": max(moves)}


def many_weights():
    random = np.random.default_rng(0)
    weights, (size, data) = (
        random.dirichlet(np.ones(25), 1000),
        10 ** random.uniform(0, 1.5, (2, 1000)),
    )
    worth = weights**0.5 @ random.lognormal(size=25)
    loss = 1.8 + size**-0.3 + 2 * (data * worth) ** -0.3 + 0.005 * random.normal(size=1000)
    runs = (
        pd.DataFrame(weights)
        .add_prefix("w_")
        .assign(params=2e7 * size, tokens=1e9 * data, loss=loss)
    )
    start = time.process_time()
    fitting.fit(runs, mixture="w_*", resamples=0).predict_table(runs[:10])
    return {"seconds": time.process_time() - start}


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    options = parser.parse_args()
    found = [measure(*case) for case in cases() if options.only in case[0]]
    checks = {"a column of noise": noise_column, "1,000 runs with 25 weights": many_weights}
    others = {name: check() for name, check in checks.items() if options.only in name}
    if options.json:
        terminal.print_json({"cases": found, **others})
        return
    print(f"The intervals cover {np.nanmean([c.get('covers', np.nan) for c in found]):.0%}.")
    formats = {"runs": "d", "asked": "d", "error": ".2%", "its_error": ".2%", "bias": "+.2%"}
    formats |= {"covers": ".0%", "half_width": ".1%", "order": ".3f", "its_order": ".3f"}
    formats |= {"given_up": ".2%", "seconds": ".1f", "baseline": ""}
    rows = [
        [c["name"], *(format(c[k], f) if k in c else "" for k, f in formats.items())] for c in found
    ]
    terminal.print_table(["table", *(key.replace("_", " ") for key in formats)], rows)
    for name, figures in others.items():
        print(
            f"{name}:", ", ".join(f"{key.replace('_', ' ')} {x:.2f}" for key, x in figures.items())
        )


if __name__ == "__main__":
    main()
