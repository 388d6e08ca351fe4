"""The answers that commit a88ae9d gave. `make_a88ae9d.py` recorded them."""

import json
import shlex
from pathlib import Path

import pytest

ANSWERS = json.loads((Path(__file__).parent / "a88ae9d" / "answers.json").read_text())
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
    for path, value in leaves(ANSWERS[question]):
        if isinstance(value, float):
            value = pytest.approx(value, **DRAWN.get(path[-1], {"rel": 1e-4}))
        if now[path] != value and not {"warnings", "notes"} & set(path):  # Wording may improve.
            changed[path] = now[path], value
    assert not changed
