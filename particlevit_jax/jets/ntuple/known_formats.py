"""Drafts for the formats that experiments write, which need no guessing."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from particlevit_jax.jets.ntuple import lists
from particlevit_jax.jets.ntuple.branches import Ntuple

_PION_MEV = 139.57
_FLAVOURS = {"light": "== 0", "charm": "== 4", "bottom": "== 5"}


@dataclasses.dataclass
class Draft:
    notes: list[str]
    settings: dict[str, str]
    particles: dict[str, Any]  # Expressions, numbers, or lists with one for each collection.
    keep: dict[str, str]
    classes: dict[str, str]


def recognised(ntuple: Ntuple) -> Draft | None:
    readers: tuple[Callable[[Ntuple], Draft | None], ...]
    readers = (_nanoaod, _physlite, _delphes, _edm4hep, _treemaker, _atlas_hdf5)
    return next(filter(None, (reader(ntuple) for reader in readers)), None)


def _present(ntuple: Ntuple, form: str = "{}", /, **branches: str) -> dict[str, str]:
    """Those that the file has, each written into `form`."""
    return {key: form.format(name) for key, name in branches.items() if name in ntuple.names}


def _first(ntuple: Ntuple, *names: str) -> str:
    return next((name for name in names if name in ntuple.names), "")


def _matching(ntuple: Ntuple, pattern: str) -> dict[str, str]:
    """By the pattern's group."""
    return {found[1]: n for n in ntuple.names if (found := re.fullmatch(pattern, n))}


def _classes(ntuple: Ntuple, label: str, tests: Mapping[str, str] = _FLAVOURS) -> dict[str, str]:
    return {name: f"{label} {test}" for name, test in tests.items() if label in ntuple.names}


def _other_jets(chosen: str, every: Iterable[str]) -> list[str]:
    others = ", ".join(name for name in every if name != chosen)
    return [f"These are the jets {chosen}. The file also has {others}."] * bool(others)


def _nanoaod(ntuple: Ntuple) -> Draft | None:
    if not {"run", "event", "luminosityBlock"} <= ntuple.names.keys():
        return None
    links = _matching(ntuple, r"((?:Fat)?JetPFCands?)_p[fF]Cands?Idx")
    settings = {"length_unit": "cm", "event": "event"} | _present(ntuple, weight="genWeight")
    if not (links and (cands := _first(ntuple, "PFCands_pt", "PFCand_pt").removesuffix("_pt"))):
        note = "CMS NanoAOD, but with no links to its jets' particles. Use PFNano, or version 15."
        return Draft([note], settings, {}, {}, {})
    table = min(links)  # Large jets, if they have links.
    jet = table.partition("PFCand")[0]
    fields = {"pt": "pt", "eta": "eta", "phi": "phi", "mass": "mass", "pdg_id": "pdgId"}
    fields |= {"charge": "charge", "d0": "d0", "d0_error": "d0Err", "dz": "dz", "dz_error": "dzErr"}
    branches = {key: f"{cands}_{field}" for key, field in fields.items()}
    notes = ["CMS NanoAOD.", *_other_jets(jet, (name.partition("PFCand")[0] for name in links))]
    if f"{cands}_puppiWeight" in ntuple.names:
        notes += [
            f"To remove pile-up, multiply pt and mass by {cands}_puppiWeight[{links[table]}]."
        ]
    if "GenPart_pdgId" in ntuple.names:
        angles = f"{jet}_eta, {jet}_phi, GenPart_eta, GenPart_phi"
        notes += [f'A class by angle: top = "nearest({angles}, 0.8, abs(GenPart_pdgId) == 6) >= 0"']
    scores = r"(?:particleNet(?:WithMass)?_TvsQCD|particleNet_XbbVsQCD|btag(?:PNet|DeepFlav)B)"
    return Draft(
        notes,
        settings | {"jets": f"{jet}_pt"},
        {"jet": f"{table}_jetIdx"} | _present(ntuple, f"{{}}[{links[table]}]", **branches),
        _present(ntuple, jet_pt=f"{jet}_pt", jet_eta=f"{jet}_eta", jet_msoftdrop=f"{jet}_msoftdrop")
        | _matching(ntuple, f"{jet}_({scores})"),
        _classes(ntuple, f"{jet}_hadronFlavour"),
    )


def _physlite(ntuple: Ntuple) -> Draft | None:
    jet, track, info = "AnalysisJetsAuxDyn", "InDetTrackParticlesAuxDyn", "EventInfoAuxDyn"
    if not {f"{jet}.GhostTrack.m_persIndex", f"{track}.qOverP"} <= ntuple.names.keys():
        return None
    particles = {
        "members": f"{jet}.GhostTrack.m_persIndex[{jet}.GhostTrack.m_persKey != 0]",
        "pt": f"sin({track}.theta) / abs({track}.qOverP)",
        "eta": f"-log(tan({track}.theta / 2))",
        "phi": f"{track}.phi",
        "mass": _PION_MEV,
        "charge": f"sign({track}.qOverP)",
    }
    variances, vertex = f"{track}.definingParametersCovMatrixDiag", "PrimaryVerticesAuxDyn.z"
    if {variances, vertex, f"{track}.vz"} <= ntuple.names.keys():
        particles |= {"d0": f"{track}.d0", "d0_error": f"sqrt({variances}[0])"}
        particles |= {"dz": f"{track}.z0 + {track}.vz - {vertex}[0]"}
        particles |= {"dz_error": f"sqrt({variances}[1])"}
    link, scores = f"{jet}.btaggingLink.m_persIndex", r"BTagging_AntiKt4EMPFlowAuxDyn\.(GN2\w+_pb)"
    stored = _matching(ntuple, scores) if link in ntuple.names else {}
    return Draft(
        ["ATLAS PHYSLITE. A jet's particles are its tracks, of which most were thinned away."],
        {"unit": "MeV", "jets": f"{jet}.pt"}
        | _present(ntuple, event=f"{info}.eventNumber")
        | _present(ntuple, "{}[0]", weight=f"{info}.mcEventWeights"),
        particles,
        _present(ntuple, jet_pt=f"{jet}.pt", jet_eta=f"{jet}.eta")
        | {name: f"{branch}[{link}]" for name, branch in stored.items()},
        _classes(ntuple, f"{jet}.HadronConeExclTruthLabelID"),
    )


def _delphes(ntuple: Ntuple) -> Draft | None:
    if not (every := _matching(ntuple, r"(\w+)\.Constituents\.refs")):
        return None
    # A card often leaves out what its jets are made of, so the first jets that can be read count.
    in_order = sorted(every, key=lambda name: ("Gen" in name, name != "Jet", name))
    found = ((name, _delphes_collections(ntuple, every[name])) for name in in_order)
    jet, sources = next(((name, own) for name, own in found if own), (in_order[0], []))
    settings = {"jets": f"{jet}.PT"}
    settings |= _present(ntuple, "{}[0]", event="Event.Number", weight="Event.Weight")
    if not sources:
        note = "Delphes, but without what its jets are made of. Add those branches to the card."
        return Draft([note], settings, {}, {}, {})

    def each(*fields: str) -> list[Any]:
        return [_first(ntuple, *(f"{name}.{field}" for field in fields)) or 0 for name in sources]

    ids = ", ".join(f"{name}.fUniqueID" for name in sources)
    particles: dict[str, Any] = {"members": f"find(join({ids}) & 0xFFFFFF, {every[jet]})"}
    particles |= {"pt": each("PT", "ET"), "eta": each("Eta"), "phi": each("Phi")}
    particles |= {"mass": each("Mass")}
    if any(each("Charge")):
        species = {"Photon": 22, "Muon": 13, "Electron": 11}
        implied = [next((k for word, k in species.items() if word in n), 130) for n in sources]
        particles["pdg_id"] = [own or k for own, k in zip(each("PID"), implied, strict=True)]
        particles["charge"] = each("Charge")
    if any(each("ErrorD0")):
        particles |= {"d0": each("D0"), "d0_error": each("ErrorD0")}
        particles |= {"dz": each("DZ"), "dz_error": each("ErrorDZ")}
    return Draft(
        ["Delphes. Tracks are measured from the origin.", *_other_jets(jet, every)],
        settings,
        particles,
        _present(ntuple, jet_pt=f"{jet}.PT", jet_eta=f"{jet}.Eta", jet_mass=f"{jet}.Mass"),
        _classes(ntuple, f"{jet}.Flavor", _FLAVOURS | {"light": "not in (4, 5)"}),
    )


def _delphes_collections(ntuple: Ntuple, references: str) -> list[str]:
    """Those in which the first events' references are found, or none if some are not."""
    ids = _matching(ntuple, r"(\w+)\.fUniqueID")
    usable = [n for n in ids if _first(ntuple, f"{n}.PT", f"{n}.ET") and f"{n}.Eta" in ntuple.names]
    usable.sort(key=lambda name: not name.startswith("EFlow"))
    arrays = next(ntuple.chunks([references, *(ids[name] for name in usable)]), None)
    if arrays is None or not (missing := lists.flat(arrays[references]) >= 0).any():
        return []
    sources = []
    for name in usable:
        found = lists.flat(lists.find(arrays[ids[name]] & 0xFFFFFF, arrays[references])) >= 0
        sources += [name] * bool((found & missing).any())
        missing &= ~found
    return [] if missing.any() else sources


def _edm4hep(ntuple: Ntuple) -> Draft | None:
    def relation(owner: str, name: str, number: int) -> str:
        """Before podio 0.17, relations had numbers in place of names."""
        return _first(ntuple, f"_{owner}_{name}.index", f"{owner}#{number}.index")

    every = _matching(ntuple, r"(\w*Jet\w*)\.particles_begin")
    source = _first(ntuple, "ReconstructedParticles.energy", "PandoraPFOs.energy")
    if not (every and source and relation(jet := min(every, key=len), "particles", 2)):
        return None
    source = source.removesuffix(".energy")
    positions = f"range({jet}.particles_begin, {jet}.particles_end)"
    particles = {"members": f"{relation(jet, 'particles', 2)}[{positions}]"}
    particles |= {f"p{axis}": f"{source}.momentum.{axis}" for axis in "xyz"}
    particles |= {"energy": f"{source}.energy", "charge": f"{source}.charge"}
    particles |= _present(ntuple, pdg_id=_first(ntuple, f"{source}.PDG", f"{source}.type"))
    states, tracks = "_EFlowTrack_trackStates", relation(source, "tracks", 1)
    # The lower triangle of the covariance of D0, phi, omega, Z0 and so on.
    covariance = _first(ntuple, f"{states}.covMatrix.values[21]", f"{states}.covMatrix[21]")
    if tracks and covariance:
        first = f"where({source}.tracks_end > {source}.tracks_begin, {source}.tracks_begin, -1)"
        state = f"[EFlowTrack.trackStates_begin[{tracks}[{first}]]]"
        particles |= {"d0": f"{states}.D0{state}", "d0_error": f"sqrt({covariance}[0]{state})"}
        particles |= {"dz": f"{states}.Z0{state}", "dz_error": f"sqrt({covariance}[9]{state})"}
    return Draft(
        [f"EDM4hep, with jets made of {source}.", *_other_jets(jet, every)],
        {"jets": f"{jet}.energy"}
        | _present(ntuple, "{}[0]", event="EventHeader.eventNumber", weight="EventHeader.weight"),
        particles,
        _present(ntuple, jet_energy=f"{jet}.energy", jet_mass=f"{jet}.mass"),
        {},
    )


def _treemaker(ntuple: Ntuple) -> Draft | None:
    linked = _matching(ntuple, r"(Jets\w*)_constituentsIndexCounts")
    every = linked or _matching(ntuple, r"(Jets\w*)_subjetsCounts")
    jet = max(every, key=len, default="")
    source = "JetsConstituents" if linked else f"{jet}_subjets"
    if f"{source}.fCoordinates.fPt" not in ntuple.names:
        return None
    positions = f"consecutive({every[jet]})"
    fields = {"pt": "fPt", "eta": "fEta", "phi": "fPhi", "energy": "fE"}
    return Draft(
        [f"CMS TreeMaker, with jets made of {source}.", *_other_jets(jet, every)],
        _present(ntuple, jets=f"{jet}.fCoordinates.fPt", event="EvtNum", weight="Weight"),
        {"members": f"{jet}_constituentsIndex[{positions}]" if linked else positions}
        | {key: f"{source}.fCoordinates.{field}" for key, field in fields.items()}
        | _present(ntuple, pdg_id=f"{source}_PdgId"),
        _present(ntuple, jet_pt=f"{jet}.fCoordinates.fPt", jet_eta=f"{jet}.fCoordinates.fEta"),
        {},
    )


def _atlas_hdf5(ntuple: Ntuple) -> Draft | None:
    every = _matching(ntuple, r"(\w+)\.qOverP")
    jet_eta, track = _first(ntuple, "jets.eta", "jets.eta_btagJes"), min(every, key=len, default="")
    if not (jet_eta and {f"{track}.deta", f"{track}.dphi"} <= ntuple.names.keys()):
        return None
    eta = _first(ntuple, f"{track}.eta") or f"{jet_eta} + {track}.deta"
    pt = _first(ntuple, f"{track}.pt") or f"1 / abs({track}.qOverP) / cosh({eta})"
    particles: dict[str, Any] = _present(ntuple, select=f"{track}.valid")
    particles |= {"pt": pt, "eta": eta, "phi": f"{track}.dphi", "mass": _PION_MEV}
    particles |= {"charge": f"sign({track}.qOverP)"}
    for key, field, short in (("d0", "d0", "d0"), ("dz", "z0SinTheta", "z0")):
        if value := _first(ntuple, f"{track}.{field}"):
            ratio = _first(ntuple, f"{track}.IP3D_signed_{short}_significance")
            implied = f"abs({value} / {ratio})" if ratio else 0
            particles |= {
                key: value,
                f"{key}_error": _first(ntuple, f"{value}Uncertainty") or implied,
            }
    return Draft(
        ["ATLAS's flavour-tagging HDF5. As in ATLAS, dz is z0 sin(theta)."],
        {"unit": "MeV"}
        | _present(ntuple, "any({})", select=f"{track}.valid")
        | _present(ntuple, event="jets.eventNumber", weight="jets.mcEventWeight"),
        particles,
        _present(ntuple, jet_pt=_first(ntuple, "jets.pt", "jets.pt_btagJes"), jet_eta=jet_eta)
        | _matching(ntuple, r"jets\.(\w+_p(?:b|hbb))"),
        _classes(ntuple, "jets.HadronConeExclTruthLabelID")
        or _classes(
            ntuple, "jets.R10TruthLabel_R22v1", {"QCD": "== 10", "top": "== 1", "Hbb": "== 11"}
        ),
    )
