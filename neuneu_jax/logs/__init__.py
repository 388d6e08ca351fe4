"""A released import path. Logs are read by `foretrain.logs`."""

from foretrain.logs import Log, LogLike, read_log

__all__ = ["Log", "LogLike", "read_log"]
