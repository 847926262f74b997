"""Runs a sweep's jobs on this machine, several at a time."""

import collections
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import filelock
import psutil
from tqdm import tqdm

from plainrl.benchmark.folders import LOG, log_tail
from plainrl.benchmark.jobs import Job

CAN_PIN = hasattr(psutil.Process, "cpu_affinity")  # macOS can't.
WORKERS_FOR_EACH_GPU = 4  # Every worker holds a CUDA context, so one for each core could fill the card.


class Share(NamedTuple):
    cores: list[int]
    gpu: str | None

    def variables(self) -> dict[str, str]:
        # JAX would otherwise take three quarters of a GPU that it has to share.
        defaults = {"OMP_NUM_THREADS": str(len(self.cores)), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return defaults | os.environ | ({"CUDA_VISIBLE_DEVICES": self.gpu} if self.gpu else {})


class Active(NamedTuple):
    job: Job
    process: subprocess.Popen[bytes]
    stack: contextlib.ExitStack


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (GPU-[\w-]+)", listing)


def share_out(cores: list[int], gpus: list[str], workers: int) -> list[Share]:
    """No two workers have a core in common, until there are more workers than cores."""
    return [
        Share(cores[index % len(cores) :: workers], gpus[index % len(gpus)] if gpus else None)
        for index in range(workers)
    ]


def fraction_done(job: Job) -> float:
    """From the script's own progress bar."""
    steps = re.search(rf"(\d+)/{job.total_timesteps} \[", "".join(log_tail(job.folder, 1)))
    return int(steps[1]) / job.total_timesteps if steps else 0


@contextlib.contextmanager
def noting_stop_signals() -> Iterator[list[int]]:
    """An exception could strike between a process's start and its being noted, and leave it behind."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:  # nohup
                previous = signal.signal(number, lambda caught, _: received.append(caught))
                stack.callback(signal.signal, number, previous)
        yield received
    if received:
        raise KeyboardInterrupt


def start(job: Job, share: Share) -> Active | None:
    """None if another process has the run, or has finished it meanwhile."""
    with contextlib.suppress(filelock.Timeout), contextlib.ExitStack() as stack:
        if not job.finished:
            # In a session of its own, a run doesn't see the terminal's Ctrl-C and end as if it had failed.
            process = stack.enter_context(job.running(share.variables(), start_new_session=True))
            if CAN_PIN:
                psutil.Process(process.pid).cpu_affinity(share.cores)
            return Active(job, process, stack.pop_all())
    return None


def run_locally(jobs: list[Job], workers: int | None) -> None:
    cores = psutil.Process().cpu_affinity() if CAN_PIN else list(range(os.cpu_count() or 1))
    gpus = visible_gpus()
    workers = workers or min(len(cores), WORKERS_FOR_EACH_GPU * len(gpus) or len(cores))
    shares, waiting, failures = share_out(cores, gpus, min(workers, len(jobs))), collections.deque(jobs), 0
    active: dict[int, Active] = {}
    layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
    interval = 1 if sys.stderr.isatty() else 30
    bar = tqdm(desc="starting", total=len(jobs), bar_format=layout, mininterval=interval, miniters=0, smoothing=0)
    with noting_stop_signals() as stops, bar, contextlib.ExitStack() as cleanup:
        while (waiting or active) and not stops:
            for worker, share in enumerate(shares):
                if worker in active and active[worker].process.poll() is not None:
                    job, _, stack = active.pop(worker)
                    stack.close()
                    if job.failed:
                        failures += 1
                        bar.write(f"{job} failed: see {job.folder / LOG}", file=sys.stderr)
                while worker not in active and waiting:
                    if started := start(waiting.popleft(), share):
                        active[worker] = started
                        cleanup.push(started.stack)
            ended = len(jobs) - len(waiting) - len(active)
            bar.desc = f"{ended}/{len(jobs)} runs ended, {failures} failed, {len(active)} running"
            bar.update(min(len(jobs), ended + sum(fraction_done(run.job) for run in active.values())) - bar.n)
            time.sleep(0.2)
