"""Fused attention, the lean bfloat16 block, and how a run comes to trust a kernel."""

import dataclasses
import json

import jax
import numpy as np
import optax

from foretrain import training
from foretrain.training import kernels
from foretrain.training.task import network
from launch.config_files import load_config
from particlevit_jax import Architecture, ParticleViT, attention, model
from particlevit_jax.losses import CrossEntropy
from particlevit_jax.packing import Packer


def relative(found, expected):
    return float(optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected))


def test_splash_gives_xla_s_outputs_and_gradients_on_shared_and_empty_rows():
    segments = np.zeros((3, 152), int)  # Splash's blocks do not divide this.
    segments[0, :140] = np.repeat([1, 2, 3, 4], [60, 1, 70, 9])
    segments[1] = 1
    visible = segments[:, :, None] == segments[:, None]
    *inputs, cotangent = np.random.default_rng(0).normal(size=(4, 3, 152, 2, 16)).astype("f4")

    def run(kernel):
        output, backward = jax.vjp(lambda *qkv: attention.attend(*qkv, visible, kernel), *inputs)
        return output, *backward(cotangent)

    for found, expected in zip(
        *map(jax.jit(run, static_argnums=0), ("splash", "xla")), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=3e-5)


def test_the_lean_block_has_the_gradients_of_the_plain_one(random_jets):
    architecture = Architecture(width=20, depth=2, heads=2, classes=4)  # A hidden size of 53.
    jets, random = random_jets(32, longest=12), np.random.default_rng(0)
    batch, _ = Packer.for_jets(jets.counts, 12).pack(jets)
    batch["labels"] %= 4
    params = {
        name: (
            random.uniform(0.5, 1.5, s.shape) if "gain" in name else random.normal(0, 0.2, s.shape)
        )
        for name, s in network(ParticleViT, architecture).shapes.items()
    }

    def gradients(dtype):
        bind = network(ParticleViT, dataclasses.replace(architecture, dtype=dtype)).bind
        return jax.jit(jax.grad(lambda p: CrossEntropy()(bind(p), batch)["loss"]))(params)

    lean, plain = gradients("bfloat16"), gradients("float32")
    assert all(lean[name].dtype == np.float32 for name in lean)
    assert max(relative(lean[name], plain[name]) for name in lean) < 0.06


def test_a_run_takes_the_fastest_kernel_that_agrees_and_keeps_it(monkeypatch, tmp_path, capsys):
    def attend(q, k, v, visible, kernel):
        if kernel == "broken":
            raise RuntimeError("no such device")
        return attention.attend(q, k, v, visible | (kernel == "leaky"), "xla")

    def on_a_clock(task, config, mesh, name):
        tried.append(name)
        return measure(task, config, mesh, name)[0], {"xla": 3, "sound": 2, "leaky": 1}[name]

    measure, tried = kernels._gradients, []
    monkeypatch.setattr(model, "attend", attend)
    monkeypatch.setattr(kernels, "_gradients", on_a_clock)
    config = load_config(
        "jets_tiny", {"steps": 2, "data.validation_jets": 0, "data.row_length": 48}
    )
    task = training.find_family(config).build_task(config)
    task = dataclasses.replace(task, kernels={"cpu": ["broken", "leaky", "sound"]})
    for _ in range(2):
        training.train(task, config, tmp_path)
        choice = json.loads((tmp_path / "run.json").read_text())["attention"]
        assert choice["kernel"] == "sound" and tried == ["xla", "broken", "leaky", "sound"]
    said = " ".join(capsys.readouterr().err.split())
    assert "without broken attention" in said and "no such device" in said
    assert "without leaky attention: its results differ" in said
