import os
import shutil

import h5py
import numpy as np
import pytest

import particlevit_jax
from foretrain.io import InputError
from launch.config_files import load_config
from particlevit_jax import Jets, build_task, inspect
from particlevit_jax.jets.feed.corpus import Corpus
from particlevit_jax.jets.feed.splits import open_splits
from particlevit_jax.jets.feed.stream import Stream
from particlevit_jax.jets.files import list_files

SIZES = (1500, 2, 1024, 129, 1345)
TOTAL = sum(SIZES)


def numbers(jets):
    return np.rint(jets.particles[jets.starts, 0] * 1e4).astype(int)


@pytest.fixture
def corpus(tmp_path, random_jets, write_h5):
    """Each dataset is one file of one class."""
    for label, size in enumerate(SIZES):
        jets = random_jets(size, seed=label, label=label, first=sum(SIZES[:label]))
        options = {"compression": "gzip", "chunks": (size, 16, 9)} if label % 2 == 0 else {}
        write_h5(tmp_path / "corpus" / f"set{label}" / "train" / "jets.h5", jets, **options)
    return tmp_path / "corpus"


def stream_of(folder, seed=0, window=1000):
    return Stream(Corpus.open(list_files(folder)), seed, window)


@pytest.mark.parametrize(
    ("hosts", "batch", "window"), [(1, 500, 700), (3, 125, 1000), (7, 800, 256)]
)
def test_every_jet_once_per_pass_in_the_same_order_for_any_hosts(corpus, hosts, batch, window):
    seen = np.full(2 * TOTAL, -1)
    for host in range(hosts):
        stream = stream_of(corpus, window=window)
        for start in range(0, 2 * TOTAL, batch):
            jets, positions = stream.take(start, start + batch, host, hosts)
            assert (seen[positions] == -1).all()
            seen[positions] = numbers(jets)
    first, second = seen.reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(TOTAL))
    assert (first != second).mean() > 0.9
    np.testing.assert_array_equal(
        seen, numbers(stream_of(corpus, window=window).take(0, 2 * TOTAL)[0])
    )


def test_a_batch_mixes_files_of_one_class(corpus):
    stream = stream_of(corpus, window=2000)
    for start in range(0, TOTAL - 256, 256):
        shares = np.bincount(stream.take(start, start + 256)[0].labels, minlength=5) / 256
        np.testing.assert_allclose(shares, np.divide(SIZES, TOTAL), atol=0.1)


def test_resuming_and_each_host_read_only_their_own_jets(corpus, monkeypatch):
    expected = numbers(stream_of(corpus, window=500).take(0, 3100)[0])
    read, counts = Corpus.locate, []
    monkeypatch.setattr(
        Corpus, "locate", lambda self, p: counts.append(p[:, 2].sum()) or read(self, p)
    )
    jets, positions = stream_of(corpus, window=500).take(3000, 3100, 1, 2)
    np.testing.assert_array_equal(numbers(jets), expected[positions])
    assert max(counts) <= 500


def test_a_copied_folder_gives_the_same_order_and_nothing_is_written_beside_the_data(corpus):
    before = sorted(corpus.rglob("*"))
    copy = shutil.copytree(corpus, corpus.with_name("copy"))
    np.testing.assert_array_equal(
        *(numbers(stream_of(one).take(0, 900)[0]) for one in (corpus, copy))
    )
    assert sorted(corpus.rglob("*")) == before


def test_an_added_file_is_used_and_a_changed_one_is_named(corpus, random_jets, write_h5):
    opened = Corpus.open(list_files(corpus))
    assert len(opened.blocks) < TOTAL / 50
    write_h5(corpus / "set0" / "train" / "more.h5", random_jets(6))
    assert len(Corpus.open(list_files(corpus))) == TOTAL + 6
    os.truncate(corpus / "set3" / "train" / "jets.h5", 5000)
    with pytest.raises(InputError, match=r"set3.*changed while it was in use"):
        Stream(opened, 0).take(0, 10)
    with pytest.raises(InputError, match=r"set3.*cut short"):
        Corpus.open(list_files(corpus))


@pytest.mark.parametrize("window", [256, 10_000])
def test_held_out_jets_are_apart_from_the_training_jets(corpus, window):
    sets = open_splits(corpus, hold_out=0.1, window=window).sets
    held = {name: numbers(Stream(jets, 0).take(0, len(jets))[0]) for name, jets in sets.items()}
    assert sorted(np.concatenate(list(held.values()))) == list(range(TOTAL))
    assert 200 < len(held["val"]) < 600 and 200 < len(held["test"]) < 600


def test_sets_whose_labels_mean_different_things_are_not_mixed(corpus):
    np.savez(corpus / "set0" / "train" / "qg.npz", X=np.ones((2, 3, 4)), y=np.ones(2))
    with pytest.raises(InputError, match=r"qg\.npz has those of gluon, quark"):
        open_splits(corpus)


def test_augmented_batches_hold_the_same_jets_for_any_hosts(corpus):
    settings = {"data.path": str(corpus), "data.window": 500, "data.particle_limits": (2, 5, 12)}
    batches = build_task(load_config("jets_tiny", settings)).batches

    def particles(hosts):
        rows = np.concatenate([batches(9, host, hosts)["particles"] for host in range(hosts)])
        return np.unique(rows.reshape(-1, 9), axis=0)

    np.testing.assert_array_equal(particles(1), particles(3))


FAULTS = {
    "not finite": ("data", np.s_[7, 0, 1], np.nan),
    "absurdly large": ("data", np.s_[7, 0, 6], np.inf),
    "no particles": ("data", np.s_[7, :, 2], 0),
    "unknown type": ("data", np.s_[7, 0, 4], 211),
    "the label 300": ("pid", 7, 300),
    "not a class's number": ("pid", 7, -1),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_jet_is_named_by_file_and_row(corpus, foretrain, reason):
    with h5py.File(corpus / "set3" / "train" / "jets.h5", "r+") as file:
        key, place, value = FAULTS[reason]
        file[key][place] = value
    named = rf"set3/train/jets\.h5, row 7: .*{reason}"
    for window in (500, 10_000):
        with pytest.raises(InputError, match=named):
            Stream(open_splits(corpus, classes=6, window=window).sets["train"], 0).take(0, TOTAL)
    skipping = open_splits(corpus, classes=6, skip_bad_jets=True).sets["train"]
    assert np.flatnonzero(skipping.counts == 0).tolist() == [sum(SIZES[:3]) + 7]
    result = foretrain("jets", "inspect", corpus)
    assert result.status == 2 and "row 7" in result.err and reason in result.err


def test_a_batch_of_only_bad_jets_weighs_nothing(tmp_path, random_jets, write_h5):
    padded = random_jets(50).padded(16)
    padded[1:, :, 2] = 0
    write_h5(tmp_path / "jets.h5", Jets.from_padded(padded, np.zeros(50, int)))
    settings = {"data.path": str(tmp_path), "data.skip_bad_jets": True, "batch_size": 5}
    batches = build_task(load_config("jets_tiny", settings)).batches
    assert sorted(batches(step, 0, 1)["weights"].sum() for step in range(10)) == [0] * 9 + [1]


def test_inspect_counts_and_goes_on_past_a_damaged_file(corpus, foretrain):
    assert "4,000" in foretrain("jets", "inspect", corpus).out
    (corpus / "set1" / "train" / "jets.h5").write_text("no")
    found = inspect(corpus)
    assert [label["jets"] for label in found["labels"]] == [1500, 1024, 129, 1345]
    assert found["histograms"]["particles"]["max"] == 12
    assert len(found["problems"]) == 1 and "set1" in found["problems"][0]


@pytest.mark.parametrize("window", [256, 2**17])
def test_labels_are_regrouped_and_the_rest_left_out(random_jets, write_h5, tmp_path, window):
    for label in range(4):
        write_h5(tmp_path / f"{label}.h5", random_jets(200 + 100 * label, seed=label, label=label))
    config = particlevit_jax.default_config()
    config.batch_size, config.model.classes = 1400 if window == 256 else 1100, 2
    config.data.update(path=str(tmp_path), labels=((3, 2), (0,)), window=window)
    batch = particlevit_jax.build_task(config).batches(0, 0, 1)
    assert np.bincount(batch["labels"][batch["weights"] > 0]).tolist() == [900, 200]
