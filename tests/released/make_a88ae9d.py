"""Makes the fixtures of commit a88ae9d: its names, the formats that it added, and its answers.

    cd CHECKOUT_OF_THAT_COMMIT && PYTHONPATH=. python THIS_FILE OUT

Never make them again with later code.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from surface import surface

MODULES = """fitting foretrain foretrain.io foretrain.io.tables foretrain.training neuneu_jax
neuneu_jax.logs neuneu_jax.sample neuneu_jax.task particlevit_jax particlevit_jax.metrics
scaling_study launch.study launch.study.grid launch.dry_run launch.config_files launch.experiments
"""
# The release's own solvers stop at a gain of 1e-3 or 1e-4. This runs them to convergence.
CONVERGED = """
from fitting import bowls, cliffs, inference
from launch import cli
for module in (bowls, cliffs, inference):
    module._MOST_STEPS, module._SETTLED = 500, 1e-11
cli.main()
"""
QUESTIONS = """
predict ladder.csv --params 7B --tokens 140B --metric accuracy --metric rejection --resamples 0
predict ladder.csv --params 7B --tokens 140B --law tied --level 0.95 --resamples 0
predict jets.csv --params 300k --tokens 3M --resamples 0
predict repeats.csv --params 3B --tokens 80B --unique-tokens 20B --law data-constrained \
--resamples 0
plan ladder.csv --flops 1e22 --resamples 0
plan ladder.csv --flops 1e22 --law chinchilla --resamples 0
plan jets.csv --loss 1.0 --serve-tokens 100M --resamples 0
plan sweep.csv --flops 1e21 --resamples 0
compare recipes.csv --by recipe --flops 1e22
compare recipes.csv --by recipe --params 7B --tokens 140B --metric accuracy
compare optimisers.csv --by recipe --flops 6e11
tune sweep.csv --params 7B --tokens 140B
tune rates.csv --where 'recipe = muon' --params 57k --tokens 178k
forecast sample --until 8000 --to 40000 --task reading
forecast curves.csv --until 4000 --to 12000 --to 20000 --on loss
forecast curves.csv --until 4000 --to 20000 --on loss --history history.csv --schedule cosine
rank sample --until 8000 --to 40000
rank sample --until 8000 --to 40000 --on loss --schedule constant --best 2
rank curves.csv --until 4000 --to 20000 --history history.csv --schedule cosine
"""
STUDY = {
    "study.sizes": ((8, 1, 1), (12, 1, 1)),
    "study.budgets": (3e7, 6e7, 1.2e8),
    "study.targets": ((12, 1, 1, 5e8),),
    "study.variants": ({"name": "slow", "optimiser.learning_rate": 1e-4}, {"name": "fast"}),
    "study.min_steps": 1,
    "study.repeats": 1,
    "study.resamples": 20,
    "data.validation_jets": 512,
    "optimiser.name": "adamw",
    "logging.tensorboard_every": 0,
}
FEATURES = '\n[features]\nenergy = "c_e / 1e5"\n'


def law(params, tokens):
    return 1.5 + 1.3 * ((params / 1e8) ** -0.5 + (tokens / 2e9) ** -0.5) ** 0.55


def write_tables(random):
    def noisy(table, loss, noise=0.002):
        loss = loss * random.lognormal(0, noise, len(table))
        accuracy = 0.25 + 0.7 / (1 + (loss / 2.8) ** 6) + random.normal(0, 0.002, len(table))
        return table.assign(loss=loss, accuracy=accuracy, rejection=9000 / loss**4)

    def grid(**axes):
        return pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)

    runs = grid(params=np.geomspace(3e7, 1e9, 7).round(), ratio=[4, 10, 20, 50, 120])
    runs = runs.assign(tokens=runs.params * runs.pop("ratio"))
    loss = law(runs.params, runs.tokens)
    tables = {"ladder": noisy(runs, loss.mask(runs.index == 17, 1.4 * loss))}
    unique = runs.tokens / np.resize([1, 2, 8], len(runs))
    effective = unique * (1 - 6 * np.expm1(-(runs.tokens / unique - 1) / 6))
    tables["repeats"] = noisy(runs.assign(unique_tokens=unique), law(runs.params, effective))
    fading = (runs.params / 1e8) ** -0.3
    gaps = {"baseline": 0, "fading": -0.012 * fading, "steady": -0.005, "crossing": fading / 99}
    gaps["steady"] += 0.05 * (runs.index == 30)  # An accident.
    tables["recipes"] = pd.concat(
        noisy(runs.assign(recipe=name), loss * np.exp(gap))[::2] for name, gap in gaps.items()
    )

    rates, batches = 2.0 ** np.arange(-12, -5), [64, 256, 1024]
    sweep = grid(params=[1e8, 4e8], tokens=[2e9, 8e9], lr=rates, batch=batches)
    high = np.log(sweep.lr / 2e-3 * (sweep.params / 1e8) ** 0.6 * (sweep.batch / 256) ** -0.3)
    large = np.log(sweep.batch / 200 * (sweep.tokens / 2e9) ** -0.5)
    excess = 0.012 * (np.expm1(high) - high) + 0.004 * large**2 + 0.7 * (high > 1.9)
    tables["sweep"] = noisy(sweep, law(sweep.params, sweep.tokens) * np.exp(excess), 0.001)

    for name, sizes in (("history", [1, 1.5, 2, 3, 4]), ("curves", [5, 5.1, 5.2])):
        rows = grid(params=1e8 * np.array(sizes), step=range(250, 20_001, 250))
        share = 0.1 + 0.45 * (1 + np.cos(np.pi * rows.step / 20_000))
        loss = law(rows.params, 2e6 * rows.step) * (1 + 0.06 * share**0.6)
        loss *= random.lognormal(0, 0.001, len(rows))
        runs = [f"{params / 1e6:.0f}M" for params in rows.params]
        tables[name] = rows.assign(run=runs, lr=1e-3 * share, val_loss=loss)
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False, float_format="%.6g")


def foretrain(*arguments, program=("-m", "launch")):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout


def record_answers(path, questions, **options):
    answers = {}
    for question in questions:
        answers[question] = json.loads(foretrain(*shlex.split(question), "--json", **options))
        for document in (answers[question], answers[question].get("tuning") or {}):
            document.pop("read", None)
    rows = (f"{json.dumps(question)}: {json.dumps(answer)}" for question, answer in answers.items())
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def store_a_tagger(release):
    """A description, the weights of a tagger that it trained, and that tagger's scores."""
    script = release / "examples" / "write_ntuple.py"
    subprocess.run([sys.executable, script, "ntuples/jets.root"], check=True)
    description = (release / "examples" / "ntuple.toml").read_text().replace("../", "")
    Path("jets.toml").write_text(description + FEATURES)
    short = ["--config.steps=6", "--config.logging.tensorboard_every=0"]
    foretrain("finetune", "jets-reference-s", "--data", "jets.toml", "--workdir", "run", *short)
    foretrain("export", "run", "--out", "tagger")
    import uproot

    few = uproot.open("ntuples/jets.root")["Analysis"].arrays(entry_stop=60)
    with uproot.recreate("ntuples/jets.root") as file:
        file.mktree("Analysis", {name: few[name] for name in few.fields})
    foretrain("score", "tagger", "jets.toml", "--out", "scores.npz")
    shutil.rmtree("run")


def main(out):
    release = Path.cwd()
    os.environ["PYTHONPATH"] = str(release)
    configs = sorted(path.stem for path in release.glob("configs/*.py"))
    lines = surface(MODULES.split(), configs)
    (out / "surface.txt").write_text("".join(f"{line}\n" for line in lines))
    os.chdir(tempfile.mkdtemp())

    write_tables(np.random.default_rng(0))
    shutil.copy(release / "docs" / "study" / "runs.csv", "jets.csv")
    shutil.copy(release / "docs" / "recipes" / "runs.csv", "optimisers.csv")
    shutil.copy(release / "docs" / "recipes" / "sweep.csv", "rates.csv")
    questions = QUESTIONS.strip().splitlines()
    record_answers(out / "answers.json", questions)
    solved = [question for question in questions if not question.startswith(("forecast", "rank"))]
    record_answers(out / "converged.json", solved, program=("-c", CONVERGED))

    store_a_tagger(release)
    options = [f"--config.{key}={value}" for key, value in STUDY.items()]
    foretrain("study", "--config=jets_demo", "--workdir=study", "--until=prediction", *options)
    Path("made.json").write_text(json.dumps({"study": options}))
    for pattern in ("**/figures", "**/checkpoints", "**/step*", "**/*.html"):
        for path in list(Path("study").glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for part in ("configs", "examples"):
        shutil.copytree(release / part, part, ignore=shutil.ignore_patterns("__pycache__"))
    with tarfile.open(out / "stored.tar.gz", "w:gz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
