"""The kinds of metric, each with its range and direction, and the words that name them."""

import dataclasses
import math
import re

from foretrain.io.errors import InputError, suggest


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    lowest: float
    highest: float  # Of a fraction, for those that may also be percentages.
    better: str

    @property
    def is_share(self) -> bool:
        return self.highest == 1


ACCURACY = Kind("accuracy", 0, 1, "higher")
ERROR = Kind("error rate", 0, 1, "lower")
LOSS = Kind("loss", 0, math.inf, "lower")
PERPLEXITY = Kind("perplexity", 1, math.inf, "lower")
BITS = Kind("bits per byte", 0, math.inf, "lower")
KINDS = {"accuracy": ACCURACY, "error": ERROR, "loss": LOSS, "perplexity": PERPLEXITY, "bpb": BITS}

_WORDS = {
    ACCURACY: "acc accuracy accuracies em exact exactmatch match f1 pass top1 top5 auc auroc "
    "precision recall miou iou dice bleu rouge rouge1 rouge2 rougel rougelsum chrf mc1 mc2 qem",
    ERROR: "error errors err wer cer ter",
    LOSS: "loss losses nll entropy crossentropy xent ce logloss mse mae rmse",
    PERPLEXITY: "ppl perplexity pplx perp",
    BITS: "bpb bpc bits",
}
_KIND_OF_WORD = {word: kind for kind, words in _WORDS.items() for word in words.split()}
# Written without a separator, as in `valloss`.
_ENDING = re.compile(r"(?:val|valid|eval|test|dev|train)(loss|acc|accuracy|ppl|bpb|err|error)")
_AVERAGE_PRECISION = re.compile(r"(?<![A-Za-z])(mAP|MAP|AP(?=\d\d)|map(?=[_@]?\d|$))(?![A-Za-z])")


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z][a-z\d]*", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def kind_of(name: str) -> Kind | None:
    """What a column, a tag or a file's name says that it holds."""
    name = _AVERAGE_PRECISION.sub(" precision ", name)
    words = [joined[1] if (joined := _ENDING.fullmatch(w)) else w for w in words_of(name)]
    found = [_KIND_OF_WORD[word] for word in words if word in _KIND_OF_WORD]
    if not found:
        return None
    # In `error_detection/acc` the first word is part of a task's name, so the last one decides.
    if found[-1] is ERROR and {"squared", "square", "absolute", "abs"}.intersection(words):
        return LOSS
    if found[-1] is PERPLEXITY and "log" in words:
        return LOSS
    # In `loss_top1` or `error_top5`, the last word only says which loss or error.
    if len(found) > 1 and words[-1] in ("top1", "top5"):
        return found[-2]
    return found[-1]


def find_kind(name: str) -> Kind:
    kind = KINDS.get(name.lower()) or next((k for k in KINDS.values() if k.name == name), None)
    if kind is None:
        raise InputError(f"There is no kind of metric {name!r}. {suggest(name, KINDS)}")
    return kind
