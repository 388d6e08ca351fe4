"""A run's health, from all that it logs. It is settled before anything is forecast."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fitting.stats.outliers import has_diverged
from foretrain.io import kinds
from foretrain.io.errors import listing
from foretrain.io.numbers import step_text
from foretrain.logs import Log, names
from foretrain.logs.timeline import DEAD_AFTER
from loss_curves import jumps, smoothing
from loss_curves.jumps import Blocks, Jump

HEALTHY, SPIKING, RISING, STEPPED = "healthy", "in a spike", "rising", "at a new level"
STALLED, DIVERGED = "stalled", "diverged"
Series = tuple[np.ndarray, np.ndarray]  # Steps and log losses.
Rates = Callable[[np.ndarray], np.ndarray]

_LEAST_RISE, _LEAST_SPIKE = 0.01, 0.03  # In log loss: of a level, and of one value.
_FORGOTTEN = 0.1  # The share of its steps that no forecast looks back to.
_OTHER_SCALE = 0.22  # After a larger step, the loss is no longer the one that was predicted.
_OVERDUE = 2.5  # Times the usual wait for a loss.
_OTHER_COUNTER = 20  # A count so far ahead of the loss's is of samples, or of steps beside epochs.
_SKIPPED_STEPS = 20  # Loss scaling skips a few, with a NaN gradient.
_EXPLODED = 10  # Times the usual gradient norm.


class Finding(NamedTuple):
    state: str
    since: float = np.nan  # A step.
    reason: str = ""  # As a clause.
    is_abrupt: bool = False


@dataclasses.dataclass(frozen=True)
class Health:
    finding: Finding
    step: np.ndarray  # Without spikes and dips.
    log_loss: np.ndarray
    steps: tuple[tuple[float, float], ...] = ()  # Where the level changed for good, and by what.

    @property
    def state(self) -> str:
        return self.finding.state

    @property
    def is_in_doubt(self) -> bool:
        """Whether its latest loss cannot be set against a prediction."""
        if self.state == STEPPED:
            return abs(sum(size for _, size in self.steps)) > _OTHER_SCALE
        return self.state != HEALTHY

    def on_one_level(self, rates: Rates | None = None) -> np.ndarray:
        """The log loss, with what came before each step moved by it, so that it is no trend."""
        moved = self.log_loss.copy()
        for at, size in self.steps:
            if not _is_cool_down(self.step, at, size, rates):
                moved[self.step < at] += size
        return moved


def examine(step: np.ndarray, log_loss: np.ndarray, rates: Rates | None = None) -> Health:
    """One loss on its own."""
    kept, steps, last = np.ones(len(step), bool), [], None
    for jump in jumps.find_jumps(step, log_loss):
        if jump.kind == jumps.STEP:
            steps.append((float(step[jump.first]), jump.size))
        elif jump.kind == jumps.SPIKE:
            kept[jump.first : jump.stop] = False
        elif not _is_cool_down(step, step[jump.first], jump.size, rates):
            last = jump
    steps = [each for each in steps if not _is_cool_down(step, *each, rates)]
    health = Health(Finding(HEALTHY), step[kept], log_loss[kept], tuple(steps))
    level = health.on_one_level()
    finding = _finding(health.step, level, rates, last and _unsettled(step, last))
    if finding.state == DIVERGED and not has_diverged(log_loss[-1] - health.log_loss.min()):
        finding = finding._replace(state=RISING)  # Only a step's estimated size makes it high.
    if finding.state == HEALTHY:
        finding = _frozen(step, log_loss) or _stepped(steps, step[-1]) or finding
    kept = ~smoothing.spikes(health.step, level)
    if last and finding.state == SPIKING:
        kept &= health.step < step[last.first]
    return Health(finding, health.step[kept], health.log_loss[kept], health.steps)


def _is_cool_down(step: np.ndarray, at: float, size: float, rates: Rates | None) -> bool:
    if rates is None or size > 0:
        return False
    before, after = rates(np.array([min(step[step < at][-1], 0.97 * at), at]))
    return bool(after < 0.7 * before)


def _unsettled(step: np.ndarray, jump: Jump) -> Finding:
    state = DIVERGED if jump.kind == jumps.STUCK else SPIKING
    ending = "has stayed there" if state == DIVERGED else "has not settled"
    since = float(step[jump.first])
    return Finding(state, since, f"{_moved(since, jump.size)}, and {ending}", True)


def _moved(step: float, size: float) -> str:
    change = f"{'rose' if size > 0 else 'fell'} by {abs(np.expm1(size)):.0%}"
    return f"the loss {change} at step {step_text(step)}"


def _finding(
    step: np.ndarray, log_loss: np.ndarray, rates: Rates | None, jump: Finding | None
) -> Finding:
    """Of the latest values, against the lowest level that the loss has held."""
    blocks = Blocks.of(step, log_loss)
    block_steps = step[blocks.starts[:-1]]
    excess, limit = smoothing.above_best(block_steps, blocks.level)
    far, above = (
        smoothing.lasting_rise(block_steps, mask)
        for mask in (has_diverged(excess, limit), excess > max(_LEAST_RISE, limit))
    )
    if far is not None and jumps.dip_before(blocks.level, far):
        far = None
    is_recovering = jump and far is not None and excess[-1] < 0.75 * excess[far:].max()
    if far is not None and not is_recovering:
        since = float(block_steps[far])
        # Under heavy augmentation, a validation loss follows the warm-up upward.
        is_warming = rates is not None and np.diff(rates(np.array([since, step[-1]])))[0] > 0
        if not (is_warming and excess[-1] < jumps.BLOWN_UP):
            reason = f"the loss has been far above its best since step {step_text(since)}"
            return Finding(DIVERGED, since, reason, bool(jump))
    if jump:
        return jump
    if above is not None:
        since = float(block_steps[above])
        return Finding(RISING, since, f"the loss has been above its best since {step_text(since)}")
    latest = log_loss[-1] - (blocks.level[-1] - excess[-1])
    noise = 5 * smoothing.scatter_of(step, log_loss)
    if excess[-1] > max(_LEAST_RISE, 1.5 * limit) or latest > max(_LEAST_SPIKE, noise):
        reason = f"the latest loss is {np.expm1(max(latest, excess[-1])):.0%} above its best"
        return Finding(SPIKING, float(step[-1]), reason)
    return Finding(HEALTHY)


def _frozen(step: np.ndarray, log_loss: np.ndarray) -> Finding | None:
    """A loss that is printed with few digits repeats itself too, so earlier ties count."""
    ties = np.diff(log_loss) == 0
    count = int(np.argmin(np.r_[ties[::-1], False]))
    before = ties[: len(ties) - count][-20:]
    if count < DEAD_AFTER or ((before.sum() + 0.1) / (len(before) + 1)) ** count > 1e-3:
        return None
    since = float(step[-count - 1])
    return Finding(STALLED, since, f"the loss has not changed since step {step_text(since)}")


def _stepped(steps: list[tuple[float, float]], now: float) -> Finding | None:
    recent = [(at, size) for at, size in steps if at > _FORGOTTEN * now or size > _OTHER_SCALE]
    reason = listing(_moved(*each) for each in recent)
    return Finding(STEPPED, recent[-1][0], f"{reason}, and went on from there") if recent else None


def log_losses(log: Log, rows: pd.DataFrame) -> dict[str, Series]:
    """By run, from the rows of one loss. That of a perplexity is its logarithm."""
    rows = rows.sort_values("step", kind="stable")
    step, loss = rows[["step", "loss"]].to_numpy(float).T
    is_perplexity = len(rows) and log.kinds.get(rows["task"].iloc[0]) is kinds.PERPLEXITY
    log_loss = np.log(np.log(loss) if is_perplexity else loss)
    where = rows.groupby("run", sort=False).indices
    return {
        str(run): (step[where[run]], log_loss[where[run]])
        for run in rows.sort_index()["run"].unique()
    }


def of_runs(log: Log, name: str, series: dict[str, Series]) -> dict[str, Health]:
    """`series` are those of the loss `name`. The log's other signals can only add doubt."""
    rows = log.all_losses
    tasks = [task for task in rows["task"].unique() if names.is_the_objective(task)]
    others = {
        task: log_losses(log, rows[(rows["task"] == task) & (rows["loss"] > 0)])
        for task in tasks
        if names.is_held_out(task) != names.is_held_out(name) and task != name
    }
    last_losses, found = rows.groupby("run")["step"].max(), {}
    for run, (step, log_loss) in series.items():
        rates = _rates(log, run)
        health = examine(step, log_loss, rates)
        own, signs = health.finding, []
        for task, other in ((task, each[run]) for task, each in others.items() if run in each):
            finding = examine(*other, rates).finding
            trains = not names.is_held_out(task)
            if trains and finding.state == HEALTHY and own.state == DIVERGED and not own.is_abrupt:
                own = own._replace(state=RISING)  # It overfits.
            signs.append(_from_another_loss(task, finding, other))
        if last_losses[run] == log.settings.last_losses.get(run):  # Or the caller cut it short.
            signs += [_from_gradients(log, run, last_losses[run]), _silence(log, run, step)]
        order = [DIVERGED, STALLED, SPIKING, RISING, STEPPED, HEALTHY]
        worst = min(filter(None, [own, *signs]), key=lambda sign: order.index(sign.state))
        found[run] = dataclasses.replace(health, finding=worst)
    return found


def _rates(log: Log, run: str) -> Rates | None:
    logged = log.settings.rates.get(run)
    return None if logged is None else lambda steps: np.interp(steps, logged[0], logged[1])


def _from_another_loss(task: str, finding: Finding, series: Series) -> Finding | None:
    finding = finding._replace(reason=finding.reason.replace("the loss", task))
    if finding.state == DIVERGED and not names.is_held_out(task):
        return finding
    if finding.state == STALLED or finding.is_abrupt:
        return finding._replace(state=STALLED if finding.state == STALLED else SPIKING)
    latest, before = series[1][-DEAD_AFTER:], series[1][-20 * DEAD_AFTER : -DEAD_AFTER]
    is_high = finding.state == SPIKING and len(before) and has_diverged(latest.min() - before.max())
    return finding if is_high else None


def _from_gradients(log: Log, run: str, last_loss: float) -> Finding | None:
    step, norm = log.settings.gradient_norms.get(run, np.empty((2, 0)))
    if count := int(np.argmin(np.r_[~np.isfinite(norm[::-1]), False])):
        since = float(step[-count])
        is_dead = count >= DEAD_AFTER and step[-1] - since >= _SKIPPED_STEPS
        is_dead = is_dead and last_loss < step[-DEAD_AFTER]
        reason = f"the gradient norm has been NaN since step {step_text(since)}"
        return Finding(DIVERGED if is_dead else SPIKING, since, reason, True)
    latest, before = norm[-DEAD_AFTER:], norm[-20 * DEAD_AFTER : -DEAD_AFTER]
    if len(before) and (usual := np.median(before)) > 0:
        if not latest.any():
            return Finding(STALLED, step[-DEAD_AFTER], "the gradient norm is 0")
        if latest.min() > _EXPLODED * usual:
            reason = f"the gradient norm is {latest.min() / usual:.0f} times its usual size"
            return Finding(SPIKING, step[-DEAD_AFTER], reason)
    return None


def _silence(log: Log, run: str, step: np.ndarray) -> Finding | None:
    now = float(step[-1])
    if run in log.settings.idle and now < 0.97 * log.planned_end.get(run, np.inf):
        return Finding(STALLED, now, f"its log has stopped growing at step {step_text(now)}")
    lasts = log.settings.last_steps.get(run, np.empty(0))
    reached = lasts[lasts <= _OTHER_COUNTER * now].max(initial=now)
    waits = np.diff(step)[-5:] if len(step) > 1 else step
    # Where each row had a loss, blank ones are missed however near they follow.
    rows = log.settings.last_rows.get(run, np.empty(0))
    before = rows[rows <= now]
    is_blank = np.sum(rows > now) >= DEAD_AFTER <= len(before) and np.isin(before, step).all()
    is_overdue = reached - now > _OVERDUE * max(np.median(waits), waits[-1])
    if not (is_overdue or (is_blank and reached > now)):
        return None
    reason = (
        f"no loss has come since step {step_text(now)}, and the log reaches {step_text(reached)}"
    )
    return Finding(STALLED, now, reason)


def diverged_at(found: dict[str, Health]) -> dict[str, float]:
    return {run: each.finding.since for run, each in found.items() if each.state == DIVERGED}


def sentences(found: dict[str, Health]) -> list[str]:
    """One for each state but the sound ones, and but divergence, which callers word themselves."""
    remedies = {
        STALLED: "Check that the job is alive.",
        SPIKING: "Look again after a few more values.",
        RISING: "It may overfit. The forecast assumes that it rises no further.",
        STEPPED: "The forecast is on the new level, and the step is not taken for a trend.",
    }
    said = []
    for state, remedy in remedies.items():
        own = [
            f"{run}: {each.finding.reason}" for run, each in found.items() if each.state == state
        ]
        said += [f"{state.capitalize()}. {listing(own, 3, '; ')}. {remedy}"] * bool(own)
    return said


def behind_scores(log: Log) -> dict[str, Health]:
    """For one who asks about scores, by the training loss or else by a validation loss."""
    rows = log.all_losses
    tasks = sorted(filter(names.is_the_objective, rows["task"].unique()), key=names.is_held_out)
    if not tasks:
        return {}
    own = rows[(rows["task"] == tasks[0]) & (rows["loss"] > 0)]
    found = of_runs(log, tasks[0], log_losses(log, own))
    # A classifier's validation loss often creeps up while its accuracy still gains.
    creeps = (RISING, SPIKING, DIVERGED) if names.is_held_out(tasks[0]) else ()
    return {
        run: each
        for run, each in found.items()
        if each.state != HEALTHY and (each.finding.is_abrupt or each.state not in creeps)
    }
