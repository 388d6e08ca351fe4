import dataclasses
import json
import subprocess
import sys

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import neuneu_jax
import particlevit_jax
from foretrain import training
from foretrain.io import InputError
from foretrain.io.weights import save_weights
from foretrain.training import identity
from foretrain.training.resources import costs
from foretrain.training.task import network
from launch import experiments
from launch.config_files import load_config
from neuneu_jax.networks import layers
from particlevit_jax import Architecture, Block, ParticleViT, ParticleViTFamily
from particlevit_jax.jets import sample
from scaling_study import default_settings, list_runs

SHORT = {"steps": 2, "model.depth": 1, "data.validation_jets": 0, "optimiser.name": "adamw"}


class Idle(Block):
    def __call__(self, x_RLD, visible_RQL, slots_RQ=None):
        return 0 * particlevit_jax.model.queried(x_RLD, slots_RQ)


class IdleViT(ParticleViT):
    block = Idle


class IdleFamily(ParticleViTFamily):
    model = IdleViT


@pytest.mark.parametrize("remat", [False, True])
def test_a_subclass_runs_its_own_code(remat):
    model = IdleViT(Architecture(8, 2, 1, 3, remat=remat), nnx.Rngs(0))
    assert not model(jnp.ones((1, 4, 9)), jnp.ones((1, 4), int), 1).any()

    class Constant(layers.Block):
        def __call__(self, x_BTD, real_BT, queries):
            return 0 * x_BTD[:, :queries]

    size = neuneu_jax.NeuNeuFamily.architecture(width=8, depth=1, heads=1, hidden=8, remat=remat)
    encoder = layers.Encoder(size, nnx.Rngs(0))
    encoder.blocks = nnx.List([Constant(size, nnx.Rngs(0))])
    assert not encoder(jax.random.normal(jax.random.key(0), (1, 4, 8))).any()


@pytest.mark.parametrize("width", [16, 128])
def test_particlevit_states_the_parameters_and_flops_that_it_has(width):
    config = load_config("jets_tiny", {"model.width": width, "model.depth": 3})
    task = ParticleViTFamily().stand_in_task(config)
    traced = costs.flops_per_example(dataclasses.replace(task, flops_per_example=0.0), 64)
    assert network(task.model, task.architecture).size == task.architecture.parameter_count
    # The embedding's lookups are computed as products, which only the trace counts.
    assert task.flops_per_example < traced < (1 + 0.6 / width) * task.flops_per_example


def test_traced_flops_count_loops_and_convolutions():
    class Model(nnx.Module):
        def __init__(self, _, rngs):
            self.filter, self.dense = nnx.Conv(2, 5, 3, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)

    def loss(model, batch):
        again = jax.checkpoint(lambda x, _: (model.dense(x), None))
        return {"loss": jax.lax.scan(again, model.filter(batch["x"]), length=7)[0].sum()}

    found = costs.traced_flops(network(Model, None), loss, {"x": np.ones((4, 10, 2), np.float32)})
    assert found == 6 * 4 * 10 * (2 * 5 * 3 + 7 * 5 * 5)


def test_a_swapped_model_has_its_own_flops_and_never_comes_back_as_the_stock_one(tmp_path):
    stock = particlevit_jax.build_task(config := load_config("jets_tiny", SHORT))
    assert dataclasses.replace(stock, model=IdleViT, flops_per_example=5).flops_per_example == 5
    summary = training.train(dataclasses.replace(stock, model=IdleViT), config, tmp_path / "run")
    assert summary["flops"] < 0.5 * stock.flops_per_example * summary["examples"]

    experiments.export(tmp_path / "run", tmp_path / "weights", family=IdleFamily)
    for checkpoint in (tmp_path / "run", tmp_path / "weights"):
        assert isinstance(particlevit_jax.load(checkpoint, IdleFamily).model, IdleViT)
        with pytest.raises(InputError, match=r"IdleViT.*family"):
            particlevit_jax.load(checkpoint)
    with pytest.raises(InputError, match="IdleViT"):
        training.train(stock, config, tmp_path / "run")


def test_a_checkpoint_never_makes_anything_be_imported(tmp_path, monkeypatch, foretrain):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    weights = experiments.read_checkpoint("jets-small")
    named = {identity.KEY: "mine:ParticleViT", "family": "mine:Family"}
    save_weights(dataclasses.replace(weights, config=weights.config | named), tmp_path / "weights")
    result = foretrain("export", tmp_path / "weights", "--out", tmp_path / "out")
    assert result.status == 2 and "--config" in result.err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.family = 'nowhere:Family'", "Cannot find the family"),
        ("config.family = dict", "not a model family"),
        ("config.family = training.Family", "has no `name`"),
        ("config.model.gain = 2", "default_config() lacks"),
        ("1 / 0", "line 4"),
    ],
)
def test_a_config_that_names_no_sound_family_is_told_so(foretrain, tmp_path, line, message):
    lines = ["from foretrain import training", "def get_config():"]
    lines += ["    config = training.read_config('jets_tiny')", f"    {line}", "    return config"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    result = foretrain("train", "--config", tmp_path / "mine.py", "--workdir", tmp_path / "run")
    assert result.status == 2 and message in result.err


def test_neuneu_is_a_family_that_a_study_can_size():
    config = load_config("neuneu_tiny").unlock()
    config.study = default_settings(config)
    sizes = tuple(neuneu_jax.NeuNeuFamily().size_of_width(width, 4) for width in (10, 16))
    config.study.update(sizes=sizes, budgets=(1e10, 2e10, 4e10), targets=(1e12,), min_steps=1)
    listed = list_runs(config)
    assert listed["unit"] == "examples" and len({run["params"] for run in listed["runs"]}) == 2


def test_training_and_loading_import_nothing_unused_and_leave_the_process_alone(tmp_path):
    jets = particlevit_jax.read_jets(sample.folder() / "val.npz").take(np.arange(0, 21_000, 50))
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        file.create_dataset("data", data=jets.padded(15), compression="gzip")
        file["pid"] = jets.labels
    settings = SHORT | {"data.path": str(tmp_path / "jets.h5"), "logging.peak_flops": 1e9}
    settings["logging.tensorboard_every"] = 0
    script = f"""
import json, logging, sys
import particlevit_jax
from launch import config_files, experiments
config = config_files.load_config("jets_tiny", {settings!r})
experiments.train(config, sys.argv[1])
particlevit_jax.load(sys.argv[1])
assert sys.unraisablehook is sys.__unraisablehook__
assert logging.getLogger("absl").isEnabledFor(logging.WARNING)
assert "tensorboard" not in sys.modules
config.logging.tensorboard_every, config.checkpoint.at_end = 1, False
experiments.train(config, sys.argv[1] + "-events")
print(json.dumps(list(sys.modules)))
"""
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path / "run"]))
    unused = {"hdf5plugin", "uproot", "awkward", "onnx", "tensorflow", "huggingface_hub"}
    assert not unused & set(modules) and list((tmp_path / "run-events/tensorboard").iterdir())
