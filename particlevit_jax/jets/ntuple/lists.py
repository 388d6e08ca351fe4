"""What an expression can do with an entry's lists: index them, join them, and link one to another.

Each function gives lists of values or of positions, so that they combine: `index[range(a, b)]`.
"""

import functools
from typing import Any

import awkward
import numpy as np

from particlevit_jax.jets.ntuple.branches import fill_missing
from particlevit_jax.jets.table import ranks

_LONGEST_RANGE = 100_000


def depth(value: Any) -> int:
    return value.ndim if isinstance(value, awkward.Array) else 0


def lengths(lists: Any) -> list[np.ndarray]:
    """Of the lists at each depth."""
    counts = (awkward.ravel(awkward.num(lists, axis)) for axis in range(1, lists.ndim))
    return [np.array(awkward.to_numpy(one), np.int64) for one in counts]


def flat(lists: Any) -> np.ndarray:
    return awkward.to_numpy(awkward.ravel(lists))


def _nested(values: np.ndarray, counts: list[np.ndarray]) -> Any:
    return functools.reduce(awkward.unflatten, reversed(counts), awkward.Array(values))


def _owners(lists: Any, index: Any) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The sizes of the innermost `lists`, the one that each of `index` is for, and its shape."""
    if depth(lists) < 2 or depth(index) < lists.ndim - 1:
        raise TypeError("it takes a list for each entry")
    (*outer, sizes), shape = lengths(lists), lengths(index)
    if not all(map(np.array_equal, outer, shape)):
        raise ValueError("the lists differ in length")
    return sizes, functools.reduce(np.repeat, shape[len(outer) :], np.arange(len(sizes))), shape


def element(lists: Any, index: Any) -> Any:
    """Of the innermost lists: by a number, by lists of numbers, or those where a condition holds.

    NaN where there is none.
    """
    if depth(lists) < 2:
        raise TypeError("only a list for each entry can be indexed")
    if not depth(index):
        return fill_missing(awkward.firsts(lists[..., index : index + 1 or None], axis=-1))
    positions = flat(index)
    if positions.dtype == bool and index.ndim == lists.ndim:
        return lists[index]
    sizes, owners, shape = _owners(lists, index)
    values, exists = flat(lists), (positions >= 0) & (positions < sizes[owners])
    if positions.dtype.kind == "f" and (positions[exists] % 1).any():
        raise TypeError("an index is not a whole number")
    found = values[(np.cumsum(sizes) - sizes)[owners[exists]] + positions[exists].astype(np.int64)]
    if not exists.all():
        blank = {"b": False, "U": ""}.get(values.dtype.kind, np.nan)
        present, found = found, np.full(len(exists), blank, np.result_type(values, np.array(blank)))
        found[exists] = present
    return _nested(found, shape)


def positions_between(begin: Any, end: Any) -> Any:
    """For each pair, begin, begin + 1, ..., end - 1."""
    begin, end = awkward.broadcast_arrays(begin, end)
    starts = flat(begin).astype(np.int64)
    sizes = flat(end).astype(np.int64) - starts
    if not ((sizes >= 0) & (sizes <= _LONGEST_RANGE)).all():
        raise ValueError(f"a range is negative, or longer than {_LONGEST_RANGE:,}")
    return _nested(np.repeat(starts, sizes) + ranks(sizes), [*lengths(begin), sizes])


def consecutive(counts: Any) -> Any:
    """The positions of groups that follow each other in one list, from the size of each."""
    sizes, shape = flat(counts).astype(np.int64), lengths(counts)
    ends = np.append(0, np.cumsum(sizes))
    ends = ends[1:] - np.repeat(ends[np.cumsum(shape[-1]) - shape[-1]], shape[-1])
    return positions_between(_nested(ends - sizes, shape), _nested(ends, shape))


def find(ids: Any, wanted: Any) -> Any:
    """The first position in `ids` of each of `wanted`, or NaN."""
    sizes, owners, shape = _owners(ids, wanted)
    have, want = flat(ids), flat(wanted)
    distinct, codes = np.unique(np.append(have, want.astype(have.dtype)), return_inverse=True)
    keys = np.append(np.repeat(np.arange(len(sizes)), sizes), owners) * len(distinct) + codes
    _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
    positions = np.append(ranks(sizes), np.full(len(want), np.nan))
    return _nested(positions[first[groups[len(have) :]]], shape)


def join(*collections: Any) -> Any:
    """Each entry's lists, one after another."""
    if {depth(each) for each in collections} not in ({2}, {3}):
        raise TypeError("it takes lists that are equally deep")
    return awkward.concatenate(collections, axis=-1)


def fill(value: Any, like: Any) -> Any:
    """`value`, for each item of `like`. Truths become numbers, so that they join with those."""
    return awkward.broadcast_arrays(value + 0, like)[0]


def nearest(
    eta: Any, phi: Any, other_eta: Any, other_phi: Any, radius: float, among: Any = True
) -> Any:
    """The position of the nearest other, of those `among`, within `radius` in angle, or -1."""
    sizes, owners, shape = _owners(other_eta, eta)
    if not np.array_equal(sizes, lengths(other_phi)[-1]):
        raise ValueError("the lists differ in length")
    allowed = flat(awkward.broadcast_arrays(among, other_eta)[0]).astype(bool)
    each = sizes[owners]
    own, position = np.repeat(np.arange(len(owners)), each), ranks(each)
    other = (np.cumsum(sizes) - sizes)[owners][own] + position
    turn = (flat(phi)[own] - flat(other_phi)[other] + np.pi) % (2 * np.pi) - np.pi
    distance = np.hypot(flat(eta)[own] - flat(other_eta)[other], turn)
    (close,) = np.nonzero((distance < radius) & allowed[other])
    close = close[np.argsort(distance[close], kind="stable")]
    matched, first = np.unique(own[close], return_index=True)
    found = np.full(len(owners), -1)
    found[matched] = position[close[first]]
    return _nested(found, shape)
