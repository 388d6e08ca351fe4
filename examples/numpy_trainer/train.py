"""Trains a small network to predict each byte of Python's library from the four before it.

It stands in for your own training script: it needs only NumPy, and knows nothing of foretrain.
"""

import argparse
import sysconfig
from pathlib import Path

import numpy as np

SYMBOLS, CONTEXT, BATCH = 96, 4, 64

parser = argparse.ArgumentParser(description=__doc__)
for name in ("width", "steps", "seed"):
    parser.add_argument(f"--{name}", type=int, required=True)
options = parser.parse_args()
files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8).clip(31, 126) - 31
windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
validation, training = windows[::400], len(windows) // 400 * 399
random = np.random.default_rng(options.seed)
shapes = (CONTEXT * SYMBOLS, options.width), (options.width, SYMBOLS)
weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]


def forward(rows):
    inputs = np.zeros((len(rows), CONTEXT * SYMBOLS), np.float32)
    inputs[np.arange(len(rows))[:, None], rows[:, :-1] + SYMBOLS * np.arange(CONTEXT)] = 1
    hidden = np.maximum(inputs @ weights[0], 0)
    odds = np.exp((logits := hidden @ weights[1]) - logits.max(axis=1, keepdims=True))
    return inputs, hidden, odds / odds.sum(axis=1, keepdims=True)


squares = [np.zeros_like(each) for each in weights]
for step in range(1, options.steps + 1):
    chosen = random.integers(training, size=BATCH)
    rows = windows[chosen + chosen // 399 + 1]  # Any but the validation windows.
    inputs, hidden, errors = forward(rows)
    errors[np.arange(BATCH), rows[:, -1]] -= 1
    gradients = inputs.T @ (errors @ weights[1].T * (hidden > 0)), hidden.T @ errors
    rate = 0.02 * min(step / 20, 1 - step / options.steps)
    for weight, square, gradient in zip(weights, squares, gradients, strict=True):
        square += max(0.01, 1 / step) * (gradient**2 - square)  # RMSProp.
        weight -= rate * gradient / (np.sqrt(square) + 1e-3)
    if (options.steps - step) % max(options.steps // 8, 1) == 0:
        right = forward(validation)[2][np.arange(len(validation)), validation[:, -1]]
        print(f"step {step} val loss {-np.log(right).mean():.4f}", flush=True)
