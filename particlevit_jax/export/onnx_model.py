"""A ParticleViT, or a fork of it, as an ONNX model for experiment software.

It takes padded OmniLearned `particles` (jets, slots, 9 + features), of any number of jets and
slots, and gives the `logits` and `probabilities` that `Tagger` does.
"""

import functools
import json
import warnings
from collections.abc import Iterator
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
from particlevit_jax.export.onnx_graph import IR_VERSION, OPSET, Graph
from particlevit_jax.inference import Tagger, softmax
from particlevit_jax.jets import faults
from particlevit_jax.jets.table import COLUMNS, D0, LOG_ENERGY, LOG_PT, NO_TYPE, TYPE, TYPES

TOLERANCE = 1e-4  # In probability.
_OUTPUTS = ("logits", "probabilities")
_PREPROCESSING = {
    "axis": "the sum of all the jet's particles, unless the training files gave one",
    "delta_phi": "particle minus jet, wrapped to [-pi, pi)",
    "log_pt": "ln(pT / GeV); write 1e-6 where it would be exactly 0",
    "log_energy": "ln(E / GeV)",
    "type": "the index in `types`; that of `none` if the training jets had no types",
    "tracks": "tanh(d0), its error, tanh(dz), its error, in mm; 0 without a track",
    "features": "as the description computes them, unscaled",
    "inside_the_model": "it keeps the max_particles hardest, in any order, and scales the columns",
    "bad_jets": "an empty jet, or one with a value that is not finite, gives NaN",
}


def write_onnx(family: Family, weights: Weights, path: paths.PathLike) -> None:
    """Writes it only if ONNX Runtime gives what JAX does."""
    if sum(value.nbytes for value in weights.params.values()) > 2e9:
        raise InputError("An ONNX file holds at most 2 GB. Export this model as safetensors.")
    tagger = Tagger(weights, family)
    content = _model(family.network(weights.config["model"]), weights, tagger).SerializeToString()
    if not (difference := _difference(content, tagger)) <= TOLERANCE:
        raise InputError(
            f"The ONNX model differs from the JAX model by {difference:.2g} in probability, over "
            f"the {TOLERANCE:g} allowed, so it was not written. Check that the weights are finite, "
            "and that a fork's jets do not see their padding or each other."
        )
    with paths.replacing(path) as scratch:
        scratch.write_bytes(content)
    terminal.say(f"ONNX Runtime agrees with JAX to {difference:.1g} in probability.")


def _model(network: Network, weights: Weights, tagger: Tagger) -> Any:
    graph, columns = Graph(), len(COLUMNS) + len(tagger.features)
    op, params = graph.op, {name: graph.constant(v, name) for name, v in weights.params.items()}

    # Runtimes fail on arrays without elements, so an empty slot is added, and a jet if none came.
    given = op("Slice", op("Shape", "particles"), [0], [1])
    spare = op("Sub", [1], op("Min", given, [1]))
    padded = op("Pad", "particles", op("Concat", [0, 0, 0], spare, [1, 0], axis=0))
    for axis, symbol in enumerate(("jets", "slots")):
        graph.sizes[symbol] = op("Slice", op("Shape", padded), [axis], [axis + 1])
    jets, slots, kept = jax.export.symbolic_shape("jets, slots, kept")
    like = jax.ShapeDtypeStruct((jets, slots, columns), np.float32)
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
    for name, result in zip(_OUTPUTS, results, strict=True):
        op("Slice", result, [0], given, [0], name=name)

    def tensor(name: str, *shape: Any) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["jets", *shape])

    used = {name for node in graph.nodes for name in node.input}
    model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            type(tagger.model).__name__,
            [tensor("particles", "slots", columns)],
            [tensor(name, len(tagger.class_names)) for name in _OUTPUTS],
            [constant for constant in graph.constants if constant.name in used],
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="foretrain",
        producer_version=foretrain.__version__,
    )
    about = {"format_version": 1, **weights.config}
    about["preprocessing"] = _PREPROCESSING | weights.config["inputs"]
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


def _difference(content: bytes, tagger: Tagger) -> float:
    """The largest in probability. It is infinite if one gives NaN for a jet and the other not."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Its own choice ignores the cores that a job was given.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    largest = 0.0
    for particles in _probes(tagger):
        logits, probabilities = session.run(_OUTPUTS, {"particles": particles})
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of the empty jets.
            expected = tagger.probabilities(particles)
        is_empty = ~particles[..., LOG_PT].any(axis=1)
        for found in (probabilities, softmax(logits)):
            if found.shape != expected.shape or not np.isnan(found[is_empty]).all():
                return np.inf
            largest = np.abs(found - expected)[~is_empty].max(initial=largest)
    return float(largest)


def _probes(tagger: Tagger) -> Iterator[np.ndarray]:
    """Made-up jets in random order: empty to overlong, with and without types and tracks."""
    random, model, jets = np.random.default_rng(0), tagger.architecture, 24
    shape = (jets, tagger.max_particles + 20)
    particles = random.normal(0, 0.15, (*shape, len(COLUMNS) + len(tagger.features)))
    particles[..., LOG_PT] = random.normal(1.2, 1.4, shape)
    particles[..., LOG_ENERGY] = particles[..., LOG_PT] + random.exponential(0.3, (jets, 1))
    particles[..., TYPE] = random.integers(len(TYPES), size=shape)
    particles[..., D0 : len(COLUMNS)] *= random.integers(2, size=(*shape, 1))
    particles[::2, :, TYPE], particles[::3, :, D0 : len(COLUMNS)] = NO_TYPE, 0
    further = particles[..., len(COLUMNS) :]
    further[:] = np.array(model.feature_shift) + further * np.array(model.feature_scale) / 0.15
    counts = np.append([0, 1], np.linspace(2, shape[1], jets - 2).round())
    particles[random.permuted(np.arange(shape[1]) >= counts[:, None], axis=1), LOG_PT] = 0
    particles = particles.astype(np.float32)
    yield from (particles, particles[-1:], particles[:0], particles[:2, :0])
