"""Refusals: faults whose message says it all."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


class RunError(Exception):
    """A fault whose message says it all, so the command line shows it without a traceback."""

    flags: tuple[str, ...] = ()  # The fields of `Args` that are at fault. A sweep points to where they were set.


class OtherRunError(RunError):
    """A folder is sound, but holds another run than the one asked for."""

    def __init__(self, cause: str, advice: str = "", *flags: str) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.flags = flags


def tell_user(message: str) -> None:
    """Ctrl-C also ends a `tee` that reads our output, and the run must still be saved."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr)


def notice(message: str) -> None:
    tell_user(f"note: {message}")


def refusal(message: str, *flags: str) -> RunError:
    error = RunError(message)
    error.flags = flags
    return error


def require(condition: Any, message: str, *flags: str) -> None:
    if not condition:
        raise refusal(message, *flags)


@contextlib.contextmanager
def explaining(message: str, *kinds: type[Exception], flags: tuple[str, ...] = ()) -> Iterator[None]:
    """Turn these kinds of exception into a refusal, which quotes the start of their own text."""
    try:
        yield
    except kinds as error:
        raise refusal(f"{message} ({type(error).__name__}: {error!s:.400})", *flags) from error


def all_finite(array: np.ndarray) -> bool:
    # On a step's few numbers, `.all()` is twice as slow.
    return np.count_nonzero(np.isfinite(array)) == array.size
