"""The shipped `RelativeNeuNeu` in NumPy, since importing JAX takes longer than a whole forecast.

It is the forward pass of `relative.Member` for an encoder of one block, and a test holds the two
together. Letters in tensor names: B series, T tokens, Q questions, D width, H heads, E head length.
"""

import math
from collections.abc import Mapping

import numpy as np

from neuneu_jax.networks.features import LONGEST_RATIO, UNIT, Features, ordered_quantiles

_BLOCK = "encoder.blocks.0"


class Member:
    def __init__(self, params: Mapping[str, np.ndarray], number: int, heads: int) -> None:
        self.params = {
            k.removeprefix("members."): v[number].astype(float) for k, v in params.items()
        }
        self.heads = heads

    def __call__(self, features: Features, series_Q: np.ndarray, ratio_Q: np.ndarray) -> np.ndarray:
        """Quantiles (Q, 5). Each series is encoded once, for all its targets."""
        series_B, position_Q = np.unique(series_Q, return_inverse=True)
        tokens = [
            self.linear("summary", features.summary[series_B, None]),
            self.linear("context", features.context[series_B, None]),
            self.linear("history", features.tokens[series_B]) + self.params["knots"],
        ]
        state_QD = self.linear("state", self.encode(np.concatenate(tokens, axis=1)))[position_Q]

        ratio_Q1 = np.clip(ratio_Q, 1, LONGEST_RATIO)[:, None]
        horizon_Q3 = np.hstack([np.log(ratio_Q1) - 1, 2 / ratio_Q1 - 1, ratio_Q1**-4])
        hidden_QD = _silu(self.linear("mix", _silu(state_QD + self.linear("horizon", horizon_Q3))))
        at_once, per_log = np.split(self.linear("head", hidden_QD), 2, axis=-1)
        raw_Q5 = at_once + np.log(ratio_Q1) * per_log
        distances_Q4 = 0.6 * np.logaddexp(0, np.delete(raw_Q5, 2, axis=1))
        change_Q5 = np.stack(ordered_quantiles(raw_Q5[:, 2], distances_Q4), axis=-1)
        return features.level[series_Q, None] + UNIT * change_Q5

    def encode(self, x_BTD: np.ndarray) -> np.ndarray:
        """The first token's output (B, D). Its query is at position 0, and so is not rotated."""
        normed_BTD, x_BD = self.norm(f"{_BLOCK}.before_attention", x_BTD), x_BTD[:, 0]
        q_BHE = self.linear(f"{_BLOCK}.query", normed_BTD[:, 0]).reshape(len(x_BD), self.heads, -1)
        k_BTHE, v_BTHE = (
            self.linear(f"{_BLOCK}.{name}", normed_BTD).reshape(*x_BTD.shape[:2], self.heads, -1)
            for name in ("key", "value")
        )
        scores_BHT = np.einsum("bhe,bthe->bht", q_BHE, _rotate(k_BTHE)) / np.sqrt(q_BHE.shape[-1])
        weights_BHT = np.exp(scores_BHT - np.logaddexp.reduce(scores_BHT, axis=-1, keepdims=True))
        read_BHE = np.einsum("bht,bthe->bhe", weights_BHT, v_BTHE)
        x_BD = x_BD + self.linear(f"{_BLOCK}.out", read_BHE.reshape(x_BD.shape))
        up = self.linear(f"{_BLOCK}.up", self.norm(f"{_BLOCK}.before_ffn", x_BD))
        return self.norm("encoder.norm", x_BD + self.linear(f"{_BLOCK}.down", _gelu(up)))

    def linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return np.tensordot(x, self.params[f"{name}.kernel"], 1) + self.params[f"{name}.bias"]

    def norm(self, name: str, x: np.ndarray) -> np.ndarray:
        normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return normed * self.params[f"{name}.scale"] + self.params[f"{name}.bias"]


def _rotate(x_BTHE: np.ndarray) -> np.ndarray:
    a, b = np.split(x_BTHE, 2, axis=-1)
    tokens, half = a.shape[1], a.shape[-1]
    angle = np.arange(tokens)[:, None, None] * 10_000.0 ** (-np.arange(half) / half)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _silu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(x / 2)) / 2


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
