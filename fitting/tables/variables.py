"""What sets runs apart besides size and data: which columns hold it, and a new run's values."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fitting.stats.arrays import Floats
from fitting.tables.columns import candidates_for, read_positive, read_variable
from fitting.tables.runs import (
    SPARSITY,
    UNIQUE_TOKENS,
    Runs,
    Variables,
    as_variables,
    check_variables,
    in_range,
    levels,
    positive,
)
from foretrain.io.errors import InputError, listing, suggest
from foretrain.io.numbers import readings
from foretrain.io.readings import Quantity
from foretrain.io.tables import Table, column_key

EPOCHS, TOTAL_PARAMS, EXPERTS = "epochs", "total_params", "experts"
_KNOWN = {
    EPOCHS: "epochs epoch n_epochs num_epochs num_train_epochs",
    TOTAL_PARAMS: "total_params total_parameters params_total n_total total_size",
    EXPERTS: "experts n_experts num_experts num_local_experts n_routed_experts",
    "active": "active_params active_parameters params_active activated_params n_active",
}
MOST_VARIABLES, _MOST_CATEGORIES = 100, 30
_ROUNDING = 0.05  # Of the sum of a mixture's weights.
_EXPLAINED = 0.9  # A correlation at which one column stands for another.


def known_column(table: Table, name: str) -> str | None:
    """If it has a positive number in every row."""
    for column in table.matching(*_KNOWN[name].split())[:1]:
        try:
            return column if in_range(table.numbers(table.column(column))).all() else None
        except InputError:
            return None
    return None


def sizes_of_experts(table: Table, chosen: str | None) -> tuple[str | None, str | None]:
    """The columns of active and total parameters. A total may also just count the embeddings."""
    named, totals = (table.matching(*_KNOWN[name].split()) for name in ("active", TOTAL_PARAMS))
    plain = [column for column in candidates_for(table, "params") if column not in totals + named]
    active = [table.column(chosen)] if chosen else named or plain
    total = [column for column in totals or plain * bool(named) if column not in active]
    if len(active) != 1 or len(total) != 1:
        return chosen or (named[0] if named and not total else None), None
    try:
        size, ratio = (sizes := table.numbers(active[0])), table.numbers(total[0]) / sizes
    except InputError:
        return chosen, None
    known = in_range(size) & in_range(ratio)
    spread = pd.Series(np.log(ratio[known])).groupby(levels(size[known])).agg(np.ptp).max()
    has_experts = named or table.matching(*_KNOWN[EXPERTS].split()) or spread > 0.2
    return (active[0], total[0]) if has_experts and np.all(ratio[known] > 0.99) else (chosen, None)


def matching(table: Table, patterns: str | Sequence[str], option: str) -> list[str]:
    """The columns that any pattern matches, in any case. Commas separate patterns too."""
    found: list[str] = []
    for text in [patterns] if isinstance(patterns, str) else patterns:
        for pattern in [text] if text in table.columns else map(str.strip, text.split(",")):
            own = [c for c in table.columns if fnmatch.fnmatchcase(c.lower(), pattern.lower())]
            if not own and "*" in pattern:
                raise InputError(
                    f"{option} {pattern!r} matches no column of {table.source}. Its columns are "
                    f"{listing(map(repr, table.columns), 8)}."
                )
            found += map(table.column, own or [pattern])
    return list(dict.fromkeys(found))


def with_mean_loss(table: Table, columns: list[str], weights: Variables) -> tuple[Table, str]:
    """The table with a further column, and its title. A column's weight is 1 unless it is given."""
    shares = dict.fromkeys(columns, 1.0)
    for pattern, weight in check_variables(weights).items():
        for column in matching(table, pattern, "--loss-weight"):
            if column not in shares or weight < 0:
                raise InputError(
                    f"--loss-weight {pattern}={weight:g}: give a weight from 0 up to one of the "
                    f"losses, which are {listing(map(repr, columns), 6)}."
                )
            shares[column] = float(weight)
    if not (shares := {column: share for column, share in shares.items() if share}):
        raise InputError("--loss-weight leaves no loss. Give one of them a weight above 0.")
    mean = np.average(list(map(table.numbers, shares)), axis=0, weights=list(shares.values()))
    title = f"mean of {listing(shares, 2)}"
    return dataclasses.replace(table, frame=table.frame.assign(**{title: mean})), title


def _weights(values: Floats, place: Any) -> Floats:
    """(domains, runs), adding up to one. `place` names a run for a message."""
    total = values.sum(axis=0)
    whole = 100 if np.size(total) and np.median(total) > 50 else 1
    wrong = (np.abs(total / whole - 1) > _ROUNDING) | (values < 0).any(axis=0)
    for row in np.flatnonzero(wrong):
        raise InputError(
            f"{place(row)}: the mixture's weights add up to {total.flat[row]:.4g}. Give a share "
            f"from 0 up for each domain, so that they add up to {whole}."
        )
    return values / total


def _shares(table: Table, columns: Sequence[str]) -> Floats:
    """A blank cell is a domain that was not used."""
    return _weights(np.nan_to_num([table.numbers(column) for column in columns]), table.place)


def is_category(table: Table, column: str) -> bool:
    """One mistyped cell among numbers does not make a category."""
    if table.is_numeric(column):
        return False
    cells = pd.Series(table.text(column)).value_counts()
    words = cells[[bool(cell) and not readings(cell) for cell in cells.index]]
    return bool(words.sum() > 1 or len(words) == len(cells))


def with_variables(runs: Runs, using: list[str], mixture: list[str], total: str | None) -> Runs:
    """Adds the columns that the user named, and the known ones."""
    table = runs.table
    assert table is not None
    values, columns, labels, read = dict(runs.variables), dict(runs.columns), {}, []
    if UNIQUE_TOKENS not in values and (column := known_column(table, EPOCHS)):
        values[UNIQUE_TOKENS], columns[EPOCHS] = runs.tokens / table.numbers(column), column
        read.append(Quantity(column, "passes over the data"))
    counted = {columns.get(UNIQUE_TOKENS), total, *table.matching(*_KNOWN[EPOCHS].split())}
    using = [column for column in using if column not in {*counted, *mixture}]
    for column in {*using, *mixture} & {*columns, *columns.values()} - {columns.get("name")}:
        raise InputError(f"{column!r} is a size, an amount of data or the loss. Choose another.")
    if len(using) + len(mixture) > MOST_VARIABLES:
        raise InputError(f"There are over {MOST_VARIABLES} variables, the limit. Choose fewer.")
    for column in using:
        if is_category(table, column):
            values[column], labels[column] = _categories(table, column)
        else:
            values[column] = read_variable(table, column, column)
        read.append(Quantity(column, "a category" if column in labels else "a variable"))
    if mixture:
        values |= dict(zip(mixture, _shares(table, mixture), strict=True))
        read += [Quantity(column, "a weight of the mixture") for column in mixture]
    if total:
        columns[TOTAL_PARAMS] = total
        read.append(Quantity(total, "parameters in all, of which the cost counts the active"))
        ratio = read_positive(table, total, "params") / runs.params
        if not any(_follows(ratio, values[column]) for column in using if column not in labels):
            values[SPARSITY] = ratio
    return dataclasses.replace(
        runs,
        variables=values,
        columns=columns,
        labels=labels,
        mixture=tuple(mixture),
        quantities=(*runs.quantities, *read),
    )


def _follows(ratio: Floats, values: Floats) -> bool:
    varies = np.ptp(ratio) and np.ptp(values) and values.min() > 0
    return bool(varies and np.corrcoef(np.log(ratio), np.log(values))[0, 1] > _EXPLAINED)


def _categories(table: Table, column: str) -> tuple[Floats, tuple[str, ...]]:
    cells = table.text(column)
    for row in np.flatnonzero(cells == "").tolist():
        raise InputError(f"{table.place(row, column)} is blank. Fill it in.")
    _, first, codes = np.unique([cell.casefold() for cell in cells], True, True)
    if len(first) > _MOST_CATEGORIES:
        raise InputError(
            f"{table.source}: {column!r} has {len(first)} different words, and the limit for a "
            f"category is {_MOST_CATEGORIES}. Choose a column that groups the runs."
        )
    return codes.astype(float), tuple(cells[first])


def given_in(table: Table, runs: Runs) -> dict[str, Any]:
    """What a table of new runs says of the variables of `runs`, as `resolved` takes it."""
    given: dict[str, Any] = {}
    for name in set(runs.variables) - {UNIQUE_TOKENS, SPARSITY}:
        if column := table.find(name):
            given[name] = table.text(column) if name in runs.labels else table.numbers(column)
            given[name] = np.nan_to_num(given[name]) if name in runs.mixture else given[name]
    if SPARSITY in runs.variables and (column := table.find(runs.columns[TOTAL_PARAMS])):
        given[TOTAL_PARAMS] = read_positive(table, column, "params")
    if column := known_column(table, EPOCHS):
        given[EPOCHS] = table.numbers(column)
    return given


def by_name(runs: Runs, given: Variables, option: str = "--set") -> dict[str, Any]:
    """Under the variables' own names, however the user spelt them or their columns."""
    known = [*runs.variables, UNIQUE_TOKENS, EPOCHS, *{TOTAL_PARAMS} & runs.columns.keys()]
    names = {column_key(runs.columns.get(name, name)): name for name in known}
    names |= {column_key(name): name for name in known}
    for name in as_variables(given):
        if column_key(name) not in names:
            raise InputError(
                f"{option} {name}: there is no such variable. Add --with {name} if the table has "
                f"that column. {suggest(name, known)}"
            )
    return {names[column_key(name)]: values for name, values in as_variables(given).items()}


def coded(runs: Runs, given: Variables) -> dict[str, Floats]:
    """As numbers: a category by its position among the labels."""
    given = dict(given)
    for name in given.keys() & runs.labels.keys():
        codes = {label.casefold(): code for code, label in enumerate(runs.labels[name])}
        words = np.char.lower(np.char.strip(np.asarray(given[name], str)))
        for word in set(words.flat) - codes.keys():
            known = suggest(word, runs.labels[name])
            raise InputError(f"No run has {name} = {str(word)!r}, so it is unknown. {known}")
        given[name] = np.vectorize(codes.get, [float])(words)
    found = check_variables(given)
    if weights := {name: found[name] for name in runs.mixture if name in found}:
        shares = np.broadcast_arrays(*(weights.get(name, 0.0) for name in runs.mixture))
        whole = _weights(np.array(shares), lambda row: f"New run {row + 1}")
        found |= dict(zip(runs.mixture, whole, strict=True))
    return found


def resolved(runs: Runs, given: Variables, params: Floats, tokens: Floats) -> dict[str, Floats]:
    """New runs' variables, from what the user says of them. Only the known ones may be left out."""
    found = coded(runs, by_name(runs, given))
    if EPOCHS in found:
        found.setdefault(UNIQUE_TOKENS, tokens / positive(EPOCHS, found.pop(EPOCHS)))
    if (total := found.pop(TOTAL_PARAMS, None)) is not None and SPARSITY in runs.variables:
        found[SPARSITY] = total / params
        if np.any(found[SPARSITY] < 0.99):
            raise InputError("The total parameters are fewer than the active ones, --params.")
    if missing := [n for n in runs.variables if n not in {*found, UNIQUE_TOKENS, SPARSITY}]:
        raise InputError(
            f"The prediction needs the new run's {listing(missing)}. Give --set "
            f"{missing[0]}=VALUE, or those columns in an --at table."
        )
    return found


def as_shown(runs: Runs, variables: Variables, params: Any, tokens: Any) -> dict[str, Any]:
    """One run's variables, by their columns, as the table would have them."""
    shown: dict[str, Any] = {}
    for name, value in variables.items():
        value = float(value)
        if name == SPARSITY:
            name, value = TOTAL_PARAMS, value * float(params)
        elif name == UNIQUE_TOKENS:
            shown[runs.columns.get(EPOCHS, EPOCHS)] = float(tokens) / value
        shown[runs.columns.get(name, name)] = (
            runs.labels[name][int(value)] if name in runs.labels else value
        )
    return shown


def read_pairs(texts: Mapping[str, Any] | str | Sequence[str] | None, option: str) -> Variables:
    """From a mapping, or from texts such as "experts=64"."""
    if isinstance(texts, Mapping):
        return texts
    pairs: dict[str, str] = {}
    for text in [texts] if isinstance(texts, str) else texts or ():
        name, _, value = map(str.strip, text.rpartition("="))
        if not (name and value) or name in pairs:
            raise InputError(f"{option} {text}: give each name once, as NAME=VALUE.")
        pairs[name] = value
    return pairs
