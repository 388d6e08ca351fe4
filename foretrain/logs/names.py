"""What a logged quantity is, going by its name."""

import itertools

from foretrain.io import kinds
from foretrain.io.kinds import words_of

SPREAD = "a standard error or spread"
LOSS = "a loss or perplexity"
ERROR = "an error rate (--task takes one)"
TRIAL = "a trial on a few examples (--limit)"
_BOOKKEEPING = "bookkeeping"
# Each reason to leave a quantity out, with the words that give it.
_NOT_SCORES = {
    SPREAD: "stderr std stdev stddev",
    "a bias score": "crows stereotype toxicity",
    "a soft score, not an accuracy": "soft likelihood logprob logprobs brier margin prob",
    _BOOKKEEPING: (
        "runtime timestamp throughput tokens flops gflops flos epoch epochs lr rate grad gradient "
        "second seconds sec time speed memory params parameters size batch samples examples optim "
        "optimizer step steps iteration seed mfu utilisation utilization wait wandb system index "
        "chance count shots fewshot version unnamed id gpu cpu cuda temperature wall elapsed "
        "duration momentum dropout limit ms pid"
    ),
}
# After "loss" or "error", these make a setting or a count of it.
_SETTINGS = frozenset({"scale", "weight", "coef", "coefficient", "count", "norm"})
_SCORE_WORDS = frozenset({"acc", "accuracy", "em", "exact", "f1", "pass", "top1", "top5"})
# These name a quantity, so that a column of that title is not the accuracy on some task.
_OTHER_METRICS = (
    "reward rewards return returns kl kld divergence fid kid distance dist elo norm length len "
    "latency cost regret psnr ssim lpips ratio gap penalty ece objective elbo r2 corr"
)
_VALIDATION_WORDS = frozenset({"val", "valid", "validation", "eval", "dev", "test", "heldout"})

# The score of guessing: one over the usual number of choices, or 0 for an open answer.
_CHANCE = {
    0.0: "lambada triviaqa gsm8k humaneval mbpp webqs squad",
    0.1: "mmlupro",
    0.2: "csqa commonsenseqa mathqa",
    0.25: "arc hellaswag openbookqa obqa mmlu hendryckstest sciq logiqa race belebele gpqa",
    1 / 3: "socialiqa siqa anli mnli",
    0.5: "boolq piqa winogrande copa wsc wic rte sst2 qnli wnli",
}


def why_not_a_score(name: str) -> str | None:
    """Why the quantity `name` is not forecast, or None if it could be an accuracy."""
    if name.upper().endswith(("__MIN", "__MAX")):
        return "W&B's minimum or maximum"
    words, kind = words_of(name), kinds.kind_of(name)
    if words[-1:] == ["rank"] and set(words) <= {"local", "global", "node", "rank"}:
        return _BOOKKEEPING
    if kind not in (None, kinds.ACCURACY) and set(_NOT_SCORES[SPREAD].split()).isdisjoint(words):
        if words[-1] in _SETTINGS:
            return _BOOKKEEPING
        return ERROR if kind is kinds.ERROR else LOSS
    # In `time_dial/acc`, the word "time" is part of a task's name: the last telling word decides.
    named = [index for index, word in enumerate(words) if word in _SCORE_WORDS]
    for reason, signs in _NOT_SCORES.items():
        deciding = words[named[-1] + 1 :] if named and reason != SPREAD else words
        if set(signs.split()).intersection(deciding):
            of_a_benchmark = named or kind or chance_level(name) is not None
            return None if reason == _BOOKKEEPING and of_a_benchmark else reason
    return None


def is_an_accuracy(name: str) -> bool:
    return kinds.kind_of(name) is kinds.ACCURACY and why_not_a_score(name) is None


def could_be_a_task(title: str) -> bool:
    return "/" not in title and set(_OTHER_METRICS.split()).isdisjoint(words_of(title))


def states_its_kind(task: str) -> bool:
    """Whether a word such as "error" says what is measured, and is not part of a task's name."""
    words = [word for word in words_of(task) if word != "rate"]
    is_plain = {"loss", "ppl", "perplexity", "bpb", "nll", "byte"}.intersection(words)
    return bool(is_plain or (words and kinds.kind_of(words[-1])))


def is_held_out(name: str) -> bool:
    return not _VALIDATION_WORDS.isdisjoint(words_of(name))


def is_of_training(name: str) -> bool:
    return not {"train", "training"}.isdisjoint(words_of(name)) and not is_held_out(name)


def is_the_objective(name: str) -> bool:
    """Whether a loss is the whole one, and not a term of it, which may well be 0."""
    words = set(words_of(name)) - _VALIDATION_WORDS
    return words - {"train", "training", "lm", "total", "step", "epoch"} == {"loss"}


def chance_level(task: str) -> float | None:
    """The score of guessing on a well-known benchmark."""
    words = words_of(task)
    known = {*words, *map("".join, itertools.pairwise(words)), *words_of(task.lower())}
    return next((level for level, tasks in _CHANCE.items() if known & set(tasks.split())), None)
