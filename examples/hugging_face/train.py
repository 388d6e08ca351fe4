"""Trains a small Llama on the bytes of a folder of text, with the Hugging Face Trainer.

It needs transformers, torch and accelerate, and no network. The default text is Python's library.
"""

import argparse
import sysconfig
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

LENGTH, BATCH = 64, 8


class Windows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        tokens = torch.from_numpy(self.rows[index].astype(np.int64))
        return {"input_ids": tokens, "labels": tokens}


def read_text(folder):
    """Training and validation windows of ASCII, in one fixed random order."""
    files = [f for f in sorted(folder.glob("**/*")) if f.suffix in (".py", ".txt", ".md")]
    text = b"".join(file.read_bytes() for file in files if "site-packages" not in file.parts)
    tokens = np.frombuffer(text, np.uint8)[: len(text) // LENGTH * LENGTH].clip(max=127)
    rows = np.random.default_rng(0).permutation(tokens.reshape(-1, LENGTH))
    return Windows(rows[1024:]), Windows(rows[:1024])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=sysconfig.get_path("stdlib"))
    parser.add_argument("--out", required=True)
    parser.add_argument("--lr", type=float, default=3e-3)
    for name in ("width", "steps", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    set_seed(options.seed)
    size = {"hidden_size": options.width, "intermediate_size": 3 * options.width}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=128, num_hidden_layers=2, num_attention_heads=2, **size)
    )
    arguments = TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=128,
        learning_rate=options.lr,
        warmup_steps=options.steps // 20,
        adam_beta2=0.95,
        eval_strategy="steps",
        eval_steps=-(-options.steps // 10),
        save_steps=-(-options.steps // 5),
        save_total_limit=1,
        include_num_input_tokens_seen=True,
        seed=options.seed,
        disable_tqdm=True,
        report_to="none",
    )
    training, validation = read_text(options.text)
    trainer = Trainer(model, arguments, train_dataset=training, eval_dataset=validation)
    trainer.train()
    trainer.evaluate()
    trainer.save_state()


if __name__ == "__main__":
    main()
