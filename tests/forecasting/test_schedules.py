"""Trainers' names for schedules, and schedules recognised from logged rates."""

import numpy as np
import pytest

from loss_curves.schedules import descriptions
from loss_curves.schedules.recognition import recognised
from loss_curves.schedules.schedule import Schedule

END, STEPS = 2000, np.arange(0, 2001, 25)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("polynomial", {"power": 2}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
        ("warmup_stable_decay", {"num_decay_steps": 500}),
    ],
)
def test_a_hugging_face_name_gives_the_rates_that_its_scheduler_does(name, settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(name, optimiser, 100, END, settings).lr_lambdas
    words = f"hf:{name}:warmup_steps=100," + ",".join(f"{k}={v}" for k, v in settings.items())
    found = descriptions.parse(words).schedule(END)
    np.testing.assert_allclose(found.at(STEPS) / found.peak, list(map(theirs, STEPS)), atol=3e-3)


def test_a_bare_cosine_keeps_its_tenth_and_megatrons_ends_where_it_is_told():
    words = ("cosine", "megatron:cosine", "megatron:cosine:lr=1e-3,min-lr=3e-4")
    found = [descriptions.parse(each).schedule(END) for each in words]
    np.testing.assert_allclose([s.at(END) / s.peak for s in found], [0.1, 0, 0.3], atol=1e-9)


@pytest.mark.parametrize("digits", [3, 12])
@pytest.mark.parametrize("kind", ["cosine", "linear", "exponential", "inverse_sqrt"])
def test_a_schedule_is_recognised_from_rounded_rates(kind, digits):
    whole = descriptions.parse(f"{kind}:warmup=100,peak=6e-4").schedule(END)
    logged = [float(f"{rate:.{digits}g}") for rate in whole.at(STEPS[1:33])]
    words, found = recognised(Schedule.through(np.array([STEPS[1:33], logged]), END), END)
    assert kind.split("_")[0] in words
    np.testing.assert_allclose(found.at(STEPS[33:]), whole.at(STEPS[33:]), atol=0.02 * 6e-4)
