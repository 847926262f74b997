"""One run of a sweep, as a process. The local workers and the Slurm jobs both start it this way."""

import contextlib
import dataclasses
import os
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import psutil

from plainrl.benchmark.folders import FAILURE, LOG, log_tail, read_json


@dataclasses.dataclass(frozen=True)
class Job:
    variant: str
    env: str
    seed: int
    folder: Path
    script: Path
    flags: list[str]
    total_timesteps: int
    import_paths: list[str]

    def __str__(self) -> str:
        return f"{self.variant} on {self.env}, seed {self.seed}"

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script.absolute()), *self.flags]

    @property
    def finished(self) -> bool:
        return read_json(self.folder / "result.json").get("global_step", 0) >= self.total_timesteps

    @property
    def failed(self) -> bool:
        return (self.folder / FAILURE).exists() and not self.finished

    def failure(self) -> str:
        heading = f"{self} failed with status {(self.folder / FAILURE).read_text()}. The end of {self.folder / LOG}:"
        return heading + "\n" + textwrap.indent("\n".join(log_tail(self.folder, 12)), "    ")

    @contextlib.contextmanager
    def running(self, variables: dict[str, str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Starts the run, or raises filelock.Timeout if it is running elsewhere. Leaving the block kills it."""
        with filelock.FileLock(self.folder / ".job.lock", blocking=False):
            # The script's own lock: it is held by a run that was started by hand, or has outlived its sweep.
            with filelock.FileLock(self.folder / ".lock", blocking=False):
                (self.folder / FAILURE).unlink(missing_ok=True)
            paths = os.pathsep.join(filter(None, [*self.import_paths, os.environ.get("PYTHONPATH")]))
            variables = os.environ | variables | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
            with (self.folder / LOG).open("a", encoding="utf-8") as log:
                print(f"\n$ {shlex.join(self.command)}", file=log, flush=True)
                process = subprocess.Popen(
                    self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, **options
                )
            try:
                yield process
            finally:
                if process.poll() is None:
                    kill_family(process)
                elif not self.finished:
                    (self.folder / FAILURE).write_text(str(process.returncode))


def kill_family(process: subprocess.Popen[bytes]) -> None:
    """A script needs no warning: it loses only the steps since its last checkpoint."""
    parent = psutil.Process(process.pid)
    parent.suspend()  # So that it starts no new child after they are listed.
    for member in [*parent.children(recursive=True), parent]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
