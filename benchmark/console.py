"""How the sweep, the search and the report meet a terminal."""

import contextlib
import io
import sys
from collections.abc import Iterator

from plainrl.__main__ import missing_module
from plainrl.benchmark.settings import SweepError


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """A fault that needs no traceback ends the program with its message."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows can't take every user's names.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (SweepError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "submitit":  # Any other is a fault in a user's own module.
            raise
        sys.exit(f"error: {missing_module(error)}")
    except KeyboardInterrupt:
        sys.exit(130)  # As a shell reports Ctrl-C.
