import contextlib
import functools
import importlib.metadata
import io
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from launch import cli, distributed


def pytest_configure(config):
    # Compiled programs and indices of test files stay out of the user's own cache.
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "home")
    # Left to itself, JAX looks for a TPU by asking the cloud's metadata server.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Tests compile many programs and run each briefly. These flags compile six times as fast.
    flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)


@pytest.fixture(scope="session", autouse=True)
def optimised_solver():
    """The exception to those flags: it is compiled a few times, and runs for long."""
    import jax

    from fitting.stats import batched

    plain, options = batched._program, {"xla_backend_optimization_level": 2}
    with pytest.MonkeyPatch.context() as patch:
        optimised = functools.cache(lambda *key: jax.jit(plain(*key), compiler_options=options))
        patch.setattr(batched, "_program", optimised)
        yield


@pytest.fixture(scope="session")
def reference_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("FORETRAIN_REFERENCE_DATA", default))
    if not folder.is_dir():
        pytest.skip("no reference data: set FORETRAIN_REFERENCE_DATA")
    return folder


@pytest.fixture(scope="session")
def foretrain():
    """Runs the command in this process, and returns its `status`, `out` and `err`."""

    def run(*arguments):
        out, err, status = io.StringIO(), io.StringIO(), 0
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            patch.setattr(sys, "argv", ["foretrain", *map(str, arguments)])
            try:
                cli.main()
            except SystemExit as stop:
                status = stop.code or 0
        return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())

    return run


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Goes into a copy of what a release stored, and returns the settings that it was made with."""

    def of(release):
        with tarfile.open(Path(__file__).parent / "released" / release / "stored.tar.gz") as file:
            file.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("made.json").read_text())

    return of


@pytest.fixture
def start():
    """Starts the command in a process of its own, which does not outlive the test."""
    started = []

    def run(*arguments, **options):
        command = [*distributed.THIS_FORETRAIN, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, **pipes | options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def logged():
    """A column of a run's metrics.jsonl, as far as it has been written."""

    def read(workdir, column="loss"):
        path = workdir / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line)[column] for line in lines]

    return read


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.005)
        return found

    return wait


@pytest.fixture(scope="session")
def smallest_run():
    """The options of a run that is quick to compile, for tests of signals."""
    settings = {"model.variant": "noloss", "model.depth": 1, "data.validation": 0}
    settings |= {"logging.peak_flops": 1e9}
    return ["--config", "neuneu_tiny", *(f"--config.{k}={v}" for k, v in settings.items())]


@pytest.fixture(scope="session")
def small_study():
    """The options of a study of six runs and one target, which compiles two sizes."""
    settings = {
        "study.sizes": "((8,1,1),(12,1,1))",
        "study.budgets": "(3e7,6e7,1.2e8)",
        "study.targets": "((12,1,1,2e9),)",
        "study.min_steps": 1,
        "study.repeats": 1,
        "study.resamples": 20,
        "data.validation_jets": 512,
        "optimiser.name": "adamw",
    }
    return ["--config", "jets_demo", *(f"--config.{k}={v}" for k, v in settings.items())]
