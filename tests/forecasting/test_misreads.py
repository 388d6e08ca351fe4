"""Logs that can be misread, each with what it really says."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

import neuneu_jax
from foretrain.io import InputError
from neuneu_jax import read_log

STEPS = np.arange(100, 900, 100)
RISING = np.array([0.3112, 0.3523, 0.3831, 0.4047, 0.4255, 0.4368, 0.4473, 0.4581])
FALLING = (1.25 - 2 * RISING).round(4)


@pytest.fixture
def write(tmp_path):
    def write(content, name="log.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False, na_rep="nan")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def frame(steps=STEPS, **columns):
    return pd.DataFrame({"step": steps, **columns})


def series(log, rows="scores"):
    table = log.scores if rows == "scores" else log.all_losses.rename(columns={"loss": "accuracy"})
    groups = table.groupby(["run", "task"])
    return {key: dict(zip(g.step, g.accuracy.round(5), strict=True)) for key, g in groups}


def curve(values=RISING, steps=STEPS):
    return dict(zip(steps, np.round(values, 5), strict=True))


def said(log):
    return " ".join([*log.reading.lines(100), *log.warnings])


def test_a_total_row_under_a_single_run_is_no_run():
    rows = {"run": [*"aaaa", "Total"], "step": [1, 2, 3, 4, 10], "loss": [4, 3, 2.5, 2.3, 11.8]}
    assert neuneu_jax.read_log(pd.DataFrame(rows)).reading.runs == ["a"]


def verdicts(log, **options):
    table = neuneu_jax.rank(log, 4000, **options).table
    return list(zip(table.run, table.verdict, strict=True))


def write_events(path, rows, start):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for number, (tag, step, value) in enumerate(rows):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            event = Event(wall_time=start + number, step=int(step), summary=summary)
            RecordWriter(file).write(event.SerializeToString())


# Kinds.


@pytest.mark.parametrize(
    ("name", "kind", "factor"),
    [
        ("books_ppl", "perplexity", 90),
        ("eval/CrossEntropyLoss", "loss", 1),
        ("code bits per byte", "bits per byte", 1),
        ("valloss", "loss", 5),
    ],
)
def test_lower_is_better_for_what_its_name_says_is_a_loss(name, kind, factor):
    runs = {"good": factor * FALLING, "bad": factor * (FALLING + 0.3)}
    log = read_log(pd.concat(frame(run=run, task=name, score=v) for run, v in runs.items()))
    assert [(q.name, q.kind, q.better) for q in log.reading.quantities] == [(name, kind, "lower")]
    assert log.scores.empty and neuneu_jax.rank(log, 1600).table.run[0] == "good"
    with pytest.raises(InputError, match="rank --on loss"):
        neuneu_jax.forecast(log, 4000)


def test_an_error_rate_is_ranked_and_forecast_downwards(tmp_path):
    table = pd.concat(
        [frame(run="good", wer=60 - 100 * RISING), frame(run="bad", wer=99 - 100 * RISING)]
    )
    assert verdicts(table) == [("good", "keep"), ("bad", "stop")]
    errors = neuneu_jax.forecast(table, 4000)
    scores = neuneu_jax.forecast(table.assign(acc=100 - table.wer), 4000).table
    np.testing.assert_allclose(errors.table[["q10", "q90"]], 1 - scores[["q90", "q10"]], atol=1e-6)
    errors.report(tmp_path / "page.html")
    assert "<td>0.142</td>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "table",
    [
        frame(mystery=RISING),
        frame(Value=RISING),
        frame(reward=RISING, kl=RISING),
        frame(tag="eval/mystery", value=RISING),
        frame(task="mystery", score=FALLING),
        frame(task="mystery", accuracy=10 * FALLING),
        frame(one=FALLING, other=300 * RISING),
    ],
    ids=lambda table: " ".join(table),
)
def test_an_unclear_kind_stops_and_the_flag_settles_it(table):
    with pytest.raises(InputError, match="--kind"):
        read_log(table).require_scores()
    log = read_log(table, kind="*=loss")
    assert log.scores.empty and set(log.all_losses.step) == set(STEPS)


def test_a_metric_column_gives_the_kind():
    table = pd.concat(
        [
            frame(task="a", metric="acc", value=RISING),
            frame(task="piqa", metric="bpb", value=FALLING),
        ]
    )
    assert series(log := read_log(table)) == {("run", "a"): curve()}
    assert series(log, "losses") == {("run", "piqa/bpb"): curve(FALLING)}


def test_averages_and_training_scores_are_not_tasks():
    log = read_log(frame(piqa=RISING, boolq=RISING, Average=RISING, train_acc=RISING))
    assert list(log.scores.task.unique()) == ["piqa", "boolq"]
    assert "other tasks: Average" in said(log) and "one): train_acc" in said(log)


def test_percent_is_decided_once_for_a_metric():
    table = pd.concat([frame(run="weak", acc=2 * RISING), frame(run="strong", acc=20 * RISING)])
    expected = {("weak", "acc"): curve(RISING / 50), ("strong", "acc"): curve(RISING / 5)}
    with pytest.raises(InputError, match="--scale percent"):
        read_log(table.assign(acc=table.acc.where(table.run == "weak", 5 * table.acc)))
    assert series(read_log(table)) == expected
    mixed = pd.concat([frame(run="a", acc=RISING), frame(run="b", acc=100 * RISING)])
    assert series(read_log(mixed, scale="mixed")) == {("a", "acc"): curve(), ("b", "acc"): curve()}


def test_units_in_a_logs_titles_count():
    table = pd.DataFrame(
        {"Steps (thousand)": STEPS / 1000, "acc": RISING, "gsm8k (%)": 10 * RISING}
    )
    expected = {("run", "acc"): curve(), ("run", "gsm8k (%)"): curve(RISING / 10)}
    assert series(read_log(table)) == expected


def test_tensorboard_downloads_take_run_and_tag_from_their_names(write, tmp_path):
    for run, offset in (("wide-1", 0), ("deep", 0.2)):
        rows = {"Wall time": 1.7e9 + STEPS, "Step": STEPS, "Value": FALLING + offset}
        write(pd.DataFrame(rows), f"run-{run}-tag-eval_loss.csv")
    assert verdicts(tmp_path) == [("wide-1", "keep"), ("deep", "stop")]


# Divergence.


@pytest.mark.parametrize("bad", ["nan", "NaN", "inf"])
@pytest.mark.parametrize("on", ["loss", "accuracy"])
def test_a_run_that_ends_in_nan_is_stopped_and_not_forecast(write, bad, on):
    broken = frame(run="broken", acc=RISING + 0.3, val_loss=[*(FALLING[:6] - 0.1), bad, bad])
    path = write(pd.concat([broken, frame(run="sound", acc=RISING, val_loss=FALLING)]))
    assert verdicts(path, on=on) == [("sound", "keep"), ("broken", "stop")]
    answer = neuneu_jax.forecast(path, 4000)
    assert list(answer.table.run) == ["sound"] and "broken (from step 700)" in answer.warnings[0]
    assert not read_log(path, until=600).diverged


def test_every_format_keeps_a_logged_nan(write, tmp_path):
    values = [*FALLING[:7], np.nan]
    entries = [{"step": int(s), "loss": v} for s, v in zip(STEPS, values, strict=True)]
    write("".join(json.dumps(entry) + "\n" for entry in entries), "lines.jsonl")
    write({"log_history": entries}, "trainer/trainer_state.json")
    write_events(
        tmp_path / "board/events.out.tfevents.1", [("loss", *e.values()) for e in entries], 1
    )
    assert read_log(tmp_path).diverged == dict.fromkeys(("board", "lines", "trainer"), 800)
    with pytest.raises(InputError, match="has diverged"):
        neuneu_jax.forecast(tmp_path, 4000)


def test_a_nan_that_is_no_divergence(write):
    table = frame(
        piqa=[*RISING[:7], np.nan],
        boolq=RISING,
        val_loss=[1, np.nan, *FALLING[2:]],
        test_loss=np.nan,
    )
    log = read_log(write(table))
    assert not log.diverged and "Passed over 10 NaN" in said(log)
    assert len(log.scores) == 15
    assert "If they were NaN" in said(read_log(frame(run="a", acc=[*RISING[:7], np.nan])))


# Time lines.


def test_a_rollback_replaces_everything_from_its_first_step(write):
    log = read_log(
        write(pd.concat([frame(acc=[*RISING[:4], 0.1, 0.1, 0.1, 0.1]), frame(acc=RISING)[4:6]]))
    )
    assert series(log) == {("log", "acc"): curve(RISING[:6], STEPS[:6])}
    assert "went back to step 500" in log.warnings[0]


def test_a_rollback_reaches_a_series_that_was_not_logged_again(tmp_path):
    first = [(tag, s, v) for s, v in curve().items() for tag in ("loss", "acc")]
    write_events(tmp_path / "events.out.tfevents.2", first, 100)
    write_events(tmp_path / "events.out.tfevents.1", [("loss", 410, 0.4), ("loss", 420, 0.4)], 900)
    assert list(series(read_log(tmp_path)).values()) == [curve(RISING[:4], STEPS[:4])]


def test_the_newest_checkpoint_stands_after_a_rollback(write, tmp_path):
    for age, (last, value) in enumerate([(8, 0.1), (6, 0.5)]):
        history = [{"step": int(s), "eval_acc": 0.3 if s < 500 else value} for s in STEPS[:last]]
        os.utime(
            write({"log_history": history}, f"checkpoint-{last}00/trainer_state.json"), (age, age)
        )
    assert read_log(tmp_path).scores.accuracy.tolist() == [0.3] * 4 + [0.5] * 2


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("extra", [{}, {"lr": [0.1] * 5 + [0.01] * 3}, {"stage": list("aaaaabbb")}])
def test_a_second_stage_is_counted_on(first, extra):
    epochs = first + np.array([0, 1, 2, 3, 4, 0, 1, 2])
    log = read_log(pd.DataFrame({"epoch": epochs, "val_acc": RISING, **extra}))
    expected = curve(RISING[1 - first :], np.arange(1, 8 + first))
    assert series(log) == {("run", "val_acc"): expected}


def test_a_run_begun_again_replaces_the_first_attempt():
    log = read_log(pd.concat([frame(acc=RISING + 0.01), frame(acc=RISING)[:4]]))
    assert series(log) == {("run", "acc"): curve(RISING[:4], STEPS[:4])}
    assert "separate runs" in log.warnings[0]


def test_two_values_for_a_step_are_never_averaged_in_silence():
    once = read_log(frame([100, 200, 200, 300], acc=[0.3, 0.4, 0.42, 0.5]))
    assert "median of different values for one step: run / acc at step 200" in said(once)
    with pytest.raises(InputError, match="tells them apart"):
        read_log(frame(STEPS.repeat(2), acc=np.ravel([RISING, RISING + 0.3], "F"))).require_scores()


# Identity.


@pytest.mark.parametrize(
    "column", [{"size": ["70m", "1b"]}, {"corpus": ["web", "code"]}, {"wd": [0, 1]}]
)
@pytest.mark.parametrize("long", [{}, {"task": "t"}])
def test_a_column_that_tells_runs_apart_does(column, long):
    [(name, labels)] = column.items()
    parts = [frame(run="r", **long, accuracy=RISING + k / 50, **{name: labels[k]}) for k in (0, 1)]
    found = {run: values for (run, _), values in series(read_log(pd.concat(parts))).items()}
    assert found == {f"r ({name} {labels[k]})": curve(RISING + k / 50) for k in (0, 1)}


def test_one_name_in_two_folders_is_two_runs_and_in_two_parts_is_one(write, tmp_path):
    write(frame(run="base", acc=RISING), "rivals/a/log.csv")
    write(frame(run="base", acc=RISING + 0.1), "rivals/b/log.csv")
    expected = {("a/log/base", "acc"): curve(), ("b/log/base", "acc"): curve(RISING + 0.1)}
    assert series(read_log(tmp_path / "rivals")) == expected
    write(frame(run="base", acc=[*RISING[:4], 0.1, 0.1, 0.1, 0.1]), "parts/z.csv")
    write(frame(run="base", acc=RISING)[4:], "parts/a.csv")
    assert series(read_log(tmp_path / "parts")) == {("base", "acc"): curve()}


@pytest.mark.parametrize(
    ("names", "runs"), [(("gpt-1", "gpt-2"), 2), (("version_0", "version_1"), 1)]
)
def test_folders_are_joined_only_as_parts(tmp_path, names, runs):
    rows = [("acc", step, value) for step, value in curve().items()]
    for name, own in zip(names, (rows[:4], rows[4:]), strict=True):
        write_events(tmp_path / name / "events.out.tfevents.1", own, 1)
    assert read_log(tmp_path).scores.run.nunique() == runs


def test_two_spellings_of_a_name_are_pointed_out():
    log = read_log(frame(run=["Newt."] + ["newt"] * 7, acc=RISING))
    assert "nearly the same: 'Newt.' and 'newt'" in log.warnings[0]


def test_every_file_of_a_folder_is_read_or_listed(write, tmp_path):
    write_events(tmp_path / "a/validation/events.out.tfevents.1", [("acc", 1, 0.5)], 1)
    write(frame(acc=RISING), "b.csv")
    write(frame(acc=RISING).to_dict("records"), "c.json")
    for name in ("d.log", "weights.bin", "samples_piqa.jsonl", "broken.json"):
        write("{", name)
    log = read_log(tmp_path)
    assert set(log.scores.run) == {"a", "b", "c"} and "broken.json" in log.warnings[0]
    assert {name for name, _ in log.reading.left_out} == {
        "d.log",
        "weights.bin",
        "samples_piqa.jsonl",
    }


# Harnesses.


def result(model, scores, limit=None, **more):
    results = {task: {"acc,none": float(value)} for task, value in scores.items()}
    return {"results": results, "config": {"model_args": model, "limit": limit}, **more}


def test_a_trial_gives_way_and_a_group_counts_once(write, tmp_path):
    groups = {"exam": ["arts"], "arts": ["music", "dance"], "bare": ["chess"]}
    for step, value in curve().items():
        scores = dict.fromkeys(("exam", "arts", "music", "dance", "chess"), value)
        write(result(f"pretrained=m/step{step}", scores, group_subtasks=groups), f"{step}.json")
    for step in (300, 900):
        write(result(f"pretrained=m/step{step}", {"exam": 1}, limit=5), f"trial{step}.json")
    assert series(log := read_log(tmp_path)) == {("m", "exam"): curve(), ("m", "chess"): curve()}
    assert "(--limit): trial300.json, trial900.json" in said(log)
    assert series(read_log(tmp_path, tasks="music")) == {("m", "music"): curve()}


def test_a_trial_gives_way_in_a_table_too():
    log = read_log(pd.concat([frame(acc=RISING), frame([300], acc=0.9, limit=10)]))
    assert series(log) == {("run", "acc"): curve()} and "(--limit): row 9" in said(log)


def test_a_tables_group_counts_once_in_a_ranking():
    table = frame(exam=RISING, exam_a=RISING - 0.1, exam_b=RISING + 0.1, piqa=RISING + 0.4)
    ranking = neuneu_jax.rank(pd.concat([table.assign(run=run) for run in "ab"]), 800)
    assert ranking.table.latest[0] == pytest.approx(RISING[-1] + 0.2)


@pytest.mark.parametrize("model", ["", "pretrained=/tmp/model"])
def test_results_in_two_folders_are_two_runs(write, tmp_path, model):
    for folder, gain in (("a", 0), ("b", 0.1)):
        for step, value in curve(RISING + gain).items():
            write(result(model, {"t": value}), f"{folder}/step{step}/results.json")
    assert list(series(read_log(tmp_path)).values()) == [curve(), curve(RISING + 0.1)]


def test_lighteval(write, tmp_path):
    tasks = ("x|exam:a|5", "x|exam:b|5", "x|exam:_average|5", "x|sums|0", "all")
    for model in ("wren", "newt"):
        for step, value in curve().items():
            metrics = {"math_pass@1:1_samples": value, "math_pass@1:1_samples_stderr": 0.01}
            general = {"model_name": f"out/{model}/checkpoint-{step}", "max_samples": None}
            document = {"config_general": general, "results": dict.fromkeys(tasks, metrics)}
            write(document, f"results_{model}{step}.json")
    expected = {(model, task): curve() for model in ("wren", "newt") for task in tasks[2:4]}
    assert series(read_log(tmp_path)) == expected


# Tables and text.


@pytest.mark.parametrize("more", [{"dataset": "web"}, {"dataset": "web", "accuracy": RISING}])
def test_no_column_of_a_wide_table_vanishes(more):
    log = read_log(frame(piqa=RISING, sciq=RISING, remark="fine", **more))
    assert series(log).items() >= {("run", "piqa"): curve(), ("run", "sciq"): curve()}.items()
    assert "text: remark" in said(log)


def test_a_column_that_is_there_twice_is_read_once(write):
    log = read_log(write("task,chance,step,accuracy,chance\nt,0.25,1,0.5,0.25\n"))
    assert log.scores[["accuracy", "chance"]].to_numpy().tolist() == [[0.5, 0.25]]


def test_plain_text_is_read_through_a_pattern(write, foretrain):
    lines = [f"it {s}: lr 0.1\nit {s}: \x1b[1mtest\x1b[0m {v}\n" for s, v in curve().items()]
    path = write("".join(lines) + "it 900: test 0.", "train.log")
    refusal = foretrain("inspect", path)
    assert refusal.status == 2 and "--pattern" in refusal.err
    log = read_log(path, pattern=r"it (?P<step>\d+): test (?P<accuracy>[\d.]+)")
    assert series(log) == {("train", "accuracy"): curve()} and "last line, 17" in said(log)
    for pattern in ("(", r"(\d+)", r"(?P<step>x)(?P<acc>y)"):
        with pytest.raises(InputError, match="--pattern"):
            read_log(path, pattern=pattern)


def test_every_answer_says_what_was_read(write, foretrain, tmp_path):
    table = pd.concat([frame(run=run, piqa=RISING + 0.3, lr=0.1) for run in ("a\x1b[2J", "b\x9b")])
    path = write(table)
    alone = json.loads(foretrain("inspect", path, "--json").out)
    assert alone["left_out"] == [{"name": "lr", "reason": "bookkeeping"}]
    for command in ("forecast", "rank"):
        assert json.loads(foretrain(command, path, "--to", 4000, "--json").out)["read"] == alone
        shown = foretrain(command, path, "--to", 4000, "--verbose")
        assert shown.err.startswith(foretrain("inspect", path).out) and r"a\x1b[2J" in shown.out
        assert not {"\x1b", "\x9b"} & set(shown.out + shown.err)
    assert "\x1b" not in foretrain("forecast", path, "--to", 1).err


# Properties.


def in_some_shape(random):
    """Two runs of two tasks as CSV, and the names of the tasks."""
    factor, rows = random.choice([1, 100]), []
    for run, gain in (("a", 0), ("b", 0.2)):
        true = frame(run=run, piqa=factor * (RISING + gain), sciq=factor * RISING).round(4)
        back = random.integers(1, 7)
        lost = true.assign(piqa=factor * 0.9, sciq=factor * 0.9)[back:]
        rows += [true[:back], lost, true[back:]] if (restarts := random.random() < 0.5) else [true]
    table = pd.concat(rows)
    if random.random() < 0.5:
        table = table.melt(["run", "step"], var_name="task", value_name="accuracy")
    if len(rows) == 2 and not restarts:
        table = table.sample(frac=1, random_state=random.integers(99))
    table = table[random.permutation(table.columns)]
    table = table.rename(
        columns=lambda c: c if c in ("piqa", "sciq") else random.choice([c, c.upper()])
    )
    separator = random.choice([",", ";", "\t"])
    decimal = "," if separator == ";" else "."
    lines = table.to_csv(
        index=False, sep=separator, decimal=decimal, float_format="%.4f"
    ).splitlines()
    lines.insert(random.integers(1, len(lines)), random.choice([lines[0], ""]))
    return random.choice(["", "\ufeff", "Sweep 3\n\n"]) + random.choice(["\n", "\r\n"]).join(lines)


def test_a_log_in_any_shape_gives_the_clean_series(tmp_path):
    expected = {
        (r, t): curve(RISING + 0.2 * ((r, t) == ("b", "piqa")))
        for r in "ab"
        for t in ("piqa", "sciq")
    }
    for seed in range(12):
        (path := tmp_path / "log.csv").write_bytes(
            in_some_shape(np.random.default_rng(seed)).encode()
        )
        assert series(read_log(path)) == expected, seed


@pytest.mark.parametrize("form", ["step,run,acc", "acc,run,step", "step,acc,run", "jsonl"])
def test_a_log_cut_at_any_byte_of_its_last_line_gives_only_true_values(write, form):
    steps = 100 + STEPS * 9 // 8 // 100 * 100
    table = frame(steps, run="newt", acc=RISING)
    if form == "jsonl":
        text = table.to_json(orient="records", lines=True)
    else:
        text = table[form.split(",")].to_csv(index=False)
    for end in range(text.rindex("\n", 0, -1), len(text))[:: -6 if form == "jsonl" else 1]:
        log = read_log(write(text[:end], "log.jsonl" if form == "jsonl" else "log.csv"))
        count = 8 if end == len(text) - 1 else 7
        assert series(log) == {("newt", "acc"): curve(RISING[:count], steps[:count])}, text[:end]
        assert ("cut off" in said(log)) == (count == 7 and "\n" not in text[end - 1 : end + 1])
