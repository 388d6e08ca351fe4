"""Subcommands that get jets, look at them, and tag them."""

import collections
import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from foretrain.io import InputError
from foretrain.io.errors import counted
from launch import distributed
from launch.commands.options import (
    WITH_OVERRIDES,
    Checkpoint,
    Config,
    FamilyConfig,
    Json,
    Workdir,
    configured,
    print_summary,
)

app = typer.Typer()
jets_app = typer.Typer(
    help="Get jets, look at them, and judge a tagger on them.", no_args_is_help=True
)
app.add_typer(jets_app, name="jets")

_JETS = (
    'Jets: a file, a folder, a quoted glob, a .toml description, or "sample" for the embedded ones.'
)
Jets = Annotated[str, typer.Argument(help=_JETS)]
Rows = Annotated[str, typer.Option(help="The .npz, .parquet or .root file to write.")]
Out = Annotated[str, typer.Option(help="The folder to write. What it holds is resumed.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Default: one per core.")]


def _several(text: str, metavar: str) -> Any:
    return typer.Option(help=f"{text} Comma-separated.", metavar=metavar)


def _split(given: list[str] | None) -> list[str]:
    return [word.strip() for one in given or () for word in one.split(",") if word.strip()]


Background = Annotated[
    str | None, typer.Option(help="The class or label to reject. Default: QCD, or the lowest.")
]
WorkingPoints = Annotated[
    list[str] | None, _several("Signal efficiencies to report, as in 0.7,0.99.", "SHARES")
]
Against = Annotated[list[str] | None, _several("Variables to show the rejection across.", "NAMES")]
Mass = Annotated[
    str | None, typer.Option(help="The variable whose sculpting is shown.", metavar="NAME")
]
Compare = Annotated[
    list[str] | None, _several("Kept columns of stored scores, as NAME or NAME:SIGNAL.", "NAMES")
]


def _judging(
    background: Background,
    working_points: WorkingPoints,
    against: Against,
    mass: Mass,
    compare: Compare,
) -> dict[str, Any]:
    """Only those that were given, since a fork's own fine-tuning may take none."""
    from foretrain.io.numbers import parse_number

    given = {
        "background": int(background) if background and background.isdecimal() else background,
        "working_points": [parse_number(p, "--working-points") for p in _split(working_points)],
        "against": _split(against),
        "mass": mass,
        "compare": _split(compare),
    }
    return {key: value for key, value in given.items() if value not in (None, [])}


def _print_tagger(results: Mapping[str, Any]) -> None:
    from foretrain.io import terminal
    from particlevit_jax.evaluation import report

    terminal.print_text(
        f"The tagger has an AUC of {results['auc']:.4f} on {results['jets']['test']:,} test jets.\n"
    )
    terminal.print_table(*report.result_table(results))
    terminal.print_text(
        f"\nR50 is the rejection of {results['background']} at 50% signal efficiency."
    )


@app.command(context_settings=WITH_OVERRIDES)
def finetune(
    context: typer.Context,
    checkpoint: Checkpoint,
    data: Annotated[str, typer.Option(help=_JETS)],
    workdir: Workdir,
    config: Config = "jets_finetune",
    seeds: Annotated[int, typer.Option(help="Repeat with this many seeds, for the spread.")] = 1,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="The control: the architecture, untrained.")
    ] = False,
    background: Background = None,
    reweight: Annotated[
        list[str] | None, _several("Give the classes one spectrum in these variables.", "NAMES")
    ] = None,
    working_points: WorkingPoints = None,
    against: Against = None,
    mass: Mass = None,
    compare: Compare = None,
    folds: Annotated[
        int,
        typer.Option(help="Train so many taggers by event number, so that every jet is tested."),
    ] = 0,
    as_json: Json = False,
) -> None:
    """Train a jet tagger from a backbone, and report its figures on test jets.

    A variable is a column that the description keeps, or pt or mass, from the particles.
    """
    with distributed.joined() as leader:
        from foretrain.io import terminal
        from foretrain.training import find_family
        from launch.config_files import load_config, overridden, parse_overrides

        family = find_family(settings := load_config(config))
        overrides: dict[str, Any] = {"data.reweight": _split(reweight)} if reweight else {}
        overrides |= parse_overrides(context.args)
        settings = overridden(family.finetune_config(settings), overrides)
        options = _judging(background, working_points, against, mass, compare)
        given = {"seeds": (seeds, 1), "from_scratch": (from_scratch, False), "folds": (folds, 0)}
        options |= {key: value for key, (value, default) in given.items() if value != default}
        results = family.finetune(checkpoint, data, workdir, config=settings, **options)
    if not leader:
        return
    is_tagger = "seeds" in results
    terminal.say(f"The model is {workdir}{', and its report is report.html there' * is_tagger}.")
    if as_json:
        terminal.print_json(results)
    elif is_tagger:
        _print_tagger(results)
    else:
        print_summary(results)


@jets_app.command()
def evaluate(
    checkpoint: Checkpoint,
    jets: Jets,
    workdir: Annotated[str, typer.Option(help="The folder for metrics.json and report.html.")],
    config: FamilyConfig = None,
    background: Background = None,
    working_points: WorkingPoints = None,
    against: Against = None,
    mass: Mass = None,
    compare: Compare = None,
    as_json: Json = False,
) -> None:
    """Judge an existing tagger on any labelled jets, with no training."""
    import particlevit_jax
    from foretrain.io import terminal

    options = _judging(background, working_points, against, mass, compare)
    family = configured(config or "jets_finetune", [])
    results = particlevit_jax.evaluate(checkpoint, jets, workdir, family, **options)
    terminal.print_json(results) if as_json else _print_tagger(results)
    terminal.say(f"The report is report.html, in {workdir}.")


@app.command()
def score(
    checkpoint: Checkpoint,
    jets: Jets,
    out: Rows,
    config: FamilyConfig = None,
) -> None:
    """Write each jet's class probabilities, in input order, or what a fork's family scores."""
    from foretrain.io import terminal
    from foretrain.training import find_family

    family = find_family(configured(config or "jets_finetune", []))
    count = family.score(checkpoint, jets, out)
    terminal.say(f"Wrote the scores of {count:,} {family.unit} to {out}.")


@app.command()
def embed(checkpoint: Checkpoint, jets: Jets, out: Rows, config: FamilyConfig = None) -> None:
    """Write the class token's vector for each jet, for probes and anomaly searches."""
    import particlevit_jax
    from foretrain.io import terminal
    from foretrain.training import find_family

    family = find_family(configured(config or "jets_finetune", []))
    if not isinstance(family, particlevit_jax.ParticleViTFamily):
        raise InputError(f"{family.name} has no class token. Give a ParticleViT, or a fork of it.")
    terminal.say(f"Wrote the embeddings of {family.embed(checkpoint, jets, out):,} jets to {out}.")


@jets_app.command()
def simulate(
    out: Out,
    jets: Annotated[int, typer.Option(help="How many, over all classes and splits.")] = 60_000,
    seed: int = 0,
    classes: Annotated[str, typer.Option(help="Comma-separated.")] = "top,W,Z,Higgs,quark,gluon",
    radius: Annotated[float, typer.Option(help="Of the anti-kt jets.")] = 0.8,
    underlying_event: Annotated[
        bool, typer.Option("--underlying-event", help="Multi-parton interactions: 4x slower.")
    ] = False,
    particles: Annotated[int, typer.Option(help="How many of the hardest to keep.")] = 150,
    workers: Workers = None,
) -> None:
    """Simulate jets with Pythia 8, in the OmniLearned layout. Needs the sim extra."""
    import particlevit_jax
    from foretrain.io import terminal

    folder = particlevit_jax.simulate(
        out,
        jets=jets,
        seed=seed,
        classes=[name.strip() for name in classes.split(",")],
        radius=radius,
        underlying_event=underlying_event,
        particles=particles,
        workers=workers,
    )
    terminal.say(f"{jets:,} jets are in {folder}.")


@jets_app.command()
def inspect(
    jets: Jets,
    classes: Annotated[int, typer.Option(help="A label must lie below this.")] = 210,
    as_json: Json = False,
) -> None:
    """Show counts, labels, multiplicities and histograms, and name any bad file and row.

    For a file of an unknown layout, it prints a draft description instead.
    """
    import particlevit_jax
    from foretrain.io import terminal

    found = particlevit_jax.inspect(jets, classes=classes)
    if as_json:
        terminal.print_json(found)
    elif found["draft"]:
        terminal.print_text(found["draft"])
    elif found["files"]:
        _print_inspection(found)
    if found["draft"]:
        raise InputError(
            f"{jets} needs a description. Save the draft above, as with "
            "`> jets.toml`, check it, and give that file in place of the jets."
        )
    for problem in (*found["warnings"], *found["problems"]):
        terminal.warn(problem)
    if found["problems"]:
        raise InputError(
            f"{jets} has faults, among them {counted(found['bad_jets'], 'bad jet')}. "
            "Replace damaged "
            "files. Training skips bad jets with --config.data.skip_bad_jets=true."
        )


@jets_app.command()
def prepare(
    jets: Jets,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Write the copy that training reads fastest, in the cache. It resumes."""
    import particlevit_jax
    from foretrain.io import terminal

    done = particlevit_jax.prepare(jets, workers=workers)
    if as_json:
        terminal.print_json(done)
    terminal.say(
        f"{done['jets']:,} jets are prepared: {done['bytes'] / 1e9:.3g} GB in {done['folder']}."
    )


@jets_app.command()
def download(
    name: Annotated[str, typer.Argument(help="top, qg, jetclass or omnilearned/SET.")],
    out: Out,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before fetching.")] = False,
    mirror: Annotated[str | None, typer.Option(help="Another server with the same files.")] = None,
) -> None:
    """Fetch a public set. It states the size first, resumes, and verifies checksums."""
    import particlevit_jax
    from foretrain.io import terminal

    def confirm() -> bool:
        return yes or (sys.stdin.isatty() and typer.confirm("Fetch it?", err=True))

    folder = particlevit_jax.download(name, out, mirror=mirror, confirm=confirm)
    terminal.say(f"{name} is complete in {folder}.")


def _print_inspection(found: Mapping[str, Any]) -> None:
    from foretrain.io import terminal

    terminal.print_text(
        f"Found {counted(found['jets'], 'jet')} in {counted(len(found['files']), 'file')}.\n"
    )
    groups = collections.defaultdict(list)
    for file in found["files"]:
        groups[file["format"], file["split"] or "none"].append(file["jets"])
    terminal.print_table(
        ["format", "split", "files", "jets"],
        [[*key, len(sizes), f"{sum(sizes):,}"] for key, sizes in groups.items()],
    )
    if found["cut_jets"]:
        print(f"\nAnother {found['cut_jets']:,} jets fail `select`.")
    print()
    weighted = any("weight" in one for one in found["labels"])
    sums = {"weight": ".4g", "effective_jets": ",.0f", "negative_weights": ","} if weighted else {}
    terminal.print_table(
        ["label", "class", "jets", *(key.replace("_", " ") for key in sums)],
        [
            ["none" if one["label"] is None else one["label"], one["name"], f"{one['jets']:,}"]
            + [format(one.get(key, 0), style) for key, style in sums.items()]
            for one in found["labels"]
        ],
    )
    print()
    terminal.print_table(
        ["particle type", "particles"], [[n, f"{c:,}"] for n, c in found["types"].items() if c]
    )
    print()
    terminal.print_table(
        ["", "min", "mean", "max", "from", "histogram (log scale)", "to"],
        [
            [
                name,
                *(f"{h[key]:.3g}" for key in ("min", "mean", "max")),
                h["range"][0],
                _bars(h["counts"]),
                h["range"][1],
            ]
            for name, h in (*found["histograms"].items(), *found["features"].items())
        ],
    )


def _bars(counts: list[int]) -> str:
    return "".join(
        "·▁▂▃▄▅▆▇█"[math.ceil(8 * math.log1p(c) / math.log1p(max(counts)))] for c in counts
    )
