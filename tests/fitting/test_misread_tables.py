"""Tables of runs that can be misread, each with what it really says."""

import json

import numpy as np
import pandas as pd
import pytest

import fitting
from foretrain.io import InputError
from foretrain.io.tables import read_table


@pytest.fixture
def table(ladder):
    table = ladder[["run", "params", "tokens", "loss"]][::4].reset_index(drop=True)
    return table.assign(flops=6 * table.params * table.tokens)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "runs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return fitting.read_runs(tmp_path / "runs.csv", **options)

    return read


def assert_same(runs, table):
    for role in ("params", "tokens", "flops", "loss"):
        np.testing.assert_allclose(getattr(runs, role), table[role], rtol=1e-9)


UNITS = {
    "params": {
        **dict.fromkeys(("Parameters (million)", "params_millions", "N [M]", "MParams"), 1e6),
        **dict.fromkeys(("Millions of parameters", "params (x10^6)", "Model size, mln"), 1e6),
        **dict.fromkeys(("params (in billions)", "paramsB", "Params (bn)", "N / 1e9"), 1e9),
    },
    "tokens": {"Tokens (billion)": 1e9, "D (B tokens)": 1e9, "tokens_T": 1e12, "tokens (10⁹)": 1e9},
    "flops": {
        **{"total_gflops": 1e9, "Compute (TFLOPs)": 1e12, "petaFLOPs": 1e15, "C (FLOPs)": 1},
        **{"total train ZFLOPs": 1e21, "FLOPs (1e18)": 1e18, "compute_budget": 1, "ExaFLOP": 1e18},
        **dict.fromkeys(
            ("PF-days", "compute (petaflop/s-days)", "pf_days", "C [PFLOP-days]"), 8.64e19
        ),
    },
}


@pytest.mark.parametrize("role", UNITS)
def test_a_unit_in_a_title_counts(table, role):
    for title, unit in UNITS[role].items():
        scaled = table.assign(**{title: table[role] / unit}).drop(columns=role)
        runs = fitting.read_runs(scaled.drop(columns="tokens") if role == "flops" else scaled)
        assert runs.columns[role] == title
        assert_same(runs, table)


@pytest.mark.parametrize("title", ["tflops", "TFLOP/s", "tflops_per_gpu"])
def test_a_speed_is_not_the_compute(table, title):
    assert_same(fitting.read_runs(table.drop(columns="flops").assign(**{title: 140})), table)


def test_a_blank_does_not_make_a_speed_of_the_compute(table):
    gflops = (table.pop("flops") / 1e9).mask(table.run == "run-4")
    with pytest.raises(InputError, match="row 2, column 'gflops': the cell is blank"):
        fitting.read_runs(table.assign(gflops=gflops))


def test_what_is_absurd_is_said(table):
    with pytest.raises(InputError, match=r"6e\+06 x 'params' x 'tokens', which is absurd"):
        fitting.read_runs(table.assign(params=table.params / 1e6))
    with pytest.raises(InputError, match="absurd"):
        fitting.read_runs(table.drop(columns="tokens").assign(flops=table.flops / 1e15))
    with pytest.raises(InputError, match="take the unit out"):
        fitting.read_runs(table.rename(columns={"params": "params (M)"}))
    with pytest.raises(InputError, match="named as an accuracy"):
        fitting.read_runs(table.assign(acc=1000 / table.loss), loss_column="acc")
    with pytest.raises(InputError, match="does not vary"):
        fitting.fit(table.assign(loss=2.0))
    for doubt, changed in {
        "unit missing": table.drop(columns="flops").assign(params=table.params / 1e6),
        "longest run has": table.drop(columns="flops").assign(tokens=table.tokens / 1e9),
        "far from that in run-8": table.assign(flops=table.flops.mask(table.run == "run-8", 1e9)),
        "rises with compute": table.assign(loss=1 / table.loss),
    }.items():
        assert doubt in fitting.read_runs(changed).warnings[0]
    assert not fitting.read_runs(table).warnings


def test_a_column_that_could_be_the_compute_is_suggested_as_that(table):
    with pytest.raises(InputError, match=r"--flops-column \(perhaps 'run_cost'\)"):
        fitting.read_runs(table.drop(columns="tokens").rename(columns={"flops": "run_cost"}))


@pytest.mark.parametrize("label", ["Average", "TOTAL:", "Mean (all runs)", "median", ""])
def test_a_summary_row_is_listed_and_not_fitted(table, label):
    summary = table.mean(numeric_only=True).to_frame().T.assign(run=label)
    runs = fitting.read_runs(pd.concat([table, summary]))
    assert_same(runs, table)
    assert runs.left_out == ((label or "row 14", "a summary row"),)


def test_a_setting_called_mean_is_no_summary(table):
    table.insert(0, "pooling", ["mean", "max"] * 6 + ["mean"])
    assert_same(fitting.read_runs(table), table)


@pytest.mark.parametrize("dittos", [(3,), (3, 4), (3, 9), (12,)])
@pytest.mark.parametrize("column", [0, 2, 5])
def test_a_stray_quote_is_refused_by_its_line(table, read, dittos, column):
    table.insert(column, "notes", ["DITTO" if row in dittos else "ok" for row in range(13)])
    with pytest.raises(InputError, match=f"line {dittos[0] + 2} has a stray quote"):
        read(table.to_csv(index=False).replace("DITTO", '"'))


def test_a_quoted_note_of_two_lines_is_a_note(table, read):
    assert_same(read(table.assign(notes="tried 1, 2\nthen 3, 4").to_csv(index=False)), table)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_excels_encodings_are_read_when_named(table, read, encoding):
    content = table.assign(run="é" + table.run).to_csv(index=False).encode(encoding)
    with pytest.raises(InputError, match="--encoding"):
        read(content)
    assert read(content, encoding=encoding).names[0] == "érun-0"
    with pytest.raises(InputError, match="no --encoding 'hex'"):
        read(content, encoding="hex")


def test_the_other_columns_of_a_very_wide_table_do_not_matter(table, read):
    filler = pd.DataFrame(0.5, table.index, [f"layer_{i}_norm" for i in range(4000)])
    assert_same(read(pd.concat([filler, table], axis=1).to_csv(index=False)), table)


def test_a_table_in_any_shape_gives_the_clean_runs(table, read):
    for seed in range(25):
        random = np.random.default_rng(seed)
        shuffled = table.sample(frac=1, random_state=seed)
        shaped = shuffled.copy()
        for role, units in UNITS.items():
            title = random.choice([role, role.upper(), *units])
            shaped[title] = shaped.pop(role) / units.get(title, 1)
        separator = random.choice([",", ";", "\t"])
        options = {"sep": separator, "decimal": "," if separator == ";" else ".", "index": False}
        lines = shaped[random.permutation(shaped.columns)].to_csv(**options).splitlines()
        lines.insert(random.integers(1, len(lines)), random.choice([lines[0], "", separator * 4]))
        text = random.choice(["\n", "\r\n", "\r"]).join([*lines, ""])
        assert_same(read(random.choice(["", "\ufeff", "My ladder\n"]) + text), shuffled)


@pytest.mark.parametrize("last", ["loss", "run"])
def test_a_table_cut_at_any_byte_of_its_last_line_gives_only_true_runs(table, read, last):
    table = table[:6].assign(loss=[4.1234, 3.8765, 3.6543, 3.4321, 3.2109, 3.1098])
    text = table[[*table.columns.drop(last), last]].to_csv(index=False)
    for end in range(text.rindex("\n", 0, -1), len(text) + 1):
        runs = read(text[:end])
        assert_same(runs, table[: len(runs)])
        assert len(runs) + len(runs.left_out) == len(text[:end].splitlines()) - 1


def test_every_answer_says_what_was_read(runs_csv, foretrain, tmp_path):
    (path := tmp_path / "runs.csv").write_text(runs_csv.read_text() + "Total,1,1,1,1,1\n")
    alone = json.loads(foretrain("inspect", path, "--json").out)
    assert alone["form"] == "runs" and len(alone["runs"]) == 49
    assert alone["left_out"] == [{"name": "Total", "reason": "a summary row"}]
    answer = foretrain("fit", path, "--resamples", 0, "--json")
    assert json.loads(answer.out)["read"] == alone and "a summary row: Total" in answer.err


def test_a_header_with_an_untitled_index_is_not_outranked_by_a_row(tmp_path):
    rows = (f"{i},{i},{3 - i / 10},0.00{i + 1},adam,cosine,gelu,COMPLETE" for i in range(5))
    header = ",number,value,params_lr,params_optimiser,params_decay,params_act,state"
    (path := tmp_path / "trials.csv").write_text("\n".join([header, *rows]))
    found = read_table(path)
    assert "params_lr" in found.columns and len(found) == 5
