"""Token and word losses of a Hugging Face causal language model, for the loss encoder."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from foretrain.io import paths, terminal
from foretrain.io.errors import InputError, suggest
from neuneu_jax.token_losses.loss_vectors import finite

UNITS = ("word", "token")
ALIGNMENTS = ("correct", "authors")
RELEASED_LENGTH = 256_000


def compute_losses(
    model: paths.PathLike,
    text: paths.PathLike | Iterable[str],
    *,
    unit: str = "word",
    alignment: str = "correct",
    limit: int = RELEASED_LENGTH,
    context: int = 1024,
    revision: str | None = None,
) -> np.ndarray:
    """The losses in nats of the first `limit` words or tokens of `text`, in order.

    Args:
      model: A folder or a hub id. Its weights must be safetensors, and none of its code is run.
      text: Documents, or a file: JSON Lines with a `text` field, or else one plain document.
      unit: A word is a run of non-space characters, and its loss is the sum of its tokens'.
      alignment: "correct" gives a token the loss of predicting it, and a document's first token 0.
        "authors" gives it the loss of the token after it, as the released weights expect.
      context: The most tokens in one pass. A longer document goes on in a fresh window.
      revision: A branch on the hub, such as step1000.
    """
    for what, name, known in (("unit", unit, UNITS), ("alignment", alignment, ALIGNMENTS)):
        if name not in known:
            raise InputError(f"There is no {what} {name!r}. {suggest(name, known)}")
    if limit < 1 or context < 2:
        raise InputError("--limit must be at least 1, and --context at least 2. Raise them.")
    documents = _read_documents(text) if isinstance(text, str | os.PathLike) else list(text)
    if not any(document.strip() for document in documents):
        raise InputError(f"{text} holds no text. Give validation documents.")
    network, tokenizer = _open(os.fspath(model), revision)
    context = min(context, getattr(network.config, "max_position_embeddings", None) or context)

    parts, count = [], 0
    with terminal.progress_bar() as bar:
        progress = bar.add_task("Scoring", total=min(limit, sum(len(d.split()) for d in documents)))
        for document in documents:
            # Words past the limit are not scored, but for one: the authors' alignment reads it.
            words = re.match(rf"(?:\s*\S+){{0,{limit - count + 1}}}+", document)
            document = document if words is None or not words[0] else document[: words.end()]
            encoded = tokenizer(document, return_offsets_mapping=True, verbose=False)
            following = np.concatenate(
                [[], *_next_token_losses(network, encoded["input_ids"], context)]
            )
            losses = np.pad(following, (0, 1) if alignment == "authors" else (1, 0))
            losses = losses[: len(encoded["input_ids"])]
            if unit == "word":
                losses = word_losses(
                    document, np.reshape(encoded["offset_mapping"], (-1, 2)), losses
                )
            parts.append(losses)
            count += len(losses)
            bar.update(progress, completed=count)
            if count >= limit:
                break
    return np.concatenate(parts)[:limit].astype(np.float32)


def word_losses(document: str, spans: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Sums the losses of the tokens whose character `spans` (tokens, 2) overlap each word."""
    starts, ends = np.reshape([word.span() for word in re.finditer(r"\S+", document)], (-1, 2)).T
    first = np.searchsorted(ends, spans[:, 0], "right")
    after = np.searchsorted(starts, spans[:, 1], "left")
    totals = np.zeros(len(starts))
    for start, stop, (left, right), loss in zip(first, after, spans, finite(losses), strict=True):
        totals[start:stop] += loss * (right > left)
    return totals


def save_losses(path: paths.PathLike, losses: np.ndarray) -> None:
    stored = io.BytesIO()
    np.save(stored, losses)
    with paths.replacing(path) as scratch:
        scratch.write_bytes(stored.getvalue())


def _next_token_losses(network: Any, tokens: list[int], context: int) -> Iterator[np.ndarray]:
    import torch

    # Windows overlap by one token, so that every token but the first is predicted once.
    for start in range(0, len(tokens) - 1, context - 1):
        window = torch.tensor(tokens[start : start + context], device=network.device)
        with torch.inference_mode():
            logits = network(window[None]).logits[0, :-1].float()
            losses = torch.nn.functional.cross_entropy(logits, window[1:], reduction="none")
        yield losses.cpu().numpy()


def _read_documents(path: paths.PathLike) -> list[str]:
    try:
        with paths.reading(path):
            text = paths.as_path(path).read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    if not os.fspath(path).lower().endswith((".jsonl", ".ndjson")):
        return [text]
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            documents += [json.loads(line)["text"] + ""] if line.strip() else []
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(
                f'{path}, line {number} is not a document. Write {{"text": "…"}} on each line.'
            ) from None
    return documents


def _open(model: str, revision: str | None) -> tuple[Any, Any]:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise InputError(
            "Computing losses needs transformers and torch. Run pip install 'foretrain[hf]'."
        ) from error
    name, options = model.removeprefix("hf://"), {"revision": revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        network = transformers.AutoModelForCausalLM.from_pretrained(
            name, use_safetensors=True, dtype=torch.float32, **options
        )
    except Exception as error:  # The library's errors share no base class.
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot open {model}: {reason} Give the folder or hub id of a causal language model "
            "with safetensors weights."
        ) from error
    if not tokenizer.is_fast:
        raise InputError(
            f"{model} has no fast tokenizer, which words need. Add its tokenizer.json."
        )
    return network.to("cuda" if torch.cuda.is_available() else "cpu").eval(), tokenizer
