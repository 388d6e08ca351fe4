import json

import numpy as np
import pytest

import neuneu_jax
from foretrain.io import InputError
from foretrain.logs import sample
from launch.config_files import load_config
from neuneu_jax.training import published_batches
from neuneu_jax.training.task import build_task


def test_tiny_learns_and_its_weights_start_another_run(foretrain, logged, tmp_path):
    command = ["train", "--config", "neuneu_tiny", "--json", "--workdir"]
    summary = json.loads(foretrain(*command, tmp_path / "a", "--config.steps=400").out)
    assert summary["val_loss"] < logged(tmp_path / "a")[0] / 10
    assert foretrain("export", tmp_path / "a", "--out", tmp_path / "weights").status == 0
    options = ["--init-from", tmp_path / "weights", "--config.steps=2", "--config.model.width=64"]
    assert "width 16" in foretrain(*command, tmp_path / "b", *options).err
    assert logged(tmp_path / "b")[0] < 2 * summary["val_loss"]

    log = neuneu_jax.read_log(sample.table().query("run == 'run-a'"), until=8000)
    found = neuneu_jax.forecast(
        log, 12_000, model=tmp_path / "a", losses=sample.loss_vectors()[0, 7]
    )
    truth = sample.table().query("run == 'run-a' and step == 12000").accuracy
    np.testing.assert_allclose(found.table.q50, truth, atol=0.1)


def test_observations_are_dropped_as_in_the_paper():
    run = published_batches.Trajectories("r", np.arange(1.0, 31), np.arange(30)[None] / 100)
    listed = published_batches.list_samples([run], 10, lambda *_: True)
    assert len(listed) == sum(min(10, 29 - end) for end in range(30))
    batch = published_batches.Batches([run], listed, len(listed), 29, None, 0.4, seed=0)(0, 0, 1)
    seen, count = np.rint(100 * batch["accuracies"]), batch["mask"].sum(axis=1).astype(int)
    last = seen[np.arange(len(seen)), count - 1]
    assert not seen[:, 0].any() and sorted(last) == sorted(listed[:, 2])
    np.testing.assert_allclose(batch["gaps"].sum(axis=1), 100 * batch["truth"], atol=1e-4)
    assert np.maximum(count - 2, 0).sum() / np.maximum(last - 1, 0).sum() == pytest.approx(
        0.6, abs=0.03
    )


@pytest.mark.parametrize("variant", ["cnn", "average", "noloss"])
def test_the_authors_folder_layout_is_read(tmp_path, variant):
    steps = np.arange(0, 6000, 1000)
    for step in steps:
        (folder := tmp_path / "c4-90M" / f"step{step}-seed-default").mkdir(parents=True)
        np.save(folder / "word_losses_shard_1.npy", np.full(300, step / 1000, np.float32))
    np.save(tmp_path / "c4-90M" / "piqa.npy", [steps, steps / 1e4])
    np.save(tmp_path / "c4-90M" / "avg_losses_by_step.npy", [steps, steps / 1000])
    settings = {"data.path": tmp_path, "batch_size": 10, "model.variant": variant, "data.drop": 0}
    batch = build_task(load_config("neuneu_tiny", settings)).batches(0, 0, 1)
    last = 10 * batch["accuracies"].max(axis=1)
    assert sorted(last.round()) == [1, 1, 1, 1, 2, 2, 2, 3, 3, 4]
    if variant == "noloss":
        assert "losses" not in batch
    else:
        expected = np.exp(-last) if variant == "cnn" else (last + 1) / 2
        np.testing.assert_allclose(batch["losses"][:, 0], expected, rtol=1e-5)


def test_what_is_held_out_is_not_trained_on():
    def task(excluded):
        settings = {"data.episodes": 500, "data.exclude_runs": excluded}
        return build_task(load_config("neuneu_small", settings))

    assert task("run-[a-f]").description["trained_on"] == ["run-g", "run-h"]
    with pytest.raises(InputError, match="matches no run"):
        task("run-z")
