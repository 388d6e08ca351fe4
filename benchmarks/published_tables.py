"""Converts the authors' own files into tables of runs. published_tables.toml lists the sources.

Each converter takes `fetch`, which turns a path in the authors' repository into a local file, and
returns its tables by name. Where a table lacks `flops`, the caller adds 6 x params x tokens.
"""

import ast
import json
import re

import pandas as pd


def _json(path):
    return json.loads(path.read_bytes())


def _renamed(table, **columns):
    return pd.DataFrame({ours: table[theirs] for ours, theirs in columns.items()})


def _numbered(table):
    return table.assign(run=[f"r{row:03d}" for row in range(len(table))])


def chinchilla(fetch):
    points = pd.read_csv(fetch("data/svg_extracted_data.csv"))
    runs = _numbered(_renamed(points, params="Model Size", flops="Training FLOP", loss="loss"))
    runs["tokens"] = runs.flops / (6 * runs.params)
    return {
        "runs/chinchilla_epoch": runs.drop(runs.loss.nlargest(5).index),  # As the authors do.
        "runs/chinchilla_epoch_all": runs,
    }


def datablations(fetch):
    """The notebook's first output has a line for each run: its name, then four numbers."""
    cells = _json(fetch("utils/parametric_fit.ipynb"))["cells"]
    outputs = next(cell["outputs"] for cell in cells if cell.get("outputs"))
    lines = "".join(text for output in outputs for text in output.get("text", [])).splitlines()
    rows = [(row[0], *map(float, row[1:])) for row in map(str.split, lines) if len(row) == 5]
    runs = pd.DataFrame(rows, columns=["run", "params", "tokens", "unique_tokens", "loss"])
    repeat = runs.groupby("run").cumcount() + 1
    runs["run"] = runs.run.where(repeat == 1, runs.run + "_v" + repeat.astype(str))
    return {"runs/datablations_one_epoch": runs[runs.tokens <= runs.unique_tokens]}


# A log's name holds its settings: prefix, layers, heads, learning rate, batch, and its lengths.
_EPFL_LADDER = [
    ("sl", 8, 6, 0.002, "50x2", (3000, 7000, 10000)),
    ("sl53", 8, 8, 0.002, "50x2", (3650, 7500, 11250)),
    ("sl", 10, 8, 0.002, "50x2", (7500, 12500, 17500)),
    ("sl93", 12, 10, 0.002, "50x2", (10000, 17500, 25000)),
    ("sl", 12, 12, 0.001, "50x2", (15000, 25000, 30000)),
    ("sl53", 16, 12, 0.001, "50x2", (25000, 37500, 50000)),
    ("sl", 24, 12, 0.001, "50x2", (37500, 50000, 62500)),
    ("sl", 24, 16, 0.001, "50x4", (25000, 37500, 50000)),
]


def epfl(fetch):
    rows = []
    for prefix, layers, heads, lr, batching, lengths in _EPFL_LADDER:
        for steps in lengths:
            model = f"{prefix}_slimpajama_llama_norm_nlayers{layers}_nhead{heads}"
            training = f"lr{lr}_sched_cos_warmup300_iter{steps}_bs{batching}_ws2"
            log = _json(fetch(f"data/{model}_{training}_seed0_data_seed1337.json"))
            config, summary = log["config"], log["summary"]
            batch = config["batch_size"] * config["acc_steps"] * config["sequence_length"]
            batch *= config["world_size"]
            rows.append(
                (summary["parameters"], steps * batch, lr, batch, summary["final-val/loss"])
            )
    columns = ["params", "tokens", "lr", "batch", "loss"]
    return {"runs/epfl_cosine": pd.DataFrame(rows, columns=columns)}


_FANTASTIC_SIZES = {"130m": 134217728, "300m": 301989888, "520m": 536870912, "1.2b": 1207959552}
# For each size in turn, the finished runs' multiples of 20 tokens a parameter.
_TO_8, _TO_16 = (1, 2, 4, 8), (1, 2, 4, 8, 16)
_FANTASTIC_GRID = {
    "adamw": (_TO_16, _TO_16, _TO_8, _TO_8),
    "muon": (_TO_16, _TO_8, _TO_8, _TO_8),
    "nadamw": (_TO_16, _TO_16, _TO_8, _TO_8),
    "soape": ((1, 8, 16), _TO_16, _TO_8, _TO_8),
    "sophia": (_TO_8, (1,), (1,), ()),
    **dict.fromkeys(("cautious", "kron", "lion", "mars", "mini", "scion"), (*[_TO_8] * 3, ())),
}


def _tuned_runs(fetch, optimiser):
    rows, folder = [], f"experiments/optimizer_sweep/Analysis/Results/{optimiser}"
    for size, multiples in zip(_FANTASTIC_SIZES, _FANTASTIC_GRID[optimiser], strict=True):
        for multiple in multiples:
            cell = _json(fetch(f"{folder}/{size}/{multiple}/result.json"))
            params, config = _FANTASTIC_SIZES[size], cell["best_config"]
            rows.append(
                {"params": params, "tokens": 20 * multiple * params}
                | {"loss": cell["result"]["Baseline"], "lr": config["learning_rate"]}
                | {"batch": 4096 * config["train_batch_size"]}
                | {key: config[key] for key in ("weight_decay", "warmup")}
            )
    return pd.DataFrame(rows)


def fantastic(fetch):
    return {f"runs/fantastic_{name}": _tuned_runs(fetch, name) for name in ("adamw", "muon")}


def optimisers(fetch):
    tables = [_tuned_runs(fetch, name).assign(recipe=name) for name in _FANTASTIC_GRID]
    return {"recipes/fantastic_optimisers": pd.concat(tables)}


def gemstones(fetch):
    lines = fetch("wandb_dfs/wandb_df_for_fitting_cool_end.jsonl").read_bytes().splitlines()
    ends = pd.DataFrame(map(json.loads, lines))
    runs = _renamed(ends, params="params_active_precise", tokens="tokens", loss="final_loss")
    names = ends.run_name + "_" + ends.step.astype(str)
    return {"runs/gemstones_cooldown": runs.assign(run=names, width=ends.width, depth=ends.depth)}


def kempner(fetch):
    runs = pd.concat(pd.read_csv(fetch(f"data/{name}.csv")) for name in ("sweep", "extrapolation"))
    corpora = {"fineweb": "fineweb-100b", "proof_pile_2": "proof-pile-2", "starcoder": "starcoder"}
    tables = {}
    for name, corpus in corpora.items():
        own_loss = f"eval/{corpus.replace('-', '_')}_val/CrossEntropyLoss"
        own = runs[runs["data"] == corpus]
        own = _renamed(own, params="params", tokens="tokens", loss=own_loss).round({"tokens": 0})
        # Rounded, so that the runs of one budget have equal FLOPs.
        flops = (6.0 * own.params * own.tokens).map("{:.7g}".format).astype(float)
        tables[f"runs/kempner_{name}"] = own.assign(flops=flops).dropna()
    return tables


_OLMO_SIZES = {"190M": 190354176, "370M": 371262464, "760M": 758220288}
_OLMO_SIZES |= {"1B": 1279395840, "3B": 3169537280}
_OLMO_13B = "peteish13_eval_final"


def olmo(fetch):
    sizes = {f"{size}-{n}xC": _OLMO_SIZES[size] for size in _OLMO_SIZES for n in (0.5, 1, 2, 5, 10)}
    sizes |= {"peteish7_eval_anneal": 6887575552, _OLMO_13B: 13202396160}
    rows, loss = [], "eval/c4_en-validation/CrossEntropyLoss"
    for run, params in sizes.items():
        log = pd.read_csv(fetch(f"src/scripts/paper/data/ladder-runs/{run}.csv"))
        last = log.dropna(subset=loss).iloc[-1]
        if run == _OLMO_13B:
            tokens = last["_step"] * last["batch_size_in_tokens"]
        else:
            tokens = last["throughput/total_tokens"]
        rows.append(
            {"run": run, "params": params, "tokens": int(tokens), "loss": last[loss]}
            | {"hellaswag_bpb": last["eval/downstream_bpb/hellaswag_val_rc_5shot_bpb"]}
            | {"downstream_error": 1 - last["eval/downstream/hellaswag_val_rc_5shot_len_norm"]}
        )
    return {"runs/olmo_ladder": pd.DataFrame(rows)}


# The 17 tasks that the authors average.
OVERTRAINING_TASKS = ["arc_easy", "boolq", "commonsense_qa", "copa", "coqa", "hellaswag"]
OVERTRAINING_TASKS += ["hellaswag_zeroshot", "lambada_openai", "piqa", "pubmed_qa_labeled"]
OVERTRAINING_TASKS += ["squad", "winograd", "bigbench_cs_algorithms", "bigbench_dyck_languages"]
OVERTRAINING_TASKS += ["bigbench_novel_concepts", "bigbench_operators", "bigbench_qa_wikidata"]


def _overtraining_run(fetch, run):
    model = _json(fetch(f"exp_data/models/{run}.json"))
    scores = _json(fetch(f"exp_data/evals/evaluation_{run}_heavy.json"))["eval_metrics"]["icl"]
    score = sum(scores[task] for task in OVERTRAINING_TASKS) / len(OVERTRAINING_TASKS)
    loss = next(each["loss"] for each in model["results"] if "c4_val" in each["val_data"][0])
    sizes = model["hyperparameters"]
    row = {"run": run, "params": sizes["params"], "tokens": sizes["tokens"], "loss": loss}
    return row | {"params_nonembedding": sizes["params_no_embed"], "downstream_error": 1 - score}


def overtraining(fetch):
    shapes = ("d=96_l=8_h=4", "d=512_l=8_h=4", "d=576_l=24_h=8", "d=1024_l=24_h=8")
    models = [f"{shape}-{2.0**power}" for shape in shapes for power in range(-2, 6)]
    models += ["open_lm_1b-1.0", "open_lm_7b-1.0"]
    # Each corpus has one longer run of the 1.4B model.
    corpora = {"c4": ("c4_original", 4.0), "redpajama": ("rpj", 32.0)}
    corpora |= {"refinedweb": ("rw_original", 16.0)}
    tables = {}
    for name, (corpus, longer) in corpora.items():
        runs = [f"{corpus}-{model}" for model in (*models, f"open_lm_1b-{longer}")]
        runs = [run for run in runs if run != "c4_original-d=1024_l=24_h=8-32.0"]  # Not published.
        tables[f"runs/overtraining_{name}"] = pd.DataFrame(
            _overtraining_run(fetch, run) for run in runs
        )
    return tables


def _literal(notebook, name):
    """The constant that a notebook assigns to `name`. Its code is parsed, and never run."""
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        if re.search(rf"^{name} = ", source, re.MULTILINE):
            for statement in ast.parse(source).body:
                if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                    return ast.literal_eval(statement.value)
    raise KeyError(name)


def quartet(fetch):
    notebook, batch = _json(fetch("notebooks/plots.ipynb")), 512 * 512
    sizes = _literal(notebook, "str_size_to_int")
    rows = [
        (sizes[size], steps * batch, loss)
        for size, by_precision in _literal(notebook, "size_fwd_bwd_iters_loss").items()
        for steps, loss in by_precision["BF16"]["BF16"].items()
    ]
    return {"runs/quartet_bf16": pd.DataFrame(rows, columns=["params", "tokens", "loss"])}


def teacher(fetch):
    seeds = pd.read_csv(fetch("results/sweep_cosine.csv"))
    seeds = _renamed(seeds, params="N", tokens="D", flops="C", loss="val_loss")
    runs = seeds.groupby(["params", "tokens"], as_index=False).agg(
        flops=("flops", "first"), loss=("loss", "mean"), seeds=("loss", "size")
    )
    return {"runs/teacher_student_mlp": _numbered(runs)}


def regnet(fetch):
    errors = _json(fetch("dev/model_error.json"))
    costs = _json(fetch("dev/model_complexity.json"))
    rows, images = [], 100 * 1281167  # 100 epochs of ImageNet.
    for run in (name for name in errors if name.startswith("RegNet")):
        family = run.partition("-")[0]
        cost = costs[f"configs/dds_baselines/{family.lower()}/{run}_dds_8gpu.yaml"]
        rows.append(
            {"run": run, "recipe": family, "params": cost["params"], "tokens": images}
            | {"flops": 6.0 * cost["flops"] * images}  # The authors count multiply-adds.
            | {"loss": errors[run]["top1_err"] / 100, "top5_error": errors[run]["top5_err"] / 100}
        )
    return {"runs/other_fields/regnet_imagenet": pd.DataFrame(rows)}


def speech(fetch):
    rows = []
    for line in fetch("RESULTS.md").read_text(encoding="utf-8").splitlines():
        if model := re.match(r"\| `(gslm-scaling-(\d+)m-\w+)` \|(.*)\|", line):
            _, tokens, blimp, _, story, topic = map(float, model[3].replace(",", "").split("|"))
            errors = [1 - accuracy / 100 for accuracy in (topic, blimp, story)]
            rows.append((model[1], 1e6 * int(model[2]), tokens, *errors))
    columns = ["run", "params", "tokens", "loss", "sblimp_error", "sstorycloze_error"]
    return {"runs/other_fields/speech_gslm": pd.DataFrame(rows, columns=columns)}


def tiny_bytes(fetch):
    results = pd.read_csv(fetch("outputs/aggregated_results.csv"))
    columns = {"run": "model_name", "params": "num_params", "tokens": "actual_train_tokens"}
    columns |= {"loss": "mean_final_val_loss", "loss_sd": "std_final_val_loss"}
    columns |= {"seeds": "runs", "budget": "budget_flops"}
    matched = _renamed(results[results.schedule_regime == "matched"], **columns)
    return {"runs/other_fields/tiny_bytes_wikitext": matched}


def steplaw(fetch):
    sweep = pd.read_csv(fetch("data/dense_lr_bs_loss.csv"))
    runs = _renamed(sweep, params="N", tokens="D", lr="lr", batch="bs", loss="smooth loss")
    return {"sweeps/steplaw": runs.assign(batch=2048 * runs.batch)}
