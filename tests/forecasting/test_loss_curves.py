"""Forecasts of a loss, its schedule and its history, on curves from another law than ours."""

import json
import threading
import time

import numpy as np
import pandas as pd
import pytest

import neuneu_jax
from foretrain.io import InputError
from loss_curves.schedules import descriptions
from loss_curves.targets import COLUMNS
from tests.forecasting.curves import END, KNOTS, SHAPES, STEPS, final, rates_of, run_of, start_of


@pytest.mark.parametrize("shape", SHAPES)
def test_a_table_and_a_description_agree_and_find_the_end(shape):
    whole = run_of(shape)
    found = final(start_of(whole), schedule=rates_of(shape))
    assert found.q10 < whole.loss.iloc[-1] < found.q90
    assert found.q50 == pytest.approx(whole.loss.iloc[-1], rel=0.012)
    for words in (f"{shape}:warmup=400,peak=3e-4", f"{shape.upper()} warmup = 2% lr=0.0003"):
        assert final(start_of(whole), schedule=words).q50 == pytest.approx(found.q50, rel=2e-4)


@pytest.mark.parametrize("first", [0, 4])  # The warm-up may be over before the first entry.
@pytest.mark.parametrize("shape", ["cosine", "linear"])
def test_a_trainer_state_needs_no_flag(shape, first, foretrain, tmp_path):
    early = start_of(run_of(shape), lr=True)[first:].rename(columns={"lr": "learning_rate"})
    state = {"max_steps": END, "log_history": early.drop(columns="run").to_dict("records")}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    told = json.loads(foretrain("forecast", tmp_path, "--on", "loss", "--json").out)
    assert list(told["forecasts"][0]) == ["run", "step", *COLUMNS] and not told["warnings"]
    assert f"{shape} decay" in told["notes"][0]
    expected = final(start_of(run_of(shape)), schedule=rates_of(shape)).q50
    assert told["forecasts"][0]["q50"] == pytest.approx(expected, rel=5e-3 if first else 5e-4)


def test_a_steady_rate_is_a_schedule_if_a_trainer_logged_it_and_else_a_peak(tmp_path):
    early = start_of(run_of("constant"), lr=True)[2:].drop(columns="run")
    state = {"max_steps": END, "log_history": early.to_dict("records")}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    assert "assumed to stay" in neuneu_jax.forecast_loss(tmp_path).warnings[0]
    assert "cosine to a tenth" in neuneu_jax.forecast_loss(early, END).warnings[0]


@pytest.mark.parametrize("logs_rate", [False, True])
def test_an_assumed_schedule_is_said_and_the_band_holds_the_others(logs_rate):
    early = start_of(run_of("wsd"), lr=logs_rate)
    found = neuneu_jax.forecast_loss(early, END)
    known, row = final(early, schedule=rates_of("wsd")), found.table.iloc[0]
    assert "assumed" in found.warnings[0] and row.q90 - row.q10 > 1.3 * (known.q90 - known.q10)
    assert row.q10 < known.q50 < row.q90


def test_another_schedule_changes_only_the_future():
    early = start_of(run_of("constant"), 0.4, lr=True)
    asked = [8001, 10_000]
    held, cooled, other = (
        neuneu_jax.forecast_loss(early, asked, schedule=words).table.q50
        for words in ("constant:warmup=400", "cooldown", "cosine:steps=10k")
    )
    assert cooled[0] == pytest.approx(held[0], rel=1e-3) and cooled[1] < 0.98 * held[1]
    assert other[0] == pytest.approx(held[0], rel=5e-3) and other[1] < held[1]
    once, twice = (neuneu_jax.forecast_loss(early, k * END, schedule="wsd") for k in (1, 2))
    assert twice.table.q50[0] < once.table.q50[0]


@pytest.mark.parametrize("seed", range(3))
def test_spikes_and_noise_hardly_move_it_and_units_do_not(seed):
    random, clean = np.random.default_rng(seed), start_of(run_of("cosine"))
    expected = final(clean, schedule=rates_of("cosine")).q50
    spiky = clean.copy()
    spiky.iloc[[-1, random.integers(8, 17)], 2] *= 1.3
    steps = np.arange(200.0, 4001)
    noise = np.exp(0.02 * random.normal(size=len(steps)))
    noisy = pd.DataFrame({"run": "r", "step": steps})
    noisy["loss"] = np.interp(steps, clean.step, clean.loss) * noise
    noisy.loc[3000:3040, "loss"] *= 1.5
    assert final(spiky, schedule=rates_of("cosine")).q50 == pytest.approx(expected, rel=0.002)
    assert final(noisy, schedule=rates_of("cosine")).q50 == pytest.approx(expected, rel=0.01)
    tokens = clean.assign(step=clean.step * 2**21, loss=clean.loss / np.log(2))
    rates = rates_of("cosine").assign(step=KNOTS * 2**21)
    found = neuneu_jax.forecast_loss(tokens, END * 2**21, schedule=rates).table.q50[0]
    assert found * np.log(2) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("count", [1, 2, 3, 50])
def test_any_curve_gives_ordered_positive_quantiles(count):
    random = np.random.default_rng(count)
    steps = np.cumsum(random.exponential(size=count))
    shapes = [np.ones(count), 1 + random.random(count) / 20, 1 / steps, 1e-3 / (1 + steps) ** 3]
    log = pd.concat(
        pd.DataFrame({"run": k, "step": steps, "loss": y}) for k, y in enumerate(shapes)
    )
    history = log.assign(run=log.run + 10, step=5 * log.step)
    for options in ({}, {"history": history}, {"schedule": "wsd"}):
        found = neuneu_jax.forecast_loss(log, steps[-1] * np.array([1.001, 5, 1e3]), **options)
        quantiles = found.table[COLUMNS].to_numpy()
        assert len(quantiles) == 12 and np.all(np.diff(quantiles) >= 0) and quantiles.min() > 0


def test_a_history_corrects_the_law_and_an_unlike_one_does_not():
    whole = run_of("wsd", gain=650)
    early, rates = start_of(whole), rates_of("wsd")
    history = pd.concat(run_of("wsd", f"small-{k}", 2.6 + 0.05 * k, 650) for k in (1, 2, 3))
    alone = final(early, schedule=rates)
    found = neuneu_jax.forecast_loss(
        early, END, schedule=rates, history=pd.concat([history, whole])
    )
    row, truth = found.table.iloc[0], whole.loss.iloc[-1]
    assert abs(row.q50 - truth) < abs(alone.q50 - truth) / 3
    assert (
        found.leans_on.earlier_run[0] == "small-1" and "in the log itself: r" in found.warnings[0]
    )
    unlike = run_of("wsd", "other", floor=0.2, gain=100, peak=3e-3)
    found = neuneu_jax.forecast_loss(early, END, schedule=rates, history=unlike)
    assert found.table.q50[0] == pytest.approx(alone.q50, rel=1e-3) and found.leans_on.empty


def test_a_ladder_of_far_shorter_runs_with_shorter_warm_ups_is_still_kin():
    history = run_of("wsd", "small", 2.7, 650).assign(step=STEPS / 10)
    found = neuneu_jax.forecast_loss(
        start_of(run_of("wsd", gain=650)), END, schedule=rates_of("wsd"), history=history
    )
    assert found.leans_on.earlier_run.tolist() == ["small"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cosin", "Did you mean cosine"),
        ("missing.csv", "neither a file nor"),
        ("wsd:warm_up=3", "Did you mean warmup"),
        ("wsd:decay=30k", "does not fit"),
        ("cosine:final=3", "above its peak"),
        ("cosine:min_lr=3e-5", "no peak"),
        ("wsd:shape=cubic", "cubic"),
        ("cosine:peak=-1", "positive"),
    ],
)
def test_a_bad_description_is_named(words, message):
    with pytest.raises(InputError, match=message):
        final(start_of(run_of("wsd")), schedule=words)


def test_a_description_takes_steps_and_shares():
    found = descriptions.parse("wsd:warmup=2k,decay=0.1,shape=sqrt,final=5%").schedule(100_000)
    np.testing.assert_allclose(found.at([1000, 90_000, 92_500, 100_000]), [0.5, 1, 0.525, 0.05])


def test_rank_waits_for_a_cool_down_and_stops_a_run_that_blew_up():
    runs = {"wsd": run_of("wsd", "wsd"), "cosine": run_of("cosine", "cosine", floor=2.62)}
    runs |= {"bad": run_of("cosine", "bad", floor=3.0), "blown": run_of("cosine", "blown")}
    runs["blown"].loc[STEPS > 9000, "loss"] = 7.0
    early = pd.concat(start_of(run, 0.75) for run in runs.values())
    assert early.groupby("run").loss.last().idxmin() == "cosine"
    assert min(runs, key=lambda name: runs[name].loss.iloc[-1]) == "wsd"
    rates = pd.concat(rates_of("wsd" if name == "wsd" else "cosine", name) for name in runs)
    table = neuneu_jax.rank(early, on="loss", schedule=rates).table
    assert table.run.tolist() == ["wsd", "cosine", "bad", "blown"]
    assert table.verdict.tolist()[2:] == ["stop", "stop"] and set(table.step) == {END}
    logged = pd.concat(start_of(run, 0.75, lr=True) for run in runs.values())
    for blind in (early, logged):
        assert neuneu_jax.rank(blind, END).table.set_index("run").verdict["wsd"] != "stop"


@pytest.mark.parametrize(
    ("share", "factor", "verdict", "status"),
    [
        (0.05, 1 / 1.1, "too early to tell", 0),
        (0.34, 1, "on track", 0),
        (0.34, 1 / 1.04, "off track", 3),
        (1, 1 / 1.02, "off track", 3),
        (0.7, 1, "diverged", 4),
    ],
)
def test_one_look_gives_a_verdict_and_a_status(share, factor, verdict, status, foretrain, tmp_path):
    whole = run_of("cosine", "<b>$x$</b>")
    loss = whole.loss.iloc[-1] * factor
    whole.loc[whole.step > (10_000 if verdict == "diverged" else END), "loss"] = 6.0
    start_of(whole, share, lr=True).assign(params=1e8).to_csv(tmp_path / "log.csv", index=False)
    rows = [{"params": 1e8, "loss": loss, "low": 0.997 * loss, "high": 1.003 * loss}]
    (tmp_path / "p.json").write_text(
        json.dumps({"predictions": [{"params": 1e9, "loss": 1}, *rows]})
    )
    options = ["--prediction", tmp_path / "p.json", "--to", END, "--report", tmp_path / "w.html"]
    told = foretrain("watch", tmp_path / "log.csv", *options, "--once", "--json")
    assert (json.loads(told.out)["runs"][0]["verdict"], told.status) == (verdict, status)
    page = (tmp_path / "w.html").read_text()
    assert verdict in page and "<b>$x$" not in page and 'http-equiv="refresh"' not in page


def test_watch_follows_a_log_to_its_end(foretrain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, pages = run_of("cosine").assign(total_steps=END), []
    start_of(whole, 0.5, lr=True).to_csv("log.csv", index=False)

    def finish():
        while not (page := tmp_path / "watch.html").exists():
            time.sleep(0.02)
        pages.append(page.read_text())
        whole.to_csv("next", index=False)
        (tmp_path / "next").replace("log.csv")

    threading.Thread(target=finish, daemon=True).start()
    told = foretrain("watch", "log.csv", "--prediction", whole.loss.iloc[-1], "--every", 0.1)
    assert told.status == 0 and "at step 10,000: on track" in told.err and "20,000" in told.out
    assert '<th>Run</th><th class="text">Verdict</th>' in pages[0]  # Where no screen cuts it off.
    assert "refresh" in pages[0] and "refresh" not in (tmp_path / "watch.html").read_text()


def test_no_output_replaces_the_history_or_the_schedule(foretrain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start_of(run_of("wsd")).to_csv("log.csv")
    run_of("wsd", "old").to_csv("old.csv")
    rates_of("wsd").to_csv("lr.csv")
    command = [
        "forecast",
        "log.csv",
        "--on",
        "loss",
        "--history",
        "old.csv",
        "--schedule",
        "lr.csv",
    ]
    assert [foretrain(*command, "--out", name).status for name in ("old.csv", "lr.csv")] == [2, 2]
    assert foretrain(*command, "--report", "f.html").status == 0
    assert "old <b>100%</b>" in (tmp_path / "f.html").read_text()


def test_real_runs_are_forecast_to_the_documented_error(reference_data):
    table = pd.read_csv(reference_data / "curves" / "epfl_124m.csv")
    early = table[table.step <= 0.2 * table.total_steps].drop(columns="lr")
    at = table.groupby("run").last().reset_index()
    found = neuneu_jax.forecast_loss(early, at=at[["run", "step"]], schedule=table)
    errors = found.table.set_index("run").q50 / at.set_index("run").loss - 1
    assert errors.abs().median() < 0.012 and errors.count() == 116
    assert "Diverged" in found.warnings[0] and "lr0.005" in found.warnings[0]
