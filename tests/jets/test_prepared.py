"""Prepared jets give the batches that their files do, and those that the release gave."""

import collections
import hashlib
import itertools
import os
import shutil
import threading

import h5py
import numpy as np
import pytest

import particlevit_jax
from foretrain.io import InputError
from foretrain.training import folder
from foretrain.training.hosts import readers
from particlevit_jax.jets import index
from particlevit_jax.jets.feed import prepared
from particlevit_jax.jets.feed.corpus import Corpus
from particlevit_jax.jets.feed.stream import Stream
from particlevit_jax.packing import Packer

SETTINGS = {
    "plain": {},
    "cut": {"max_particles": 17},
    "augmented": {"flips": True, "particle_limits": (5, 30), "max_particles": 40},
    "regrouped": {"labels": ((2, 0), (1,)), "hold_out": 0.1},
}
# `digest` of each, from commit 2813548.
RELEASED = {
    "plain": "1faab0b8e9512c21",
    "cut": "2ac4c8ebfa313910",
    "augmented": "29574fb80c99d274",
    "regrouped": "ec3de5abc4d165d1",
}


def write_corpus(root):
    random = np.random.default_rng(0)
    root.mkdir()
    for label, count in enumerate((700, 301, 129, 512)):
        data = (random.integers(1, 999, (count, 40, 9)) / 64).astype(np.float32)
        data[..., 4] = random.integers(9, size=(count, 40))
        if label % 2:
            data[..., 2] = -np.sort(-data[..., 2])
        data[np.arange(40) >= random.integers(1, 41, (count, 1))] = 0
        data[5, 0, 0], data[77] = np.nan, 0
        with h5py.File(root / f"{label}.h5", "w") as file:
            file["data"], file["pid"] = data, np.full(count, label)
    return root


def batches_of(corpus, **settings):
    config = particlevit_jax.default_config()
    config.batch_size = 200
    config.data.update(path=str(corpus), window=512, skip_bad_jets=True)
    config.data.update(settings)
    return particlevit_jax.build_task(config).batches


def digest(batches):
    found = hashlib.sha256()
    for host, hosts in ((0, 1), (1, 3)):
        for step in range(20):
            for name, array in sorted(batches(step, host, hosts).items()):
                found.update(f"{name} {array.shape} {array.dtype}".encode() + array.tobytes())
    return found.hexdigest()[:16]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_corpus(tmp_path / "jets")


def copies():
    return sorted(index.cache_folder().glob("*.jets"))


@pytest.mark.parametrize("name", SETTINGS)
def test_batches_are_the_releases_with_or_without_preparing(corpus, name):
    before = {path: path.read_bytes() for path in corpus.iterdir()}
    assert digest(batches_of(corpus, prepare=False, **SETTINGS[name])) == RELEASED[name]
    assert not copies()
    assert digest(batches_of(corpus, **SETTINGS[name])) == RELEASED[name] and len(copies()) == 4
    assert {path: path.read_bytes() for path in corpus.iterdir()} == before


@pytest.mark.parametrize("seed", range(20))
def test_placement_is_best_fit_largest_first(seed):
    random = np.random.default_rng(seed)
    length, most = random.integers(8, 60), random.integers(2, 7)
    sizes, rows = random.integers(2, length + 1, random.integers(300)), []
    expected = np.zeros((3, len(sizes)), int)
    for jet in np.argsort(-sizes, kind="stable"):
        fits = [
            k for k, row in enumerate(rows) if len(row) < most and sum(row) + sizes[jet] <= length
        ]
        best = max(fits, key=lambda k: sum(rows[k]), default=len(rows))
        rows += [[]] * (best == len(rows))
        expected[:, jet] = best, len(rows[best]), sum(rows[best])
        rows[best].append(sizes[jet])
    np.testing.assert_array_equal(Packer(int(length), int(most), 0, 0)._place(sizes), expected)


def test_a_bad_jet_is_named_from_its_prepared_copy_too(corpus):
    entries = index.entries_for(sorted(corpus.iterdir()))
    prepared.prepare_all(entries)
    stream = Stream(Corpus.open({e.path.name: e.path for e in entries}), 0)
    with pytest.raises(InputError, match=r"\.h5, row (5|77): "):
        stream.take(0, 10)


def test_preparing_resumes_is_shared_and_follows_its_source(corpus, foretrain, monkeypatch):
    entries, written, write = index.entries_for(sorted(corpus.iterdir())), [], prepared._write
    monkeypatch.setattr(prepared, "_write", lambda entry: (written.append(entry), write(entry)))
    (left := entries[0].copy.with_name(f".{entries[0].copy.name}.killed.partial")).touch()
    hosts = [threading.Thread(target=prepared.prepare_all, args=(entries,)) for _ in range(4)]
    for action in ("start", "join"):
        collections.deque(getattr(host, action)() for host in hosts)
    assert len(written) == len(copies()) == 4 and not left.exists()

    with h5py.File(corpus / "1.h5", "r+") as file:
        file["pid"][0] = 9
    assert "1,642 jets are prepared" in foretrain("jets", "prepare", corpus, "--workers", 1).err
    assert prepared.Prepared([index.entry_for(corpus / "1.h5")]).read(0, 1).labels == [9]
    os.truncate(entries[0].copy, 100_000)
    with pytest.raises(InputError, match="damaged"):
        prepared.Prepared(entries[:1])


@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_without_room_the_files_are_read_as_they_are(corpus, monkeypatch, capsys, fault):
    if fault == "full":
        usage = shutil.disk_usage(corpus)._replace(free=10**6)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", str(corpus / "0.h5"))
    assert digest(batches_of(corpus)) == RELEASED["plain"] and not copies()
    assert capsys.readouterr().err.count("which is slower") == 1


def test_workers_make_the_same_batches_and_pass_on_a_fault(corpus):
    batches, spans = batches_of(corpus), [range(step, step + 2) for step in range(0, 60, 2)]
    read, last = readers.read_ahead(batches, spans, 1, 2, workers=2), []
    for span, made in itertools.islice(read, 15):
        last = [*last[-2:], *zip(span, made, strict=True)]  # The span before is still intact.
        for step, batch in last:
            np.testing.assert_equal(batch, batches(step, 1, 2))
    (corpus / "0.h5").touch()
    with pytest.raises(InputError, match="changed while it was in use"):
        list(read)


def test_a_source_that_cannot_be_sent_is_read_in_a_thread(capsys):
    made = list(readers.read_ahead(lambda step, *_: step, [range(2), range(2, 3)], 0, 1, workers=2))
    assert [own for _, own in made] == [[0, 1], [2]] and "one thread" in capsys.readouterr().err


def test_a_large_file_is_known_by_its_content_and_by_its_released_signature(corpus, monkeypatch):
    monkeypatch.setattr(index, "_LARGEST_UNDATED_FILE", 0)
    path = corpus / "0.h5"
    os.utime(path, (0, 1000))
    first = {"0.h5": index.entry_for(path).signature}
    folder.refuse_changed_data({"0.h5": f"{path.stat().st_size} bytes, dated 1000"}, first, "run")
    os.utime(path, (0, 2000))
    folder.refuse_changed_data(first, {"0.h5": index.entry_for(path).signature}, "run")
    with h5py.File(path, "r+") as file:
        file["pid"][350] = 1
    os.utime(path, (0, 1000.5))
    with pytest.raises(InputError, match="has changed"):
        folder.refuse_changed_data(first, {"0.h5": index.entry_for(path).signature}, "run")


@pytest.mark.parametrize("shape", [(10**12, 150, 9), (10, 10**9, 9)])
def test_a_file_beyond_the_limits_is_refused(tmp_path, foretrain, shape):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("data", shape, np.float32, chunks=(1, 150, 9))
    for command in (
        ["jets", "inspect"],
        ["train", "--config", "jets_tiny", "--workdir", tmp_path / "run", "--config.data.path"],
    ):
        result = foretrain(*command, tmp_path / "huge.h5")
        assert result.status == 2 and "limits" in result.err
