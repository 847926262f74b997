"""Hands a script's own parts to the plumbing that trains many seeds at once."""

from __future__ import annotations

from .binding import this_script
from .protocols import Args
from .seed_runs import ScriptRuns


class Runs(ScriptRuns):
    def __init__(self, args: Args) -> None:
        super().__init__(this_script(), args)
