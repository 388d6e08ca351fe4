"""benchmarks/fetch_tables.py against a server on loopback, with made-up files in the authors'
formats."""

import hashlib
import http.server
import importlib
import json
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
PUBLISHED = tomllib.loads((BENCHMARKS / "published_tables.toml").read_text())

SWEEP = "N,D,C,seed,val_loss\n30,100,9e3,0,0.5\n20,100,6e3,0,0.7\n20,100,6e3,1,0.9\n"
SWEEP_RUNS = pd.DataFrame(
    [("r000", 20, 100, 6e3, 0.8, 2), ("r001", 30, 100, 9e3, 0.5, 1)],
    columns=["run", "params", "tokens", "flops", "loss", "seeds"],
)
GRID = "lr,bs,loss,smooth loss,D,N\n0.01,2,3.1,3.0,500,40\n"
GRID_RUNS = pd.DataFrame([{"params": 40, "tokens": 500, "lr": 0.01, "batch": 4096, "loss": 3.0}])


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("fetch_tables")


@pytest.fixture
def server(monkeypatch):
    """Answers with the first of its `files` whose name ends the path, and records `requests`."""
    files, requests = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            body = next((files[name] for name in files if self.path.endswith(name)), None)
            if body is None:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode() if isinstance(body, str) else body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}"
        yield SimpleNamespace(url=url, files=files, requests=requests)
        httpd.shutdown()


@pytest.fixture
def fetch(script, server, tmp_path, capsys):
    def run(*arguments):
        out = tmp_path / "out"
        status = script.main([str(out), "--mirror", server.url, *arguments])
        files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
        return SimpleNamespace(status=status, text=capsys.readouterr().out, out=out, files=files)

    return run


@pytest.fixture
def two_sources(script, server, tmp_path, monkeypatch):
    """The first has a checksum for its table alone, and the second for its file too."""
    server.files |= {"sweep_cosine.csv": SWEEP, "dense_lr_bs_loss.csv": GRID}
    about = 'repository = "a/b"\ncommit = "c0ffee"\ncredit = "Someone"\nlicence = "MIT"'
    (tmp_path / "manifest.toml").write_text(f"""
        not_rebuilt = []
        [sources.teacher]
        {about}
        tables."runs/teacher_student_mlp" = "{script.checksum(SWEEP_RUNS)}"
        [sources.steplaw]
        {about}
        files."data/dense_lr_bs_loss.csv" = "{hashlib.sha256(GRID.encode()).hexdigest()}"
        tables."sweeps/steplaw" = "{script.checksum(GRID_RUNS)}"
    """)
    monkeypatch.setattr(script, "MANIFEST", tmp_path / "manifest.toml")


BOTH = {"runs/teacher_student_mlp.csv", "sweeps/steplaw.csv"}


def test_tables_are_fetched_at_their_commits(two_sources, fetch, server):
    result = fetch()
    assert (result.status, result.files) == (0, BOTH)
    assert result.text.startswith("2 of 2 tables")
    assert server.requests == [
        "/a/b/c0ffee/results/sweep_cosine.csv",
        "/a/b/c0ffee/data/dense_lr_bs_loss.csv",
    ]
    written = pd.read_csv(result.out / "runs/teacher_student_mlp.csv")
    pd.testing.assert_frame_equal(written, SWEEP_RUNS, check_like=True)


def test_a_rerun_fetches_only_what_is_lacking_or_damaged(two_sources, fetch, server):
    out = fetch("--only", "steplaw").out
    assert len(server.requests) == 1
    assert fetch().status == fetch().status == 0
    assert len(server.requests) == 2
    (out / "sweeps/steplaw.csv").write_text("params\n")
    assert fetch().status == 0
    assert len(server.requests) == 3
    assert pd.read_csv(out / "sweeps/steplaw.csv").loss.tolist() == [3.0]


@pytest.mark.parametrize(
    ("file", "served", "table", "reason"),
    [
        ("sweep_cosine.csv", SWEEP.replace("0.5", "0.500001"), "teacher", "Its checksum is"),
        ("sweep_cosine.csv", SWEEP.replace("30,", "thirty,"), "teacher", "Its checksum is"),
        ("sweep_cosine.csv", "<html>Sign in</html>", "teacher", "not those expected"),
        ("sweep_cosine.csv", None, "teacher", "404"),
        ("dense_lr_bs_loss.csv", GRID.replace("3.1", "3.2"), "steplaw", "SHA256"),
    ],
    ids=["changed value", "text for a number", "other format", "missing", "changed file"],
)
def test_a_bad_download_writes_nothing(two_sources, fetch, server, file, served, table, reason):
    good, server.files[file] = server.files[file], served
    result = fetch()
    assert result.status == 1
    assert result.files == {name for name in BOTH if table not in name}
    assert reason in result.text
    server.files[file] = good
    assert fetch().files == BOTH


def test_a_source_of_many_files_resumes(fetch, server):
    server.files["sweep.csv"] = "data\n"
    assert fetch("--only", "kempner").status == fetch("--only", "kempner").status == 1
    names = [path.rpartition("/")[2] for path in server.requests]
    assert names == ["sweep.csv", "extrapolation.csv", "extrapolation.csv"]


def test_it_lists_what_it_cannot_rebuild(fetch):
    listed = fetch("--only", "teacher").text.partition("Cannot be rebuilt:")[2]
    assert "runs/porian_owt2" in listed and "pickle" in listed
    assert "runs/delphi" in listed and "transcribed by a model" in listed


def test_every_table_of_the_prior_is_rebuilt_or_listed():
    prior = json.loads((BENCHMARKS.parent / "fitting/data/prior.json").read_text())
    groups = [*PUBLISHED["sources"].values(), *PUBLISHED["not_rebuilt"]]
    known = {Path(table).name for group in groups for table in group["tables"]}
    assert set(prior["tables"].split()) - known == {"simulated_reference"}  # In docs/study.


def table(*rows):
    return pd.DataFrame(rows).to_csv(index=False)


def notebook(*cells):
    return json.dumps({"cells": cells})


def olmo_log():
    clock = {"_step": 3, "batch_size_in_tokens": 10, "throughput/total_tokens": 31}
    scores = {"eval/c4_en-validation/CrossEntropyLoss": 3.0}
    scores |= {"eval/downstream_bpb/hellaswag_val_rc_5shot_bpb": 0.9}
    scores |= {"eval/downstream/hellaswag_val_rc_5shot_len_norm": 0.4}
    return table(dict.fromkeys(clock | scores, 1), clock | scores, dict.fromkeys(clock, 99))


def made_up_files(tasks):
    points = [{"Model Size": 10, "Training FLOP": 600, "loss": loss} for loss in range(8, 2, -1)]
    listing = ["1b\n", "a 10.0 20.0 20.0 3.5\n", "b 10.0 40.0 20.0 3.2\n", "a 10.0 20.0 20.0 3.0\n"]
    batch = {"batch_size": 5, "acc_steps": 2, "world_size": 2, "sequence_length": 10}
    tuned = {"learning_rate": 0.1, "train_batch_size": 2, "weight_decay": 0, "warmup": 5}
    end = {"run_name": "a", "step": 2, "params_active_precise": 10, "tokens": 20}
    corpus = {"data": "starcoder", "params": 10, "tokens": 19.6}
    corpus |= {f"eval/{name}_val/CrossEntropyLoss": 4 for name in ("fineweb_100b", "proof_pile_2")}
    losses = [{"val_data": ["paloma_c4_en/1.tar"], "loss": 4}]
    losses += [{"val_data": ["c4_val/1.tar"], "loss": 3}]
    sizes = {"params": 10, "params_no_embed": 5, "tokens": 20}
    precisions = 'size_fwd_bwd_iters_loss = {"S": {"BF16": {"BF16": {2: 3.0}, "Q": {2: 4.0}}}}'
    tiny = {"model_name": "a", "num_params": 10, "actual_train_tokens": 20, "runs": 3}
    tiny |= {"mean_final_val_loss": 3, "std_final_val_loss": 0.1, "budget_flops": 1200}
    regnet = "configs/dds_baselines/regnetx/RegNetX-1MF_dds_8gpu.yaml"
    documents = {
        "seed1337.json": {"config": batch, "summary": {"parameters": 10, "final-val/loss": 3}},
        "result.json": {"result": {"Baseline": 3, "warmup=9": 2}, "best_config": tuned},
        "cool_end.jsonl": end | {"final_loss": 3, "width": 8, "depth": 1},
        "heavy.json": {"eval_metrics": {"icl": dict.fromkeys(tasks, 0.25) | {"mmlu": 1}}},
        "model_error.json": {"RegNetX-1MF": {"top1_err": 30, "top5_err": 9}, "date-created": ""},
        "model_complexity.json": {regnet: {"params": 10, "flops": 50}},
        ".json": {"hyperparameters": sizes, "results": losses},
    }
    return {name: json.dumps(document) for name, document in documents.items()} | {
        "svg_extracted_data.csv": table(*points),
        "parametric_fit.ipynb": notebook({"outputs": []}, {"outputs": [{"text": listing}]}),
        "plots.ipynb": notebook(
            {"source": ["%matplotlib inline"]},
            {"source": [precisions]},
            {"source": ["raise SystemExit\n", 'str_size_to_int = {"S": 10}']},
        ),
        "/sweep.csv": table(corpus | {"eval/starcoder_val/CrossEntropyLoss": None}),
        "extrapolation.csv": table(corpus | {"eval/starcoder_val/CrossEntropyLoss": 3}),
        "aggregated_results.csv": table(
            tiny | {"schedule_regime": "matched"}, tiny | {"schedule_regime": "fixed"}
        ),
        "RESULTS.md": "| `gslm-scaling-2m-1b` | 1,024 | 1,000,000 | 60.0 | 55.0 | 52.0 | 70.0 |",
        "sweep_cosine.csv": SWEEP,
        "dense_lr_bs_loss.csv": GRID,
        ".csv": olmo_log(),
    }


# For each source: one of its tables, that table's length, and part of its last row.
CONVERTED = {
    "chinchilla": ("chinchilla_epoch", 1, {"run": "r005", "tokens": 10, "loss": 3}),
    "datablations": ("datablations_one_epoch", 2, {"run": "a_v2", "tokens": 20, "loss": 3}),
    "epfl": ("epfl_cosine", 24, {"params": 10, "tokens": 1e7, "batch": 200, "loss": 3}),
    "fantastic": ("fantastic_muon", 17, {"tokens": 160 * 1207959552, "batch": 8192, "loss": 3}),
    "gemstones": ("gemstones_cooldown", 1, {"run": "a_2", "params": 10, "loss": 3}),
    "kempner": ("kempner_starcoder", 1, {"tokens": 20, "flops": 1200, "loss": 3}),
    "olmo": ("olmo_ladder", 27, {"tokens": 30, "loss": 3, "downstream_error": 0.6}),
    "overtraining": ("overtraining_c4", 34, {"tokens": 20, "loss": 3, "downstream_error": 0.75}),
    "quartet": ("quartet_bf16", 1, {"params": 10, "tokens": 2**19, "loss": 3}),
    "teacher": ("teacher_student_mlp", 2, {"run": "r001", "flops": 9e3, "loss": 0.5}),
    "regnet": ("regnet_imagenet", 1, {"params": 10, "flops": 300 * 128116700, "loss": 0.3}),
    "speech": ("speech_gslm", 1, {"params": 2e6, "tokens": 1e6, "loss": 0.3, "sblimp_error": 0.4}),
    "tiny_bytes": ("tiny_bytes_wikitext", 1, {"params": 10, "tokens": 20, "loss": 3}),
    "optimisers": ("fantastic_optimisers", 147, {"recipe": "scion", "lr": 0.1, "loss": 3}),
    "steplaw": ("steplaw", 1, {"batch": 4096, "loss": 3}),
}


@pytest.mark.parametrize("name", PUBLISHED["sources"])
def test_each_converter_reads_its_authors_format(script, server, tmp_path, name):
    server.files |= made_up_files(script.published_tables.OVERTRAINING_TASKS)
    source = PUBLISHED["sources"][name]
    tables = script.convert(name, source | {"files": {}}, server.url, tmp_path)
    assert tables.keys() == source["tables"].keys()
    stem, length, row = CONVERTED[name]
    (runs,) = (tables[table] for table in tables if Path(table).name == stem)
    assert len(runs) == length
    assert runs.iloc[-1][list(row)].to_dict() == pytest.approx(row)


def test_the_checksums_are_those_of_the_reference_tables(script, reference_data):
    for source in PUBLISHED["sources"].values():
        for name, expected in source["tables"].items():
            path = reference_data / f"{name}.csv"
            assert not path.exists() or script.is_intact(path, expected), name


def test_the_authors_own_files_give_the_reference_tables(fetch, server, reference_data):
    found = reference_data / "runs" / "as-found"
    if not found.is_dir():
        pytest.skip("no unmodified files among the reference data")
    server.files["svg_extracted_data.csv"] = (found / "epoch_svg_extracted_data.csv").read_bytes()
    server.files["cool_end.jsonl"] = (found / "gemstones_cool_end.jsonl").read_bytes()
    result = fetch("--only", "chinchilla", "--only", "gemstones")
    assert (result.status, len(result.files)) == (0, 3)
