import dataclasses

import jax
import numpy as np
import optax
import pytest

from foretrain import training
from foretrain.learning_rates import learning_rates
from foretrain.training.optimiser import Optimiser

SHAPES = {"blocks.0.up.kernel": (8, 20), "blocks.0.down.kernel": (20, 8), "norm.gain": (8,)}
SHAPES |= {"head.kernel": (8, 3)}


def drawn(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def optimiser(**changes):
    return dataclasses.replace(
        Optimiser.from_config(training.default_config().optimiser), **changes
    )


def test_adamw_is_optaxs():
    ours, mask = optimiser(), {name: len(shape) > 1 for name, shape in SHAPES.items()}
    theirs = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(0.01, 0.9, 0.98, weight_decay=0.1, mask=mask)
    )
    params = expected = drawn(0)
    state, their_state = ours.init(params), theirs.init(params)
    for seed in range(1, 5):
        params, state = jax.jit(ours.update)(params, drawn(seed), state, 0.01, 0.1)
        updates, their_state = theirs.update(drawn(seed), their_state, expected)
        expected = optax.apply_updates(expected, updates)
    for name in SHAPES:
        np.testing.assert_allclose(params[name], expected[name], atol=1e-6)


def test_muon_steps_along_the_gradients_singular_vectors_in_blocks_only():
    muon, zeros, gradients = optimiser(name="muon"), optax.tree.zeros_like(drawn(0)), drawn(1)
    moved, _ = jax.jit(muon.update)(zeros, gradients, muon.init(zeros), 1.0, 0.0)
    for name in ("blocks.0.up.kernel", "blocks.0.down.kernel"):
        left, _, right = np.linalg.svd(gradients[name], full_matrices=False)
        core = left.T @ -moved[name] @ right.T / (0.2 * np.sqrt(20))
        np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-3)
        np.testing.assert_allclose(np.diag(core), 0.93, atol=0.27)
    np.testing.assert_allclose(moved["head.kernel"], -np.sign(gradients["head.kernel"]), atol=1e-3)


def test_a_head_with_its_own_rate_keeps_its_weight_decay():
    tuned, params = optimiser(head_multiplier=10.0), drawn(0)
    moved, _ = tuned.update(params, optax.tree.zeros_like(params), tuned.init(params), 0.01, 0.5)
    np.testing.assert_allclose(moved["head.kernel"], 0.95 * params["head.kernel"], rtol=1e-6)
    np.testing.assert_array_equal(moved["norm.gain"], params["norm.gain"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "cosine"}, optax.warmup_cosine_decay_schedule(0, 1e-3, 10, 200)),
        ({}, lambda step: np.interp(step, [0, 10, 200], [0, 1e-3, 0])),
        ({"cooldown": 0.2}, lambda step: np.interp(step, [0, 10, 162, 200], [0, 1e-3, 1e-3, 0])),
    ],
)
def test_schedules(settings, expected):
    config, steps = training.default_config().optimiser, np.arange(200)
    config.update(settings)
    np.testing.assert_allclose(learning_rates(config, 200, steps), expected(steps), atol=1e-9)
