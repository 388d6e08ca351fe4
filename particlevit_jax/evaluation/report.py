"""How a tagger's figures are shown: as a table, plots and a page."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from foretrain.io import paths
from foretrain.io.pages import GREY, literal, new_figure, write_page
from particlevit_jax.evaluation import published
from particlevit_jax.metrics import interval

_MOST_CURVES = 9
Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]


def result_table(results: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each signal and seed, and for their mean and spread."""
    seeds, rows = results["seeds"], []
    for name in seeds[0]["signals"]:
        runs = [seed["signals"][name] for seed in seeds]
        points = [_rejections(run) for run in runs]
        for seed, run, own in zip(seeds, runs, points, strict=True):
            title = f"{name}, seed {seed['seed']}" if len(seeds) > 1 else name
            cells = map(_counted, own.values())
            rows.append([title, f"{run['accuracy']:.4f}", f"{run['auc']:.4f}", *cells])
        if len(seeds) > 1:
            means = [_mean([run[key] for run in runs], 4) for key in ("accuracy", "auc")]
            means += [_mean_rejection([own[key] for own in points]) for key in points[0]]
            rows.append([f"{name}, mean ± spread", *means])
        for stored in (s for s in results.get("stored_scores", ()) if s["signal"] == name):
            cells = map(_counted, _rejections(stored).values())
            rows.append([f"{name}, by {stored['name']}", "", f"{stored['auc']:.4f}", *cells])
    if "r50" not in results:
        overall = (f"{results[key]:.4f}" for key in ("accuracy", "auc"))
        rows.append(["all classes", *overall, *[""] * len(points[0])])
    return ["signal", "accuracy", "AUC", *points[0]], rows


def roc_figure(curves: Sequence[Curves], background: str, stored: Mapping[Any, Any]) -> Figure:
    with new_figure() as figure:
        axes = figure.subplots()
        for index, name in enumerate(itertools.islice(curves[0], _MOST_CURVES)):
            own = [(column, roc) for (column, signal), roc in stored.items() if signal == name]
            for (column, roc), dashes in zip(own, itertools.cycle((":", "-."))):
                label = literal(f"{name}, by {column}").replace("_", " ")
                axes.plot(*_drawn(roc), label=label, color=_colour(index), ls=dashes, lw=1.4)
            for seed, rocs in enumerate(curves):
                label = "" if seed else literal(name).replace("_", " ")
                style: dict[str, Any] = {"color": _colour(index), "alpha": 0.35 if seed else 1}
                style["ls"] = "--" if _colour(index) in map(_colour, range(index)) else "-"
                axes.plot(*_drawn(rocs[name]), label=label, lw=1.4, **style)
        axes.set(yscale="log", xlim=(0, 1), xlabel="Signal efficiency")
        axes.set_ylabel(f"Rejection of {literal(background)}")
        axes.legend(title="Signal")
    return figure


def _drawn(roc: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    passed, efficiency = roc
    keep = np.flatnonzero(passed > 1e-12)[:: max(1, len(passed) // 4000)]  # Weights may cancel.
    return efficiency[keep], 1 / passed[keep]


def profile_figure(profile: Mapping[str, Any], background: str) -> Figure:
    edges = np.array(profile["edges"])
    middles, halves = (edges[1:] + edges[:-1]) / 2, np.diff(edges) / 2
    with new_figure(height=5) as figure:
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        for index, cut in enumerate(profile["cuts"]):
            style: dict[str, Any] = {"color": _colour(index), "fmt": "o", "ms": 4, "lw": 1.2}
            share, low, high, is_limit = _shares(cut["background_passing"])
            shift = 0.08 * (index - (len(profile["cuts"]) - 1) / 2)  # So that none hides another.
            at = middles + shift * halves
            style["xerr"] = np.outer([1 + shift, 1 - shift], halves).clip(0)
            bars = 1 / share - 1 / high, 1 / low - 1 / share
            upper.errorbar(at, 1 / share, bars, label=_title(cut), **style)
            upper.plot(at[is_limit], 1.12 / share[is_limit], "^", color=_colour(index))
            share, low, high, is_limit = _shares(cut["signal_passing"])
            lower.errorbar(at, share * ~is_limit, (share - low, high - share), **style)
        upper.set(yscale="log", ylabel=f"Rejection of {literal(background)}")
        upper.set_ylim(bottom=1)
        upper.yaxis.set_major_formatter("{x:g}")
        upper.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" * (f"{value:g}"[0] in "25"))
        lower.set(ylim=(0, 1.05), ylabel="Signal efficiency", xlabel=literal(profile["title"]))
        figure.legend(loc="outside upper center", ncols=3)
    return figure


def sculpting_figure(sculpting: Mapping[str, Any], background: str) -> Figure:
    edges, cuts = sculpting["edges"], sculpting["cuts"]
    with new_figure() as figure:
        axes = figure.subplots()
        label = f"{literal(background)}, uncut ({sculpting['jets']:,} jets)"
        axes.stairs(sculpting["before"], edges, fill=True, color=GREY, alpha=0.3, label=label)
        for index, cut in enumerate(cuts):
            label = f"{literal(background)} that passes for {_title(cut)} ({cut['jets']:,})"
            axes.stairs(cut["spectrum"], edges, color=_colour(index), lw=1.5, label=label)
        spectra = {cut["signal"]: cut["signal_spectrum"] for cut in cuts}
        for index, (signal, spectrum) in enumerate(spectra.items()):
            colour = _colour(index) if len(spectra) > 1 else "black"
            label = f"{literal(signal).lstrip('_')}, uncut"
            axes.stairs(spectrum, edges, color=colour, ls=":", lw=1.8, label=label)
        axes.set(xlabel=literal(sculpting["title"]), ylabel="Share of the jets")
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def write_report(
    workdir: epath.Path,
    results: Mapping[str, Any],
    curves: Sequence[Curves],
    stored: Mapping[Any, Any],
) -> None:
    background, sculpting = results["background"], results["sculpting"]
    figure = roc_figure(curves, background, stored)
    with paths.replacing(workdir / "roc.png") as scratch, scratch.open("wb") as file:
        figure.savefig(file, format="png", dpi=150)
    header, rows = result_table(results)
    write_page(
        workdir / "report.html",
        "particlevit_jax",
        "tagger.html",
        results=results,
        header=header,
        rows=rows,
        roc=figure,
        profiles={n: profile_figure(p, background) for n, p in results["profiles"].items()},
        sculpting=sculpting and sculpting_figure(sculpting, background),
        published=published.RESULTS.get(results["benchmark"], ()),
    )


def _colour(index: int) -> str:
    """Looked up now, since a figure is drawn after its style has been left."""
    return to_hex(f"C{index}")


def _title(cut: Mapping[str, Any]) -> str:
    return f"{literal(cut['signal']).lstrip('_')} at {100 * cut['efficiency']:g}%"


def _shares(bins: Sequence[Mapping[str, Any] | None]) -> tuple[np.ndarray, ...]:
    rows = [
        (b["share"], *interval(b["share"], b["error"] or 0), b["is_limit"])
        if b
        else (*[np.nan] * 3, 0)
        for b in bins
    ]
    share, low, high, is_limit = np.array(rows, float).T
    return share, low, high, is_limit > 0


def _rejections(run: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    usual: dict[str, Mapping[str, Any]] = {
        key.upper(): {"value": run[key], "error": run[f"{key}_error"]} for key in ("r50", "r30")
    }
    return usual | {f"R{100 * one['efficiency']:g}": one for one in run["rejections"]}


def _counted(rejection: Mapping[str, Any]) -> str:
    if rejection["error"] is None:
        return f"> {rejection['value']:.0f}"
    value = rejection["value"]
    low, high = interval(1 / value, rejection["error"] / value**2)
    return f"{value:.1f} +{1 / low - value:.1f} -{value - 1 / high:.1f}"


def _mean_rejection(rejections: Sequence[Mapping[str, Any]]) -> str:
    values = [one["value"] for one in rejections]
    is_limit = any(one["error"] is None for one in rejections)
    return f"> {np.mean(values):.0f}" if is_limit else _mean(values, 1)


def _mean(values: Sequence[float], digits: int) -> str:
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"
