"""Writes any JAX function of common operations as ONNX nodes, so the graph is the model's own code.

The function is traced with symbols for the sizes that vary, and each primitive becomes a few
operators of opset 13, which the runtimes in experiments' software have. jax2onnx does the same
for far more primitives, but its current releases cannot be installed beside our Orbax.
"""

import ast
import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import simpleeval
from jax.extend import core
from onnx import helper, numpy_helper

from foretrain.io import InputError

OPSET, IR_VERSION = 13, 7
_END = np.iinfo(np.int64).max


class Graph:
    """Values are names. A number, a list or an array among the inputs becomes an int64 constant,
    unless it is a NumPy array, which keeps its type."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.sizes: dict[str, str] = {}  # For each symbol, its value, of shape (1,).
        self._shapes: dict[str, str] = {}

    def op(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        return self.ops(kind, [name or f"{kind}_{len(self.nodes)}"], *inputs, **attributes)[0]

    def ops(self, kind: str, outputs: list[str], *inputs: Any, **attributes: Any) -> list[str]:
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def constant(self, value: Any, name: str = "") -> str:
        array = np.asarray(value, None if hasattr(value, "dtype") else np.int64)
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def shape(self, sizes: Sequence[Any]) -> str:
        """Of numbers, and of JAX's expressions in the symbols."""
        if (key := str(tuple(sizes))) not in self._shapes:
            if any(map(jax.export.is_symbolic_dim, sizes)):
                self._shapes[key] = self.op("Concat", *map(self._size, sizes), axis=0)
            else:
                self._shapes[key] = self.constant(list(sizes))
        return self._shapes[key]

    def _size(self, size: Any) -> Any:
        def on_sizes(kind: str) -> Callable[..., str]:
            return lambda *sizes: self.op(kind, *(s if isinstance(s, str) else [s] for s in sizes))

        operators = {
            ast.Add: "Add",
            ast.Sub: "Sub",
            ast.Mult: "Mul",
            ast.Pow: "Pow",
            ast.USub: "Neg",
        }
        functions = {"floordiv": "Div", "mod": "Mod", "max": "Max", "min": "Min"}
        if not jax.export.is_symbolic_dim(size):
            return [size]
        return simpleeval.simple_eval(
            str(size).replace("^", "**"),
            {node: on_sizes(kind) for node, kind in operators.items()},
            {name: on_sizes(kind) for name, kind in functions.items()},
            self.sizes,
        )

    def call(self, function: Callable[..., Any], inputs: Any, shapes: Any) -> list[str]:
        """The outputs of `function(*inputs)`. `shapes` is a like tree of `ShapeDtypeStruct`."""
        return self._inline(jax.make_jaxpr(function)(*shapes), jax.tree.leaves(inputs))

    def _inline(self, program: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        names = dict(zip(jaxpr.constvars, map(self.constant, constants), strict=True))
        names |= zip(jaxpr.invars, inputs, strict=True)

        def named(atom: Any) -> str:
            aval = atom.aval
            if isinstance(atom, core.Literal):
                return self.constant(np.asarray(atom.val, aval.dtype))
            return names[atom]

        for equation in jaxpr.eqns:
            kind, operands = equation.primitive.name, list(map(named, equation.invars))
            if kind in _CALLS:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                results: Any = self._inline(inner, operands)
            elif kind in _RULES:
                results = _RULES[kind](self, _Equation(equation), *operands)
            else:
                raise _unsupported(kind)
            results = [results] if isinstance(results, str) else results
            names |= zip(equation.outvars, results, strict=True)
        return list(map(named, jaxpr.outvars))


class _Equation:
    """An equation of the traced program."""

    def __init__(self, equation: Any) -> None:
        self.params: Mapping[str, Any] = equation.params
        self.inputs = [atom.aval for atom in equation.invars]
        self.out = equation.outvars[0].aval

    def number(self, value: float) -> np.ndarray:
        return np.array(value, self.out.dtype)


def _unsupported(what: str) -> InputError:
    return InputError(
        f"The model uses JAX's {what}, for which there is no ONNX graph. Add a rule to "
        "particlevit_jax/export/onnx_graph.py, or give the family a write_onnx(weights, path)."
    )


def _elementwise(kind: str) -> Callable[..., str]:
    return lambda g, s, *operands: g.op(kind, *operands)


def _logical(kind: str) -> Callable[..., str]:
    def rule(g: Graph, s: _Equation, *operands: str) -> str:
        if s.out.dtype != bool:
            raise _unsupported(f"bitwise {kind.lower()}")
        return g.op(kind, *operands)

    return rule


def _select(g: Graph, s: _Equation, which: str, no: str, *others: str) -> str:
    if s.inputs[0].dtype != bool:
        raise _unsupported("select_n with an index")
    if s.out.dtype != bool:
        return g.op("Where", which, *others, no)
    return g.op("Or", g.op("And", which, *others), g.op("And", g.op("Not", which), no))


def _reduce(kind: str) -> Callable[..., str]:
    def rule(g: Graph, s: _Equation, x: str) -> str:
        if not (axes := list(s.params["axes"])):
            return x
        if kind == "ReduceSum":
            return g.op(kind, x, axes, keepdims=0)
        x = g.cast(x, np.int32) if s.inputs[0].dtype == bool else x
        where = {"axis": axes[0]} if kind.startswith("Arg") else {"axes": axes}
        return g.cast(g.op(kind, x, keepdims=0, **where), s.out.dtype)

    return rule


def _broadcast(g: Graph, s: _Equation, x: str) -> str:
    new = [axis for axis in range(s.out.ndim) if axis not in s.params["broadcast_dimensions"]]
    return g.op("Expand", g.op("Unsqueeze", x, new) if new else x, g.shape(s.out.shape))


def _reshape(g: Graph, s: _Equation, x: str) -> str:
    x = g.op("Transpose", x, perm=order) if (order := s.params.get("dimensions")) else x
    return g.op("Reshape", x, g.shape(s.out.shape))


def _slice(g: Graph, s: _Equation, x: str) -> str:
    ends = (g.shape(s.params[key]) for key in ("start_indices", "limit_indices"))
    return g.op("Slice", x, *ends, range(s.out.ndim), s.params["strides"] or [1] * s.out.ndim)


def _dynamic_slice(g: Graph, s: _Equation, x: str, *starts: str) -> str:
    start = g.op("Concat", *(g.op("Reshape", g.cast(i, np.int64), [1]) for i in starts), axis=0)
    return _window(g, x, start, s.out.shape, range(s.out.ndim))


def _window(g: Graph, x: str, start: str, sizes: Sequence[Any], axes: Sequence[int]) -> str:
    """Moved back where it would reach outside, as in JAX."""
    room = g.op("Sub", g.op("Gather", g.op("Shape", x), axes), g.shape(sizes))
    start = g.op("Max", g.op("Min", start, room), [0])
    return g.op("Slice", x, start, g.op("Add", start, g.shape(sizes)), axes)


def _split(g: Graph, s: _Equation, x: str) -> list[str]:
    outputs = [f"Split_{len(g.nodes)}_{part}" for part in range(len(s.params["sizes"]))]
    return g.ops("Split", outputs, x, g.shape(s.params["sizes"]), axis=int(s.params["axis"]))


def _pad(g: Graph, s: _Equation, x: str, value: str) -> str:
    before, after, between = zip(*s.params["padding_config"], strict=True)
    if any(between):
        raise _unsupported("pad between elements")
    kind = np.int32 if s.out.dtype == bool else s.out.dtype
    padded = g.op("Pad", g.cast(x, kind), g.shape([*before, *after]), g.cast(value, kind))
    return g.cast(padded, s.out.dtype)


def _iota(g: Graph, shape: Sequence[Any], axis: int) -> str:
    """0, 1, ... along `axis`, in int64."""
    steps = g.op("Range", 0, g.op("Squeeze", g.shape([shape[axis]])), 1)
    along = [size if other == axis else 1 for other, size in enumerate(shape)]
    return g.op("Expand", g.op("Reshape", steps, g.shape(along)), g.shape(shape))


def _dot_general(g: Graph, s: _Equation, left: str, right: str) -> str:
    (left_summed, right_summed), (left_batch, right_batch) = s.params["dimension_numbers"]
    left, right = (g.cast(operand, s.out.dtype) for operand in (left, right))
    left_rank, right_rank = (operand.ndim for operand in s.inputs)
    if (*left_summed, *right_summed, right_rank) == (left_rank - 1, 0, 2) and not left_batch:
        return g.op("MatMul", left, right)
    first, second = string.ascii_lowercase[:left_rank], list(string.ascii_lowercase[-right_rank:])
    left_axes, right_axes = (*left_summed, *left_batch), (*right_summed, *right_batch)
    for mine, theirs in zip(left_axes, right_axes, strict=True):
        second[theirs] = first[mine]
    free = [a for a in first if a not in second] + [b for b in second if b not in first]
    result = "".join([*(first[axis] for axis in left_batch), *free])
    return g.op("Einsum", left, right, equation=f"{first},{''.join(second)}->{result}")


def _gather(g: Graph, s: _Equation, x: str, indices: str) -> str:
    """Slices, lookups and `take_along_axis`."""
    numbers, (source, index) = s.params["dimension_numbers"], s.inputs
    indexed = [*numbers.start_index_map, *numbers.operand_batching_dims]
    whole = [axis for axis in range(source.ndim) if axis not in indexed]
    sizes = s.params["slice_sizes"]
    if cut := [axis for axis in whole if sizes[axis] != source.shape[axis]]:
        x = g.op("Slice", x, [0] * len(cut), g.shape([sizes[axis] for axis in cut]), cut)
    if index.ndim == 1:  # A slice, as JAX writes one where a size varies.
        window = _window(g, x, g.cast(indices, np.int64), [sizes[a] for a in indexed], indexed)
        return g.op("Reshape", window, g.shape(s.out.shape))
    if any(sizes[axis] != 1 for axis in indexed):
        raise _unsupported("gather of several ranges")
    last = g.shape([source.shape[axis] - 1 for axis in numbers.start_index_map])
    columns = [g.op("Max", g.op("Min", g.cast(indices, np.int64), last), [0])]
    columns += [_iota(g, (*index.shape[:-1], 1), a) for a in numbers.start_indices_batching_dims]
    moved = g.op("Transpose", x, perm=[*indexed, *whole])
    found = g.op("GatherND", moved, g.op("Concat", *columns, axis=-1))
    order = [a for a in range(s.out.ndim) if a not in numbers.offset_dims] + [*numbers.offset_dims]
    found = g.op("Reshape", found, g.shape([s.out.shape[axis] for axis in order]))
    return g.op("Transpose", found, perm=np.argsort(order).tolist()) if order else found


def _atan2(g: Graph, s: _Equation, y: str, x: str) -> str:
    zero, half_turn = s.number(0), s.number(np.pi)
    plain = g.op("Where", g.op("Equal", y, zero), zero, g.op("Atan", g.op("Div", y, x)))
    turn = g.op("Where", g.op("Less", y, zero), s.number(-np.pi), half_turn)
    return g.op("Where", g.op("Less", x, zero), g.op("Add", plain, turn), plain)


def _integer_pow(g: Graph, s: _Equation, x: str) -> str:
    if not 0 < s.params["y"] < 8:
        return g.op("Pow", x, s.number(s.params["y"]))
    return functools.reduce(functools.partial(g.op, "Mul"), [x] * s.params["y"])


_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
}
_PLAIN = "add sub mul div neg abs sign floor ceil max min pow sqrt exp log erf"
_PLAIN += " sin cos atan sinh cosh tanh asinh"
_RENAMED = {
    "logistic": "Sigmoid", "add_any": "Add", "eq": "Equal",
    "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}  # fmt: skip
_REDUCTIONS = {
    "reduce_sum": "ReduceSum", "reduce_prod": "ReduceProd", "argmax": "ArgMax", "argmin": "ArgMin",
    "reduce_max": "ReduceMax", "reduce_or": "ReduceMax",
    "reduce_min": "ReduceMin", "reduce_and": "ReduceMin",
}  # fmt: skip
_NO_CHANGE = "stop_gradient copy name optimization_barrier sharding_constraint"
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _elementwise(name.title()) for name in _PLAIN.split()},
    **{name: _elementwise(kind) for name, kind in _RENAMED.items()},
    **{name: _logical(name.title()) for name in ("and", "or", "not", "xor")},
    **{name: _reduce(kind) for name, kind in _REDUCTIONS.items()},
    **dict.fromkeys(_NO_CHANGE.split(), lambda g, s, *operands: operands),
    "ne": lambda g, s, x, y: g.op("Not", g.op("Equal", x, y)),
    "square": lambda g, s, x: g.op("Mul", x, x),
    "rsqrt": lambda g, s, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "log1p": lambda g, s, x: g.op("Log", g.op("Add", x, s.number(1))),
    "expm1": lambda g, s, x: g.op("Sub", g.op("Exp", x), s.number(1)),
    "erfc": lambda g, s, x: g.op("Sub", s.number(1), g.op("Erf", x)),
    "is_finite": lambda g, s, x: g.op("Not", g.op("Or", g.op("IsNaN", x), g.op("IsInf", x))),
    "clamp": lambda g, s, low, x, high: g.op("Min", g.op("Max", x, low), high),
    "rem": lambda g, s, x, y: g.op("Mod", x, y, fmod=1),
    "atan2": _atan2,
    "integer_pow": _integer_pow,
    "select_n": _select,
    "convert_element_type": lambda g, s, x: g.cast(x, s.out.dtype),
    "cumsum": lambda g, s, x: g.op("CumSum", x, s.params["axis"], reverse=int(s.params["reverse"])),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda g, s, x: g.op("Reshape", x, g.shape(s.out.shape)),
    "transpose": lambda g, s, x: g.op("Transpose", x, perm=list(s.params["permutation"])),
    "concatenate": lambda g, s, *parts: g.op("Concat", *parts, axis=s.params["dimension"]),
    "stack": lambda g, s, *parts: g.op(
        "Concat", *(g.op("Unsqueeze", x, [s.params["axis"]]) for x in parts), axis=s.params["axis"]
    ),
    "rev": lambda g, s, x: functools.reduce(
        lambda x, axis: g.op("Slice", x, [-1], [-_END], [axis], [-1]), s.params["dimensions"], x
    ),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "pad": _pad,
    "iota": lambda g, s: g.cast(_iota(g, s.out.shape, s.params["dimension"]), s.out.dtype),
    "dim_as_value": lambda g, s: g.cast(g.op("Squeeze", g.shape([s.params["dim"]])), s.out.dtype),
    "dot_general": _dot_general,
    "gather": _gather,
}
