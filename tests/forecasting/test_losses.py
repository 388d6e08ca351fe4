import json
import os

import numpy as np
import pytest

from neuneu_jax import compute_losses
from neuneu_jax.token_losses.language_model import word_losses

TEXT = "Gluons  radiate more than quarks do,\nso their jets are unmistakably broader."


@pytest.fixture(scope="module", params=["made here", "distilbert/distilgpt2"])
def model(request, tmp_path_factory):
    """Its name, and the library's own model and tokenizer."""
    pytest.importorskip("torch", reason="needs the hf extra")
    transformers, name = pytest.importorskip("transformers"), request.param
    if name == "made here":
        name = tmp_path_factory.mktemp("model")
        tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([TEXT], 270)
        tokenizer.save_pretrained(name)
        config = transformers.GPT2Config(
            vocab_size=270, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0
        )
        transformers.set_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(name)
    elif not os.environ.get("FORETRAIN_TEST_HUB"):
        pytest.skip("set FORETRAIN_TEST_HUB=1 to download distilgpt2")
    network = transformers.AutoModelForCausalLM.from_pretrained(name)
    return name, network, transformers.AutoTokenizer.from_pretrained(name)


def test_losses_are_the_librarys(model, foretrain, tmp_path):
    name, network, tokenizer = model
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    tokens = compute_losses(name, [TEXT], unit="token")
    assert tokens[0] == 0 and tokens[1:].mean() == pytest.approx(
        network(ids, labels=ids).loss.item(), rel=1e-5
    )
    shifted = compute_losses(name, [TEXT], unit="token", alignment="authors")
    np.testing.assert_allclose(shifted, np.roll(tokens, -1))

    (tmp_path / "text.jsonl").write_text(2 * (json.dumps({"text": TEXT}) + "\n"))
    result = foretrain(
        "losses", name, "--text", tmp_path / "text.jsonl", "--out", tmp_path / "a.npy"
    )
    assert result.status == 0
    spans = np.array(tokenizer(TEXT, return_offsets_mapping=True).offset_mapping)
    np.testing.assert_allclose(
        np.load(tmp_path / "a.npy"), np.tile(word_losses(TEXT, spans, tokens), 2), rtol=1e-5
    )
    windowed = compute_losses(name, [TEXT], unit="token", context=5)
    assert len(windowed) == len(tokens) and windowed[:5] == pytest.approx(tokens[:5], rel=1e-4)


def test_a_word_sums_the_tokens_that_overlap_it():
    spans = np.array([(0, 0), (0, 1), (1, 4), (5, 6), (6, 8), (8, 9)])
    losses = np.array([100, 1, 2, 50, np.inf, np.nan])
    assert word_losses("ab cd efg h", spans, losses).tolist() == [3, 2, 10, 0]
