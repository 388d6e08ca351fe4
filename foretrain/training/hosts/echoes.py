"""Keeps Orbax from repeating a failure, in processes that are foretrain's own."""

import functools
import logging
import sys
from typing import Any


@functools.cache
def silence_echoes() -> None:
    """A failed save reaches us as one exception. Its other writes in flight would each repeat it.

    This changes the whole process, so only the command and its workers call it.
    """
    import absl.logging

    absl.logging.get_absl_logger().setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(lambda record: "never retrieved" not in str(record.msg))
    report = sys.unraisablehook

    def unless_an_echo(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = unless_an_echo
