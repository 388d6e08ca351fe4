import json

import pytest

from foretrain.io.accelerators import ACCELERATORS
from foretrain.training.resources.absent import can_compile_for
from particlevit_jax import Architecture


@pytest.mark.skipif(can_compile_for(ACCELERATORS["h100"]), reason="a GPU's compiler is installed")
def test_memory_falls_with_the_mesh_and_time_follows_from_the_flops(foretrain):
    command = ["dry-run", "--config", "jets_pretrain:XL", "--config.model.depth=1", "--json"]
    small = json.loads(foretrain(*command, "--devices", 2, "--accelerator", "a100-40gb").out)
    large = json.loads(foretrain(*command, "--devices", 256, "--config.mesh.fsdp=64").out)
    assert small["params"] == large["params"] == Architecture(1536, 1, 24).parameter_count
    assert small["state_bytes"] == pytest.approx(12 * small["params"], rel=1e-6)  # With Adam's two.
    assert large["state_bytes"] == pytest.approx(small["state_bytes"] / 64, rel=0.15)
    assert large["bytes_per_device"] < small["bytes_per_device"] / 10
    assert large["fits"] and large["compiled_for"] == "cpu" and "rough" in large["notes"][-1]
    assert "made up" in large["notes"][0]
    computing = large["hours"] * (1 - large["input_wait"])  # The feed's share is timed.
    assert computing == pytest.approx(large["flops"] / (256 * 989e12 * 0.4 * 3600))


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_told_what_to_change(foretrain):
    options = ["--devices", 1, "--config.model.depth=1", "--config.batch_size=8000"]
    result = foretrain(
        "dry-run",
        "--config",
        "neuneu_paper",
        *options,
        "--accelerator",
        "v5e",
        "--config.model.width=16384",
    )
    assert result.status == 0 and "To make it fit" in result.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--devices", 0], "--devices is 0"),
        (["--devices", 8, "--accelerator", "h1000"], "Choose from"),
        (["--devices", 8, "--utilisation", "40"], "40%"),
    ],
)
def test_bad_options_get_a_message(foretrain, options, message):
    result = foretrain("dry-run", "--config", "jets_tiny", *options)
    assert result.status == 2 and message in result.err
