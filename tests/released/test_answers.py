"""The answers that commit a88ae9d gave. `make_a88ae9d.py` recorded them.

Its solvers stopped early, by up to 0.6% of an answer. So a value may instead agree with what the
same commit gives when they run to convergence, as SciPy's do.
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
# These are shares of 20,000 draws. The tolerance is three standard errors of a difference.
DRAWN = {"probability": {"abs": 0.015}, "probability_best": {"abs": 0.015}}


def leaves(document, path=()):
    if isinstance(document, dict | list):
        for key, value in document.items() if isinstance(document, dict) else enumerate(document):
            yield from leaves(value, (*path, key))
    else:
        yield path, document


@pytest.mark.parametrize("question", ANSWERS)
def test_the_answer_is_the_released_one(question, unpack, foretrain):
    unpack("a88ae9d")
    result = foretrain(*shlex.split(question), "--json")
    assert result.status == 0, result.err
    found = json.loads(result.out)
    assert len(found["warnings"]) == len(ANSWERS[question]["warnings"])
    now, changed = dict(leaves(found)), {}
    converged = dict(leaves(CONVERGED.get(question, ANSWERS[question])))
    free = {"warnings", "notes", *UNDETERMINED.get(question, ())}  # Wording may improve.
    for path, value in leaves(ANSWERS[question]):
        allowed = [value, converged[path]]
        if isinstance(value, float):
            tolerance = DRAWN.get(path[-1], {"rel": 1e-4, "abs": 1e-6})
            allowed = [pytest.approx(each, **tolerance) for each in allowed]
        if now[path] not in allowed and not free & set(path):
            changed[path] = now[path], value
    assert not changed
