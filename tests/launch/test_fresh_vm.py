"""A stand-in for gcloud runs the recipe in an empty home folder, where it installs for real."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from launch import distributed

GCLOUD = """#!/bin/bash
if [[ $4 == scp ]]; then exec cp "$5" "$WORKER/${6#*:}"; fi
line=${*: -1}
cd "$WORKER" && HOME=$WORKER PATH=$BARE exec bash -c "${line#--command=}"
"""


@pytest.mark.slow
def test_the_code_gets_to_a_fresh_vm_and_runs_there(tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)
    bare = f"{Path(sys.base_prefix, 'bin')}:/usr/bin:/bin"
    environment = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "PYTHONPATH")}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "WORKER": str(home), "BARE": bare}
    environment |= {"UV_CACHE_DIR": str(Path.home() / ".cache" / "uv")}
    # All of the tpu extra but libtpu, which is of no use here and would look for a cloud.
    (tmp_path / "overrides.txt").write_text("libtpu; sys_platform == 'none'\n")
    environment |= {"UV_OVERRIDE": str(tmp_path / "overrides.txt")}
    pod = ["launch", "tpu", "--name", "pod", "--zone", "z", "--code", Path(__file__).parents[2]]
    # A command for the CPU, whose table is in the checkout.
    command = ["--", "fit", "docs/study/runs.csv", "--resamples", "0"]
    output = subprocess.check_output(
        [*distributed.THIS_FORETRAIN, *pod, *command], env=environment, text=True
    )
    assert "fits 45 runs" in output and list(home.glob(".foretrain/venv/lib/*/*/gcsfs"))
