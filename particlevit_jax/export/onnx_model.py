"""A ParticleViT, or a fork of it, as an ONNX model for experiment software.

Each model takes any number of jets and slots, and gives the probabilities that `Tagger` does.
They differ only in their inputs, which `onnx_inputs.py` has.
"""

import functools
import json
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

import foretrain
from foretrain.io import InputError, paths, terminal
from foretrain.io.weights import Weights
from foretrain.training import Family
from foretrain.training.task import Network
from particlevit_jax.export import onnx_inputs, probes
from particlevit_jax.export.onnx_graph import IR_VERSION, OPSET, Graph
from particlevit_jax.export.onnx_inputs import Interface
from particlevit_jax.inference import Tagger, softmax
from particlevit_jax.jets import faults
from particlevit_jax.jets.table import COLUMNS, LOG_PT, TYPE, TYPES

TOLERANCE = 1e-4  # In probability.
RAW, CMSSW, CMSSW_PREPROCESSING = "four_vectors.onnx", "cmssw.onnx", "preprocess.json"
_PREPROCESSING = {
    "features": "as the description computes them, unscaled",
    "inside_the_model": "it keeps the max_particles hardest, in any order, and scales the columns",
    "bad_jets": "an empty jet, or one with a value that is not finite, gives NaN",
}


def write_onnx(family: Family, weights: Weights, path: paths.PathLike) -> None:
    """With the other models beside it, and only if ONNX Runtime gives what JAX does for each."""
    if sum(value.nbytes for value in weights.params.values()) > 2e9:
        raise InputError("An ONNX file holds at most 2 GB. Export this model as safetensors.")
    tagger, first = Tagger(weights, family), paths.as_path(path)
    network, count = family.network(weights.config["model"]), len(tagger.features)
    unused = {name for name, own in tagger.inputs.get("summary", {}).items() if not own["share"]}
    cases = {
        first.name: (onnx_inputs.nine_columns(count), probes.of_columns(tagger)),
        RAW: (onnx_inputs.four_vectors(count, unused), probes.of_four_vectors(tagger, unused)),
    }
    files = {}
    if all(name.startswith("pfcand_") for name in tagger.features):
        cases[CMSSW] = onnx_inputs.cmssw(count, unused), probes.of_cmssw(tagger, unused)
        about = tagger.class_names, tagger.features, tagger.max_particles
        files[CMSSW_PREPROCESSING] = json.dumps(
            onnx_inputs.cmssw_preprocessing(*about), indent=2
        ).encode()
    else:
        terminal.say(
            f"There is no {CMSSW}: CMSSW has only features whose names start with pfcand_."
        )
    largest = 0.0
    for name, (interface, examples) in cases.items():
        files[name] = _model(network, weights, tagger, interface).SerializeToString()
        if not (difference := _difference(files[name], interface, examples, tagger)) <= TOLERANCE:
            raise InputError(
                f"The ONNX model differs from the JAX model by {difference:.2g} in probability, "
                f"over the {TOLERANCE:g} allowed, so {name} was not written. Check that the "
                "weights are finite, and that a fork's jets do not see their padding or each other."
            )
        largest = max(largest, difference)
    for name, content in files.items():
        if name == first.name or not (first.parent / name).exists():
            with paths.replacing(first.parent / name) as scratch:
                scratch.write_bytes(content)
    terminal.say(f"ONNX Runtime agrees with JAX to {largest:.1g} in probability.")


def _model(network: Network, weights: Weights, tagger: Tagger, interface: Interface) -> Any:
    graph, columns = Graph(), len(COLUMNS) + len(tagger.features)
    op, params = graph.op, {name: graph.constant(v, name) for name, v in weights.params.items()}
    inputs = [
        name if interface.slot_axis == 1 else op("Transpose", name, perm=[0, 2, 1])
        for name in interface.inputs
    ]

    # Runtimes fail on arrays without elements, so an empty slot is added, and a jet if none came.
    given = op("Slice", op("Shape", inputs[0]), [0], [1])
    spare = op("Sub", [1], op("Min", given, [1]))
    inputs = [op("Pad", name, op("Concat", [0, 0, 0], spare, [1, 0], axis=0)) for name in inputs]
    for axis, symbol in enumerate(("jets", "slots")):
        graph.sizes[symbol] = op("Slice", op("Shape", inputs[0]), [axis], [axis + 1])
    jets, slots, kept = jax.export.symbolic_shape("jets, slots, kept")
    like, *likes = (
        jax.ShapeDtypeStruct((jets, slots, width), np.float32)
        for width in (columns, *interface.inputs.values())
    )
    (padded,) = graph.call(interface.columns, inputs, likes)
    clean, sort_key, is_bad, longest = graph.call(_screened, [padded], [like])

    # Of equally hard particles TopK takes the first, as `Jets.hardest` does.
    most = op("Min", graph.cast(longest, np.int64), [tagger.max_particles])
    graph.sizes["kept"] = op("Max", most, [1])
    _, hardest = graph.ops("TopK", ["hardness", "hardest"], sort_key, graph.sizes["kept"], axis=1)
    shapes = jax.ShapeDtypeStruct((jets, kept), np.int32), jax.ShapeDtypeStruct((jets,), bool)
    results = graph.call(
        functools.partial(_tagged, network),
        [params, clean, graph.cast(hardest, np.int32), is_bad],
        [network.shapes, like, *shapes],
    )
    named = dict(zip(("logits", "probabilities"), results, strict=True))
    for name, kind in interface.outputs.items():
        op("Slice", named[kind], [0], given, [0], name=name)

    def tensor(name: str, *shape: Any) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["jets", *shape])

    used = {name for node in graph.nodes for name in node.input}
    model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            type(tagger.model).__name__,
            [
                tensor(name, *("slots", width)[:: 1 if interface.slot_axis == 1 else -1])
                for name, width in interface.inputs.items()
            ],
            [tensor(name, len(tagger.class_names)) for name in interface.outputs],
            [constant for constant in graph.constants if constant.name in used],
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="foretrain",
        producer_version=foretrain.__version__,
    )
    about = {"format_version": 1, **weights.config}
    about["preprocessing"] = {**interface.notes, **_PREPROCESSING, **weights.config["inputs"]}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    onnx.checker.check_model(model)
    return model


def _screened(particles: jax.Array) -> tuple[jax.Array, ...]:
    """As `find_faults`. Gives the particles with only zeros for padding and for faults, a key to
    rank them by, which jets are bad, and the most particles in a jet."""
    is_real, types = particles[..., LOG_PT] != 0, particles[..., TYPE]
    is_valid = (jnp.abs(particles) < faults.limits(particles.shape[-1])[None, None]).all(axis=-1)
    is_valid &= (types >= 0) & (types < len(TYPES)) & (types == jnp.floor(types))
    is_bad = (is_real & ~is_valid).any(axis=1) | ~is_real.any(axis=1)
    is_real &= is_valid
    sort_key = jnp.where(is_real, particles[..., LOG_PT], -2 * faults.LARGEST_VALUE)
    return jnp.where(is_real[..., None], particles, 0), sort_key, is_bad, is_real.sum(axis=1).max()


def _tagged(
    network: Network, params: Any, particles: jax.Array, hardest: jax.Array, is_bad: jax.Array
) -> tuple[jax.Array, ...]:
    """Each jet gets a row of its own, whose first slot is the class token's."""
    kept = jnp.take_along_axis(particles, hardest[..., None], axis=1, mode="clip")
    segments = (kept[..., LOG_PT] != 0).astype(jnp.int32)
    segments = jnp.pad(segments, ((0, 0), (1, 0)), constant_values=1)
    logits = network.bind(params)(jnp.pad(kept, ((0, 0), (1, 0), (0, 0))), segments, 1)[:, 0]
    return tuple(jnp.where(is_bad[:, None], jnp.nan, x) for x in (logits, jax.nn.softmax(logits)))


def _difference(
    content: bytes, interface: Interface, examples: probes.Probes, tagger: Tagger
) -> float:
    """The largest in probability. It is infinite if one gives NaN for a jet and the other not."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Its own choice ignores the cores that a job was given.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    largest = 0.0
    for inputs, jets in examples:
        results = session.run(None, dict(zip(interface.inputs, inputs, strict=True)))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of the empty jets.
            expected = tagger.probabilities(jets)
        is_empty = jets.counts == 0
        for kind, result in zip(interface.outputs.values(), results, strict=True):
            found = softmax(result) if kind == "logits" else result
            if found.shape != expected.shape or not np.isnan(found[is_empty]).all():
                return np.inf
            largest = np.abs(found - expected)[~is_empty].max(initial=largest)
    return float(largest)
