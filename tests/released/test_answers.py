"""The answers that commit a88ae9d gave. `make_a88ae9d.py` recorded them.

Its solvers stopped early, by up to 0.6% of an answer. So a value may instead agree with what the
same commit gives when they run to convergence, as SciPy's do.

The prior of `predict`, `plan` and `compare` covered too little, so it was corrected. What rests on
it must still have every field, and an interval that overlaps the released one. A forecast of a
loss, whose constants now come from every kind of curve, must lie inside the released band.
"""

import json
import shlex
from pathlib import Path

import pytest

ANSWERS, CONVERGED = (
    json.loads((Path(__file__).parent / "a88ae9d" / name).read_text())
    for name in ("answers.json", "converged.json")
)
# Two sizes and two amounts of data: many laws fit these four runs equally well.
UNDETERMINED = {"plan sweep.csv --flops 1e21 --resamples 0": {"law", "law_loss"}}
# `tune` warns from 16 times beyond a sweep, which is as far as it was tested.
REACH_WARNING = "beyond the sweep"
INDEPENDENT_OF_THE_PRIOR = {"law", "runs", "level", "predictor", "baseline", "best"}
# These are shares of 20,000 draws. The tolerance is three standard errors of a difference.
DRAWN = {"probability": {"abs": 0.015}, "probability_best": {"abs": 0.015}}


def leaves(document, path=()):
    if isinstance(document, dict | list):
        for key, value in document.items() if isinstance(document, dict) else enumerate(document):
            yield from leaves(value, (*path, key))
    else:
        yield path, document


def changes(question, found):
    now, changed = dict(leaves(found)), {}
    converged = dict(leaves(CONVERGED.get(question, ANSWERS[question])))
    free = {"warnings", "notes", *UNDETERMINED.get(question, ())}  # Wording may improve.
    for path, value in leaves(ANSWERS[question]):
        allowed = [value, converged[path]]
        if isinstance(value, float):
            tolerance = DRAWN.get(path[-1], {"rel": 1e-4, "abs": 1e-6})
            allowed = [pytest.approx(each, **tolerance) for each in allowed]
        if now.get(path, "missing") not in allowed and not free & set(path):
            changed[path] = now.get(path, "missing"), value
    return changed


def fields(document):
    return {tuple(key for key in path if isinstance(key, str)) for path, _ in leaves(document)}


@pytest.fixture
def answer(unpack, foretrain):
    def to(question):
        unpack("a88ae9d")
        result = foretrain(*shlex.split(question), "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return to


CORRECTED = [each for each in ANSWERS if each.startswith(("predict", "plan", "compare"))]
OF_A_LOSS = [each for each in ANSWERS if "--schedule" in each or "--on loss" in each]
OF_A_LOSS = [each for each in OF_A_LOSS if each.startswith(("forecast", "rank"))]


@pytest.mark.parametrize("question", sorted(set(ANSWERS) - {*CORRECTED, *OF_A_LOSS}))
def test_the_answer_is_the_released_one(question, answer):
    found = answer(question)
    new, old = (
        [warning for warning in each["warnings"] if REACH_WARNING not in warning]
        for each in (found, ANSWERS[question])
    )
    assert len(new) == len(old) and not changes(question, found)


@pytest.mark.parametrize("question", CORRECTED)
def test_a_corrected_answer_agrees_with_the_released_one(question, answer):
    found, released = answer(question), ANSWERS[question]
    # `compare` may have nothing to warn of, and an empty list has no field.
    is_quiet = question.startswith("compare") and found["warnings"] == []
    assert fields(released) - fields(found) <= ({("warnings",)} if is_quiet else set())
    by_law = found["predictor"].endswith("law")
    same = INDEPENDENT_OF_THE_PRIOR | ({"loss", "params", "tokens"} if by_law else set())
    changed = changes(question, found)
    assert not [path for path in changed if path[0] in same or (by_law and path[-1] in same)]
    rows = (each.get("predictions") or each.get("recipes") or [each] for each in (found, released))
    for new, old in zip(*rows, strict=True):
        assert new["low"] < old["high"] and old["low"] < new["high"]


@pytest.mark.parametrize("question", OF_A_LOSS)
def test_a_forecast_of_a_loss_lies_in_the_released_band(question, answer):
    found, released = answer(question), ANSWERS[question]
    assert fields(released) <= fields(found)
    new, old = (
        {(row["run"], row["step"]): row for row in each.get("forecasts") or each["runs"]}
        for each in (found, released)
    )
    low, middle, high = (
        ("q10", "q50", "q90") if "forecasts" in found else ("low", "forecast", "high")
    )
    assert new.keys() == old.keys()
    assert all(old[key][low] < new[key][middle] < old[key][high] for key in old)
