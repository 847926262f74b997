"""Submits a sweep's jobs to Slurm, as arrays that requeue themselves."""

import contextlib
import dataclasses
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import submitit

from plainrl.benchmark.jobs import Job
from plainrl.benchmark.suite import Suite, SweepError, require

JOB_ID = "slurm-job.txt"
ARRAY_SIZE = 1000  # Slurm's default limit is 1001.
MAX_TIMEOUTS = 50  # A run that never reaches a checkpoint in time must not come back for ever.
DEFAULTS = {"job_name": "plainrl", "time": 240, "stderr_to_stdout": True}


def ignore_warnings() -> None:
    """Slurm signals every process of a job. If the run died of that, the job would fail and not be requeued."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)


@dataclasses.dataclass
class Task(submitit.helpers.Checkpointable):
    """submitit requeues a Checkpointable by calling it again, and the script then finds its own checkpoint."""

    job: Job

    def __call__(self) -> None:
        with contextlib.suppress(filelock.Timeout), self.job.running({}, preexec_fn=ignore_warnings) as process:
            process.wait()
        if self.job.failed:
            raise SweepError(self.job.failure())


def make_executor(suite: Suite, out: Path) -> submitit.SlurmExecutor:
    require(shutil.which("srun"), "--slurm", "srun is not on the PATH. Run this on a cluster's login node.")
    require("%" not in str(out.absolute()), "--out", "Slurm reads % in a path as a pattern. Choose another folder.")
    executor = submitit.SlurmExecutor(out / ".slurm", max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(**DEFAULTS)
    for key, (value, place) in suite.slurm.items():
        if key == "time":
            # sbatch would take "04:00:00", but submitit would fail on it hours later, when it came to requeue.
            require(type(value) is int and value > 0, place, "This must be a whole number of minutes.")
        texts = value.values() if isinstance(value, dict) else [value]
        require(not any("\n" in str(text) for text in texts), place, "This must be on one line.")
        try:
            executor.update_parameters(**{key.replace("-", "_"): value})
        except (ValueError, TypeError) as error:
            raise SweepError(f"{place}: {error}") from error
    return executor


def queued_ids() -> set[str]:
    """From squeue, because submitit's own job states need accounting, and are wrong after a requeue."""
    listing = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True)
    require(listing.returncode == 0, "squeue", listing.stderr.strip())
    return set(listing.stdout.split())


def is_queued(job: Job, queued: set[str]) -> bool:
    record = job.folder / JOB_ID
    return record.exists() and record.read_text() in queued


def submit(jobs: list[Job], executor: submitit.SlurmExecutor) -> None:
    queued = queued_ids()
    due = [job for job in jobs if not is_queued(job, queued)]
    for job in due:
        if job.failed:
            print(job.failure(), file=sys.stderr)
    for first in range(0, len(due), ARRAY_SIZE):
        batch = due[first : first + ARRAY_SIZE]
        try:
            handles = executor.submit_array([Task(job) for job in batch])
        except submitit.core.utils.FailedJobError as error:
            raise SweepError(f"sbatch refused the jobs. Check the suite's [slurm] table. {error}") from error
        for job, handle in zip(batch, handles):
            (job.folder / JOB_ID).write_text(handle.job_id)
        array_id = handles[0].job_id.partition("_")[0]
        print(f"Slurm job {array_id}")
    print(f"{len(due)} submitted, {len(jobs) - len(due)} already in the queue.")
