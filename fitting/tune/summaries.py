"""A tuning as sentences and a small table."""

from typing import TYPE_CHECKING

from fitting.reports.wording import Summary, count, value_text
from fitting.tune.model import TOLERANCE

if TYPE_CHECKING:
    from fitting.tune.tuning import Tuning


def _plain(value: float) -> str:
    """A learning rate or a batch size."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def of_tuning(tuning: "Tuning") -> Summary:
    def span(ends: tuple[float, float] | None) -> str:
        return " to ".join(map(_plain, ends or ()))

    rows = [("learning rate", _plain(tuning.lr), span(tuning.lr_range), span(tuning.lr_interval))]
    lead = (
        f"For {count(tuning.params)} parameters on {count(tuning.tokens)} tokens, use a learning "
        f"rate of {_plain(tuning.lr)} ({100 * tuning.level:g}% interval {span(tuning.lr_interval)})"
    )
    if tuning.batch is not None:
        if not tuning.batch_range:
            lead += f" at a batch size of {tuning.batch:,.10g}"
        else:
            lead += f" and a batch size of {_plain(tuning.batch)}"
            spans = span(tuning.batch_range), span(tuning.batch_interval)
            rows.append(("batch size", _plain(tuning.batch), *spans))
    for name, each in tuning.further.items():
        word = " or " if isinstance(each.value, str) else " to "
        rows.append((name, value_text(each.value), "", word.join(map(value_text, each.interval))))
        lead += f", with {name} {value_text(each.value)}"
    remarks = [
        f"This is expected to give up {tuning.expected_loss_given_up:.2%} of the loss against the "
        f"best setting, and is {tuning.probability_within:.0%} likely to give up under "
        f"{TOLERANCE:.2%}."
    ]
    if tuning.cliff_lr is None:
        remarks.append("No run of the sweep diverged, so nothing shows where a larger one would.")
    else:
        remarks.append(
            f"Half of such runs would diverge at a learning rate of {_plain(tuning.cliff_lr)}. At "
            f"this one the risk is {max(tuning.divergence_risk or 0, 0.01):.0%}"
            + (": it is held back to keep it so." if tuning.held_back else " or less.")
        )
    laws = [
        f"the best {title} goes as "
        + " x ".join(f"{of}^{tuning.powers[f'{name}_{of}']:.2f}" for of in ("params", "tokens"))
        for name, title in (("lr", "learning rate"), ("batch", "batch size"))
        if f"{name}_params" in tuning.powers
    ]
    remarks.append(f"{', and '.join(laws).capitalize()}.")
    header = (
        "",
        "use",
        f"loses under {TOLERANCE:.2%}",
        f"{100 * tuning.level:g}% interval of the best",
    )
    return Summary(f"{lead}.", header, rows, remarks)
