"""Which column of a user's table holds which quantity."""

import re
from collections.abc import Mapping

import numpy as np

from fitting.stats.arrays import Floats
from fitting.tables.runs import UNIQUE_TOKENS, in_range
from foretrain.io.errors import InputError, listing
from foretrain.io.kinds import LOSS, kind_of
from foretrain.io.readings import Quantity
from foretrain.io.tables import Table, column_key
from foretrain.io.tables.units import split_unit

USUAL = {
    "params": (
        *("params", "N", "parameters", "n_params", "num_params", "n_parameters", "num_parameters"),
        *("model_size", "param_count", "parameter_count", "total_params", "model_params"),
    ),
    "tokens": (
        *("tokens", "D", "n_tokens", "num_tokens", "total_tokens", "train_tokens", "tokens_seen"),
        *("training_tokens", "token_count", "jets", "n_jets", "num_jets"),
    ),
    "flops": (
        *("flops", "C", "flop", "compute", "total_flops", "train_flops"),
        *("training_flop", "training_flops", "training_compute", "total_compute"),
        *("compute_budget", "flop_budget", "flops_budget", "compute_flops"),
    ),
    "loss": ("loss",),
    UNIQUE_TOKENS: ("unique_tokens", "unique_data", "unique_jets"),
    "name": ("run", "name", "run_name", "run_id", "model", "model_name", "id"),
}
EXPECTED = tuple(name for names in USUAL.values() for name in names)

SWEPT = {
    "lr": ("lr", "learning_rate", "peak_lr", "max_lr", "base_lr", "peak_learning_rate"),
    "batch": ("batch", "batch_size", "bs", "bsz", "global_batch", "global_batch_size", "gbs"),
}
USUAL |= SWEPT
# Used, with a note, when the table has none of the usual names and only one of these.
_LIKELY = {
    "params": r"param(eter)?s(?!per|.*(rate|lr|batch|decay|dropout|name)).*|size",
    "tokens": r"(num|n|total)?(train|trained|training|seen|consumed|processed|input)*"
    r"(tokens|jets|examples|samples|images)(seen|trained|consumed|processed|total)?|data(set)?(size)?",
    "flops": r"(total|train|training|compute|budget)+(flops?)?|flops?(total|used|spent)",
    "loss": r"l|.*loss(es)?",
    "lr": r"(max|base|init|initial)learningrate|(init|initial)lr|(lr|learningrate)(max|peak)",
    "batch": r"(total|train|effective|global)?batch(size)?(in)?(tokens|seqs|sequences|jets)?",
}
# These only suggest a column to the user, in a message.
_HINTS = {"params": "param|size", "tokens": "tok|step", "loss": "loss|ppl|bpb"}
_HINTS |= {"flops": "flop|comput|budget|cost", "lr": "lr|rate|eta"}


def _option(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def _some(columns: list[str]) -> str:
    return listing(map(repr, columns), 6)


def perhaps(table: Table, role: str) -> str:
    similar = [c for c in table.columns if re.search(_HINTS[role], c.lower())]
    return f" (perhaps {_some(similar)})" if similar else ""


def is_usual(column: str, role: str) -> bool:
    return column_key(split_unit(column).name) in map(column_key, USUAL[role])


def candidates_for(table: Table, role: str) -> list[str]:
    keys = set(map(column_key, USUAL[role]))
    bare = {column: split_unit(column).name for column in table.columns}
    usual = [c for c in table.columns if column_key(bare[c]) in keys]
    # Beside a longer name, `d` is a width and `n` a count of something else.
    usual = [c for c in usual if len(c) > 1 or c.isupper()] or usual
    if role == "flops":  # Beside plain FLOPs, a column of TFLOPs is usually a speed.
        usual = [c for c in usual if split_unit(c).factor == 1] or usual
    # Loggers put a group in front, as in `train/loss` or `config.n_params`.
    endings = {c: column_key(re.split(r"[/.]", name)[-1]) for c, name in bare.items()}
    likely = re.compile(_LIKELY.get(role, "(?!)"))
    return usual or [c for c in table.columns if endings[c] in keys or likely.fullmatch(endings[c])]


def find_columns(
    table: Table, chosen: Mapping[str, str | None], needed: tuple[str, ...]
) -> dict[str, str]:
    """The column of each role in `chosen` that the table has. All that is wrong is said at once."""
    found = {role: table.column(name) for role, name in chosen.items() if name is not None}
    problems, doubtful = [], set()
    for role in chosen:
        if role in found:
            continue
        candidates = [c for c in candidates_for(table, role) if c not in found.values()]
        if role == "flops" and "tokens" in found:  # A guess is not worth its risk then.
            candidates = [c for c in candidates if is_usual(c, role) or "flop" in c.lower()]
        if role == "name":
            candidates = [c for name in USUAL[role] for c in table.matching(name)]
            candidates = [c for c in candidates if table.columns.count(c) == 1][:1]
        if len(set(candidates)) < len(candidates):
            problems.append(f"Two columns have one name, among {_some(candidates)}: rename one.")
            doubtful.add(role)
        elif len({tuple(table.text(c)) for c in candidates}) > 1:
            problems.append(
                f"The {role} could be {_some(candidates)}: choose with {_option(role)}."
            )
            doubtful.add(role)
        elif candidates:
            found[role] = candidates[0]
    present = doubtful | set(found)
    for role in needed:
        if role not in present and not (role == "tokens" and "flops" in present):
            roles = ("tokens", "flops") if role == "tokens" else (role,)
            options = " or ".join(_option(one) + perhaps(table, one) for one in roles)
            problems.append(
                f"There is no {' or '.join(roles)} column: add one, or name it with {options}."
            )
    if problems:
        columns = "" if doubtful else f" The columns are {_some(table.columns)}."
        raise InputError(f"{table.source}: {' '.join(problems)}{columns}")
    if len(set(found.values())) < len(found):
        raise InputError(f"{table.source}: one column was chosen twice. Choose each only once.")
    return found


def describe_column(role: str, column: str) -> Quantity:
    if role == "loss":
        kind = kind_of(column) or LOSS
        return Quantity(column, kind.name, "", kind.better)
    factor = split_unit(column).factor if role in USUAL else 1
    return Quantity(column, role.replace("_", " "), f"in units of {factor:g}" * (factor != 1))


def read_variable(table: Table, column: str, name: str) -> Floats:
    """A known variable is a count, with its unit. Any other is taken as it stands."""
    if name in USUAL:
        return read_positive(table, column, name)
    values = table.numbers(column)
    if len(wrong := np.flatnonzero(~np.isfinite(values))):
        raise InputError(f"{table.place(wrong[0], column)} has no finite number. Fill it in.")
    return values


def read_positive(table: Table, column: str, role: str) -> Floats:
    values, unit = table.numbers(column), split_unit(column).factor
    if role == "loss" or role in SWEPT:  # These are answered in the table's own units.
        unit = 1
    wrong = np.flatnonzero(~in_range(values))
    if len(wrong):
        raise InputError(
            f"{table.place(wrong[0], column)}: "
            + (
                f"the cell is blank. Fill it, remove the row or choose another {_option(role)}."
                if np.isnan(values[wrong[0]])
                else f"{values[wrong[0]]:g} cannot be the {role}, which must be a positive "
                "number of a realistic size. Correct it or remove the row."
            )
        )
    if unit > 1:
        for position, cell in enumerate(table.text(column)):
            if cell[-1].isalpha():
                raise InputError(
                    f"{table.place(position, column)}: both {cell!r} and the title have a unit. "
                    "Remove one."
                )
    return values * unit
