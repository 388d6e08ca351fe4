"""Any trainer's or evaluation tool's log, read into runs, steps and metrics."""

from foretrain.logs.log import Log
from foretrain.logs.reading import LogLike, read_log

__all__ = ["Log", "LogLike", "read_log"]
