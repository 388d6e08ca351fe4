import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Goes into a copy of what a release stored, and returns the settings that it was made with."""

    def of(release):
        with tarfile.open(Path(__file__).parent / release / "stored.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("made.json").read_text())

    return of
