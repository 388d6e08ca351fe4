"""Nothing that a command writes costs a file, and bad input ends in a message."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import jax
import pandas as pd
import pytest

from foretrain.io import InputError, compilation, outputs, paths
from foretrain.io.tables import read_table
from launch import experiments
from launch.config_files import load_config
from scaling_study import seal
from scaling_study.stages import Study

LOG = "run,step,piqa\na,1,0.6\na,2,0.7\nb,1,0.6\nb,2,0.65\n"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    with tarfile.open(Path(__file__).parents[1] / "released/2813548/stored.tar.gz") as stored:
        stored.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


@pytest.fixture
def here(archive, tmp_path, monkeypatch):
    """A sealed study, runs and weights, and a log."""
    monkeypatch.chdir(shutil.copytree(archive, tmp_path / "here"))
    Path("logs").mkdir()
    Path("logs/a.csv").write_text(LOG)
    return paths.as_path(".")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_replaces_an_input_or_a_sealed_file(here, foretrain):
    Path("link.csv").symlink_to("logs/a.csv")
    os.link("logs/a.csv", "twin.csv")
    shutil.copy("study/runs.csv", "runs.html")
    before = contents()
    for command in (
        "forecast logs/a.csv --to 9 --out logs/../logs/a.csv",
        "forecast logs --to 9 --out logs/a.csv",
        "forecast logs/*.csv --to 9 --out link.csv",
        "rank logs --to 9 --out twin.csv",
        "forecast sample --at twin.csv --out twin.csv",
        "evaluate sample --train logs --out logs/a.csv",
        "forecast logs --to 9 --out study/runs.csv",
        "rank logs --to 9 --out study/result.json",
        "forecast logs --to 9 --report study/report.html",
        "fit study/runs.csv --report study/report.html",
        "rank logs --model neuneu_tiny-weights --out neuneu_tiny-weights/config.json",
        "fit runs.html --report runs.html",
        "export jets_tiny-weights --out study/runs",
        "forecast logs --to 9 --out table.pdf",
        "forecast logs --to 9 --report page.csv",
        "score jets-small parity.npz --out scores.csv",
        "losses model --text twin.csv --out losses.txt",
    ):
        result = foretrain(*command.split())
        assert result.status == 2 and ("new file" in result.err or "suffix" in result.err), command
    assert contents() == before


def test_a_forecast_may_be_written_again_beside_its_log(here, foretrain):
    for _ in range(2):
        assert foretrain("forecast", "logs", "--to", 9, "--out", "logs/out.csv").status == 0
    assert list(pd.read_csv("logs/out.csv").run) == ["a", "b"]


@pytest.mark.parametrize("suffix", [".tsv", ".xlsx", ".parquet", ".json", ".jsonl"])
def test_a_table_is_written_as_its_suffix_says(tmp_path, suffix):
    table = pd.DataFrame({"run": ["=1+1", "b"], "q50": [0.25, 0.5]})
    outputs.write_table(path := tmp_path / f"table{suffix}", table)
    readers = {
        ".tsv": lambda: pd.read_csv(path, sep="\t").replace("'=1+1", "=1+1"),
        ".xlsx": lambda: pd.read_excel(path),  # A formula would come back empty.
        ".parquet": lambda: pd.read_parquet(path),
    }
    found = readers.get(suffix, lambda: pd.read_json(path, lines=suffix == ".jsonl"))()
    assert found.to_dict() == table.to_dict()


def test_exporting_again_keeps_the_card_and_the_onnx_file(here):
    experiments.export("jets_tiny-weights", "out")
    Path("out/README.md").write_text("Our own card.")
    Path("out/model.onnx").write_text("Optimised elsewhere.")
    before = contents()
    for form in ("onnx", "safetensors"):
        experiments.export("jets_tiny-weights", "out", format=form)
    assert contents() == before
    for name in ("README.md", "config.json", "model.safetensors"):
        Path("out", name).unlink()
    with pytest.raises(InputError, match=r"another model\.onnx"):
        experiments.export("jets_tiny-weights", "out", format="onnx")


@pytest.mark.parametrize(("last", "is_theirs"), [(20, True), (40, False)])
def test_older_weights_do_not_get_the_final_results(here, last, is_theirs):
    summary = {"format_version": 1, "steps": last, "selected_step": last, "val_loss": 0.4321}
    paths.write_json("jets_tiny/summary.json", summary)  # Its latest checkpoint is of step 20.
    card = (experiments.export("jets_tiny", "out") / "README.md").read_text()
    assert ("0.4321" in card, "from step 20" in card) == (is_theirs, not is_theirs)


def test_an_edited_seal_is_refused_before_a_target_trains(here):
    settings = json.loads(Path("made.json").read_text())["study"]
    study = Study(load_config("configs/jets_demo.py", settings), "study")
    table, sealed = Path("study/runs.csv"), study.seal()
    table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes().replace(b"\n", b"\r\n"))
    Path("study/prediction.json").write_text(json.dumps(sealed, sort_keys=True))
    assert study.seal() == sealed and len(study.jobs("targets")) == 1

    sealed["targets"][0]["high"] += 0.1
    paths.write_json("study/prediction.json", sealed)
    for step in (study.seal, lambda: study.train("targets")):
        with pytest.raises(InputError, match="edited after it was sealed"):
            step()
    seal.write_prediction(study.workdir, sealed)
    table.write_bytes(table.read_bytes().replace(b"1", b"2", 1))
    with pytest.raises(InputError, match="not the table that was fitted"):
        study.train("targets")
    assert not list(Path("study/runs").glob("target*"))


@pytest.mark.parametrize("key", ["config", "description"])
def test_a_missing_key_in_a_stored_file_is_named(here, foretrain, key):
    record = json.loads(Path("jets_tiny/run.json").read_text())
    del record[key]
    paths.write_json("jets_tiny/run.json", record)
    result = foretrain("export", "jets_tiny", "--out", "out")
    assert result.status == 2 and f"run.json lacks the key '{key}'" in result.err


@pytest.mark.parametrize(
    "text", ["[" * 50_000, '{"a":' * 900 + "1" + "}" * 900, '{"\\ud800": 1}\n{}']
)
def test_hostile_json_gets_a_message(tmp_path, foretrain, text):
    (path := tmp_path / "a.json").write_text(text)
    for command in ("fit", "forecast", "inspect"):
        result = foretrain(command, path)
        assert result.status == 2 and "a.json" in result.err
    with pytest.raises(InputError, match=r"a\.json"):
        paths.read_versioned(path, 1)


def test_a_home_folder_that_takes_no_cache_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    option = "jax_compilation_cache_dir"
    before = jax.config.values[option]
    jax.config.update(option, None)
    try:
        compilation.enable_compilation_cache()
        assert jax.config.values[option] is None
    finally:
        jax.config.update(option, before)


def test_what_is_not_a_row_of_values_is_listed(tmp_path):
    (path := tmp_path / "a.csv").write_text("Title\nx,y,\n1,2,3\nX,Y,\n4,5,6\n7")
    table = read_table(path, expect=["x"])
    assert table.numbers("y").tolist() == [2, 5]
    assert [name for name, _ in table.left_out] == ["the last line, 6", "row 4"]
    assert "row 1, above" in table.notes[0] and "column 3" in table.notes[1]
