"""`predict`, `plan` and `backtest` in one call each, from a table and the command's options."""

import inspect
from collections.abc import Callable
from typing import Any

from fitting.fits import Fit, fit, with_law_variables
from fitting.laws.forms import find_law
from fitting.plan.planning import Plan
from fitting.predict.backtests import Backtest
from fitting.predict.prediction import Prediction
from fitting.tables.runs import Runs
from fitting.tables.sweeps import Sweep, read_ladder_or_sweep
from foretrain.io import InputError
from foretrain.io.tables import TableLike

Table = TableLike | Runs | Sweep


def predict(runs: Table, *, at: TableLike | None = None, **options: Any) -> Prediction:
    """The loss of a new run of `params` and `tokens`, or of each row of the table `at`.

    The options are those of `Fit.predict`, `fit` and `read_runs`.
    """
    if at is not None or not (options.get("mixture") or options.get("using")):
        check_target(options.get("params"), options.get("tokens"), at)
    if at is None:
        target = _take(options, Fit.predict)
        return predict_one(_fit(runs, options), **target)
    asked = _take(options, Fit.predict_table)
    return _fit(runs, options).predict_table(at, **asked)


def predict_one(result: Fit, params: Any = None, tokens: Any = None, **options: Any) -> Prediction:
    """Runs of one size need no size to be given."""
    if result.runs.is_swarm:
        params = result.runs.params[0] if params is None else params
        tokens = result.runs.tokens[0] if tokens is None else tokens
    check_target(params, tokens, None)
    return result.predict(params, tokens, **options)


def plan(runs: Table, **options: Any) -> Plan:
    """The best run for a goal. From a sweep, it has a learning rate and a batch size too.

    The options are those of `Fit.plan`, `fit` and `read_sweep`.
    """
    factor = {key: options.pop(key) for key in {"flops_factor"} & options.keys()}  # The table's.
    goal, settings = _take(options, Fit.plan), _take(options, fit)
    if isinstance(runs, Runs | Sweep):
        return _fit(runs, settings | options).plan(**goal, **factor)
    settings["law"] = law = settings.get("law") and find_law(settings["law"])
    table = read_ladder_or_sweep(runs, **factor, **with_law_variables(law, options))
    return _fit(table, settings).plan(**goal)


def backtest(runs: Table, **options: Any) -> list[Backtest]:
    """What each smaller part of the table would have predicted. The options are `fit`'s."""
    return require_backtests(_fit(runs, options))


def check_target(params: Any, tokens: Any, at: Any) -> None:
    if (params is not None, tokens is not None) != (at is None, at is None):
        raise InputError("Give either --params and --tokens, or a table of them with --at.")


def require_backtests(result: Fit) -> list[Backtest]:
    if not result.backtests:
        raise InputError(
            f"{result.runs.source} has too few runs to back-test. Add small ones, until 8 runs of "
            "3 sizes lie below a third of the largest run's compute."
        )
    return result.backtests


def _take(options: dict[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """Removes the options that `function` names, and returns them."""
    names = inspect.signature(function).parameters.keys() & options.keys()
    return {name: options.pop(name) for name in names}


def _fit(runs: Table, options: dict[str, Any]) -> Fit:
    options.setdefault("resamples", 0)  # No answer here rests on the refits.
    return fit(runs, **options)
