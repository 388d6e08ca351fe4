"""Locks without flock, steps that must fit, and steps that wait."""

import errno
import fcntl
import json

import numpy as np
import pytest

from foretrain.io import InputError, locks, paths
from foretrain.io.accelerators import ACCELERATORS, accelerator_of
from foretrain.training import folder, meter
from foretrain.training.resources import memory
from launch.config_files import load_config
from particlevit_jax import ParticleViTFamily
from scaling_study import Study, list_runs


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_without_flock_a_second_writer_is_still_refused(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    workdir = paths.as_path(tmp_path)
    with folder.sole_writer(workdir), pytest.raises(InputError, match="Another"):
        folder.sole_writer(workdir).__enter__()
    with folder.sole_writer(workdir):
        assert (tmp_path / ".lock.lease").exists()


def test_accumulation_comes_before_remat_and_what_cannot_fit_is_refused():
    def measure(config):
        rows = -(-64 // config.mesh.accumulation)
        return memory.Memory(50, 50, rows * (2 if config.model.remat else 10), rows)

    config = load_config("jets_tiny")
    for room, expected in ((700, (1, False)), (250, (4, False)), (55, (64, True))):
        found = memory.fitted(config, room / 0.85, measure, "run")
        assert (found.mesh.accumulation, found.model.remat) == expected
    with pytest.raises(InputError, match=r"run cannot fit.*fsdp"):
        memory.fitted(config, 51 / 0.85, measure, "run")


def test_the_trace_is_near_the_compiler():
    config = load_config(
        "jets_tiny", {"model.width": 32, "batch_size": 512, "optimiser.name": "adamw"}
    )
    task = ParticleViTFamily().stand_in_task(config)
    assert 0.6 < memory.traced(task, config, 1).total / memory.compiled(task, config).total < 3


def test_a_studys_run_on_a_small_device_is_the_same_run(small_study, logged, tmp_path):
    settings = dict(option.removeprefix("--config.").split("=") for option in small_study[2:])
    for name, limit in (("roomy", 0), ("small", 1.8e6)):
        Study(
            load_config("jets_demo", settings | {"mesh.device_memory": limit}), tmp_path / name
        ).train_run("0")
    roomy, small = (next(tmp_path.glob(f"{name}/runs/*")) for name in ("roomy", "small"))
    assert json.loads((small / "run.json").read_text())["config"]["mesh"]["accumulation"] > 1
    np.testing.assert_allclose(logged(small), logged(roomy), atol=1e-4)


def test_a_listed_study_shows_its_choices_and_counts_the_feed(foretrain):
    config = load_config("jets_demo", {"mesh.device_memory": 12e6})
    *ladder, target = list_runs(config, accelerator="h100", devices=1)["runs"]
    assert ladder[0]["accumulation"] == 1 < target["accumulation"]
    assert ladder[0]["hours"] > 100 * ladder[0]["flops"] / 989e12 / 3600
    refused = foretrain("demo", "--print", "--config.mesh.device_memory=1e5")
    assert refused.status == 2 and "cannot fit" in refused.err


@pytest.mark.parametrize(("waited", "warnings"), [(0.04, 0), (0.2, 1)])
def test_waiting_for_data_is_warned_of_once(monkeypatch, capsys, waited, warnings):
    config, clock = load_config("jets_tiny"), iter(range(10**4))
    task = ParticleViTFamily().stand_in_task(config)
    monkeypatch.setattr(
        meter, "time", type("Clock", (), {"perf_counter": clock.__next__, "time": float})
    )
    watch = meter.Meter(task, config, type("Log", (), {"write": list})(), 1e9, list)
    for step in range(40):
        watch.waited(5 if step == 1 else waited)  # A slow start does not count.
        watch.dispatched(range(step, step + 1), np.ones(1), np.ones((1, 3)))
    assert capsys.readouterr().err.count("wait for data") == warnings


def test_devices_are_known_by_each_of_their_names():
    names = {
        "TPU v5e": "tpu-v5e",
        "TPU v5 lite": "tpu-v5e",
        "TPU v5p": "tpu-v5p",
        "NVIDIA B200": "b200",
    }
    assert all(accelerator_of(kind) == ACCELERATORS[name] for kind, name in names.items())
