"""A byte-level language model on a folder of text, by default Python's standard library.

foretrain study --config examples/byte_model.py --workdir runs/bytes
"""

import dataclasses
import functools
import sysconfig
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from foretrain.io import InputError
from foretrain.training import Family
from scaling_study import default_settings


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int = 32
    depth: int = 2
    heads: int = 2
    context: int = 32


class Block(nnx.Module):
    def __init__(self, size, rngs):
        linear, d = functools.partial(nnx.Linear, use_bias=False, rngs=rngs), size.width
        self.query, self.key, self.value, self.out = (linear(d, d) for _ in range(4))
        self.up, self.down = linear(d, 4 * d), linear(4 * d, d)
        self.heads, self.norms = size.heads, nnx.List(nnx.RMSNorm(d, rngs=rngs) for _ in range(2))

    def __call__(self, x_BTD):
        normed_BTD, shape = self.norms[0](x_BTD), (*x_BTD.shape[:2], self.heads, -1)
        q, k, v = (f(normed_BTD).reshape(shape) for f in (self.query, self.key, self.value))
        back_TT = np.subtract.outer(*[np.arange(x_BTD.shape[1])] * 2)
        # Each head prefers recent bytes, at its own rate (ALiBi), and none sees ahead.
        bias = np.where(back_TT < 0, -1e30, -back_TT / 3.0 ** np.arange(self.heads)[:, None, None])
        scores = jnp.einsum("bqhe,bkhe->bhqk", q, k) / q.shape[-1] ** 0.5 + bias
        mixed = jnp.einsum("bhqk,bkhe->bqhe", nnx.softmax(scores), v)
        x_BTD += self.out(mixed.reshape(x_BTD.shape))
        return x_BTD + self.down(nnx.gelu(self.up(self.norms[1](x_BTD))))


class ByteModel(nnx.Module):
    def __init__(self, size, rngs):
        self.embedding = nnx.Embed(256, size.width, rngs=rngs)
        self.blocks = nnx.List(Block(size, rngs) for _ in range(size.depth))
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.head = nnx.Linear(size.width, 256, rngs=rngs)

    def __call__(self, bytes_BT):
        """The logits (B, T, 256) of each next byte."""
        x_BTD = self.embedding(bytes_BT) * self.embedding.features**0.5
        for block in self.blocks:
            x_BTD = block(x_BTD)
        return self.head(self.norm(x_BTD))


def loss(model, batch):
    logits, following = model(batch["bytes"][:, :-1]), batch["bytes"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, following)
    each = {"loss": losses, "accuracy": logits.argmax(-1) == following, "weight": following >= 0}
    return {name: jnp.sum(values * batch["real"]) for name, values in each.items()}


@functools.cache
def read_text(folder, suffixes, skip):
    """The training bytes and the validation bytes. Every tenth file is for validation."""
    files = sorted(path for suffix in suffixes for path in Path(folder).rglob(f"*{suffix}"))
    files = [f for f in files if f.is_file() and not set(f.relative_to(folder).parts) & set(skip)]
    training = [path for number, path in enumerate(files) if number % 10 != 1]
    texts = [b"".join(map(Path.read_bytes, part)) for part in (training, files[1::10])]
    if min(map(len, texts)) < 1000:
        raise InputError(f"{folder} needs two files or more, of 1,000 bytes, ending in {suffixes}.")
    return [np.frombuffer(text, np.uint8) for text in texts]


def windows(text, seed, size, context, step, host, hosts):
    starts = np.random.default_rng((seed, step)).integers(len(text) - context, size=size // context)
    rows = text[starts[host::hosts, None] + np.arange(context + 1)]
    return {"bytes": rows.astype(np.int32), "real": np.ones((len(rows), 1), np.float32)}


class Bytes(Family):
    name, model, architecture, unit = "bytes", ByteModel, Architecture, "bytes"

    def default_config(self):
        config = super().default_config()
        config.data = {"path": sysconfig.get_path("stdlib"), "suffixes": (".py", ".txt", ".md")}
        config.data.skip = ("site-packages", "test", "tests")  # Folders.
        return config

    def build_task(self, config):
        context, size = config.model.context, config.batch_size
        if size % context:
            raise InputError(f"config.batch_size counts bytes. Give a multiple of {context}.")
        text, held_out = read_text(config.data.path, config.data.suffixes, config.data.skip)
        return self.task(
            config,
            loss=loss,
            batches=functools.partial(windows, text, config.seed, size, context),
            validation=functools.partial(windows, held_out, 0, 256 * context, context),
            validation_batches=8,
            data_files={"text": f"{zlib.crc32(text):x}", "held out": f"{zlib.crc32(held_out):x}"},
        )

    def chance_loss(self, config):
        return np.log(256)

    def score(self, checkpoint, data, out):
        """Writes the `losses` of the file `data`'s bytes, after its first, to a new .npz."""
        context = self.read(checkpoint).config["model"]["context"]
        model, text = self.load(checkpoint), np.fromfile(data, np.uint8).astype(np.int32)
        inputs, following = (
            np.pad(part, (0, -len(part) % context)).reshape(-1, context)
            for part in (text[:-1], text[1:])
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(model(inputs), following)
        with Path(out).open("xb") as file:
            np.savez(file, losses=losses.ravel()[: len(text) - 1])
        return len(text) - 1


def get_config():
    config = Bytes().default_config()
    config.batch_size = 1024
    config.optimiser.update(name="muon", learning_rate=0.05)
    config.mesh.steps_per_dispatch = 32
    study = config.study = default_settings(config)
    study.update(sizes=tuple((width, 2, 2) for width in (12, 16, 24, 32, 48)), min_steps=200)
    study.update(budgets=(2.5e10, 5e10, 1e11, 2e11), targets=((80, 2, 2, 5.2e12),))
    study.rate.update(width=24, bytes=10**6, width_power=-0.5, bytes_power=-0.2)
    study.update(tuning=(0.5, 1.0, 2.0), rounds=0, evaluations=0)
    return config
