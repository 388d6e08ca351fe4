"""A workdir in a bucket, against a Cloud Storage emulator in a network namespace of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from launch import distributed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bucket")]
URL, ADDRESS = "gs://bucket/study", "127.0.0.1:9023"


@pytest.fixture(scope="module")
def beside_the_bucket():
    """Runs a command where it can reach the emulator and nothing else, and returns its output."""
    pytest.importorskip("gcp_storage_emulator")
    pytest.importorskip("gcsfs")
    if os.geteuid() or subprocess.call(["unshare", "--net", "true"]):
        pytest.skip("the emulator needs root and a network namespace")
    serve = [sys.executable, Path(__file__).with_name("bucket_emulator.py"), ADDRESS]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "_", *serve]
    environment = os.environ | {
        "STORAGE_EMULATOR_HOST": f"http://{ADDRESS}",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "FSSPEC_GS": json.dumps({"token": "anon"}),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{ADDRESS}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GCE_METADATA_ROOT": ADDRESS,
        "GCE_METADATA_HOST": ADDRESS,
        "NO_GCE_CHECK": "true",
        "no_proxy": "127.0.0.1",
    }
    with subprocess.Popen(
        isolated, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout.readline() == "ready\n"

        def run(*command):
            inside = ["nsenter", "--net", f"--target={server.pid}", *map(str, command)]
            return subprocess.check_output(inside, env=environment, text=True, timeout=300)

        yield run


def test_a_whole_study_is_sealed_finished_and_exported_there(
    beside_the_bucket, small_study, tmp_path
):
    study = [
        *distributed.THIS_FORETRAIN,
        "study",
        *small_study,
        "--workdir",
        URL,
        "--workers",
        1,
        "--json",
    ]
    sealed = json.loads(beside_the_bucket(*study, "--until", "prediction"))
    assert sealed["cost"]["ladder"]["bytes"] > 10_000
    (target,) = json.loads(beside_the_bucket(*study))["targets"]
    assert target["predicted"] == sealed["targets"][0]["predicted"] and 1 < target["observed"] < 1.8
    beside_the_bucket(
        *distributed.THIS_FORETRAIN, "export", f"{URL}/runs/{target['run']}", "--out", tmp_path
    )
    assert (tmp_path / "model.safetensors").stat().st_size > 4 * target["params"]


def test_a_run_resumes_there(beside_the_bucket, smallest_run):
    train = [*distributed.THIS_FORETRAIN, "train", *smallest_run, "--config.steps=60"]
    train += ["--config.checkpoint.every_steps=20", "--workdir", "gs://bucket/run", "--json"]
    whole = json.loads(beside_the_bucket(*train))
    opened = [sys.executable, "-c", "from etils import epath; import sys; exec(sys.argv[1])"]
    run = "run = epath.Path('gs://bucket/run')"
    beside_the_bucket(*opened, f"{run}; (run / 'summary.json').unlink()")
    beside_the_bucket(*opened, f"{run}; (run / 'checkpoints/60').rmtree()")
    assert json.loads(beside_the_bucket(*train))["train_loss"] == whole["train_loss"]
    record = beside_the_bucket(*opened, f"{run}; print((run / 'run.json').read_text())")
    assert json.loads(record)["resumed_from"] == 40


CONTEND = """
import concurrent.futures, json, threading, time
from foretrain.io import locks, paths

def contend(_):
    start.wait()
    try:
        with locks.locked("gs://bucket/race/.lock"):
            time.sleep(6)
            return 1
    except locks.BusyError:
        return 0

start = threading.Barrier(2)
paths.as_path("gs://bucket/race/.lock").write_text("0")  # Of a writer that is long dead.
print(sum(concurrent.futures.ThreadPoolExecutor(2).map(contend, range(2))))
"""


def test_of_two_writers_that_start_together_one_wins(beside_the_bucket):
    assert beside_the_bucket(sys.executable, "-c", CONTEND) == "1\n"


GROWING = """
import json, sys, threading, time
import fsspec
from launch.cli import main

def write(step):
    entries = [{"step": s, "loss": 3 + 20 / s**0.5} for s in range(100, step + 1, 100)]
    state = json.dumps({"max_steps": 4000, "log_history": entries})
    # Another client than the watch's, as a trainer is.
    bucket = fsspec.filesystem("gs", skip_instance_cache=True)
    bucket.pipe(f"bucket/growing/checkpoint-{step}/trainer_state.json", state.encode())

write(2000)
threading.Timer(10, write, [4000]).start()
sys.argv[1:1] = "watch gs://bucket/growing --every 1 --json --report".split()
main()
"""


def test_a_folder_there_is_watched_while_it_grows(beside_the_bucket, tmp_path):
    told = beside_the_bucket(sys.executable, "-c", GROWING, tmp_path / "watch.html")
    assert [row["step"] for row in json.loads(told)["runs"]] == [4000]
