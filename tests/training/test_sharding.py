import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from launch.experiments import read_checkpoint

SHORT = {"steps": 12, "mesh.steps_per_dispatch": 2}


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("jets_tiny", {"data.validation_jets": 0}),
        pytest.param(
            "neuneu_tiny", {"data.validation": 0, "model.depth": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_every_sharding_gives_the_run_of_one_device(config, settings, logged, tmp_path):
    script = Path(__file__).with_name("on_eight_devices.py")
    output = subprocess.check_output(
        [sys.executable, script, config, tmp_path, json.dumps(SHORT | settings)],
    )
    # The parameter, and each of the optimiser's arrays for it.
    expected = {"data": [16, 16], "fsdp": [2, 16], "tensor": [16, 8], "all": [8, 8]}
    for label, shards in json.loads(output).items():
        assert len(shards) > 1 and all(shard == expected[label] for shard in shards)

    assert 0 < json.loads((tmp_path / "moved" / "run.json").read_text())["resumed_from"] < 12
    weights = read_checkpoint(tmp_path / "one").params
    for label in (*expected, "moved"):
        np.testing.assert_allclose(logged(tmp_path / label), logged(tmp_path / "one"), atol=1e-4)
        # Opened here, on one CPU.
        sharded = read_checkpoint(tmp_path / label).params
        np.testing.assert_allclose(sharded["head.kernel"], weights["head.kernel"], atol=1e-3)


def test_a_mesh_that_does_not_fit_is_refused(foretrain, tmp_path):
    result = foretrain(
        "train", "--config", "neuneu_tiny", "--workdir", tmp_path, "--config.mesh.fsdp=7"
    )
    assert result.status == 2 and "fsdp 7" in result.err


def test_bfloat16_keeps_float32_weights_and_follows_the_float32_run(foretrain, logged, tmp_path):
    for dtype in ("float32", "bfloat16"):
        options = [
            "--config.steps=20",
            f"--config.model.dtype={dtype}",
            "--config.data.validation_jets=0",
        ]
        assert (
            foretrain(
                "train", "--config", "jets_tiny", "--workdir", tmp_path / dtype, *options
            ).status
            == 0
        )
    assert {value.dtype.name for value in read_checkpoint(tmp_path / dtype).params.values()} == {
        "float32"
    }
    assert logged(tmp_path / "bfloat16") != logged(tmp_path / "float32")
    np.testing.assert_allclose(
        logged(tmp_path / "bfloat16"), logged(tmp_path / "float32"), atol=0.05
    )
