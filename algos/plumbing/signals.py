"""Turns Ctrl-C, and a cluster's warning, into a request that a run answers when it is safe to."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

# The signal that asked to stop, and when. Like the handlers, it belongs to the whole process.
STOP_REQUESTS: list[tuple[int, float]] = []


class StopRequested(BaseException):
    """Leaves the training loop once the run is saved. No `except Exception` in an env or a script can hold it up."""


def raise_if_stopped() -> None:
    if STOP_REQUESTS:
        raise StopRequested


def note_stop_request(number: int, frame: Any) -> None:
    if not STOP_REQUESTS:
        STOP_REQUESTS.append((number, time.monotonic()))
        with contextlib.suppress(OSError):  # Not `print`, which this handler may have interrupted.
            os.write(2, b"\nStopping at the next point where the work can be saved. Ctrl-C again stops at once.\n")
    # A launcher such as `uv run` may pass on a Ctrl-C that has reached us already. That is no second press.
    elif number == signal.SIGINT and time.monotonic() > STOP_REQUESTS[0][1] + 0.3:
        raise KeyboardInterrupt


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Within the block, a signal only asks to stop. After it, the program's own handlers are back, and get it."""
    deferred_already = any(signal.getsignal(number) is note_stop_request for number in (signal.SIGINT, signal.SIGTERM))
    if deferred_already or threading.current_thread() is not threading.main_thread():  # Only that may set handlers.
        yield
        return
    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # One that is ignored, as under nohup, stays so. None is a handler from outside Python, which can't be put back.
    numbers = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous: dict[int, Any] = {number: signal.signal(number, note_stop_request) for number in numbers}
    try:
        yield
    except StopRequested:
        pass
    finally:
        for number in numbers:
            signal.signal(number, previous[number])
        received = [number for number, _ in STOP_REQUESTS]
        STOP_REQUESTS.clear()
    for caught in received:
        if callable(previous[caught]):
            previous[caught](caught, None)  # Python's own handler for Ctrl-C raises KeyboardInterrupt.
        sys.exit(128 + caught)
