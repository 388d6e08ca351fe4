"""A schedule in a few words, such as `wsd:warmup=2000,decay=20%`."""

import dataclasses
import re

from foretrain.io.errors import InputError, suggest
from foretrain.io.numbers import parse_number, step_text
from loss_curves.schedules.schedule import DECAYS, Schedule

COOLDOWN = "cooldown"  # From the run's latest step.
# Each kind's share of the run in decay, the decay's shape, and the last rate over the peak.
KINDS = {
    "constant": (0.0, "linear", 1.0),
    "cosine": (1.0, "cosine", 0.1),
    "linear": (1.0, "linear", 0.0),
    "wsd": (0.2, "linear", 0.0),
    COOLDOWN: (0.0, "linear", 0.0),
}
_WARMUP = 0.01
_KEYS = ("warmup", "decay", "decay_start", "shape", "final", "final_lr", "peak", "steps")
_OTHER_NAMES = {
    **dict.fromkeys(("lr", "peak_lr", "max_lr"), "peak"),
    **dict.fromkeys(("end", "total", "total_steps"), "steps"),
    **{"min_lr": "final_lr", "warmup_steps": "warmup", "cooldown": "decay"},
}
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
        start = end - steps["decay"] if given["decay"] != 1 else 0.0
        start = steps.get("decay_start", now if self.kind == COOLDOWN else start)
        if max(steps["warmup"], start) > end or start < 0:
            raise InputError(
                f"--schedule {self.kind} does not fit in a run of {step_text(end)} steps. Shorten "
                "its warm-up or decay, or give the run's length as steps=N."
            )
        final = (
            given["final_lr"] / given["peak"] if "final_lr" in given else given.get("final", final)
        )
        found = Schedule.shaped(end, steps["warmup"], start, self.shape or shape, final)
        return found.with_peak(given["peak"]) if "peak" in given else found

    def in_words(self, end: float, now: float = 0.0) -> str:
        found = self.schedule(end, now)
        warmup, start = (step_text(round(step)) for step in found.step[1:3])
        if self.kind == "constant":
            return f"a constant rate after {warmup} steps of warm-up"
        before = "the rate so far" if self.kind == COOLDOWN else f"{warmup} steps of warm-up"
        return (
            f"{before}, then from step {start} a {self.shape or KINDS[self.kind][1]} decay to "
            f"{found.rate[-1] / found.peak:.0%} of it at step {step_text(end)}"
        )


def parse(text: str) -> Description:
    tight = re.sub(r"\s*=\s*", "=", text.strip().lower())
    kind, *pairs = re.split(r"(?:[\s:;()]|,(?!\d))+", tight)
    if kind not in KINDS:
        raise InputError(
            f"--schedule {text!r} is neither a file nor a kind of schedule. Check the path, or "
            f"write it like {EXAMPLE}. {suggest(kind, KINDS)}"
        )
    numbers, shape = {}, None
    for pair in filter(None, pairs):
        key, _, value = pair.partition("=")
        key = _OTHER_NAMES.get(key.replace("-", "_"), key.replace("-", "_"))
        if key not in _KEYS or not value:
            raise InputError(f"--schedule has {pair!r}. Write KEY=VALUE. {suggest(key, _KEYS)}")
        if key == "shape":
            if (shape := value) not in DECAYS:
                raise InputError(f"--schedule has the shape {value!r}. {suggest(value, DECAYS)}")
            continue
        number = parse_number(value.removesuffix("%"), f"--schedule {key}")
        numbers[key] = number / 100 if value.endswith("%") else number
        if numbers[key] < 0 or (key in ("peak", "steps") and not number):
            raise InputError(f"--schedule has {pair!r}. Give a positive number.")
    if "final_lr" in numbers and "peak" not in numbers:
        raise InputError(
            "--schedule has a final rate and no peak. Add peak=RATE, or use final=0.1."
        )
    if numbers.get("final", 0) > 1 or numbers.get("final_lr", 0) > numbers.get("peak", 0):
        raise InputError("--schedule ends above its peak. final is a share of the peak, like 0.1.")
    return Description(kind, numbers, shape)
