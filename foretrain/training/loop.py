"""The training loop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from foretrain.io import paths, terminal
from foretrain.io.compilation import enable_compilation_cache
from foretrain.io.errors import PreemptedError, counted
from foretrain.io.weights import check_shapes
from foretrain.learning_rates import learning_rates
from foretrain.training import folder, kernels, validation
from foretrain.training.checkpoints import Checkpoints, refuse_patterns, restore
from foretrain.training.config import check_config
from foretrain.training.hosts import feed, stopping
from foretrain.training.log import MetricsLog, Row, smoothed_final_loss
from foretrain.training.meter import Meter
from foretrain.training.resources import costs, hardware
from foretrain.training.sharding import make_mesh
from foretrain.training.step import Programs, State, programs_for
from foretrain.training.task import Params, Task

_PROFILED_SPANS = range(3, 8)  # After compilation has settled.


def train(
    task: Task,
    config: ConfigDict,
    workdir: paths.PathLike,
    on_step: Callable[[Row], None] | None = None,
    branch: tuple[paths.PathLike, int] | None = None,
) -> dict[str, Any]:
    """Trains `task` in `workdir`, from its last checkpoint if it has one, and returns the summary.

    Every process of a distributed job calls this. `on_step` sees the latest logged row. With
    `branch`, another run's folder and a step that it kept, training starts from that state.
    """
    check_config(config)
    refuse_patterns(workdir)
    enable_compilation_cache()
    mesh = make_mesh(config.mesh)
    task, choice = kernels.chosen(task, config, mesh, paths.as_path(workdir))
    programs = programs_for(task, config, mesh)
    check_shapes(task.initial_params, programs.abstract_state.params, config.init_from, True)
    flops = costs.flops_per_example(task, config.batch_size)
    task = dataclasses.replace(task, flops_per_example=flops)
    return _train(task, config, paths.writable_folder(workdir), programs, on_step, branch, choice)


def _train(
    task: Task,
    config: ConfigDict,
    workdir: epath.Path,
    programs: Programs,
    on_step: Callable[[Row], None] | None,
    branch: tuple[paths.PathLike, int] | None,
    choice: dict[str, Any] | None,
) -> dict[str, Any]:
    leader = jax.process_index() == 0
    with folder.sole_writer(workdir) if leader else contextlib.nullcontext():
        if leader:
            folder.check_same_run(workdir, task, config)
        if feed.largest_on_any_host([leader and (workdir / folder.SUMMARY).exists()])[0]:
            if leader:
                folder.record_start(workdir, task, config, programs.mesh, config.steps, choice)
            return paths.read_versioned(workdir / folder.SUMMARY, folder.FORMAT_VERSION)

        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(stopping.requests())
            checkpoints = stack.enter_context(Checkpoints(workdir, config.checkpoint))
            first = checkpoints.latest_step()
            if first:
                state = restore(workdir, first, programs.abstract_state)
            elif branch:
                first = branch[1]
                state = restore(paths.as_path(branch[0]), first, programs.abstract_state)
            else:
                state = _initial_state(task, config, programs)
            log = None
            if leader:
                folder.record_start(workdir, task, config, programs.mesh, first, choice)
                log = stack.enter_context(
                    MetricsLog(workdir, first, config.logging.tensorboard_every)
                )
            show = stack.enter_context(_progress(config, first, leader, on_step))
            peak = config.logging.peak_flops or hardware.peak_flops(jax.local_devices()[0])
            meter = Meter(task, config, log, peak * programs.mesh.size, show)
            run = _Run(task, config, workdir, programs, checkpoints, log, meter, stop)
            run.take_steps(state, first)
            summary = _summarise(task, config, programs, log) if log else None
        # Only now is the last checkpoint complete, and a summary marks the run as finished.
        if leader:
            paths.write_json(workdir / folder.SUMMARY, summary)
        feed.largest_on_any_host([0])
    return paths.read_versioned(workdir / folder.SUMMARY, folder.FORMAT_VERSION)


class _Run:
    def __init__(
        self,
        task: Task,
        config: ConfigDict,
        workdir: epath.Path,
        programs: Programs,
        checkpoints: Checkpoints,
        log: MetricsLog | None,
        meter: Meter,
        stop: Any,
    ) -> None:
        self.task, self.config, self.workdir, self.programs = task, config, workdir, programs
        self.checkpoints, self.log, self.meter, self.stop = checkpoints, log, meter, stop
        earlier = log.rows() if log else ()
        self.best_loss = min((r["val_loss"] for r in earlier if "val_loss" in r), default=math.inf)

    def take_steps(self, state: State, first: int) -> None:
        config, saving, meter = self.config, self.config.checkpoint, self.meter
        saved = asked = time.perf_counter()
        stale = False

        def flags() -> tuple[bool, bool]:
            return self.stop.value, 0 < saving.every_seconds <= time.perf_counter() - saved

        length, readers = config.mesh.steps_per_dispatch, feed.reader_count(config)
        spans = feed.agreed_spans(
            self.task.batches, _spans(config, first), self.programs, length, readers, flags
        )
        with contextlib.closing(spans):
            for span in _profiled(spans, config, self.workdir):
                meter.waited(time.perf_counter() - asked)
                state = self._dispatch(state, span)
                # Between hosts a flag is one span old, and so may predate the last save.
                stop, overdue = span.flags[0], span.flags[1] and not stale

                step, last = span.steps.stop, span.steps.stop == config.steps
                evaluating = last or _is_due(step, config.evaluation.every)
                due = _is_due(step, saving.every_steps) or _is_due(step, saving.keep_every)
                due = due or step in saving.keep_steps or (last and saving.at_end)
                save = stop or overdue or due
                stale = save and jax.process_count() > 1
                if evaluating or save:
                    rows = meter.collect()
                    with meter.paused():
                        if evaluating and self.task.validation:
                            rows[-1] |= self._validate(step, state.params)
                        meter.write(rows)  # Raises before a diverged state can be saved.
                        if save:
                            self._save(step, state)
                            saved = time.perf_counter()
                if stop and not last:
                    raise PreemptedError(
                        f"Stopped and saved at step {step}. Run the same command again to resume."
                    )
                asked = time.perf_counter()

    def _dispatch(self, state: State, span: feed.Span) -> State:
        settings, length = self.config.optimiser, self.config.mesh.steps_per_dispatch
        start, decay = span.steps.start, np.float32(settings.weight_decay)
        for stack, count in feed.stacks(span, self.programs, length):
            rates = learning_rates(settings, self.config.steps, start + np.arange(length))
            with jax.set_mesh(self.programs.mesh):
                state, metrics = self.programs.advance(state, stack, rates, decay, np.int32(count))
            self.meter.dispatched(range(start, start + count), rates, metrics)
            start += count
        return state

    def _validate(self, step: int, params: Params) -> Row:
        metrics, vectors = validation.evaluate(self.task, self.programs, params)
        if self.log:
            validation.keep_vectors(self.workdir, step, vectors)
        improved = self.log is not None and metrics["val_loss"] < self.best_loss
        if self.config.evaluation.keep_best and feed.largest_on_any_host([improved])[0]:
            self.best_loss = metrics["val_loss"]
            arrays = multihost_utils.process_allgather(params, tiled=True)
            if self.log:
                with paths.replacing(self.workdir / folder.BEST) as scratch:
                    scratch.write_bytes(safetensors.numpy.save(arrays))
        return metrics

    def _save(self, step: int, state: State) -> None:
        if self.log:
            self.log.sync()
        self.checkpoints.save(step, state)


def _initial_state(task: Task, config: ConfigDict, programs: Programs) -> State:
    with jax.set_mesh(programs.mesh):
        state = programs.initialise(np.uint32(config.seed))
    given = {
        name: jax.make_array_from_callback(
            value.shape, programs.shardings.params[name], np.array(value, np.float32).__getitem__
        )
        for name, value in task.initial_params.items()
    }
    return state._replace(params=state.params | given)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _spans(config: ConfigDict, first: int) -> Iterator[range]:
    """The steps of each dispatch. A span ends wherever something is due."""
    saving = config.checkpoint
    periods = (config.steps, config.evaluation.every, saving.every_steps, saving.keep_every)
    while first < config.steps:
        due = min(first - first % period + period for period in periods if period)
        due = min([due, *(step for step in saving.keep_steps if step > first)])
        yield (span := range(first, min(first + config.mesh.steps_per_dispatch, due)))
        first = span.stop


def _profiled(spans: Iterator[Any], config: ConfigDict, workdir: epath.Path) -> Iterator[Any]:
    with contextlib.ExitStack() as trace:
        for number, span in enumerate(spans):
            if config.logging.profile and number == _PROFILED_SPANS.start:
                trace.enter_context(jax.profiler.trace(str(workdir / "tensorboard")))
            if number == _PROFILED_SPANS.stop:
                trace.close()
            yield span


@contextlib.contextmanager
def _progress(
    config: ConfigDict, first: int, leader: bool, on_step: Callable[[Row], None] | None
) -> Iterator[Callable[[Row], None]]:
    visible = leader and config.logging.progress
    if visible:
        where = counted(jax.device_count(), f"{jax.default_backend()} device")
        terminal.say(f"{f'Resuming at step {first}' if first else 'Training'} on {where}.")
    with terminal.progress_bar(visible) as bar:
        task = bar.add_task("Compiling", total=config.steps, completed=first)

        def show(row: Row) -> None:
            text = f"Step {row['step']}, loss {row['loss']:.4f}"
            bar.update(task, completed=row["step"], description=text)
            if on_step:
                on_step(row)

        yield show


def _summarise(task: Task, config: ConfigDict, programs: Programs, log: MetricsLog) -> Row:
    losses, speeds, examples, seconds, waited, evaluated = [], [], 0.0, 0.0, 0.0, []
    for row in log.rows():
        losses.append(row["loss"])
        speeds.append(row["examples_per_second"])
        examples += row["examples"]
        seconds += row["seconds"]
        waited += row["seconds"] * row["input_wait"]
        evaluated += [row] if "val_loss" in row else []
    if config.evaluation.keep_best:
        evaluated.sort(key=lambda row: (-row["val_loss"], -row["step"]))
    chosen = evaluated[-1] if evaluated else {"step": config.steps}
    return {
        "format_version": folder.FORMAT_VERSION,
        "steps": config.steps,
        "params": sum(shape.size for shape in programs.abstract_state.params.values()),
        "examples": round(examples),
        "flops": examples * task.flops_per_example,
        "seconds": round(seconds, 3),
        # The median, which compiling does not move.
        "examples_per_second": float(np.median(speeds)) if losses else None,
        "input_wait": round(waited / seconds, 4) if losses else None,
        "train_loss": smoothed_final_loss(np.array(losses)) if losses else None,
        "selected_step": chosen["step"],
        **{name: value for name, value in chosen.items() if name.startswith("val_")},
    }
