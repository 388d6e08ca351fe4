"""A released import path, which copied configs use."""

from neuneu_jax.sample import *  # noqa: F403
