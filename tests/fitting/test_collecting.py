"""Folders of runs as a table, and a sealed prediction."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import foretrain
from foretrain.io import InputError

RUNS = [(int(2e6 * 3**k), 1000 * 3**j) for k in range(4) for j in range(3)]  # Params and steps.


def losses(params, steps, end=None):
    at = np.arange(1, 11) * steps // 10
    at = at[at <= (end or steps)]
    return pd.DataFrame(
        {"step": at, "eval_loss": 1.8 + 480 / params**0.35 + 2100 / (at * 5e4) ** 0.37}
    )


def hugging_face(folder, params, steps, end=None):
    (home := folder / f"checkpoint-{end or steps}").mkdir(parents=True)
    tokens = 50_000 * (end or steps)
    state = {
        "max_steps": steps,
        "num_input_tokens_seen": tokens,
        "total_flos": 6.0 * params * tokens,
    }
    state["log_history"] = losses(params, steps, end).assign(learning_rate=3e-4).to_dict("records")
    (home / "trainer_state.json").write_text(json.dumps(state))
    (home / "config.json").write_text(json.dumps({"n_embd": params // 1000, "vocab_size": 256}))
    (home / "training_args.bin").write_bytes(b"cos\nsystem\n(S'touch unpickled'\ntR.")


def lightning(folder, params, steps):
    (home := folder / "lightning_logs" / "version_0").mkdir(parents=True)
    losses(params, steps).to_csv(home / "metrics.csv", index=False)
    tag = "!!python/object/apply:os.system ['touch unpickled']"
    (home / "hparams.yaml").write_text(
        f"model:\n  n_params: {params}\ntokens_per_step: 50000\nx: {tag}\n"
    )


def mlflow(folder, params, steps):
    for part in ("metrics", "params"):
        (folder / part).mkdir(parents=True)
    (folder / "meta.yaml").write_text(f"run_name: owl-{folder.name}\nstatus: 3\n")
    rows = losses(params, steps).itertuples()
    (folder / "metrics" / "eval_loss").write_text(
        "".join(f"{r.step} {r.eval_loss} {r.step}\n" for r in rows)
    )
    for key, value in (("num_parameters", params), ("train_tokens", 50_000 * steps)):
        (folder / "params" / key).write_text(str(value))


def listed_by_wandb(folder, params, steps):
    folder.mkdir(parents=True)
    losses(params, steps).to_csv(folder / "history.csv", index=False)
    with (table := folder.parent / "wandb_export.csv").open("a") as file:
        file.write("Name,State,params,tokens\n" * (not table.stat().st_size))
        file.write(f"{folder.name},finished,{params},{50_000 * steps}\n")


def printed(folder, params, steps):
    folder.mkdir(parents=True)
    rows = losses(params, steps).itertuples()
    (folder / "train.out").write_text(
        "".join(f"it's step {r.step} | val loss = {r.eval_loss}\n" for r in rows)
    )


@pytest.mark.parametrize("trainer", [hugging_face, lightning, mlflow, listed_by_wandb, printed])
def test_each_trainers_folders_give_the_same_table(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for params, steps in RUNS[::4]:
        trainer(tmp_path / "ladder" / f"n{params / 1e6:g}M_s{steps}", params, steps)
    options = (
        {"name_pattern": r"n(?P<params>[\d.]+M)", "tokens_per_step": "50k"}
        if trainer is printed
        else {}
    )
    table = foretrain.collect("ladder", **options).frame.sort_values("params")
    expected = [(n, 5e4 * steps, losses(n, steps).eval_loss.iloc[-1]) for n, steps in RUNS[::4]]
    np.testing.assert_allclose(table[["params", "tokens", "loss"]], expected)
    assert not (tmp_path / "unpickled").exists()


def test_a_folder_serves_as_a_table_and_says_where_its_columns_came_from(tmp_path, foretrain):
    for number, run in enumerate(RUNS):
        hugging_face(tmp_path / "ladder" / f"run{number}", *run)
    hugging_face(tmp_path / "ladder" / "running", 10**8, 10_000, end=6000)
    told = foretrain("collect", tmp_path / "ladder", "--out", tmp_path / "runs.csv")
    assert (
        "'num_input_tokens_seen' in trainer_state.json" in told.err
        and "6,000 of 10,000" in told.err
    )
    assert list(pd.read_csv(tmp_path / "runs.csv")) == [
        "run",
        "params",
        "tokens",
        "flops",
        "lr",
        "loss",
        "n_embd",
        "max_steps",
    ]
    from_folder, from_table = (
        json.loads(
            foretrain(
                "predict", tmp_path / name, "--params", "200M", "--tokens", "4B", "--json"
            ).out
        )
        for name in ("ladder", "runs.csv")
    )
    assert from_folder["predictions"][0]["loss"] == pytest.approx(
        from_table["predictions"][0]["loss"]
    )
    assert from_folder["left_out"][0]["run"] == "running"
    told = foretrain(
        "plan", tmp_path / "runs.csv", "--flops", "1e19", "--write-config", tmp_path / "a.py"
    )
    assert told.status == 2 and "language model" in told.err


def test_an_evaluation_after_training_counts_before_the_training_loss(tmp_path):
    (home := tmp_path / "a").mkdir()
    losses(1e6, 1000).rename(columns={"eval_loss": "loss"}).to_csv(home / "log.csv", index=False)
    (home / "all_results.json").write_text('{"eval_loss": 3.25, "train_loss": 9, "params": 1e6}')
    assert foretrain.collect(tmp_path, tokens_per_step=1).frame.loss.item() == 3.25


def test_a_missing_column_names_its_flag_and_weights_give_a_size(tmp_path):
    printed(tmp_path / "a", 10**6, 1000)
    with pytest.raises(InputError, match=r"no params for a.*--params-column"):
        foretrain.collect(tmp_path)
    save_file({"w": np.zeros((30, 7), np.float32)}, tmp_path / "a" / "model.safetensors")
    with pytest.raises(InputError, match="--tokens-per-step"):
        foretrain.collect(tmp_path)
    assert foretrain.collect(tmp_path, tokens_per_step=1).frame.params.item() == 210


def test_a_sealed_prediction_is_watched_to_its_end_and_cannot_be_changed(
    ladder, tmp_path, foretrain
):
    ladder.to_csv(table := tmp_path / "runs.csv", index=False)
    command = [
        "predict",
        table,
        "--params",
        "2B",
        "--tokens",
        "40B",
        "--seal",
        seal := tmp_path / "seal.json",
    ]
    assert [foretrain(*command).status for _ in range(2)] == [0, 2]
    sealed = json.loads(seal.read_text())
    assert sealed["table_sha256"] == hashlib.sha256(table.read_bytes()).hexdigest()
    assert sealed["sealed_at"] and sealed["foretrain_version"]
    steps, (row,) = np.arange(100, 1001, 100), sealed["predictions"]
    pd.DataFrame({"step": steps, "val_loss": row["loss"] * (steps / 1000) ** -0.1}).to_csv(
        log := tmp_path / "log.csv"
    )
    watch = ["watch", log, "--to", 1000, "--prediction", seal, "--report", tmp_path / "w.html"]
    assert "0.0% off, inside its interval" in foretrain(*watch).err
    row["high"] *= 2
    seal.write_text(json.dumps(sealed))
    assert "was edited" in foretrain(*watch).err


def test_a_count_that_could_be_read_two_ways_is_refused(tmp_path):
    mlflow(tmp_path / "a", 2_000_000, 1000)
    (tmp_path / "a" / "params" / "num_parameters").write_text("2,000,000")
    assert foretrain.collect(tmp_path).frame["params"].tolist() == [2e6]
    (tmp_path / "a" / "params" / "num_parameters").write_text("1,300M")
    with pytest.raises(InputError, match=r"num_parameters.*'1,300M' could be"):
        foretrain.collect(tmp_path)
