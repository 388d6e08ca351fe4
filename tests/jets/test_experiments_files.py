"""Real files of each format, through their drafts, against a few lines of uproot for each jet."""

import tomllib

import h5py
import numpy as np
import pytest
import uproot

import particlevit_jax


def events(path, tree, **branches):
    found = uproot.open(path)[tree]
    columns = {key: found[name].array().tolist() for key, name in branches.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def nanoaod(path, cands="PFCand", links="FatJetPFCand", index="pfCandIdx", **more):
    names = {key: f"{cands}_{key}" for key in ("pt", "eta", "phi", *more)}
    for e in events(
        path, "Events", jets="FatJet_pt", jet=f"{links}_jetIdx", link=f"{links}_{index}", **names
    ):
        d0 = 10 * np.where(np.array(e["d0Err"]) >= 0, e["d0"], 0) if more else 0 * np.array(e["pt"])
        rows = np.column_stack([e["pt"], e["eta"], e["phi"], d0])
        yield [rows[np.array(e["link"], int)[np.equal(e["jet"], j)]] for j in range(len(e["jets"]))]


def pfnano(path):
    return nanoaod(path, "PFCands", "FatJetPFCands", "pFCandsIdx", d0=1, d0Err=1)


def physlite(path):
    names = {key: f"InDetTrackParticlesAuxDyn.{key}" for key in ("theta", "qOverP", "phi", "d0")}
    for e in events(path, "CollectionTree", links="AnalysisJetsAuxDyn.GhostTrack", **names):
        pt = np.sin(e["theta"]) / np.abs(e["qOverP"]) / 1e3
        rows = np.column_stack([pt, np.arctanh(np.cos(e["theta"])), e["phi"], e["d0"]])
        yield [rows[[k["m_persIndex"] for k in jet if k["m_persKey"]]] for jet in e["links"]]


def delphes(path):
    by_id = [{} for _ in range(10)]
    for name, pt in (("EFlowTrack", "PT"), ("EFlowPhoton", "ET"), ("EFlowNeutralHadron", "ET")):
        fields = {
            "id": "fUniqueID",
            "pt": pt,
            "eta": "Eta",
            "phi": "Phi",
            "d0": "D0" if pt == "PT" else "T",
        }
        for own, e in zip(
            by_id,
            events(path, "Delphes", **{k: f"{name}.{v}" for k, v in fields.items()}),
            strict=True,
        ):
            own |= {
                i & 0xFFFFFF: (*p, d0 * (pt == "PT")) for i, *p, d0 in zip(*e.values(), strict=True)
            }
    for own, e in zip(by_id, events(path, "Delphes", jets="Jet.Constituents"), strict=True):
        yield [np.array([own[i] for i in jet["refs"]]) for jet in e["jets"]]


def edm4hep(path):
    names = {axis: f"ReconstructedParticles.momentum.{axis}" for axis in "xyz"}
    names |= {
        "begin": "Jet.particles_begin",
        "end": "Jet.particles_end",
        "at": "_Jet_particles.index",
    }
    for e in events(path, "events", d0="_EFlowTrack_trackStates.D0", **names):
        pt = np.hypot(e["x"], e["y"])
        d0 = np.pad(e["d0"], (0, len(pt) - len(e["d0"])))  # Here, the tracks' particles come first.
        rows = np.column_stack([pt, np.arcsinh(e["z"] / pt), np.arctan2(e["y"], e["x"]), d0])
        yield [rows[e["at"][a:b]] for a, b in zip(e["begin"], e["end"], strict=True)]


def treemaker(path):
    names = {key: f"JetsAK8_subjets.fCoordinates.f{key}" for key in ("Pt", "Eta", "Phi")}
    for e in events(path, "PreSelection", counts="JetsAK8_subjetsCounts", **names):
        rows = np.column_stack([e["Pt"], e["Eta"], e["Phi"], np.zeros(len(e["Pt"]))])
        yield np.split(rows, np.cumsum(e["counts"])[:-1])


def drafted(path, folder):
    (folder / "jets.toml").write_text(particlevit_jax.inspect(path)["draft"])
    return folder / "jets.toml"


def assert_jets(found, wanted):
    """Each of `wanted` has a row of pT, eta, phi and d0 for each particle."""
    assert found.counts.tolist() == list(map(len, wanted))
    for own, rows in zip(np.split(found.particles, found.starts[1:]), wanted, strict=True):
        if len(rows):
            pt, eta, phi, d0 = rows[np.argsort(-rows[:, 0], kind="stable")].T
            axis = (pt * np.exp(1j * phi)).sum()
            angles = (
                eta - np.arcsinh(pt @ np.sinh(eta) / abs(axis)),
                np.angle(np.exp(1j * phi) / axis),
            )
            expected = np.column_stack([*angles, np.log(pt), np.tanh(d0)])
            np.testing.assert_allclose(own[:, [0, 1, 2, 5]], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("nano_tt_v15", nanoaod),
        ("pfnano_rntuple", pfnano),
        ("PHYSLITE_example", physlite),
        ("delphes", delphes),
        ("p8_ee_WW_ecm240_edm4hep", edm4hep),
        ("treemaker", treemaker),
    ],
)
def test_a_draft_reads_every_jet_as_it_stands(reference_data, released, tmp_path, name, reader):
    path = reference_data / "ntuples" / f"{name}.root"
    description, wanted = drafted(path, tmp_path), list(reader(path))
    assert_jets(particlevit_jax.read_jets(description), [jet for event in wanted for jet in event])
    assert not particlevit_jax.inspect(description)["problems"]
    particlevit_jax.score(released, description, tmp_path / "scores.npz")
    scores = np.load(tmp_path / "scores.npz")
    places = [(entry, k) for entry, event in enumerate(wanted) for k in range(len(event))]
    assert list(zip(scores["entry"], scores["jet_index"], strict=True)) == places


def test_a_table_of_links_alone_loses_no_jet(reference_data):
    jets = particlevit_jax.read_jets(reference_data / "ntuples" / "nano_tt_v15.toml")
    assert len(jets) == 64 and (jets.counts == 0).sum() == 2


def test_the_draft_of_flavour_tagging_hdf5_is_in_mev(tmp_path):
    random = np.random.default_rng(0)
    deta, dphi, d0 = random.normal(0, 0.1, (3, 20, 6))
    pt, eta, valid = (
        random.uniform(1, 30, (20, 6)),
        random.normal(size=20),
        np.tri(20, 6, dtype=bool),
    )
    tracks = {"deta": deta, "dphi": dphi, "d0": d0, "d0Uncertainty": 0 * d0 + 0.02, "valid": valid}
    tracks["qOverP"] = np.where(valid, -1e-3 / pt / np.cosh(eta[:, None] + deta), np.nan)
    jets = {"eta": eta, "HadronConeExclTruthLabelID": np.tile([0, 5], 10), "GN2v01_pb": eta}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, table in (("jets", jets), ("tracks", tracks)):
            file[name] = np.rec.fromarrays(list(table.values()), names=list(table))
    found = particlevit_jax.read_jets(drafted(tmp_path / "a.h5", tmp_path))
    rows = np.stack([pt, eta[:, None] + deta, dphi, d0], axis=-1)
    assert_jets(found, [jet[real] for jet, real in zip(rows, valid, strict=True)])
    assert found.labels.tolist() == [0, 2] * 10 and "GN2v01_pb" in found.kept


def test_an_unknown_layout_is_offered_no_momenta_that_are_none(tmp_path):
    import awkward

    table = {f"Muon_{key}": [[1.0, 2.0], [3.0]] for key in ("pt", "eta", "phi")}
    table |= {"counters": [[[9, 1, 2, 3]], []], "blank": [[[0.0] * 4], []]}
    awkward.to_parquet(awkward.Array(table), tmp_path / "a.parquet")
    assert tomllib.loads(drafted(tmp_path / "a.parquet", tmp_path).read_text())["particles"] == {}
