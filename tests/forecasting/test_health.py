"""Runs that are dead, blown up or merely spiking, and forecasts that must not be sure."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import foretrain
from foretrain.io import InputError
from loss_curves.pulse import Pulse
from tests.forecasting.curves import END, STEPS, final, rates_of, run_of, start_of

WHOLE = run_of("constant").drop(columns="lr")
FINAL, STEADY = WHOLE.loss.iloc[-1], {"to": END, "schedule": "constant"}


def changed(at, count, change):
    """The run, until `count` values after the one at index `at`."""
    rows = WHOLE[: at + count].copy()
    rows.loc[at:, "loss"] = change(rows.loss[at:].to_numpy())
    return rows


def look(log, prediction=FINAL):
    return foretrain.watch(log, prediction, **STEADY).table.iloc[0]


def with_a_worse_rival(rows):
    rival = WHOLE[: len(rows)].assign(run="rival", loss=1.05 * WHOLE.loss)
    return pd.concat([rows, rival])


@pytest.mark.parametrize("at", [20, 55, 90])
@pytest.mark.parametrize(
    "change",
    [
        lambda loss: 10.8 + 0.01 * np.sin(loss * 1e4),
        lambda loss: loss * 1.2 ** np.arange(1, 4),
        lambda loss: np.nan,
        lambda loss: 0.0,
        lambda loss: loss / 3,
    ],
    ids=["blown up", "running away", "blank", "zero", "far lower"],
)
def test_three_values_after_a_fault_nothing_is_on_track_or_stopped_for_it(at, change):
    log = foretrain.read_log(with_a_worse_rival(changed(at, 3, change)))
    assert foretrain.watch(log, FINAL, **STEADY).table.set_index("run").verdict["r"] != "on track"
    assert foretrain.rank(log, **STEADY).table.set_index("run").verdict["rival"] != "stop"


def test_a_blow_up_that_lasts_has_diverged_however_late_it_comes():
    rows = changed(85, 8, lambda loss: 10.8 + 0.01 * np.sin(loss * 1e4))
    assert look(rows).verdict == "diverged"
    ranked = foretrain.rank(with_a_worse_rival(rows), **STEADY).table
    assert ranked.set_index("run").verdict.to_dict() == {"rival": "keep", "r": "stop"}


@pytest.mark.parametrize("seed", range(12))
def test_a_spike_or_a_dip_that_has_recovered_is_forgotten(seed):
    random, rows = np.random.default_rng(seed), start_of(run_of("constant"), 0.6)
    at, size = random.integers(1, 45), random.uniform(0.1, 1)
    shape = -np.ones(random.integers(1, 4)) if seed % 2 else random.uniform(0, 0.5) ** np.arange(4)
    rows.loc[at : at + len(shape) - 1, "loss"] *= np.exp(size * shape)
    found = look(rows)
    assert (found.verdict, found.health) == ("on track", "healthy")
    assert found.forecast == pytest.approx(FINAL, rel=0.005)


@pytest.mark.parametrize("factor", [0.125, 0.93, 4])
def test_a_step_to_a_new_level_is_named_and_is_no_trend(factor):
    found = foretrain.forecast_loss(changed(25, 15, lambda loss: factor * loss), **STEADY)
    assert "at step 5,200" in " ".join(found.warnings)
    assert found.table.q50[0] == pytest.approx(factor * FINAL, rel=0.02)


def test_blank_rows_are_a_stall_even_where_they_follow_closely():
    rows = pd.concat([WHOLE[:50], pd.DataFrame({"run": "r", "step": [10_010, 10_020, 10_030]})])
    assert tuple(look(rows)[["verdict", "health"]]) == ("too early to tell", "stalled")


def test_a_loss_that_is_logged_now_and_then_is_no_stall():
    rows = WHOLE[:54].assign(lr=3e-4, loss=WHOLE.loss.where(WHOLE.step % 1000 == 0))
    assert look(rows).health == "healthy"


def test_a_frozen_loss_is_a_stall():
    assert look(changed(40, 5, lambda loss: loss[0])).health == "stalled"


def test_a_trainers_zeros_are_nan_though_an_evaluation_was_finite(tmp_path):
    rows = changed(30, 6, lambda loss: 0.0).assign(grad_norm=[0.5] * 30 + [np.nan] * 6)
    history = [*rows.drop(columns="run").to_dict("records"), {"step": 6000, "eval_loss": 3.1}]
    history.sort(key=lambda entry: entry["step"])
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert look(tmp_path).verdict == "diverged"


def test_a_training_loss_that_blew_up_counts_against_scores_too():
    rows = changed(30, 10, lambda loss: 10.8 + 0.01 * np.sin(loss * 1e4))
    rows = rows.assign(accuracy=np.linspace(0.3, 0.5, 40)).rename(columns={"loss": "train_loss"})
    with pytest.raises(InputError, match="has diverged"):
        foretrain.forecast(rows, END)


def test_a_log_that_stops_growing_is_a_stall():
    pulse, logs = Pulse(), [foretrain.read_log(WHOLE[:count]) for count in (50, 51, 52)]
    for minute, log in enumerate(logs):
        pulse.noted(log, 60 * minute)
    states = [look(pulse.noted(logs[-1], 60 * minute)).health for minute in (4, 30)]
    assert states == ["healthy", "stalled"]


def test_a_loss_far_below_its_prediction_is_called_out():
    found = foretrain.watch(WHOLE[:50], 1.3 * FINAL, **STEADY)
    assert found.table.verdict[0] == "far below" and "leak" in found.warnings[-1]


def test_a_prediction_for_another_size_is_refused():
    with pytest.raises(InputError, match=r"for 1e\+08 params, and r has 7e\+09"):
        look(WHOLE[:50].assign(params=7e9), {"predictions": [{"params": 1e8, "loss": FINAL}]})


def test_a_run_that_ends_a_few_steps_short_has_ended():
    assert foretrain.watch(WHOLE, FINAL, END + 7, schedule="constant").has_ended
    assert not foretrain.watch(WHOLE[:-3], FINAL, **STEADY).has_ended


@pytest.mark.parametrize(
    ("columns", "schedule", "reason"),
    [
        ({"loss": 2.3 - 1e-6 * STEPS[:20]}, "constant", "plateau"),
        ({}, "cosine:warmup=5000", "warm-up"),
        ({"epoch": 3 * STEPS[:20] / END}, "cosine", "later epoch"),
    ],
)
def test_what_a_curve_cannot_tell_gets_a_wide_band_and_a_reason(columns, schedule, reason):
    rows = WHOLE[:20].assign(**columns)
    found = foretrain.forecast_loss(rows, END, schedule=schedule)
    latest, (low, high) = rows.loss.iloc[-1], found.table.loc[0, ["q10", "q90"]]
    assert reason in found.too_early["r"] and 0 < low < latest / 2 and latest < high < 1.1 * latest
    assert foretrain.watch(rows, 9, END, schedule=schedule).table.verdict[0] == "too early to tell"


def test_a_forecast_that_missed_its_own_past_is_wider():
    rows = start_of(run_of("constant"), 0.4)
    steeper = rows.assign(loss=rows.loss * np.exp(-0.08 * (rows.step / 8000) ** 3))
    usual, found = (final(each, schedule="constant") for each in (rows, steeper))
    assert found.q90 / found.q10 > 1.05 * usual.q90 / usual.q10


def test_a_cool_down_is_less_sure_at_a_low_loss_unless_that_is_in_bits():
    rows, rates = start_of(run_of("cosine")), rates_of("cosine")
    low = rows.assign(loss=rows.loss / 3.1)
    bands = (final(x, schedule=rates) for x in (rows, low, low.rename(columns={"loss": "bpb"})))
    usual, wide, in_bits = (np.log(band.q90 / band.q10) for band in bands)
    assert wide > 2 * usual and in_bits == pytest.approx(usual)


@pytest.mark.parametrize("counter", ["epoch", "step"])
def test_an_accuracy_of_many_epochs_may_gain_a_lot_from_its_cool_down(counter):
    epochs = np.arange(1, 61)
    rows = pd.DataFrame({counter: epochs, "accuracy": 0.66 * (1 - np.exp(-epochs / 7))})
    found = foretrain.forecast(rows, 300)
    assert found.table.q90[0] > 0.81 and "many epochs" in found.warnings[-1]


def test_scores_that_missed_their_own_past_get_a_wider_band():
    level = 0.3 + 0.001 * np.sin(STEPS[:20])
    leap = level + 0.3 / (1 + np.exp(-(STEPS[:20] - 2600) / 150))
    rows = pd.DataFrame({"step": STEPS[:20], "flat_acc": level, "leap_acc": leap})
    found = foretrain.forecast(rows, END)
    assert np.diff(found.table.set_index("task").loc["leap_acc", ["q10", "q90"]]) > 0.3
    assert "leap_acc" in found.warnings[-1] and "flat_acc" not in found.warnings[-1]


def test_unfinished_runs_are_no_history():
    history = start_of(run_of("cosine", "old"), 0.7).assign(total_steps=END)
    found = foretrain.forecast_loss(WHOLE[:20], history=history, **STEADY)
    assert "as unfinished: old" in " ".join(found.warnings) and found.leans_on.empty


def test_a_schedule_in_another_unit_is_refused():
    with pytest.raises(InputError, match="units differ"):
        foretrain.forecast_loss(
            WHOLE[:20].assign(step=WHOLE.step * 2**19), END * 2**19, schedule=rates_of("cosine")
        )


def test_real_runs_of_other_kinds_get_no_band_that_misses(reference_data):
    for name in ("adan_timm", "hf_finetune"):
        table = pd.read_csv(reference_data / "curves" / "in_the_wild" / f"{name}.csv")
        table = table.assign(epoch=table.step / 279) if name == "hf_finetune" else table
        ends = table.groupby("run").last()
        early = table[table.step <= 0.2 * table.run.map(ends.step)]
        found = foretrain.forecast_loss(early, at=ends.step.reset_index()).table.set_index("run")
        assert ends.loss.between(found.q10[ends.index], found.q90[ends.index]).all()


def test_a_log_that_its_caller_cut_short_has_not_stalled():
    log = foretrain.read_log(WHOLE.rename(columns={"loss": "val_loss"}))
    assert look(dataclasses.replace(log, losses=log.losses[:50])).verdict == "on track"
