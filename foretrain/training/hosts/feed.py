"""Brings each host's batches to its devices, ahead of the step and in shapes that all agree on."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from foretrain.training.hosts.readers import read_ahead
from foretrain.training.hosts.workers import available_cores
from foretrain.training.step import Arrays, Programs
from foretrain.training.task import Batch, BatchSource

MOST_READERS = 8  # By default. That many make batches faster than one thread can stack them.


class Span(NamedTuple):
    steps: range
    batches: list[Batch]
    shapes: list[list[int]]  # For each batch, its arrays' largest sizes on any host.
    flags: list[bool]  # Those that were raised on any host.


def reader_count(config: ConfigDict) -> int:
    """On a CPU, the cores are better spent on the step."""
    if config.mesh.get("readers", -1) >= 0:
        return config.mesh.readers
    return 0 if jax.default_backend() == "cpu" else min(len(available_cores()) - 1, MOST_READERS)


def shapes_of(batches: Sequence[Batch]) -> list[list[int]]:
    return [[size for name in sorted(b) for size in b[name].shape] for b in batches]


def agreed_spans(
    source: BatchSource,
    spans: Iterable[range],
    programs: Programs,
    length: int,
    readers: int = 0,
    flags: Callable[[], Sequence[bool]] = tuple,
) -> Generator[Span, None, None]:
    """Spans of at most `length` steps.

    Hosts compare a span's shapes and their flags on the devices, one span early and without
    waiting. So none of them stands still for it, and the next batch is copied during the step.
    """

    def proposed(steps: range, batches: list[Batch]) -> tuple[range, list[Batch], Any]:
        shapes = np.pad(shapes_of(batches), ((0, length - len(batches)), (0, 0)))
        return steps, batches, programs.largest(np.append(shapes, flags()).astype(np.int32))

    def settled(steps: range, batches: list[Batch], largest: Any) -> Span:
        shapes, raised = np.split(np.asarray(largest), [length * len(shapes_of(batches[:1])[0])])
        return Span(
            steps, batches, shapes.reshape(length, -1)[: len(steps)].tolist(), list(raised > 0)
        )

    host, hosts = jax.process_index(), jax.process_count()
    with contextlib.closing(read_ahead(source, spans, host, hosts, readers)) as ready:
        if hosts == 1:
            yield from (Span(steps, own, shapes_of(own), list(flags())) for steps, own in ready)
            return
        proposals = itertools.chain(itertools.starmap(proposed, ready), [None])
        yield from (settled(*now) for now, _ in itertools.pairwise(proposals) if now)


def largest_on_any_host(values: Sequence[int] | np.ndarray) -> np.ndarray:
    """Every host waits for this, so it is not for every step."""
    array = np.asarray(values, np.int32)
    if jax.process_count() == 1:
        return array
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(array).max(axis=0)


def stacks(span: Span, programs: Programs, length: int) -> Iterator[tuple[Arrays, int]]:
    """Consecutive batches of one shape as global arrays (length, rows, ...), with their count."""
    for sizes, pairs in itertools.groupby(
        zip(span.shapes, span.batches, strict=True), lambda pair: pair[0]
    ):
        group = [batch for _, batch in pairs]
        remaining, arrays = iter(sizes), {}
        for name in sorted(group[0]):
            rows, *rest = itertools.islice(remaining, group[0][name].ndim)
            stack = _stacked([b[name] for b in group], (length, programs.padded_rows(rows), *rest))
            arrays[name] = jax.make_array_from_process_local_data(programs.batch_sharding, stack)
        yield arrays, len(group)


def _stacked(arrays: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    stack = np.zeros(shape, arrays[0].dtype)
    for slot, array in zip(stack, arrays, strict=False):
        slot[tuple(map(slice, array.shape))] = array
    return stack


def batches_per_second(source: BatchSource, readers: int) -> float:
    """What a host with cores like these could feed, at best: the disk is not timed."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        batch = source(0, 0, 1)
        made = time.perf_counter()
        for array in batch.values():
            _stacked([array], (1, *array.shape))
        seconds.append([(made - start) / max(readers, 1), time.perf_counter() - made])
    return float(1 / np.min(seconds, axis=0).max())
