"""An estimate of a GPU step's time, from the FLOPs and the bytes of its compiled kernels.

Each kernel takes the longer of its products at the peak rate, and of its operands and results at
the memory's. That ignores launches, tiles and collectives, which cost time, and the cache and the
autotuner, which save some.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from foretrain.io.accelerators import Accelerator

_HEADER = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "partition-id",
}
_COLLECTIVES = ("all-", "reduce-scatter", "collective-")
PRODUCTS, ATTENTION, REST = "matrix products", "fused attention", "other passes over memory"


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


class Kernel(NamedTuple):
    name: str
    kind: str  # PRODUCTS, ATTENTION, REST, or a collective's opcode.
    flops: float
    bytes: float
    times: int  # In a step.
    is_float32: bool = False


class Estimate(NamedTuple):
    """Of one step on one device."""

    seconds: dict[str, float]  # By kind of kernel.
    flops: float
    bytes: float
    collective_bytes: dict[str, float]


def _dimensions(shape: str) -> list[int]:
    first = _ARRAY.search(shape)
    return [int(n) for n in first[3].split(",") if n] if first else []


def _bytes(shape: str) -> float:
    return sum(math.prod(_dimensions(a[0])) * int(a[2] or 8) / 8 for a in _ARRAY.finditer(shape))


def _parse(hlo: str) -> tuple[dict[str, dict[str, Instruction]], str]:
    """The computations, and the name of the entry."""
    computations, current, entry = collections.defaultdict(dict), "", ""  # type: ignore[var-annotated]
    for line in hlo.splitlines():
        if header := _HEADER.match(line):
            current, entry = header[2], header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            operands = re.findall(r"%([\w.-]+)", found[4])
            computations[current][found[1]] = Instruction(found[2], found[3], operands, found[5])
    return computations, entry


def _product_flops(own: Instruction, siblings: dict[str, Instruction]) -> float:
    left = _dimensions(siblings[own.operands[0]].shape)
    summed = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([^\]}]*)', own.attributes)
    axes = re.findall(r"\d+", summed[1]) if summed else []
    return 2.0 * math.prod(_dimensions(own.shape)) * math.prod(left[int(axis)] for axis in axes)


def kernels(hlo: str, parts: int = 1) -> Iterator[Kernel]:
    """Of one step. The outer loop is over steps, and one inside it over a batch's `parts`."""
    computations, entry = _parse(hlo)

    def visit(name: str, times: int, depth: int) -> Iterator[Kernel]:
        siblings = computations[name]
        for key, own in siblings.items():
            called = re.search(r"(?:body|calls|to_apply)=%([\w.-]+)", own.attributes)
            opcode, inputs = own.opcode, [siblings[each].shape for each in own.operands]
            if called and opcode in ("while", "call", "async-start"):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', own.attributes)
                repeats = int(trips[1]) if trips else parts if opcode == "while" and depth else 1
                yield from visit(called[1], times * repeats, depth + (opcode == "while"))
            elif opcode in _FREE or opcode.endswith("-done") or not depth:
                continue
            elif opcode.startswith(_COLLECTIVES):
                whole = sum(map(_bytes, inputs))
                whole = (
                    _bytes(own.shape) - whole * opcode.endswith("start")
                    if "gather" in opcode
                    else whole
                )
                yield Kernel(key, opcode.removesuffix("-start"), 0, whole, times)
            else:
                # A library call's last result is its workspace.
                results = (
                    re.sub(r", [su]8\[\d+\]\S*\)$", ")", own.shape)
                    if opcode == "custom-call"
                    else own.shape
                )
                moved, kind, flops = _bytes(results) + sum(map(_bytes, inputs)), REST, 0.0
                is_slice = opcode == "slice" or key.startswith("wrapped_slice")
                moved = 2 * _bytes(results) if is_slice else moved
                if "__cudnn$fmha" in own.attributes:
                    (*_, length, _, _), passes = (
                        _dimensions(inputs[1]),
                        5 if "Backward" in own.attributes else 2,
                    )
                    kind, flops = (
                        ATTENTION,
                        2.0 * passes * length * math.prod(_dimensions(inputs[0])),
                    )
                elif "__cublas" in own.attributes or opcode == "dot":
                    kind, flops = PRODUCTS, _product_flops(own, siblings)
                elif called:
                    inner = computations[called[1]]
                    flops = sum(
                        _product_flops(i, inner) for i in inner.values() if i.opcode == "dot"
                    )
                    kind = PRODUCTS if flops else REST
                yield Kernel(
                    key, kind, flops, moved, times, bool(inputs) and inputs[0].startswith("f32")
                )

    return visit(entry, 1, 0)


def estimate(hlo: str, chip: Accelerator, parts: int = 1) -> Estimate:
    seconds, sent = (
        collections.defaultdict[str, float](float),
        collections.defaultdict[str, float](float),
    )
    flops = moved = 0.0
    for kernel in kernels(hlo, parts):
        if kernel.kind.startswith(_COLLECTIVES):
            sent[kernel.kind] += kernel.times * kernel.bytes
            continue
        peak = chip.peak_flops / (2 if kernel.is_float32 else 1)  # As TF32.
        seconds[kernel.kind] += kernel.times * max(
            kernel.flops / peak, kernel.bytes / chip.bandwidth
        )
        flops, moved = flops + kernel.times * kernel.flops, moved + kernel.times * kernel.bytes
    return Estimate(dict(seconds), flops, moved, dict(sent))
