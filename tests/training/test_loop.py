import dataclasses
import errno
import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from foretrain import training
from foretrain.io import InputError, paths
from foretrain.io.errors import PreemptedError
from foretrain.training import checkpoints, folder
from foretrain.training.log import smoothed_final_loss
from foretrain.training.sharding import make_mesh
from foretrain.training.step import LanePrograms, programs_for


class Line(nnx.Module):
    def __init__(self, inputs, rngs):
        self.head = nnx.Linear(inputs, 1, rngs=rngs)


def squares(model, batch):
    errors = model.head(batch["x"])[:, 0] - batch["y"]
    return {"loss": jnp.sum(batch["real"] * errors**2), "weight": jnp.sum(batch["real"])}


def batches(step, host, hosts):
    x = np.random.default_rng(step).normal(size=(10, 3)).astype(np.float32)[host::hosts]
    return {"x": x, "y": x @ np.float32([1, -2, 3]) + 0.5, "real": np.ones(len(x), np.float32)}


TASK = training.Task(Line, 3, squares, batches, {}, batches, 2, flops_per_example=18)


def configured(**settings):
    config = training.default_config()
    config.update(steps=60, batch_size=10)
    config.update_from_flattened_dict(
        {"optimiser.learning_rate": 0.3, "logging.peak_flops": 1e9, "mesh.steps_per_dispatch": 4}
        | {key.replace("__", "."): value for key, value in settings.items()}
    )
    return config


def stop_at(step):
    return lambda row: row["step"] == step and os.kill(os.getpid(), signal.SIGTERM)


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    training.train(TASK, configured(steps=60), workdir)
    return workdir


def test_any_model_trains_and_its_folder_says_how(finished, logged):
    params = checkpoints.read_run(paths.as_path(finished)).params
    np.testing.assert_allclose(params["head.kernel"][:, 0], [1, -2, 3], atol=0.1)
    assert logged(finished, "step") == list(range(1, 61))
    record = json.loads((finished / "run.json").read_text())
    assert (record["processes"], record["resumed_from"], record["config"]["steps"]) == (1, 0, 60)
    assert record["devices"]["count"] >= 1 and "jax" in record["versions"]
    speed, share = logged(finished, "examples_per_second")[-1], logged(finished, "utilisation")[-1]
    assert share == pytest.approx(18 * speed / 1e9, abs=1e-4)
    assert logged(finished, "seconds_left")[-1] == 0 <= logged(finished, "input_wait")[-1] <= 1


def test_parts_side_by_side_give_the_same_run(tmp_path, logged):
    def twenty(step, *_):
        return {k: np.r_[v, batches(step + 99, 0, 1)[k]] for k, v in batches(step, 0, 1).items()}

    whole = dataclasses.replace(TASK, batches=twenty)
    split, config = dataclasses.replace(whole, cpu_rows=1), configured(batch_size=20, steps=16)
    assert isinstance(programs_for(split, config, make_mesh(config.mesh)), LanePrograms)
    training.train(whole, config, tmp_path / "whole")
    training.train(split, config, tmp_path / "split")
    with pytest.raises(PreemptedError):
        training.train(split, config, tmp_path / "resumed", on_step=stop_at(4))
    training.train(split, config, tmp_path / "resumed")
    losses = logged(tmp_path / "split")
    assert logged(tmp_path / "resumed") == losses
    np.testing.assert_allclose(losses, logged(tmp_path / "whole"), rtol=1e-4)
    assert logged(tmp_path / "split", "examples") == [20] * 16


def test_tensorboard_reads_the_events(finished, logged):
    events = EventAccumulator(str(finished / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(10, 61, 10))
    np.testing.assert_allclose([event.value for event in events], logged(finished)[9::10])


def test_sigterm_saves_and_the_rest_is_the_same_under_other_free_keys(finished, logged, tmp_path):
    with pytest.raises(training.PreemptedError, match="step 28"):
        training.train(TASK, configured(), tmp_path, stop_at(20))
    training.train(TASK, configured(checkpoint__every_steps=7, logging__progress=False), tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["resumed_from"] == 28
    assert logged(tmp_path) == logged(finished)


def test_accumulation_changes_nothing_even_where_rows_do_not_divide(finished, logged, tmp_path):
    training.train(TASK, configured(mesh__accumulation=4, checkpoint__at_end=False), tmp_path)
    np.testing.assert_allclose(logged(tmp_path), logged(finished), rtol=1e-3, atol=1e-5)
    assert set(logged(tmp_path, "examples")) == {10}


def test_a_changed_config_or_data_is_refused_and_nothing_is_touched(finished):
    before = contents(finished)
    with pytest.raises(InputError, match=r"optimiser\.clip was 1\.0 .*; seed was 0 and is now 3"):
        training.train(TASK, configured(seed=3, optimiser__clip=2.0), finished)
    with pytest.raises(InputError, match=r"a\.h5 was added"):
        training.train(dataclasses.replace(TASK, data_files={"a.h5": "1"}), configured(), finished)
    assert contents(finished) == before


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match="other work"):
        training.train(TASK, configured(), tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_second_writer_is_refused(tmp_path):
    with folder.sole_writer(paths.as_path(tmp_path)), pytest.raises(InputError, match="Another"):
        training.train(TASK, configured(), tmp_path)


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(logged, tmp_path):
    def poisoned(step, host, hosts):
        batch = batches(step, host, hosts)
        return batch | {"y": batch["y"] * np.float32(np.nan if step == 22 else 1)}

    task, config = (
        dataclasses.replace(TASK, batches=poisoned),
        configured(checkpoint__every_steps=8),
    )
    with pytest.raises(training.DivergedError, match="at step 23"):
        training.train(task, config, tmp_path)
    assert logged(tmp_path, "step")[-1] == 22
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == [8, 16]


def test_checkpoints_by_time_and_milestones(tmp_path):
    config = configured(steps=24, checkpoint__every_seconds=1e-9, checkpoint__keep_every=8)
    training.train(TASK, config, tmp_path)
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == [
        8,
        16,
        20,
        24,
    ]


def test_a_failed_write_leaves_the_last_checkpoint(finished, logged, tmp_path, monkeypatch):
    def fill_the_disk(row):
        def full(_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if row["step"] > 20:
            monkeypatch.setattr("foretrain.training.log.os.fsync", full)

    config = configured(checkpoint__every_steps=20)
    with pytest.raises(InputError, match="No space left"):
        training.train(TASK, config, tmp_path, fill_the_disk)
    monkeypatch.undo()
    training.train(TASK, config, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["resumed_from"] == 20
    assert logged(tmp_path) == logged(finished)


def test_a_damaged_checkpoint_is_named(tmp_path):
    with pytest.raises(training.PreemptedError):
        training.train(TASK, configured(), tmp_path, stop_at(4))
    for path in tmp_path.glob("checkpoints/*/params/manifest.ocdbt"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"checkpoints/12 is damaged"):
        training.train(TASK, configured(), tmp_path)


def test_the_best_model_is_chosen_on_validation(tmp_path):
    def halfway(step, host, hosts):
        batch = batches(step, host, hosts)
        return batch | {"y": batch["y"] / 2}

    config = configured(evaluation__every=4, evaluation__keep_best=True, checkpoint__at_end=False)
    summary = training.train(dataclasses.replace(TASK, validation=halfway), config, tmp_path)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    lowest = min((row["val_loss"], row["step"]) for row in rows if "val_loss" in row)
    assert (summary["val_loss"], summary["selected_step"]) == lowest and lowest[1] < 60
    params = checkpoints.read_run(paths.as_path(tmp_path)).params
    misses = [
        b["x"] @ params["head.kernel"][:, 0] + params["head.bias"] - b["y"]
        for b in (halfway(0, 0, 1), halfway(1, 0, 1))
    ]
    assert np.mean(np.square(misses)) == pytest.approx(lowest[0], rel=1e-4)


def test_a_branch_goes_on_from_a_kept_step_of_another_run(finished, logged, tmp_path):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    training.train(TASK, configured(checkpoint__keep_steps=(13,), checkpoint__every_steps=8), trunk)
    training.train(TASK, configured(), branch, branch=(trunk, 13))
    assert logged(branch) == logged(finished)[13:]


def test_a_profile_is_captured(tmp_path):
    training.train(TASK, configured(logging__profile=True, checkpoint__at_end=False), tmp_path)
    assert list(tmp_path.glob("tensorboard/**/*.xplane.pb"))


def test_the_smoothed_loss_is_a_gaussian_mean_at_the_end():
    from scipy.ndimage import gaussian_filter1d

    losses = 1 + np.random.default_rng(0).random(2000)
    # Reflected about the end, a full Gaussian is a half one, up to half a step.
    assert smoothed_final_loss(losses) == pytest.approx(gaussian_filter1d(losses, 20)[-1], abs=2e-3)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "lack of memory"),
        (MemoryError(), "lack of memory"),
        (ValueError("PERMISSION_DENIED: Error opening"), "may not be read"),
        (PermissionError(13, "Permission denied"), "may not be read"),
        (ValueError("DATA_LOSS: Truncated"), "is damaged"),
    ],
)
def test_a_failed_restore_is_reported_as_what_it_is(finished, monkeypatch, error, message):
    def fail(*_, **__):
        raise Exception("Encountered error while reading") from error

    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", fail)
    with pytest.raises(InputError, match=message):
        checkpoints.read_run(paths.as_path(finished))
