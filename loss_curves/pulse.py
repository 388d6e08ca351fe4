"""Whether logs are still growing. A job that hangs logs nothing, so only the clock shows it."""

import dataclasses
import time

import numpy as np

from foretrain.logs import Log

_OVERDUE = 5  # Times the longest wait so far.


@dataclasses.dataclass
class Pulse:
    _reached: dict[str, float] = dataclasses.field(default_factory=dict)  # The step, by run.
    _grew_at: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # Times, by run.

    def noted(self, log: Log, now: float | None = None) -> Log:
        """The log, with the runs that have been quiet for too long marked as idle."""
        now, idle = time.monotonic() if now is None else now, set()
        for run, steps in log.settings.last_steps.items():
            times = self._grew_at.setdefault(run, [])
            if self._reached.get(run) != steps.max():
                self._reached[run] = steps.max()
                times.append(now)
            # The first wait began before the watch did.
            if len(times) > 2 and now - times[-1] > _OVERDUE * np.diff(times).max():
                idle.add(run)
        settings = dataclasses.replace(log.settings, idle=frozenset(idle))
        return dataclasses.replace(log, settings=settings)
