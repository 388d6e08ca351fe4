import dataclasses

import jax
import numpy as np
import pytest

import particlevit_jax
from foretrain.training.task import network
from particlevit_jax import Architecture, Jets, ParticleViT, checkpoints, model
from particlevit_jax.losses import CrossEntropy
from particlevit_jax.packing import Packer


def packed_logits(weights, jets, row_length=0, **changes):
    architecture = dataclasses.replace(
        checkpoints.ParticleViTWeights().architecture_of(weights.config["model"]), **changes
    )
    packer = Packer.for_jets(jets.counts, jets.counts.max(), row_length)
    batch, places = packer.pack(jets)
    bound = network(ParticleViT, architecture).bind(weights.params)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(lambda x, s: bound(x, s, packer.jets_per_row))(
            batch["particles"], batch["segments"]
        )
    return np.reshape(logits, (-1, architecture.classes))[places]


def alone_in_numpy(params, particles, heads=2):
    """The architecture as the paper states it: one jet, every token through every block."""
    p = {name: value.astype(np.float64) for name, value in params.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 2.0**-23) * p[f"{name}.gain"]

    scaled = (particles[:, :4] - Architecture.input_shift) / Architecture.input_scale
    has_vertex = particles[:, 5:].any(axis=1).astype(int)
    x = scaled @ p["embedding.kinematics.kernel"] + p["embedding.kinematics.bias"]
    x += particles[:, 5:] @ p["embedding.vertex.kernel"] + p["embedding.vertex.bias"]
    x += p["embedding.types"][particles[:, 4].astype(int)] + p["embedding.has_vertex"][has_vertex]
    x = np.vstack([p["embedding.class_token"], x + p["embedding.jet_has_vertex"][has_vertex.max()]])
    for b in ("blocks.0", "blocks.1"):
        normed = norm(x, f"{b}.before_attention")
        q, k, v = (
            (normed @ p[f"{b}.{n}.kernel"]).reshape(len(x), heads, -1)
            for n in ("query", "key", "value")
        )
        scores = np.einsum("qhe,khe->hqk", norm(q, f"{b}.query_norm"), norm(k, f"{b}.key_norm"))
        weights = np.exp(scores / np.sqrt(q.shape[-1]))
        mixed = np.einsum("hqk,khe->qhe", weights / weights.sum(-1, keepdims=True), v)
        x = x + norm(mixed.reshape(x.shape) @ p[f"{b}.out.kernel"], f"{b}.after_attention")
        gate, up = (norm(x, f"{b}.before_ffn") @ p[f"{b}.{n}.kernel"] for n in ("gate", "up"))
        x = x + norm((gate / (1 + np.exp(-gate)) * up) @ p[f"{b}.down.kernel"], f"{b}.after_ffn")
    return norm(x[0], "norm") @ p["head.kernel"] + p["head.bias"]


@pytest.fixture(scope="module")
def jets(random_jets):
    return random_jets(40, longest=20)


@pytest.fixture(scope="module")
def one_at_a_time(random_weights, jets):
    return np.array(
        [
            alone_in_numpy(random_weights.params, x)
            for x in np.split(jets.particles, jets.starts[1:])
        ]
    )


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 5e-5), ({"row_length": 64, "remat": True}, 5e-5), ({"dtype": "bfloat16"}, 0.15)],
)
def test_packed_jets_give_the_logits_of_jets_alone(
    random_weights, jets, one_at_a_time, settings, tolerance
):
    np.testing.assert_allclose(
        packed_logits(random_weights, jets, **settings), one_at_a_time, atol=tolerance
    )


def test_the_order_of_jets_and_particles_does_not_matter(released, jets, one_at_a_time):
    tagger = particlevit_jax.load(released)
    for seed in range(5):
        random = np.random.default_rng(seed)
        order = random.permutation(len(jets))[: 40 - 9 * seed]
        # Padding ends up between the particles too.
        padded = np.array([random.permutation(jet) for jet in jets.take(order).padded(24)])
        np.testing.assert_allclose(tagger(padded), one_at_a_time[order], atol=5e-5)


def test_the_mask_given_to_cudnn_keeps_jets_apart(random_weights, jets, one_at_a_time, monkeypatch):
    """With XLA's kernel behind the same call, which is as far as a CPU can go."""
    attention, masks = jax.nn.dot_product_attention, []

    def on_xla(*arrays, mask, implementation):
        masks.append(mask.shape)
        return attention(*arrays, mask=mask, implementation="xla")

    monkeypatch.setattr(model.jax.nn, "dot_product_attention", on_xla)
    np.testing.assert_allclose(
        packed_logits(random_weights, jets, attention="cudnn"), one_at_a_time, atol=5e-5
    )
    assert [shape[1:] for shape in masks] == [(1, 24, 24)]


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
def test_cudnn_gives_the_logits_of_jets_alone(random_weights, jets, one_at_a_time):
    logits = packed_logits(random_weights, jets, attention="cudnn", dtype="bfloat16")
    np.testing.assert_allclose(logits, one_at_a_time, atol=0.15)


def test_golden_logits_and_gradients_survive_export(golden, foretrain, tmp_path):
    assert foretrain("export", golden / "pvit_final.pth", "--out", tmp_path).status == 0
    stored, tagger = np.load(golden / "io.npz"), particlevit_jax.load(tmp_path)
    np.testing.assert_allclose(tagger(stored["particles"]), stored["logits"], atol=5e-5)

    jets = Jets.from_padded(stored["particles"], stored["labels"])
    batch, _ = Packer.for_jets(jets.counts, 150).pack(jets)
    bind = network(ParticleViT, tagger.architecture).bind
    mean_loss = jax.value_and_grad(lambda params: CrossEntropy()(bind(params), batch)["loss"] / 16)
    with jax.default_matmul_precision("highest"):
        loss, gradients = jax.jit(mean_loss)(checkpoints.ParticleViTWeights().read(tmp_path).params)
    assert loss == pytest.approx(stored["loss"], abs=1e-5)
    expected = checkpoints.rename_original(
        {k[5:]: stored[k] for k in stored if k.startswith("grad/")}
    )
    assert expected.keys() == gradients.keys()
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected[name], atol=5e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("size", "count"), [((32, 2, 4), 32_530), ((448, 4, 7), 9_743_378), ((512, 5, 8), 15_857_490)]
)
def test_parameter_count(size, count):
    architecture = Architecture(*size)
    shapes = network(ParticleViT, architecture).shapes.values()
    assert architecture.parameter_count == sum(shape.size for shape in shapes) == count


@pytest.mark.parametrize(("width", "depth", "particles"), [(16, 1, 7), (24, 3, 15)])
def test_flops_are_those_of_the_products_in_the_program(width, depth, particles):
    architecture = Architecture(width, depth, heads=2)
    net, slots = network(ParticleViT, architecture), particles + 1
    program = jax.make_jaxpr(
        lambda p: net.bind(p)(np.zeros((1, slots, 9)), np.ones((1, slots), int), 1)
    )(net.shapes)
    steps = [
        inner
        for step in program.eqns
        for inner in (step.params["call_jaxpr"].eqns if "call_jaxpr" in step.params else [step])
    ]
    embedding, *products = (
        step.outvars[0].aval.size
        * np.prod(np.take(step.invars[0].aval.shape, step.params["dimension_numbers"][0][0]))
        for step in steps
        if step.primitive.name == "dot_general"
    )
    # The embedding's lookups run as a product, but only its two linear maps are counted.
    assert embedding == slots * 22 * width
    assert architecture.flops_per_jet(particles, particles**2) == 6 * (
        sum(products) + 8 * width * particles
    )


@pytest.mark.parametrize("seed", range(20))
def test_packing_places_every_jet_once(random_jets, seed):
    random = np.random.default_rng(seed)
    jets = random_jets(random.integers(1, 200), seed=seed, longest=random.integers(1, 150))
    packer = Packer.for_jets(random.integers(1, 150, 50), 150)
    batch, places = packer.pack(jets)
    assert batch["weights"].sum() == len(set(places)) == len(jets)
    np.testing.assert_array_equal(batch["labels"].ravel()[places], jets.labels)
    for place, particles in zip(places, np.split(jets.particles, jets.starts[1:]), strict=True):
        row, column = divmod(place, packer.jets_per_row)
        np.testing.assert_array_equal(
            batch["particles"][row, batch["segments"][row] == column + 1][1:], particles
        )


def test_packing_leaves_little_slack_and_takes_few_shapes(random_jets):
    batches = [random_jets(256, seed=seed, longest=80) for seed in range(30)]
    packer = Packer.for_jets(np.concatenate([jets.counts for jets in batches]), 150)
    segments = [packer.pack(jets)[0]["segments"] for jets in batches]
    assert len({one.shape for one in segments}) <= 3
    assert np.mean([np.mean(one > 0) for one in segments]) > 0.9
