"""Test files are written by the libraries that wrote the originals."""

import awkward
import h5py
import numpy as np
import pandas as pd
import pytest
import uproot

from foretrain.io import InputError
from particlevit_jax import from_four_vectors, read_jets
from particlevit_jax.jets.feed.corpus import Corpus
from particlevit_jax.jets.files import find_files, list_files

CODES = {-211: 0, -13: 1, -11: 2, 11: 4, 13: 5, 22: 6, 130: 7, 211: 8, -321: 0, 2212: 8, -2112: 7}
CHARGES = np.array([-1, 1, 1, 0, -1, -1, 0, 0, 1])
JETCLASS = ["QCD", "Hbb", "Hcc", "Hgg", "H4q", "Hqql", "Zqq", "Wqq", "Tbqq", "Tbl"]
SIZE, SLOTS = 30, 12


class Event:
    """Massless particles in falling pT, in jets on both sides of eta = 0 and across phi = pi."""

    def __init__(self):
        random, shape = np.random.default_rng(0), (SIZE, SLOTS)
        self.real = np.arange(SLOTS) < random.integers(1, SLOTS + 1, (SIZE, 1))
        self.pt = -np.sort(-random.lognormal(1, 2, shape)) * self.real
        self.eta = random.uniform(-2, 2, (SIZE, 1)) + random.normal(0, 0.2, shape)
        self.phi = np.linspace(2.5, 4, SIZE)[:, None] + random.normal(0, 0.2, shape)
        self.ids, self.labels = random.choice(list(CODES), shape), np.arange(SIZE) % 2
        self.types = np.vectorize(CODES.get)(self.ids)
        self.impact = random.normal(0, 0.5, (4, *shape)) * (CHARGES[self.types] != 0)
        self.impact[1::2] = np.abs(self.impact[1::2])
        directions = np.cos(self.phi), np.sin(self.phi), np.sinh(self.eta), np.cosh(self.eta)
        self.momenta = self.pt * np.array(directions)
        x, y, z, _ = self.momenta.sum(axis=-1, keepdims=True)
        self.jet_eta, self.jet_phi = (
            np.arctanh(z / np.sqrt(x * x + y * y + z * z)),
            np.angle(x + 1j * y),
        )
        with np.errstate(divide="ignore"):
            columns = [self.eta - self.jet_eta, np.angle(np.exp(1j * (self.phi - self.jet_phi)))]
            columns += [np.log(self.pt), np.log(self.momenta[3]), self.types]
        d0, d0_error, dz, dz_error = self.impact
        columns += [np.tanh(d0), d0_error, np.tanh(dz), dz_error]
        self.padded = np.where(self.real[..., None], np.stack(columns, -1), 3 * np.eye(9)[4])

    def jagged(self, array, dtype=np.float32):
        return awkward.unflatten(array[self.real].astype(dtype), self.real.sum(axis=1))

    def columns(self, width, flag_type=bool):
        table = {
            f"part_{n}": self.jagged(v)
            for n, v in zip(("px", "py", "pz", "energy"), self.momenta, strict=True)
        }
        table |= {"jet_eta": self.jet_eta[:, 0], "jet_phi": self.jet_phi[:, 0]}
        table["part_deta"] = self.jagged(self.padded[..., 0] * np.sign(self.jet_eta))
        if width > 4:
            table["part_charge"] = self.jagged(CHARGES[self.types])
            flags = {
                "Electron": (2, 4),
                "Muon": (1, 5),
                "Photon": 6,
                "ChargedHadron": (0, 8),
                "NeutralHadron": 7,
            }
            table |= {
                f"part_is{n}": self.jagged(np.isin(self.types, c), flag_type)
                for n, c in flags.items()
            }
        if width > 5:
            names = ("d0val", "d0err", "dzval", "dzerr")
            table |= {f"part_{n}": self.jagged(v) for n, v in zip(names, self.impact, strict=True)}
        return table


EVENT = Event()


def omnilearned(path, width):
    with h5py.File(path, "w") as file:
        file["data"], file["pid"] = EVENT.padded[..., :width], EVENT.labels.astype(float)


def top_store(path, _):
    vectors = np.zeros((SIZE, 201, 4), np.float32)
    vectors[:, :SLOTS] = np.roll(EVENT.momenta, 1, axis=0).transpose(1, 2, 0)
    vectors[:, -1] = 600 * EVENT.labels[:, None]
    names = [f"{part}_{slot}" for slot in range(200) for part in ("E", "PX", "PY", "PZ")]
    names += ["truthE", "truthPX", "truthPY", "truthPZ"]
    table = pd.DataFrame(vectors.reshape(SIZE, -1), columns=names).assign(
        ttv=0, is_signal_new=EVENT.labels
    )
    table.to_hdf(path, key="table", format="table", complib="blosc", complevel=9)


def energyflow(path, _):
    particles = np.stack([EVENT.pt, EVENT.eta, EVENT.phi, EVENT.ids], -1) * EVENT.real[..., None]
    np.savez(path, X=np.random.default_rng(1).permutation(particles, axis=1), y=EVENT.labels * 1.0)


def jetclass(path, width):
    kinds = [np.float32, *[bool] * 5, *[np.int32] * 4]
    hot = {f"label_{n}": (i == EVENT.labels).astype(kinds[i]) for i, n in enumerate(JETCLASS)}
    with uproot.recreate(path) as file:
        file.mktree("tree", EVENT.columns(width, np.int32) | hot)


def jetclass2(path, width):
    awkward.to_parquet(awkward.Array(EVENT.columns(width) | {"jet_label": EVENT.labels}), path)


def part(path, width):
    ids = {"part_pid": EVENT.jagged(EVENT.ids)} if width > 4 else {}
    table = EVENT.columns(width, np.float32) | ids | {"label": EVENT.labels}
    awkward.to_parquet(awkward.Array(table), path, compression="LZ4", extensionarray=False)


FORMATS = [
    (omnilearned, "a.h5", 9, 0),
    (omnilearned, "A.HDF5", 5, 0),
    (omnilearned, "a.h5", 4, 0),
    (top_store, "test.h5", 4, 0),
    (energyflow, "QG_jets.npz", 5, 0),
    (jetclass, "HToBB_000.root", 9, 2),
    (jetclass2, "Res2P_0000.parquet", 9, 12),
    (part, "top.parquet", 4, 0),
    (part, "qg.parquet", 5, 0),
]


@pytest.mark.parametrize(("write", "name", "width", "first_label"), FORMATS)
def test_every_format_gives_the_same_particles(tmp_path, write, name, width, first_label):
    write(tmp_path / name, width)
    expected = np.where(np.arange(9) < width, EVENT.padded, 3 * np.eye(9)[4])
    jets = read_jets(tmp_path / name)
    np.testing.assert_allclose(jets.padded(SLOTS), expected, atol=2e-6)
    np.testing.assert_array_equal(jets.labels, EVENT.labels + first_label)
    (piece,) = Corpus.open(list_files(tmp_path)).read(np.array([[0, 7, 5]]))
    np.testing.assert_array_equal(piece.padded(SLOTS), jets.padded(SLOTS)[7:12])
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(("write", "name", "width", "_"), FORMATS)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_file_is_named(tmp_path, write, name, width, _, kept):
    write(path := tmp_path / name, width)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        read_jets(tmp_path)


@pytest.mark.parametrize("wrap", [np.asarray, EVENT.jagged])
def test_own_four_vectors(wrap):
    impact = dict(zip(("d0", "d0_error", "dz", "dz_error"), map(wrap, EVENT.impact), strict=True))
    jets = from_four_vectors(
        *map(wrap, EVENT.momenta), pdg_id=wrap(EVENT.ids), labels=EVENT.labels, **impact
    )
    np.testing.assert_allclose(jets.padded(SLOTS), EVENT.padded, atol=2e-6)


def test_four_vectors_that_do_not_match_are_refused():
    px, py, pz, energy = EVENT.momenta
    with pytest.raises(InputError, match="px and energy differ"):
        from_four_vectors(px[:, 1:], py, pz, energy)
    with pytest.raises(InputError, match="all of d0"):
        from_four_vectors(px, py, pz, energy, d0=px)


def own_file(path, **columns):
    awkward.to_parquet(awkward.Array(EVENT.columns(4) | columns), path)
    return path


@pytest.mark.parametrize("name", ["mine.parquet", "QCD_0001.parquet"])
def test_a_users_own_jet_label_is_not_shifted(tmp_path, name):
    jets = read_jets(own_file(tmp_path / name, jet_label=EVENT.labels))
    np.testing.assert_array_equal(jets.labels, EVENT.labels)


@pytest.mark.parametrize("names", [("QCD", "Tbqq"), ("light", "b")])
def test_a_users_own_one_hot_columns_are_its_classes(tmp_path, names):
    hot = {f"label_{name}": label == EVENT.labels for label, name in enumerate(names)}
    corpus = Corpus.open(list_files(own_file(tmp_path / "a.parquet", **hot)))
    assert corpus.class_names == names
    np.testing.assert_array_equal(corpus.load().labels, EVENT.labels)


def test_one_hot_rows_are_labels_in_every_layout(tmp_path):
    hot = np.eye(2)[EVENT.labels]
    own_file(tmp_path / "a.parquet", label=hot)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["data"], file["pid"] = EVENT.padded, hot
    np.savez(tmp_path / "c.npz", four_vectors=EVENT.momenta.transpose(1, 2, 0), labels=hot)
    jets = read_jets(tmp_path)
    np.testing.assert_array_equal(jets.labels, np.tile(EVENT.labels, 3))
    np.testing.assert_allclose(jets.padded(SLOTS)[-SIZE:, :, :4], EVENT.padded[..., :4], atol=2e-6)


def test_padded_part_columns_and_half_an_axis_in_an_rntuple(tmp_path):
    names = ("part_px", "part_py", "part_pz", "part_energy")
    with uproot.recreate(tmp_path / "a.root") as file:
        columns = dict(zip(names, EVENT.momenta, strict=True))
        file.mkrntuple("tree", columns | {"jet_eta": EVENT.jet_eta[:, 0]})
    found = read_jets(tmp_path).padded(SLOTS)
    np.testing.assert_allclose(found[..., :4], EVENT.padded[..., :4], atol=2e-6)


def test_every_pdg_id_has_a_type():
    codes = {1: 7, 2: 7, -5: 7, 21: 7, 12: 7, 15: 0, -411: 0, 4122: 8, 1000010020: 8, 98: 7, 0: 3}
    pt = np.arange(50.0, 50 - len(codes), -1)[None]
    jets = from_four_vectors(pt, pt, pt, 2 * pt, pdg_id=[list(codes)])
    assert jets.particles[:, 4].tolist() == list(codes.values())
    pt = pt[:, :4]
    jets = from_four_vectors(pt, pt, pt, 2 * pt, pdg_id=[[11, 13, 211, 2]], charge=[[1, 1, -1, 1]])
    assert jets.particles[:, 4].tolist() == [2, 1, 0, 8]


@pytest.mark.parametrize(
    ("value", "error"), [(-1, -1), (0, -1), (-1, 0), (-999, -999), (999, 999), (np.nan, np.nan)]
)
def test_a_stand_in_for_no_track_is_no_measurement(tmp_path, value, error):
    neutral = CHARGES[EVENT.types] == 0
    impact = np.where(neutral, np.array([value, error] * 2)[:, None, None], EVENT.impact)
    names = ("part_d0val", "part_d0err", "part_dzval", "part_dzerr")
    columns = EVENT.columns(9) | dict(zip(names, map(EVENT.jagged, impact), strict=True))
    given = dict(zip(("d0", "d0_error", "dz", "dz_error"), impact, strict=True))
    for jets in (
        read_jets(own_file(tmp_path / "a.parquet", **columns)),
        from_four_vectors(*EVENT.momenta, pdg_id=EVENT.ids, **given),
    ):
        np.testing.assert_allclose(jets.padded(SLOTS), EVENT.padded, atol=2e-6)


def test_mev_is_doubted_wherever_jets_come_in(tmp_path, foretrain, released):
    with pytest.warns(UserWarning, match="seem to be in MeV"):
        from_four_vectors(*1e3 * EVENT.momenta)
    np.savez(path := tmp_path / "a.npz", four_vectors=1e3 * EVENT.momenta.transpose(1, 2, 0))
    for command in (("jets", "inspect", path), ("score", released, path, "--out", tmp_path / "s")):
        assert "seem to be in MeV" in foretrain(*command).err


def test_the_real_files_are_read_as_they_are(reference_data):
    folder = reference_data / "jets"
    root, parquet = (read_jets(folder / f"JetClassII_example.{s}") for s in ("root", "parquet"))
    np.testing.assert_array_equal(root.particles, parquet.particles)
    stored = uproot.open(folder / "JetClassII_example.root")["tree"]["jet_label"].array()
    assert root.labels.tolist() == parquet.labels.tolist() == (stored + 12).tolist()
    assert np.bincount(read_jets(folder / "top_2000.npz").labels).tolist() == [1060, 940]


def test_particles_at_and_below_one_gev_are_kept():
    pt = np.array([[5.0, 1.0, 0.2]])
    assert (from_four_vectors(pt, 0 * pt, 0 * pt, pt).padded()[0, :, 2] != 0).sum() == 3


def test_type_codes_do_not_depend_on_the_species_present():
    pt = np.array([[3.0, 2.0, 1.5]])
    assert from_four_vectors(pt, pt, pt, 2 * pt, pdg_id=[[211, 22, -211]]).particles[
        :, 4
    ].tolist() == [8, 6, 0]


def test_truncation_keeps_the_hardest_whatever_the_stored_order(random_jets):
    jets = random_jets(20)
    reversed_jets = type(jets).from_padded(jets.padded(12)[:, ::-1])
    np.testing.assert_array_equal(reversed_jets.hardest(1).particles, jets.particles[jets.starts])


@pytest.mark.parametrize("columns", [7, 13])
def test_omnilearns_older_layout_is_refused(tmp_path, columns):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file["data"] = np.ones((3, 5, columns))
    with pytest.raises(InputError, match=r"old\.h5 has an unknown layout"):
        read_jets(tmp_path)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "jets.npz", X=np.array([{}], object))
    with pytest.raises(InputError, match=r"jets\.npz"):
        read_jets(tmp_path)


def test_jetclass2_reproduces_the_golden_particles(reference_data, golden):
    jets = read_jets(reference_data / "jets" / "JetClassII_example.parquet")
    np.testing.assert_allclose(
        jets.padded()[:12], np.load(golden / "io.npz")["particles"][:12], atol=2e-6
    )


def test_the_real_quark_gluon_file(reference_data):
    jets = read_jets(reference_data / "jets" / "qg_leading10.npz")
    assert len(jets) == 10_000 and np.abs(jets.particles[:, :2]).max() < 0.8


def test_files_come_in_natural_order_and_splits_follow_their_names(tmp_path):
    names = ["QG_jets.npz", "QG_jets_2.npz", "QG_jets_10.npz"]
    parquets = ["QCD_0279.parquet", "QCD_0280.parquet", "QCD_0350.parquet"]
    for name in [*names, *parquets]:
        (tmp_path / name).touch()
    assert list(list_files(tmp_path / "QG*")) == names
    assert [list(files) for files in find_files(tmp_path / "QCD*").values()] == [
        [n] for n in parquets
    ]
    with pytest.raises(InputError, match=r"QG_jets\.npz does not say whether"):
        find_files(tmp_path)
