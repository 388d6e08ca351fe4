"""Arithmetic on a file's branches, as a description writes it. No code from the file is run.

The text is parsed, rewritten so that `and`, `in` and indexing work on whole arrays, and walked by
simpleeval, which is given only the operators and functions below.
"""

import ast
import difflib
import fnmatch
import functools
import itertools
import keyword
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import awkward
import numpy as np
import simpleeval

from foretrain.io import InputError
from foretrain.io.errors import counted, listing, suggest
from particlevit_jax.jets.ntuple import lists
from particlevit_jax.jets.ntuple.branches import fill_missing
from particlevit_jax.jets.ntuple.description import MissingBranchError

_LONGEST = 4000  # Characters.
_CONSTANTS = {"pi": math.pi, "true": True, "false": False}
# `!` binds as tightly as `~`, and the plus tells the two apart.
_ROOT_SPELLINGS = {"&&": " and ", "||": " or ", "!": "~+", "TMath::": "", "std::": "", "\n": " "}


def _number(value: Any) -> Any:
    """As int64, since truths do not add up and short integers wrap around."""
    if not isinstance(value, awkward.Array):
        return int(value) if isinstance(value, bool | np.bool_) else value
    short = re.search(r"\b(bool|u?int(8|16|32))$", str(value.type))
    return awkward.values_astype(value, np.int64) if short else value


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        if len(values) != getattr(function, "nin", len(values)):  # NumPy would write to the last.
            raise TypeError(f"it takes {counted(function.nin, 'argument')}")  # type: ignore[attr-defined]
        return function(*map(_number, values))

    return apply


def _extreme(reduce: Callable[..., Any], pairwise: np.ufunc) -> Callable[..., Any]:
    return lambda *values: functools.reduce(pairwise, values) if values[1:] else reduce(*values)


def _over_lists(reduce: Callable[..., Any]) -> Callable[[Any], Any]:
    def apply(values: Any) -> Any:
        if lists.depth(values) < 2:
            raise TypeError("it takes a list for each entry")
        return fill_missing(reduce(values, axis=-1))

    return apply


def _inverted(value: Any, is_condition: bool = False) -> Any:
    """As in C, it flips the bits of a number. In place of a condition, only a flag may be."""
    values = lists.flat(value) if lists.depth(value) else np.array([value])
    if values.dtype != bool and not is_condition:
        return np.invert(_number(value))
    if ((values != 0) & (values != 1)).any():
        raise TypeError("~ flips a number's bits, which is no condition; write x == 0")
    return np.logical_not(value)


def _compared(names: str, *operands: Any) -> Any:
    """A chain such as a < b <= c, with each operand worked out once."""
    tests = (_COMPARISONS[name] for name in names.split())
    results = (test(*pair) for test, pair in zip(tests, itertools.pairwise(operands), strict=True))
    return functools.reduce(np.logical_and, results)


def _among(value: Any, choices: tuple[Any, ...]) -> Any:
    return functools.reduce(np.logical_or, (np.equal(value, choice) for choice in choices))


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Eq": np.equal, "NotEq": np.not_equal, "Lt": np.less, "LtE": np.less_equal,
    "Gt": np.greater, "GtE": np.greater_equal,
    "In": _among, "NotIn": lambda value, choices: np.logical_not(_among(value, choices)),
}  # fmt: skip
_OPERATORS = {
    **{
        operator: _on_numbers(function)
        for operator, function in {
            ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.true_divide,
            ast.FloorDiv: np.floor_divide, ast.Mod: np.remainder, ast.Pow: np.float_power,
            ast.USub: np.negative, ast.UAdd: np.positive,
            ast.LShift: np.left_shift, ast.RShift: np.right_shift,
        }.items()
    },
    ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or,
    ast.Not: np.logical_not, ast.Invert: _inverted,
}  # fmt: skip
_ELEMENTWISE = "abs sqrt exp log log10 log1p sin cos tan sinh cosh tanh arcsinh arctan2 hypot"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{n: _on_numbers(getattr(np, n)) for n in f"{_ELEMENTWISE} sign isnan isfinite".split()},
    "pow": _on_numbers(np.float_power),
    "where": lambda condition, yes, no: awkward.where(condition, yes, no),
    "min": _extreme(_over_lists(awkward.min), np.minimum),
    "max": _extreme(_over_lists(awkward.max), np.maximum),
    "sum": _over_lists(awkward.sum),
    "any": _over_lists(awkward.any),
    "all": _over_lists(awkward.all),
    "len": _over_lists(awkward.num),
    "range": lists.positions_between,
    **{each.__name__: each for each in (lists.consecutive, lists.find, lists.join, lists.fill)},
    "nearest": lists.nearest,
}
# What the rewriting calls. No expression can spell these names.
_INTERNAL: dict[str, Callable[..., Any]] = {
    "<and>": np.logical_and,
    "<or>": np.logical_or,
    "<not>": functools.partial(_inverted, is_condition=True),
    "<element>": lists.element,
    "<compare>": _compared,
    "<list>": lambda *choices: choices,
}


class Expression:
    """`text`, bound to the branches of the file `path`. `place` starts its messages."""

    def __init__(
        self,
        text: str,
        place: str,
        path: Path,
        branches: Collection[str],
        is_condition: bool = False,
    ) -> None:
        self._text, self._place, self._path, self._known = text, place, path, branches
        self.branches: set[str] = set()
        self._aliases: dict[str, str] = {}
        if len(text) > _LONGEST:
            raise InputError(f"{place} is over {_LONGEST:,} characters long. Shorten it.")
        self._source = self._as_python(text).strip()
        try:
            parsed = ast.parse(self._source, mode="eval").body
            self._tree = self._condition(parsed) if is_condition else self._rewritten(parsed)
        except InputError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self.error(
                "is not an expression. Write one like `pt > 20 and flavour == 5`"
            ) from None

    def error(self, complaint: str, kind: type[InputError] = InputError) -> InputError:
        return kind(f"{self._place} = {self._text!r} {complaint.removesuffix('.')}.")

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        """An Awkward array, or a number."""
        functions = {**FUNCTIONS, **_INTERNAL, "file": self._is_file}
        evaluator = simpleeval.SimpleEval(_OPERATORS, functions, arrays, allowed_attrs={})
        try:
            with np.errstate(all="ignore"):  # What is not finite is reported later, with its row.
                return evaluator.eval(self._source, previously_parsed=self._tree)
        except Exception as error:  # Whatever NumPy or Awkward makes of these operands.
            reason = str(error).strip().partition("\n")[0][:200]
            raise self.error(
                f"cannot be worked out on {self._path} ({reason}). Check that its branches are "
                "numbers, and that their lists are equally long"
            ) from error

    def _is_file(self, pattern: str) -> bool:
        return fnmatch.fnmatchcase(self._path.absolute().as_posix(), f"*/{pattern}")

    def _as_python(self, text: str) -> str:
        """Without comments, with Python's operators, and with aliases for names like `Jet.PT`."""
        odd = [
            name
            for name in self._known
            if name in text and re.search("[A-Za-z]", name)
            if keyword.iskeyword(name) or not (name.isascii() and name.isidentifier())
        ]
        names = (rf"(?<![\w.]){re.escape(n)}(?![\w.])" for n in sorted(odd, key=len, reverse=True))

        def replaced(found: re.Match[str]) -> str:
            if found[0] in odd:
                self._aliases[name := f"_branch_{len(self._aliases)}_"] = found[0]
                return name
            return "" if found[0][0] == "#" else _ROOT_SPELLINGS.get(found[0], found[0])

        quoted = "\"[^\"]*\"|'[^']*'"
        return re.sub(
            "|".join([quoted, *names, "#.*", "!=", *map(re.escape, _ROOT_SPELLINGS)]),
            replaced,
            text,
        )

    def _rewritten(self, node: ast.expr) -> ast.expr:
        rewrite = self._rewritten
        match node:
            case ast.Constant(value=int() | float() | str()):
                return node
            case ast.Name() | ast.Attribute():
                return self._branch(ast.unparse(node))
            case ast.UnaryOp(ast.Not(), operand) | ast.UnaryOp(
                ast.Invert(), ast.UnaryOp(ast.UAdd(), operand)
            ):
                return ast.UnaryOp(ast.Not(), self._condition(operand))
            case ast.UnaryOp(op, operand):
                return ast.UnaryOp(op, rewrite(operand))
            case ast.BinOp(op=ast.BitXor()):
                raise self.error("has a ^. Write ** for a power")
            case ast.BinOp(left, op, right):
                return ast.BinOp(rewrite(left), op, rewrite(right))
            case ast.BoolOp(op, values):
                return _joined(
                    "<and>" if isinstance(op, ast.And) else "<or>", [*map(self._condition, values)]
                )
            case ast.Compare(left, ops, rights):
                names = ast.Constant(" ".join(type(op).__name__ for op in ops))
                operands = map(self._operand, [ast.Eq(), *ops], [left, *rights])
                return _call("<compare>", names, *operands)
            case ast.Subscript(indexed, index):
                *outer, last = index.elts if isinstance(index, ast.Tuple) else [index]
                if all(ast.unparse(part) in (":", "...") for part in outer):
                    return _call("<element>", rewrite(indexed), rewrite(last))
            case ast.Call(ast.Name(name), arguments, []):
                if name.lower() not in (known := [*FUNCTIONS, "file"]):
                    raise InputError(
                        f"{self._place}: there is no function {name}. {suggest(name, known)}"
                    )
                return _call(name.lower(), *map(rewrite, arguments))
        raise self.error("may hold only branches, numbers, arithmetic, comparisons and functions")

    def _condition(self, node: ast.expr) -> ast.expr:
        """Flipped bits are nearly always true, so here `~` must be taken as "not", or refused."""
        match node:
            case ast.UnaryOp(ast.Invert(), operand) if not isinstance(operand, ast.UnaryOp):
                return _call("<not>", self._rewritten(operand))
            case ast.BinOp(left, ast.BitOr() as op, right) | ast.BinOp(
                ast.UnaryOp() as left, ast.BitAnd() as op, ast.UnaryOp() as right
            ):
                return ast.BinOp(self._condition(left), op, self._condition(right))
        return self._rewritten(node)

    def _operand(self, op: ast.cmpop, node: ast.expr) -> ast.expr:
        """Of a comparison, after `op`."""
        if isinstance(op, ast.Is | ast.IsNot):
            raise self.error("has an `is`. Write == or !=")
        if self._is_bare_mask(node):
            raise self.error(
                "is ambiguous, since & and | bind tighter than a comparison. Write `and` and `or`, "
                "or add brackets"
            )
        if not isinstance(op, ast.In | ast.NotIn):
            return self._rewritten(node)
        if not (choices := getattr(node, "elts", None)):
            raise self.error("needs a list after `in`, such as (4, 5)")
        return _call("<list>", *map(self._rewritten, choices))

    def _is_bare_mask(self, node: ast.expr) -> bool:
        source = self._source.encode()  # Offsets count bytes.
        before, after = source[: node.col_offset].rstrip(), source[node.end_col_offset :].lstrip()
        is_mask = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
        return is_mask and not (before.endswith(b"(") and after.startswith(b")"))

    def _branch(self, name: str) -> ast.expr:
        name = self._aliases.get(name, name)
        if name in self._known:
            self.branches.add(name)
            return ast.Name(name)
        if name in _CONSTANTS:
            return ast.Constant(_CONSTANTS[name])
        by_lower = {known.lower(): known for known in self._known}
        nearest = [by_lower[n] for n in difflib.get_close_matches(name.lower(), by_lower, 4, 0.5)]
        hint = f"The nearest are {listing(nearest)}"
        hint = hint if nearest else f"It has {listing(self._known, 30)}"
        raise self.error(f"names {name}, which {self._path} lacks. {hint}", MissingBranchError)


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name), list(arguments), [])


def _joined(name: str, parts: list[ast.expr]) -> ast.expr:
    """As a balanced tree, so that a long list is not a deep one."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return _call(name, _joined(name, parts[:half]), _joined(name, parts[half:]))
