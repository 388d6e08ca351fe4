import json
import re

import numpy as np
import pandas as pd
import pytest

import fitting
from foretrain.io import InputError

TARGET = {"params": 3e9, "tokens": 6e10}
OPTIONS = ["--params", "3B", "--tokens", "60B"]


def best_setting(params, tokens):
    """Not the prior's powers, so that the runs have to correct them."""
    return 0.004 * (params / 1e8) ** -0.7 * (tokens / 2e9) ** 0.25, 2e5 * (tokens / 2e9) ** 0.6


def given_up(params, tokens, lr, batch):
    """Nor the model's own bowl: this one is two half parabolas."""
    best_lr, best_batch = best_setting(params, tokens)
    along = np.log(batch / best_batch)
    across = np.log(lr / best_lr) - 0.4 * along
    return np.where(across > 0, 0.015, 0.006) * across**2 + 0.005 * along**2


def make_sweep(true_loss, seed=0, rates=None, batches=None):
    rates = 2.0 ** np.arange(-11, -4.9, 0.75) if rates is None else rates
    batches = 2 ** np.arange(16, 22) if batches is None else batches
    grid = [[5e7, 1e8, 2e8, 4e8], [10, 40], rates, batches]
    table = pd.MultiIndex.from_product(grid, names=["params", "tokens", "lr", "batch"]).to_frame(
        False
    )
    table["tokens"] *= table.params
    noise = np.random.default_rng(seed).normal(0, 0.0005, len(table))
    heights = given_up(*table.to_numpy().T) + noise
    return table.assign(loss=(true_loss(table.params, table.tokens) * np.exp(heights)).round(5))


@pytest.fixture(scope="module")
def sweep(true_loss):
    return make_sweep(true_loss)


@pytest.fixture(scope="module")
def tuned(sweep):
    return fitting.tune(sweep, **TARGET)


@pytest.fixture
def command(foretrain, tmp_path):
    def run(table, *options, name="tune"):
        table.to_csv(path := tmp_path / "sweep.csv", index=False)
        return foretrain(name, path, *options)

    return run


@pytest.mark.parametrize("seed", range(3))
def test_a_ragged_grid_gives_the_best_setting_at_thirty_times_its_compute(true_loss, seed):
    ragged = make_sweep(true_loss, seed).sample(frac=0.6, random_state=seed)
    ragged["tokens"] = ragged.tokens // ragged.batch * ragged.batch  # Whole steps.
    tuning, (lr, batch) = fitting.tune(ragged, **TARGET), best_setting(**TARGET)
    assert given_up(*TARGET.values(), tuning.lr, tuning.batch) < 0.001
    assert tuning.lr_interval[0] < lr < tuning.lr_interval[1] and tuning.probability_within > 0.8
    assert tuning.batch_interval[0] < batch < tuning.batch_interval[1]
    assert tuning.powers["lr_params"] == pytest.approx(-0.7, abs=0.12)
    assert tuning.to_dict()["cells"] == 8


def test_the_ends_of_the_region_lose_a_quarter_of_a_percent(tuned):
    ends = given_up(*TARGET.values(), np.array(tuned.lr_range), tuned.batch)
    assert ends.mean() == pytest.approx(0.0025, abs=0.0012)
    assert tuned.batch_range[0] < tuned.batch / 1.5 and tuned.batch_range[1] > 1.5 * tuned.batch


def test_the_answer_is_in_the_tables_own_units_and_names(sweep, tuned, command):
    other = sweep.assign(lr=1e3 * sweep.lr, batch=sweep.batch // 2048).iloc[::-1]
    other = other.rename(columns={"lr": "config.learning_rate", "batch": "Batch Size"})
    answer = json.loads(command(other, *OPTIONS, "--json").out)
    assert answer["lr"] == pytest.approx(1e3 * tuned.lr, rel=0.03)
    assert answer["batch"] == pytest.approx(tuned.batch / 2048, rel=0.03)


@pytest.mark.parametrize("failure", [9.0, np.nan, "state"])
def test_the_rate_keeps_clear_of_a_cliff_that_falls_faster_than_the_best(sweep, tuned, failure):
    def cliff(params):
        return 0.02 * (params / 1e8) ** -1.1

    over = sweep.lr > cliff(sweep.params)
    if failure == "state":
        table = sweep.assign(state=np.where(over, "diverged", "finished"))
    else:
        table = sweep.assign(loss=sweep.loss.mask(over, failure))
    tuning = fitting.tune(table, **TARGET)
    assert tuning.held_back and cliff(3e9) / 4 < tuning.lr < cliff(3e9) < tuned.lr
    assert tuning.divergence_risk <= 0.05 and tuning.lr_range[1] <= tuning.cliff_lr


def test_runs_that_are_missing_are_not_taken_for_a_cliff(sweep, tuned):
    lost = sweep.lr.between(0.003, 0.005) & (sweep.batch == 2**17) & (sweep.params == 4e8)
    planned = sweep[:20].assign(params=1e9, loss=np.nan)
    table = pd.concat([sweep.assign(loss=sweep.loss.mask(lost)), planned])
    tuning = fitting.tune(table, **TARGET)
    assert lost.any() and tuning.lr == pytest.approx(tuned.lr, rel=0.05)
    assert [tuning.to_dict()[key] for key in ("cells", "diverged")] == [
        8,
        tuned.to_dict()["diverged"],
    ]


def test_another_swept_column_and_repeats_change_little(sweep, tuned):
    worse = sweep.sample(frac=0.5, random_state=0)
    table = pd.concat([sweep.assign(decay=0.1), worse.assign(decay=0, loss=1.03 * worse.loss)])
    table = pd.concat([table.assign(seed=k, loss=table.loss + 0.002 * k) for k in (-1, 0, 1)])
    tuning = fitting.tune(table, **TARGET)
    assert (tuning.lr, tuning.batch) == pytest.approx((tuned.lr, tuned.batch))
    assert "also varies 'decay'," in tuning.warnings[-1] and "decay = 0.1" in tuning.warnings[-1]


def test_an_optimum_at_the_edge_is_flagged(sweep, tuned):
    tuning = fitting.tune(sweep[sweep.lr < 0.0015], **TARGET)
    assert {edge[2:] for edge in tuning.edges} >= {("lr", "highest")}
    assert "try a higher rate" in tuning.warnings[0] and not any(
        e.setting == "lr" for e in tuned.edges
    )


def test_a_rate_alone_is_tuned_for_its_batch(true_loss, sweep, command, tmp_path):
    table = make_sweep(true_loss, batches=[2**19])
    tuning, rates = fitting.tune(table, **TARGET), np.geomspace(1e-4, 1e-2, 500)
    best = rates[given_up(*TARGET.values(), rates, 2**19).argmin()]
    assert tuning.batch == 2**19 and tuning.lr == pytest.approx(best, rel=0.3)
    assert fitting.tune(sweep, **TARGET, batch=2**19).lr == pytest.approx(best, rel=0.3)
    page = tmp_path / "page.html"
    answer = json.loads(
        command(table.drop(columns="batch"), *OPTIONS, "--json", "--report", page).out
    )
    assert answer["batch"] is None and answer["lr"] == pytest.approx(tuning.lr)
    assert page.read_text().count("<img") == 3


def test_one_cell_leans_on_the_prior_and_says_so(sweep, tuned):
    tuning = fitting.tune(sweep[(sweep.params == 1e8) & (sweep.tokens == 1e9)], flops=1e21)
    assert "prior's guess" in tuning.warnings[0]
    assert tuning.probability_within < tuned.probability_within - 0.2


def test_a_plan_on_a_sweep_has_size_data_rate_and_batch(sweep, command, true_loss):
    plan = json.loads(
        command(sweep, "--flops", "1e20", "--resamples", 0, "--json", name="plan").out
    )
    tuning = fitting.tune(sweep, flops=1e20)
    assert [plan[key] for key in ("params", "tokens", "lr", "batch")] == pytest.approx(
        [tuning.params, tuning.tokens, tuning.lr, tuning.batch]
    )
    assert plan["runs"] == 8
    assert plan["loss"] == pytest.approx(true_loss(plan["params"], plan["tokens"]), rel=0.02)


def test_the_page_and_the_text_give_the_setting(sweep, tuned, command, tmp_path):
    result = command(sweep, *OPTIONS, "--report", page := tmp_path / "page.html")
    assert (
        f"a learning rate of {tuned.lr:.3g}" in result.out and f"{tuned.lr:.3g}" in page.read_text()
    )
    assert not re.search(r'(src|href)="(?!data:)', page.read_text())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="lr"), OPTIONS, "--lr-column"),
        (lambda t: t.assign(peak_lr=2 * t.lr), OPTIONS, "choose with --lr-column"),
        (lambda t: t.assign(lr=0.01), OPTIONS, "nothing to tune from"),
        (lambda t: t.assign(lr=t.lr.mask(t.index == 3, 0)), OPTIONS, "row 5, column 'lr'"),
        (lambda t: t.assign(loss=np.nan), OPTIONS, "no run has a finite loss"),
        (lambda t: t.drop(columns="batch"), [*OPTIONS, "--batch", 64], "no batch column"),
        (lambda t: t, OPTIONS[:2], "--params and --tokens"),
        (lambda t: t, [*OPTIONS, "--flops", "1e21"], "--params and --tokens"),
        (lambda t: t, [*OPTIONS, "--report", "sweep.csv"], "sweep.csv"),
    ],
)
def test_bad_input_is_refused(sweep, command, change, options, message):
    result = command(change(sweep), *options)
    assert result.status == 2 and message in result.err


def test_one_run_is_asked_about_at_a_time(sweep):
    with pytest.raises(InputError, match="one number"):
        fitting.tune(sweep, flops=[1e20, 1e21])


def test_adamw_at_a_billion_parameters_stays_below_the_rate_that_diverges(reference_data):
    table = pd.read_csv(reference_data / "sweeps" / "fantastic_optimisers.csv")
    small = table[(table.recipe == "adamw") & (table.flops < 1.8e19)]  # With 21 other settings.
    assert 0.0012 < fitting.tune(small, params=1.2e9, tokens=2.4e10).lr < 0.0028


@pytest.mark.parametrize("state", ["queued", "PRUNED", "to do"])
def test_runs_that_never_ran_did_not_diverge(sweep, tuned, state):
    waiting = sweep[sweep.params == 4e8].eval("params = 2 * params").assign(loss=None, state=state)
    found = fitting.tune(pd.concat([sweep.assign(state="done"), waiting]), **TARGET)
    assert (found.lr, found.cliff_lr) == pytest.approx((tuned.lr, tuned.cliff_lr))


def test_a_target_or_a_batch_beyond_what_was_tested_is_warned_of(sweep, tuned):
    assert any("tested only to 16 times" in warning for warning in tuned.warnings)
    near, far = (fitting.tune(sweep, params=1e9, tokens=2e10, batch=b) for b in (2**20, 2**27))
    assert [("batch" in new) for new in set(far.warnings) - set(near.warnings)] == [True]
    assert np.ptp(np.log(far.lr_interval)) > 2 * np.ptp(np.log(near.lr_interval))
