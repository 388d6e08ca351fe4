"""A schedule in a few words, such as `wsd:warmup=2000,decay=20%`."""

import dataclasses
import re

import numpy as np

from foretrain.io.errors import InputError, suggest
from foretrain.io.numbers import parse_number, step_text
from loss_curves.schedules.schedule import EXPONENTIAL, INVERSE_SQRT, POLYNOMIAL, SHAPES, Schedule

COOLDOWN = "cooldown"  # From the run's latest step.
# Each kind's share of the run in decay, the decay's shape, and the last rate over the peak.
KINDS = {
    "constant": (0.0, "linear", 1.0),
    "cosine": (1.0, "cosine", 0.1),
    "linear": (1.0, "linear", 0.0),
    "wsd": (0.2, "linear", 0.0),
    EXPONENTIAL: (1.0, EXPONENTIAL, 0.1),
    INVERSE_SQRT: (1.0, INVERSE_SQRT, 0.0),
    POLYNOMIAL: (1.0, POLYNOMIAL, 0.0),
    COOLDOWN: (0.0, "linear", 0.0),
}
# Each trainer's names in our words. Both have no warm-up and end at 0, unless they are told.
_TRAINERS = {
    "hf": {
        **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
        **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr"), "cosine"),
        **{kind: kind for kind in ("linear", POLYNOMIAL, INVERSE_SQRT)},
        "warmup_stable_decay": "wsd:shape=cosine",
    },
    "megatron": {
        **{kind: kind for kind in ("constant", "cosine", "linear")},
        "inverse_square_root": INVERSE_SQRT,
        "wsd": "wsd:shape=halving",
    },
}
_TRAINERS_SHAPES = {"minus_sqrt": "sqrt", "1_sqrt": "sqrt", EXPONENTIAL: "halving"}
_HF_TIMESCALE = 10_000.0  # Of an inverse square root with no warm-up.
_WARMUP = 0.01
# Each setting, and what trainers call it.
_KEYS = {
    "warmup": "warmup_steps num_warmup_steps warmup_ratio lr_warmup_iters lr_warmup_fraction",
    "decay": "cooldown num_decay_steps lr_wsd_decay_iters",
    "decay_start": "",
    "decay_end": "lr_decay_iters",
    "shape": "decay_type lr_wsd_decay_style",
    "final": "min_lr_rate min_lr_ratio",
    "final_lr": "min_lr lr_end",
    "peak": "lr peak_lr max_lr learning_rate",
    "steps": "end total total_steps max_steps num_training_steps train_iters",
    "power": "",
    "timescale": "",
}
_OTHER_NAMES = {name: key for key, names in _KEYS.items() for name in names.split()}
EXAMPLE = "cosine:warmup=2000,final=0.1 or wsd:warmup=1%,decay=20%"


@dataclasses.dataclass(frozen=True)
class Description:
    """A length below 1 is a share of the run."""

    kind: str
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)
    shape: str | None = None

    def schedule(self, end: float, now: float = 0.0) -> Schedule:
        """For a run of `end` steps that has reached `now`."""
        decay, shape, final = KINDS[self.kind]
        given = {"warmup": _WARMUP, "decay": decay} | self.numbers
        steps = {key: value * end if value < 1 else value for key, value in given.items()}
        last = steps.get("decay_end", end)
        start = last - steps["decay"] if given["decay"] != 1 else 0.0
        start = steps.get("decay_start", now if self.kind == COOLDOWN else start)
        if max(steps["warmup"], start) > min(end, last) or start < 0:
            raise InputError(
                f"--schedule {self.kind} does not fit in a run of {step_text(end)} steps. Shorten "
                "its warm-up or decay, or give the run's length as steps=N."
            )
        final = (
            given["final_lr"] / given["peak"] if "final_lr" in given else given.get("final", final)
        )
        if (shape := self.shape or shape) == EXPONENTIAL and not final:
            raise InputError("An exponential --schedule never reaches 0. Give final=0.1 or so.")
        more = given.get("power", 1.0), steps.get("timescale")
        found = Schedule.shaped(last, steps["warmup"], start, shape, final, *more)
        if last < end:
            found = Schedule(np.r_[found.step, end], np.r_[found.rate, found.rate[-1]], False)
        return found.with_peak(given["peak"]) if "peak" in given else found

    def in_words(self, end: float, now: float = 0.0) -> str:
        found = self.schedule(end, now)
        warmup, start = (step_text(round(step)) for step in found.step[1:3])
        if self.kind == "constant":
            return f"a constant rate after {warmup} steps of warm-up"
        before = "the rate so far" if self.kind == COOLDOWN else f"{warmup} steps of warm-up"
        return (
            f"{before}, then from step {start} {decay_in_words(self.shape or KINDS[self.kind][1])} "
            f"to {found.at(end) / found.peak:.0%} of it at step {step_text(end)}"
        )


def decay_in_words(shape: str) -> str:
    return f"{'an' if shape[0] in 'ei' else 'a'} {shape.replace('_sqrt', ' square root')} decay"


def _in_our_words(text: str) -> tuple[str | None, list[str]]:
    """The trainer whose name for a schedule this is, and the kind and settings that it means."""
    tight = re.sub(r"\s*=\s*", "=", text.strip().lower())
    prefix = re.match(r"(hf|huggingface|megatron)[\s:/_-]+", tight)
    trainer = prefix[1].replace("huggingface", "hf") if prefix else None
    kind, *pairs = re.split(r"(?:[\s:;()]|,(?!\d))+", tight[prefix.end() if prefix else 0 :])
    kind = kind.replace("-", "_")
    if not trainer and kind not in KINDS:
        trainer = next((name for name, own in _TRAINERS.items() if kind in own), None)
    known = _TRAINERS[trainer] if trainer else {name: name for name in KINDS}
    if kind not in known:
        raise InputError(
            f"--schedule {text!r} is neither a file nor a kind of schedule. Check the path, or "
            f"write it like {EXAMPLE}. {suggest(kind, known)}"
        )
    kind, *usual = known[kind].split(":")
    usual += ["warmup=0", *["final=0"] * (kind != "constant")] if trainer else []
    return trainer, [kind, *usual, *pairs]


def parse(text: str) -> Description:
    trainer, (kind, *pairs) = _in_our_words(text)
    numbers, shape = {}, None
    for pair in filter(None, pairs):
        key, _, value = pair.partition("=")
        key = _OTHER_NAMES.get(key.replace("-", "_"), key.replace("-", "_"))
        if key not in _KEYS or not value:
            raise InputError(f"--schedule has {pair!r}. Write KEY=VALUE. {suggest(key, _KEYS)}")
        if key == "shape":
            shape = value.replace("-", "_")
            if (shape := _TRAINERS_SHAPES.get(shape, shape) if trainer else shape) not in SHAPES:
                raise InputError(f"--schedule has the shape {value!r}. {suggest(value, SHAPES)}")
            continue
        number = parse_number(value.removesuffix("%"), f"--schedule {key}")
        numbers[key] = number / 100 if value.endswith("%") else number
        if numbers[key] < 0 or (key in ("peak", "steps", "decay_end", "power") and not number):
            raise InputError(f"--schedule has {pair!r}. Give a positive number.")
    if trainer == "hf" and kind == INVERSE_SQRT and not numbers["warmup"]:
        numbers.setdefault("timescale", _HF_TIMESCALE)
    if numbers.get("final_lr") == 0:
        numbers["final"] = numbers.pop("final_lr")
    if "final_lr" in numbers and "peak" not in numbers:
        raise InputError(
            "--schedule has a final rate and no peak. Add peak=RATE, or use final=0.1."
        )
    if numbers.get("final", 0) > 1 or numbers.get("final_lr", 0) > numbers.get("peak", 0):
        raise InputError("--schedule ends above its peak. final is a share of the peak, like 0.1.")
    return Description(kind, numbers, shape)
