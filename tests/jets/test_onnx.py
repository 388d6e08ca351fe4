import dataclasses
import json

import awkward
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from foretrain.io import InputError
from foretrain.io.weights import save_weights
from particlevit_jax import Tagger, from_four_vectors
from particlevit_jax.export import onnx_graph

pytestmark = pytest.mark.xdist_group("onnx")


def session_of(model):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def short(random_weights, tmp_path_factory):
    """A model that keeps seven particles, and its folder."""
    inputs = random_weights.config["inputs"] | {"max_particles": 7}
    weights = dataclasses.replace(random_weights, config=random_weights.config | {"inputs": inputs})
    save_weights(weights, folder := tmp_path_factory.mktemp("short"))
    return Tagger(weights), folder


@pytest.fixture(scope="module")
def exported(short, foretrain, tmp_path_factory):
    out = tmp_path_factory.mktemp("onnx")
    result = foretrain("export", short[1], "--out", out, "--format", "onnx")
    assert result.status == 0, result.err
    return out


@pytest.fixture(scope="module")
def session(exported):
    return session_of(exported / "model.onnx")


@pytest.fixture(scope="module")
def measured(branches):
    """Padded, in GeV and mm."""
    names = {"px": "px", "py": "py", "pz": "pz", "energy": "e", "pdg_id": "id", "charge": "q"}
    names |= {"d0": "d0", "d0_error": "err", "dz": "eta", "dz_error": "err"}
    padded = (
        awkward.fill_none(awkward.pad_none(branches[f"c_{n}"], 12), 0) for n in names.values()
    )
    scales = [1e-3] * 4 + [1] * 6
    return {
        k: (s * np.array(v)).astype(np.float32)
        for k, v, s in zip(names, padded, scales, strict=True)
    }


def test_the_graph_of_four_vectors_scores_as_the_tagger_does(exported, short, measured):
    groups = np.split(np.stack(list(measured.values()), axis=-1), [4, 6], axis=-1)
    inputs = dict(zip(("four_vectors", "ids", "tracks"), groups, strict=True))
    (found,) = session_of(exported / "four_vectors.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(
        found, short[0].probabilities(from_four_vectors(**measured)), atol=5e-5
    )


def test_cmssw_s_graph_takes_the_variables_that_its_preprocessing_lists(exported):
    listed = json.loads((exported / "preprocess.json").read_text())
    session, (name,) = session_of(exported / "cmssw.onnx"), listed["input_names"]
    shape = (1, len(listed[name]["var_names"]), listed[name]["var_length"])
    (found,) = session.run(None, {name: np.ones(shape, np.float32)})
    assert found.shape == (1, len(listed["output_names"])) and found.sum() == pytest.approx(1)


@pytest.mark.slow
def test_the_preprocessing_file_is_the_one_that_weaver_writes(exported, tmp_path):
    weaver = pytest.importorskip("weaver.utils.data.config")
    ours = json.loads((exported / "preprocess.json").read_text())
    group = {"length": 7, "vars": [[name, None] for name in ours["pf_features"]["var_names"]]}
    labels = {"type": "simple", "value": list("abcde")}
    config = weaver.DataConfig(False, inputs={"pf_features": group}, labels=labels)
    config.export_json(tmp_path / "theirs.json")
    assert ours == json.loads((tmp_path / "theirs.json").read_text())


@pytest.mark.filterwarnings("ignore:.*bad jet")
@pytest.mark.parametrize(("size", "slots"), [(1, 1), (64, 5), (40, 150), (0, 9), (3, 0), (0, 0)])
def test_it_is_the_same_model_for_any_jets_in_any_order(session, short, random_jets, size, slots):
    particles = random_jets(64, longest=30).padded(max(slots, 1))[:size, :slots]
    particles = particles[:, np.random.default_rng(0).permutation(slots)]
    particles[particles[..., 2] == 0, 0] = np.nan  # Padding may hold anything.
    particles[1:2] = 0
    particles[2:3, :, 4] = 9
    logits, probabilities = session.run(["logits", "probabilities"], {"particles": particles})
    assert np.isnan(logits).any(axis=1).sum() == (size if not slots else 2 * (size > 2))
    np.testing.assert_allclose(logits, short[0](particles), atol=5e-5)
    np.testing.assert_allclose(probabilities, short[0].probabilities(particles), atol=1e-5)


def test_of_equally_hard_particles_it_keeps_those_that_score_does(session, short, random_jets):
    particles = random_jets(20, longest=30).padded(30)[:, ::-1].copy()
    particles[..., 2] = np.sign(particles[..., 2])
    (logits,) = session.run(["logits"], {"particles": particles})
    np.testing.assert_allclose(logits, short[0](particles), atol=5e-5)


def test_its_metadata_says_how_to_use_it(session):
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert about["class_names"] == list("abcde") and about["preprocessing"]["max_particles"] == 7
    assert about["preprocessing"]["columns"][2] == "log_pt"


def test_a_graph_that_differs_is_not_written(short, foretrain, tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_graph._RULES, "logistic", onnx_graph._RULES["tanh"])
    result = foretrain("export", short[1], "--out", tmp_path, "--format", "onnx")
    assert result.status == 2 and "differs from the JAX model" in result.err
    assert not list(tmp_path.iterdir())


def translated(function, x):
    graph = onnx_graph.Graph()
    graph.sizes["n"] = graph.op("Slice", graph.op("Shape", "x"), [0], [1])
    like = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape[1:]), x.dtype)
    (result,) = graph.call(function, ["x"], [like])
    graph.op("Identity", result, name="y")
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    model = helper.make_model(
        helper.make_graph(graph.nodes, "test", *ends, graph.constants),
        opset_imports=[helper.make_opsetid("", onnx_graph.OPSET)],
        ir_version=onnx_graph.IR_VERSION,
    )
    return session_of(model.SerializeToString()).run(["y"], {"x": x})[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.gelu(x) + jax.nn.gelu(x, False) + jax.nn.relu(x) + jax.nn.elu(x),
        lambda x: jax.nn.softplus(x) + jax.nn.standardize(x) + jax.nn.log_softmax(x, axis=0),
        lambda x: x.mean(axis=0, keepdims=True) * jnp.cumsum(x, axis=1) ** 3 / (9 + x) ** -2,
        lambda x: jnp.stack(jnp.split(x, 2, axis=1), axis=-1)[:, ::-1].reshape(x.shape[0] * 4, 3),
        lambda x: jnp.einsum("nab,mcb->mcan", x, x),
        lambda x: jnp.arange(8.0).reshape(4, 2)[x.argmin(axis=1)] + x[-1, 0, 0],
        lambda x: jnp.take(x, jnp.array([2, 0]), axis=2) * jnp.isfinite(x[..., :2]),
        lambda x: jnp.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1).clip(-1, 1),
        lambda x: jnp.arctan2(x, x[:, ::-1]) + jnp.sinh(x) * jnp.cosh(x) + x % 0.7,
    ],
)
def test_what_a_fork_may_use(function):
    x = np.random.default_rng(0).normal(size=(5, 4, 3)).astype(np.float32)
    np.testing.assert_allclose(translated(function, x), jax.jit(function)(x), rtol=1e-4, atol=1e-5)


def test_an_operation_without_a_rule_is_named():
    with pytest.raises(InputError, match="JAX's sort"):
        translated(jnp.sort, np.ones((2, 3), np.float32))
