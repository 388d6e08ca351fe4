"""A user's own files, read through a description, against `from_four_vectors` on the same jets."""

import json
import os
import tomllib

import awkward
import h5py
import numpy as np
import pyarrow.parquet
import pytest
import uproot

import particlevit_jax
from foretrain.io import InputError
from particlevit_jax import from_four_vectors, read_jets
from particlevit_jax.jets import formats
from particlevit_jax.jets.feed.splits import open_splits
from particlevit_jax.jets.feed.stream import Stream

CLASSES = '[classes]\ngluon = "truth == 0"\nquark = "truth == 1"\n'
POLAR = '[particles]\npt = "c_pt"\neta = "c_eta"\nphi = "c_phi"\nenergy = "c_e"\n'


def expected(branches, chosen=slice(None), **more):
    momenta = (branches[name][chosen] / 1e3 for name in ("c_px", "c_py", "c_pz", "c_e"))
    return from_four_vectors(*momenta, **{k: branches[v][chosen] for k, v in more.items()})


def assert_same(jets, wanted):
    np.testing.assert_array_equal(jets.counts, wanted.counts)
    np.testing.assert_allclose(jets.particles[:, :9], wanted.particles, atol=2e-6)


def padded(array, fill=0):
    return awkward.to_numpy(awkward.fill_none(awkward.pad_none(array, 12, clip=True), fill))


def write(path, branches, form):
    if form == "parquet":
        awkward.to_parquet(awkward.Array(branches), path, row_group_size=50, extensionarray=False)
    elif form in ("tree", "rntuple"):
        with uproot.recreate(path) as file:
            file.mktree("other", {"x": np.ones(3)})
            (file.mktree if form == "tree" else file.mkrntuple)("Analysis", branches)
    else:
        with h5py.File(path, "w") as file:
            for name, values in branches.items():
                if values.ndim == 1:
                    file[name] = np.asarray(values)
                elif form == "ragged":
                    rows = np.array([*map(np.asarray, values), None], object)[:-1]
                    file.create_dataset(name, data=rows, dtype=h5py.vlen_dtype(rows[0].dtype))
                else:
                    file[name] = padded(values, {"zeros": 0, "nan": np.nan, "-999": -999}[form])


@pytest.fixture
def described(tmp_path, branches):
    """Writes the branches, or others, as Parquet, and a description that ends in `text`."""

    def make(text, data=branches, unit="MeV"):
        write(tmp_path / "a.parquet", data, "parquet")
        (tmp_path / "jets.toml").write_text(f'files = "*.parquet"\nunit = "{unit}"\n{text}')
        return tmp_path / "jets.toml"

    return make


@pytest.mark.parametrize("form", ["tree", "rntuple", "parquet", "zeros", "nan", "-999", "ragged"])
def test_every_container_gives_the_columns_of_from_four_vectors(
    tmp_path, branches, form, monkeypatch
):
    monkeypatch.setattr(formats, "SCAN_JETS", 16)
    suffix = {"tree": "root", "rntuple": "root", "parquet": "parquet"}.get(form, "h5")
    (folder := tmp_path / "my [v2] jets" / "ntuples").mkdir(parents=True)
    for name, part in (("part_10", slice(70, None)), ("part_9", slice(70))):
        write(folder / f"{name}.{suffix}", {k: v[part] for k, v in branches.items()}, form)
    (path := folder.parent / "jets.toml").write_text(
        f'files = "ntuples/*.{suffix}"\nunit = "MeV"\nselect = "jet_pt > 250e3"\nweight = "w"\n'
        + 'tree = "Analysis"\n' * (suffix == "root")
        + f'keep = ["event_number"]\n{POLAR}pdg_id = "c_id"\n{CLASSES}'
    )
    jets, chosen = read_jets(path), branches["jet_pt"] > 250e3
    assert 20 < len(jets) < len(chosen)
    assert_same(jets, expected(branches, chosen, pdg_id="c_id"))
    assert jets.kept["event_number"].tolist() == branches["event_number"][chosen].tolist()
    np.testing.assert_array_equal(jets.weights, branches["w"][chosen])
    np.testing.assert_array_equal(jets.labels, np.array([0, 1, -1])[branches["truth"][chosen]])


@pytest.mark.parametrize(
    "momenta",
    [
        'px = "c_px"\npy = "c_py"\npz = "c_pz"\nenergy = "c_e"',
        'px = "c_px"\npy = "c_py"\npz = "c_pz"\nmass = "c_m"',
        'PT = "hypot(c_px, c_py)"\neta = "c_eta"\nphi = "c_phi"\nmass = 139.57',
    ],
)
def test_other_momenta_with_charges_tracks_and_features(described, branches, momenta):
    tracks = 'd0 = "c_d0 / 10"\nd0_error = "c_err / 10"\ndz = "-c_d0 / 10"\ndz_error = "c_err / 10"'
    text = f'length_unit = "cm"\n[particles]\n{momenta}\n{tracks}\ncharge = "c_q"\n'
    jets = read_jets(described(text + '[features]\nshare = "c_pt / jet_pt"\nevent = "truth"'))
    more = {"d0": "c_d0", "d0_error": "c_err", "dz": "minus", "dz_error": "c_err", "charge": "c_q"}
    assert_same(jets, expected(branches | {"minus": -branches["c_d0"]}, **more))
    share = np.exp(jets.particles[:, 2]) * 1e3 / branches["jet_pt"][jets.owners]
    assert jets.features == ("share", "event")
    np.testing.assert_allclose(jets.particles[:, 9], share, rtol=1e-5)
    np.testing.assert_array_equal(jets.particles[:, 10], branches["truth"][jets.owners])


def test_a_table_of_tracks_in_hdf5_with_a_cut_on_particles(tmp_path, branches):
    fields = {key: padded(branches[f"c_{key}"], 7) for key in ("pt", "eta", "phi", "e")}
    fields["valid"] = fields["pt"] != 7
    table = np.rec.fromarrays(list(fields.values()), names=list(fields))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["tracks"], file["jets/n"] = table, np.arange(len(table), dtype=">i4")
    (tmp_path / "a.toml").write_text(
        'files = ["a.h5"]\nunit = "mev"\nselect = "jets/n / 2 < 10"\n[keep]\nn = "jets.n"\n'
        + POLAR.replace("c_", "tracks.")
        + 'select = "tracks/valid"'
    )
    jets = read_jets(tmp_path / "a.toml")
    assert_same(jets, expected(branches, slice(20)))
    assert jets.kept["n"].tolist() == list(range(20))


@pytest.mark.parametrize("layout", ["nested", "indexed", "associated"])
def test_several_jets_in_an_event(described, branches, layout):
    per_event = np.tile([2, 0, 1, 3], len(branches["truth"]) // 6)
    events = {name: awkward.unflatten(values, per_event) for name, values in branches.items()}
    text, lists = POLAR, [name for name in events if name.startswith("c_")]
    if layout != "nested":
        events["c_jet"] = awkward.local_index(events["truth"]) + 0 * events["c_id"]
        events |= {name: awkward.flatten(events[name], 2)[:, ::-1] for name in [*lists, "c_jet"]}
        text += 'jet = "c_jet"\n'
    if layout == "associated":
        events["link"] = awkward.local_index(events["c_jet"])[:, ::-1]
        events["c_jet"] = events["c_jet"][:, ::-1]
        text = POLAR.replace('"\n', '[link]"\n') + 'jet = "c_jet"\n'
    events["event"] = np.arange(len(per_event))
    head = 'select = "jet_pt > 250e3 and event != 3"\nkeep = ["event", "jet_pt"]\n'
    jets = read_jets(described(head + text + CLASSES, events))
    event = np.repeat(events["event"], per_event)
    chosen = (branches["jet_pt"] > 250e3) & (event != 3)
    assert_same(jets, expected(branches, chosen))
    np.testing.assert_array_equal(jets.kept["event"], event[chosen])
    np.testing.assert_array_equal(jets.kept["jet_pt"], branches["jet_pt"][chosen])
    with pytest.raises(InputError, match=r"entry \d+, jet \d\. A jet may not be in two"):
        read_jets(described(text + CLASSES + 'any = "jet_pt > 0"', events))


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("200e3 < jet_pt <= 400e3", lambda b: (b["jet_pt"] > 200e3) & (b["jet_pt"] <= 400e3)),
        ("truth == 1 || !(w > 1) && w != 0", lambda b: (b["truth"] == 1) | (b["w"] <= 1)),
        ("(truth > 0) & (TMath::Abs(w) < 1)", lambda b: (b["truth"] > 0) & (b["w"] < 1)),
        ("truth not in (0, 2)", lambda b: b["truth"] == 1),
        ("(event_number & 1) == 1", lambda b: b["event_number"] % 2 == 1),
        ("truth * 200 - 1 > 300", lambda b: b["truth"] == 2),  # In int8 it would wrap around.
        ("(w > 1) + (truth > 0) == 2", lambda b: (b["w"] > 1) & (b["truth"] > 0)),
        ("len(c_pt) > 5 and c_eta[5] < 9", lambda b: awkward.num(b["c_pt"]) > 5),
        ("not isnan(c_eta[-6])", lambda b: awkward.num(b["c_pt"]) > 5),
        ("max(c_pt) > sum(c_pt) / 2", lambda b: [max(j) > sum(j) / 2 for j in b["c_pt"].tolist()]),
        ("where(truth == 0, w, 0) > 2 ** -1", lambda b: (b["truth"] == 0) & (b["w"] > 0.5)),
        ("(truth & ~1) != 0", lambda b: b["truth"] == 2),
        ("~(truth & 1) and !!(w > 1)", lambda b: (b["truth"] != 1) & (b["w"] > 1)),
        ("w > 1 # a\\n && sample != '#' && truth", lambda b: (b["w"] > 1) & (b["truth"] > 0)),
        ("(" * 30 + "truth" + " in (1, 3, 4))" * 30, lambda b: b["truth"] == 1),
        ("(0 < " * 30 + "truth" + " < 2)" * 30, lambda b: b["truth"] == 1),
        ("len(c_pt[c_q > 0]) > 1", lambda b: awkward.sum(b["c_q"] > 0, axis=1) > 1),
        ("sample == 'a && b' and file('a.p*')", lambda b: b["truth"] == 1),
    ],
)  # fmt: skip
def test_expressions(described, branches, text, answer):
    data = branches | {"sample": np.where(branches["truth"] == 1, "a && b", "c")}
    jets = read_jets(described(f'select = "{text}"\nkeep = "event_number"\n{POLAR}', data))
    wanted = branches["event_number"][np.asarray(answer(branches))]
    assert len(wanted) and jets.kept["event_number"].tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('select = "Jet_PT > 1"\n' + POLAR, "names Jet_PT, which .* lacks. The nearest are jet_pt"),
        ("select = \"__import__('os')\"\n" + POLAR, "no function __import__"),
        ('select = "w.__class__"\n' + POLAR, r"names w\.__class__"),
        ('select = "[w for w in c_pt]"\n' + POLAR, "may hold only"),
        ('select = "w = 1"\n' + POLAR, "is not an expression"),
        ('select = "w > 1 & truth"\n' + POLAR, "is ambiguous"),
        ('select = "~truth and w > 1"\n' + POLAR, "flips a number's bits"),
        ('select = "w ^ 2 > 1"\n' + POLAR, r"Write \*\*"),
        ('select = "abs(w, w) > 1"\n' + POLAR, "takes 1 argument"),
        ('select = "w"\n' + POLAR, "not true or false"),
        ('select = "c_pt > 1"\n' + POLAR, "one value for each jet"),
        ('selection = "w > 1"\n' + POLAR, "Did you mean select"),
        ('keep = ["probabilities"]\n' + POLAR, "scores use the name"),
        ('length_unit = "inch"\n' + POLAR, "Choose from: mm"),
        (POLAR + CLASSES + 'weight = "w"', r"weight stands below \[classes\]"),
        (POLAR + 'keep = ["w"]', r"keep stands below \[particles\]"),
        (POLAR + CLASSES + 'hard = "jet_pt > 0"', r"class (gluon|quark), in .*, entry \d+\. A jet"),
        (POLAR + 'd0 = "c_d0"', "lacks d0_error, dz, dz_error"),
        (POLAR + 'mass = "c_m"', "an energy or a mass"),
        (POLAR.replace("c_pt", "jet_pt"), "is not a list of particles"),
        (POLAR.replace("c_eta", "other"), "one value for each particle"),
        (POLAR + "charge = c_q", "not valid TOML"),
    ],
)
def test_a_fault_names_the_description_and_the_cause(described, branches, text, message):
    with pytest.raises(InputError, match=rf"jets\.toml.*{message}"):
        read_jets(described(text, branches | {"other": branches["c_eta"][:, 1:]}))


def test_nulls_odd_names_and_columns_that_are_no_numbers(tmp_path):
    angles = [[0.1, 0.2], None, [0.1, None], [0.1]]
    table = {"pt": [[50.0, 20.0], None, [40.0, None], [9.0]], "eta": angles, "phi": angles}
    table |= {"jet id": [7, 8, 9, None], "pass": [True, True, True, None], "label": [[0]] * 4}
    table["unused"] = pyarrow.array([[("a", 1)]] * 4, pyarrow.map_(pyarrow.utf8(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    text = 'files = "a.parquet"\nkeep = ["jet id", "label"]\n'
    text += 'particles = { pt = "pt", eta = "eta", phi = "phi", mass = 0 }\n'
    (path := tmp_path / "a.toml").write_text(text + 'select = "pass and true"')
    jets = read_jets(path)
    assert jets.counts.tolist() == [2, 0, 1] and jets.kept["jet id"].tolist() == [7, 8, 9]
    path.write_text(text)
    with pytest.raises(InputError, match=r"jet id' has no value in .*, entry 3"):
        read_jets(path)


def test_a_wrong_tree_or_pattern_is_named(tmp_path, branches):
    write(tmp_path / "a.root", branches, "tree")
    for head, message in (
        ('files = "a.root"', "holds the trees other, Analysis"),
        ('files = "a.root"\ntree = "analysis"', "Did you mean Analysis"),
        ('files = "b*.root"', "matches no"),
    ):
        (tmp_path / "a.toml").write_text(f"{head}\n{POLAR}")
        with pytest.raises(InputError, match=message):
            read_jets(tmp_path / "a.toml")


def test_inspect_counts_what_is_left_out_and_names_a_bad_jets_entry(described, branches, foretrain):
    chosen = branches["jet_pt"] > 250e3
    entry = np.flatnonzero(chosen)[9]
    data = branches | {"w": np.where(np.arange(len(chosen)) == entry, np.nan, branches["w"])}
    path = described('select = "jet_pt > 250e3"\nweight = "w"\n' + POLAR + CLASSES, data)
    found = particlevit_jax.inspect(path)
    unclassed = (chosen & (branches["truth"] == 2)).sum()
    assert (found["cut_jets"], found["jets_in_no_class"]) == ((~chosen).sum(), unclassed)
    quarks = np.nansum(data["w"][chosen & (branches["truth"] == 1)])
    assert found["labels"][2]["name"] == "quark"
    assert found["labels"][2]["weight"] == pytest.approx(quarks)
    result = foretrain("jets", "inspect", path)
    assert result.status == 2 and f"entry {entry}: the jet has a weight that" in result.err
    assert f"{unclassed} jets are in no class" in result.err and "fail `select`" in result.out


@pytest.mark.parametrize(
    ("unit", "text", "doubt"),
    [
        ("MeV", POLAR, ""),
        ("GeV", POLAR, "seem to be in MeV"),
        ("keV", POLAR, "seem to be in TeV, or in GeV"),
        ("MeV", POLAR.replace('c_e"', 'c_e / 1000"'), "energies do not fit"),
        ("MeV", POLAR.replace("c_phi", "c_phi * 180 / pi"), "in radians"),
    ],
)
def test_inspect_doubts_the_units(described, foretrain, unit, text, doubt):
    result = foretrain("jets", "inspect", described(text, unit=unit))
    assert result.status == 0 and doubt in result.err and bool(doubt) == bool(result.err)


@pytest.mark.parametrize("form", ["tree", "rntuple", "parquet", "zeros"])
def test_the_draft_of_an_unknown_layout_reads_the_jets(tmp_path, branches, foretrain, form):
    path = tmp_path / {"parquet": "a.parquet", "zeros": "a.h5"}.get(form, "a.root")
    decoys = {f"gen_{key}": 2 * branches[f"c_{key}"] for key in ("pt", "eta", "phi", "e")}
    write(path, decoys | {k: v for k, v in branches.items() if k != "c_d0"}, form)
    result = foretrain("jets", "inspect", path)
    assert result.status == 2 and "description" in result.err
    assert tomllib.loads(result.out)["keep"] == ["event_number", "jet_pt"]
    assert json.loads(foretrain("jets", "inspect", path, "--json").out)["draft"] == result.out[:-1]
    (tmp_path / "draft.toml").write_text(result.out)
    jets = read_jets(tmp_path / "draft.toml")
    assert_same(jets, expected(branches, charge="c_q"))
    np.testing.assert_array_equal(jets.labels, branches["truth"])


def test_a_streamed_pass_gives_each_classed_jet_with_its_own_columns(described, branches):
    data = {name: awkward.concatenate([values] * 8) for name, values in branches.items()}
    data["n"] = np.arange(len(data["w"]))
    text = f'weight = "w"\nkeep = ["n"]\n{POLAR}{CLASSES}[features]\nq = "c_q"'
    whole, splits = read_jets(described(text, data)), open_splits(described(text, data), window=256)
    assert all(entry.is_prepared for entry in splits.files.values())
    jets, _ = Stream(splits.sets["train"], 0, 256).take(0, len(splits.sets["train"]))
    assert sorted(jets.kept["n"]) == np.flatnonzero(whole.labels >= 0).tolist()
    wanted = whole.take(jets.kept["n"].astype(int))
    for field in ("particles", "labels", "weights", "features"):
        np.testing.assert_array_equal(getattr(jets, field), getattr(wanted, field))


def test_a_changed_description_is_read_anew_and_a_comment_is_no_change(described, branches):
    path = described('select = "w > 1"\n' + POLAR + CLASSES)
    text, signatures = path.read_text(), []
    for edited in (text, text + "# Checked.", text.replace("w > 1", "w <= 1")):
        path.write_text(edited)
        signatures.append(open_splits(path).files["a.parquet"].signature)
    assert signatures[0] == signatures[1] != signatures[2]
    assert len(read_jets(path)) == (branches["w"] <= 1).sum()


def test_a_comment_in_a_list_of_cuts_ends_with_its_cut(described, branches):
    jets = read_jets(described('select = ["w > 1  # heavy", "truth == 1"]\n' + POLAR))
    assert len(jets) == ((branches["w"] > 1) & (branches["truth"] == 1)).sum()


@pytest.fixture(scope="module")
def linked(branches):
    """Events with one list of particles, backwards, and every way to say which are a jet's."""
    per_event = np.tile([2, 0, 1, 3], len(branches["truth"]) // 6)
    events = {name: awkward.unflatten(values, per_event) for name, values in branches.items()}
    counts = awkward.num(events["c_pt"], axis=2)
    events |= {n: awkward.flatten(v, 2)[:, ::-1] for n, v in events.items() if n.startswith("c_")}
    order = awkward.local_index(events["c_pt"])[:, ::-1]
    nested = awkward.unflatten(
        awkward.unflatten(awkward.ravel(order), awkward.ravel(counts)), per_event
    )
    ends = awkward.Array([np.cumsum(own, dtype=int).tolist() for own in counts.tolist()])
    events |= {"order": order, "nested": nested, "counts": counts, "ends": ends}
    events |= {"uid": 7 * order + 1, "refs": 7 * (awkward.num(order) - 1 - nested) + 1}
    for kind, own in (("a", events["c_q"] != 0), ("b", events["c_q"] == 0)):
        events |= {
            f"{kind}_{key}": events[f"c_{key}"][own] for key in ("pt", "eta", "phi", "e", "q")
        }
        events[f"{kind}_uid"] = events["uid"][own]
    return events


JOINED = "[particles]\n" + "".join(
    f'{key} = ["a_{field}", "b_{field}"]\n'
    for key, field in (("pt", "pt"), ("eta", "eta"), ("phi", "phi"), ("energy", "e"))
)


@pytest.mark.parametrize(
    "particles",
    [
        POLAR + 'charge = "c_q"\nmembers = "nested"',
        POLAR + 'charge = "c_q"\nmembers = "order[range(ends - counts, ends)]"',
        POLAR + 'charge = "c_q"\nmembers = "order[consecutive(counts)]"',
        POLAR + 'charge = "c_q"\nmembers = "find(uid, refs)"',
        JOINED + 'charge = ["a_q", 0]\nmembers = "find(join(a_uid, b_uid), refs)"',
    ],
)
def test_every_way_to_name_members_gives_the_same_jets(described, branches, linked, particles):
    jets = read_jets(described(f'jets = "jet_pt"\nkeep = ["jet_pt"]\n{particles}', linked))
    assert_same(jets, expected(branches, charge="c_q"))
    np.testing.assert_array_equal(jets.kept["jet_pt"], branches["jet_pt"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOINED + 'members = "find(a_uid, refs)"', "names a particle that entry 0 lacks"),
        (POLAR + 'members = "nested + 1"', "names a particle that entry 0 lacks"),
        ('jets = "c_pt"\n' + POLAR + 'members = "nested"', "has other jets"),
        ('jets = "jet_pt"\n' + POLAR, "Say which particles"),
        (JOINED + 'charge = ["a_q"]', "Give one for each"),
        (POLAR + 'members = "range(0 * ends, 10**9 * ends)"', "longer than"),
    ],
)
def test_links_that_lead_nowhere_are_refused(described, linked, text, message):
    with pytest.raises(InputError, match=message):
        read_jets(described(text, linked))


def test_a_jet_is_matched_to_the_nearest_allowed_particle_across_the_seam_in_phi(described):
    table = {key: [[[1.0], [1.0], [1.0]], []] for key in ("c_pt", "c_eta", "c_phi", "c_e")}
    table |= {"eta": [[0.0, 0.0, 2.0], []], "phi": [[3.1, 0.0, 0.0], []]}
    table |= {"g_eta": [[0, 0, 0.1, 0.3], [0]], "g_phi": [[3.1, -3.1, 0, 0], [0]]}
    table["g_id"] = [[21, -6, 6, -6], [6]]
    match = "g_id[nearest(eta, phi, g_eta, g_phi, 0.4, abs(g_id) == 6)]"
    jets = read_jets(described(f'keep = {{ id = "1.0 * {match}" }}\n{POLAR}', table))
    np.testing.assert_array_equal(jets.kept["id"], [-6, 6, np.nan])


def test_links_without_a_list_of_jets_are_warned_of(described):
    table = {key: [[1.0, 2.0]] for key in ("c_pt", "c_eta", "c_phi", "c_e")} | {"of": [[0, 0]]}
    path = described(POLAR + 'jet = "of"', table | {"n": [3]}, "GeV")
    assert "does not list the jets" in particlevit_jax.inspect(path)["warnings"][-1]
    path.write_text('jets = "n"\n' + path.read_text())
    assert read_jets(path).counts.tolist() == [2, 0, 0]


def test_an_edit_that_keeps_size_and_date_is_seen(tmp_path, branches):
    (path := tmp_path / "a.toml").write_text(f'files = "a.h5"\nselect = "w > 1"\n{POLAR}{CLASSES}')
    sizes = []
    for weights in (branches["w"], branches["w"] + 1):
        write(tmp_path / "a.h5", branches | {"w": weights}, "zeros")
        os.utime(tmp_path / "a.h5", (1e9, 1e9))
        sizes.append(open_splits(path).files["a.h5"].jets)
    assert sizes[0] < sizes[1] == (branches["truth"] < 2).sum()


@pytest.mark.parametrize("folds", [0, 3])
def test_no_event_is_on_two_sides_of_a_split(described, linked, folds):
    data = linked | {"number": 2 * np.arange(len(linked["w"]))}
    path = described(f'event = "number"\n{POLAR}members = "nested"\n{CLASSES}', data)
    splits = open_splits(path, hold_out=0.2, folds=folds, fold=folds // 2)
    train, val, test = (set(jets.kept["event"].tolist()) for jets in splits.sets.values())
    assert not (train & val or train & test or val & test) and 10 < len(val) < 35
    assert sum(map(len, splits.sets.values())) == (read_jets(path).labels >= 0).sum()
    assert not folds or ({n % 3 for n in test}, {n % 3 for n in train | val}) == ({1}, {0, 2})
