"""Makes the fixtures of commit 2813548: what its users stored, and the names that they rely on.

    cd CHECKOUT_OF_THAT_COMMIT && PYTHONPATH=. python THIS_FILE OUT

Never make them again with later code.
"""

import importlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from surface import surface

import neuneu_jax
import particlevit_jax
from foretrain import training
from launch import experiments
from launch.config_files import load_config, shipped_configs
from launch.study import run_study

MODULES = ("fitting", "foretrain.io", "foretrain.io.tables", "foretrain.training", "neuneu_jax")
MODULES += (
    "neuneu_jax.logs",
    "particlevit_jax",
    "particlevit_jax.metrics",
    "particlevit_jax.model",
)
MODULES += ("launch.study", "launch.dry_run", "launch.config_files", "launch.experiments")
RUN = {"steps": 40, "checkpoint.every_steps": 20, "logging.tensorboard_every": 0}
RUNS = {
    "jets_tiny": RUN | {"model.width": 8, "model.heads": 1, "data.validation_jets": 256},
    "neuneu_tiny": RUN | {"model.depth": 1},
}
STUDY = {
    "study.sizes": ((8, 1, 1), (12, 1, 1)),
    "study.budgets": (3e7, 6e7, 1.2e8),
    "study.targets": ((12, 1, 1, 2e9),),
    "study.min_steps": 1,
    "study.repeats": 1,
    "study.resamples": 20,
    "study.tuning": (0.5, 1.0, 2.0),
    "study.rounds": 1,
    "study.evaluations": 10,
    "study.forecaster_steps": 0,
    "study.save_ladder": True,
    "study.tagging.qg.path": "sample",
    "study.tagging.qg.labels": ((5,), (4,)),
    "study.tagging.models": 4,
    "study.tagging.jets": 512,
    "data.validation_jets": 512,
    "optimiser.name": "adamw",
    "logging.tensorboard_every": 0,
}


def stopped_run(name, package):
    """Stopped at step 20, with the losses of the unbroken run and its weights."""
    config = load_config(name, RUNS[name])
    training.train(importlib.import_module(f"{package}.task").build_task(config), config, name)
    experiments.export(name, f"{name}-weights")
    lines = Path(name, "metrics.jsonl").read_text().splitlines(keepends=True)
    Path(name, "metrics.jsonl").write_text("".join(lines[:23]))
    Path(name, "summary.json").unlink()
    for late in ("checkpoints/40", "step40"):
        shutil.rmtree(Path(name, late), ignore_errors=True)
    return [json.loads(line)["loss"] for line in lines]


def parity():
    random = np.random.default_rng(0)
    particles = random.normal(0, 0.5, (8, 12, 9)).astype(np.float32)
    particles[..., 4] = random.integers(6, size=(8, 12))
    particles[np.arange(12) >= random.integers(1, 13, size=(8, 1))] = 0
    values = load_config("neuneu_tiny").model.loss_values
    curves = {
        "probabilities": random.uniform(0, 1, (4, values)).astype(np.float32),
        "accuracies": random.uniform(0.2, 0.6, (4, 6)).astype(np.float32),
        "gaps": random.integers(1, 5, (4, 6)),
    }
    logits = particlevit_jax.load("jets_tiny-weights")(particles)
    quantiles = neuneu_jax.load("neuneu_tiny-weights").model(**curves)
    np.savez("parity.npz", particles=particles, logits=logits, quantiles=quantiles, **curves)


def main(out):
    (out / "surface.txt").write_text(
        "".join(f"{line}\n" for line in surface(MODULES, shipped_configs()))
    )
    configs = Path("configs").resolve()
    os.chdir(tempfile.mkdtemp())
    packages = {"jets_tiny": "particlevit_jax", "neuneu_tiny": "neuneu_jax"}
    losses = {name: stopped_run(name, package) for name, package in packages.items()}
    Path("made.json").write_text(json.dumps({"runs": RUNS, "study": STUDY, "losses": losses}))
    parity()
    run_study(load_config("jets_demo", STUDY), "study", until="prediction", workers=1)
    # What no later stage reads, and would be most of the bytes.
    for pattern in ("figures", "*/*/checkpoints", "*/*/step*", "*/*/*.png", "**/*.html"):
        for path in Path("study").glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for part in (configs, configs.with_name("examples")):
        shutil.copytree(part, part.name, ignore=shutil.ignore_patterns("__pycache__"))
    with tarfile.open(out / "stored.tar.gz", "w:gz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
