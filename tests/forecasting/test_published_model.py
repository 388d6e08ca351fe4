import json

import jax
import numpy as np
import pandas as pd
import pytest

import neuneu_jax
from foretrain.io import InputError
from foretrain.io.weights import locate
from foretrain.learning_rates import learning_rates
from foretrain.training.task import network
from launch.config_files import load_config
from neuneu_jax.forecasting import published
from neuneu_jax.networks import checkpoints, layers
from neuneu_jax.networks import published as model
from neuneu_jax.token_losses.loss_vectors import LossInput


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.fixture(scope="module")
def golden(reference_data):
    return reference_data / "golden" / "neuneu"


@pytest.fixture(scope="module")
def io(golden):
    return dict(np.load(golden / "io.npz"))


def inputs(io, kind):
    names = ("values", "gaps", "mask") if kind == "padded" else ("values", "gaps")
    return io["encoder_input"], *(io[f"{kind}_{name}"] for name in names)


def opened(path):
    weights = checkpoints.NeuNeuWeights().read(path)
    return network(
        model.NeuNeu, checkpoints.NeuNeuWeights().architecture_of(weights.config["model"])
    ), weights.params


@pytest.mark.parametrize("variant", ["", "noloss"])
def test_outputs_through_export(golden, io, foretrain, tmp_path, variant):
    assert foretrain("export", golden / variant / "best_model.pt", "--out", tmp_path).status == 0
    for kind in ("full", "padded"):
        expected = io[f"{variant}_{kind}_output".lstrip("_")]
        close(neuneu_jax.load(tmp_path).model(*inputs(io, kind)), expected)


def test_intermediates(golden, io):
    close([LossInput().prepare(row, 1500) for row in io["raw_losses"]], io["encoder_input"])
    net, params = opened(golden / "best_model.pt")

    @jax.jit
    def intermediates(probabilities, values, gaps):
        bound, found, x = net.bind(params), {}, probabilities[..., None]
        for number, stage in enumerate(bound.loss_encoder.stages):
            found[f"conv{number}"] = (x := stage(x)).swapaxes(1, 2)
        found["loss_token"] = bound.loss_token(probabilities)
        found["tokens"] = x = bound.tokens(found["loss_token"], values, gaps)
        found["cls"] = bound.encoder(x)[:, 0]
        for number, block in enumerate(bound.encoder.blocks):
            found[f"layer{number}"] = x = block(x, None, x.shape[1])
        return found

    for name, value in intermediates(*inputs(io, "full")).items():
        close(np.squeeze(value), np.squeeze(io[f"full_{name}"]))


def test_loss_and_gradients(golden, io):
    net, params = opened(golden / "best_model.pt")

    def loss(params):
        predicted = net.bind(params)(*inputs(io, "padded"))
        return layers.pinball(predicted, io["target"], layers.QUANTILES).mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(params)
    close(value, io["padded_pinball"])
    expected = checkpoints.rename_original(
        {k[5:]: v for k, v in io.items() if k.startswith("grad/")}
    )
    assert expected.keys() == gradients.keys()
    for name, gradient in gradients.items():
        close(gradient, expected[name])


def test_the_papers_schedule(io):
    rates = learning_rates(load_config("neuneu_paper").optimiser, 100, np.arange(100))
    np.testing.assert_allclose(rates, io["lr_schedule_100"], rtol=2e-5)


@pytest.mark.parametrize("mode", ["anchored", "sequential", "sequential-real"])
def test_evaluation_modes(golden, io, mode):
    steps = io["series_steps"]
    table = pd.DataFrame(
        {"run": "r", "task": "t", "step": steps, "accuracy": io["series_accuracy"]}
    )
    vectors = {"r": {float(step): io["raw_losses"][i % 6] for i, step in enumerate(steps)}}
    losses = published.LossVectors("The fixture", vectors)
    found = neuneu_jax.evaluate(
        table, golden / "best_model.pt", baselines=(), mode=mode, losses=losses
    )
    expected = io[f"series_{mode.replace('-', '_')}"]
    close(found.predictions[["q10", "q50", "q90"]], expected[:, ::2])


def test_the_released_size(golden):
    listed = json.loads((golden / "released_state_dict_shapes.json").read_text())
    expected = checkpoints.rename_original(
        {k: np.zeros(shape, np.int8) for k, shape in listed.items()}
    )
    architecture = checkpoints.NeuNeuWeights().architecture_of(
        load_config("neuneu_paper").model.to_dict()
    )
    shapes = network(model.NeuNeu, architecture).shapes
    assert {k: v.shape for k, v in shapes.items()} == {k: v.shape for k, v in expected.items()}
    assert sum(shape.size for shape in shapes.values()) == 19_223_917


def test_the_authors_model_asks_for_losses_and_never_gets_zeros(golden, io, foretrain, tmp_path):
    steps = 10 * np.arange(1, 201)
    table = pd.DataFrame({"step": steps, "accuracy": 0.3 + steps / 1e4})
    table.to_csv(tmp_path / "log.csv", index=False)
    command = ["forecast", tmp_path / "log.csv", "--to", "10k", "--model", golden / "best_model.pt"]
    result = foretrain(*command)
    assert result.status == 2 and "--losses" in result.err
    np.save(tmp_path / "short.npy", np.ones(9))
    assert "more text" in foretrain(*command, "--losses", tmp_path / "short.npy").err

    np.save(tmp_path / "losses.npy", io["raw_losses"][0])
    (row,) = json.loads(foretrain(*command, "--losses", tmp_path / "losses.npy", "--json").out)[
        "forecasts"
    ]
    # Resampled to 36 checkpoints a run, of which 8 are seen and the end is 29 on.
    seen = 0.3 + (2000 - np.arange(8)[::-1] * 1e4 / np.sqrt(25 * 52)).round(-1) / 1e4
    bare = neuneu_jax.load(golden).model(io["encoder_input"][:1], [seen], [[1] * 7 + [29]])
    close(row["q50"], np.clip(np.median(bare), 0, 1))


def test_a_sparse_log_keeps_its_gaps():
    values, gaps = published.resample(np.array([1.0, 2, 10, 30, 40]), np.arange(5), 10)
    assert values.tolist() == [0, 2, 3, 4] and gaps.tolist() == [1, 2, 1]


def test_the_other_networks_checkpoint_is_named():
    with pytest.raises(InputError, match="holds a particlevit network"):
        neuneu_jax.load(locate("jets-small", "particlevit_jax"))
