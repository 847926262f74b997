"""Reads a folder of runs, finished or not, and groups them into cells: one for each variant on each env."""

import collections
import dataclasses
import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from plainrl.benchmark.event_files import STEP, read_episodes
from plainrl.benchmark.folders import CONFIG, FAILURE, JOB, RESULT, log_tail, read_json
from plainrl.benchmark.progress import recorded_error

# Flags that leave what is measured as it was. Runs that differ only in these are repeats of one experiment.
INCIDENTAL_FLAGS = re.compile(
    "seed|run_dir|exp_name|cuda|compile|torch_.+|log_.+|track|wandb_.+|checkpoint_frequency|save_model"
    "|eval_frequency|eval_episodes|capture_video"
)


@dataclasses.dataclass
class Run:
    folder: Path
    variant: str
    env: str = "unknown"
    seed: int | None = None
    status: str = "unreadable"  # Or finished, failed, unfinished or not started.
    detail: str = ""
    index: int | None = None  # Its place in its sweep, if it had one.
    script: str = ""
    script_hash: str = ""
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    steps: int | None = None
    steps_per_second: float | None = None
    returns: dict[str, float] = dataclasses.field(default_factory=dict)  # `train` and `eval`, if it has them.
    # As `read_episodes` gives them.
    episodes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 3)))


Cells = dict[tuple[str, str], list[Run]]  # By env and variant.


def fill_in_job(run: Run, job: dict[str, Any]) -> None:
    run.variant = job["variant"]
    run.env = job["env"]
    run.seed = job["seed"]
    run.script = job["script"]
    run.index = job["index"]


def fill_in_config(run: Run, config: dict[str, Any]) -> None:
    run.args = config["args"] | {"env_kwargs": json.loads(config["args"]["env_kwargs"])}
    run.versions = config["versions"]
    run.script_hash = config["script_hash"]


def name_from_flags(run: Run) -> None:
    """For a run that was started by hand, which no suite has named."""
    run.variant = run.args["exp_name"]
    run.script = run.args["exp_name"]
    run.seed = run.args["seed"]
    run.env = run.args["env_id"]
    if run.args["env_kwargs"]:
        run.env += " " + json.dumps(run.args["env_kwargs"], sort_keys=True)


def fill_in_result(run: Run, result: dict[str, Any]) -> None:
    run.steps = result["global_step"]
    run.steps_per_second = result["sps"]
    scores = {"train": result["train_return"], "eval": fmean(result["eval_returns"] or [np.nan])}
    run.returns = {metric: score for metric, score in scores.items() if score is not None and np.isfinite(score)}
    run.status = "finished"


def fill_in_unfinished(run: Run) -> None:
    if len(run.episodes):
        run.steps = int(run.episodes[-1, STEP]) + 1
    error = recorded_error(run.folder)
    if (run.folder / FAILURE).exists():
        exit_status = (run.folder / FAILURE).read_text()
        reason = error or "".join(log_tail(run.folder, 1))
        run.status = "failed"
        run.detail = f"Status {exit_status}. {reason:.300}"
    elif error:  # It was started by hand, so there is no exit status.
        run.status = "failed"
        run.detail = f"{error:.300}"
    elif run.args:
        run.status = "unfinished"
    else:
        run.status = "not started"


def fill_in(run: Run) -> None:
    job = read_json(run.folder / JOB)
    if job:
        fill_in_job(run, job)
    if not job or (run.folder / CONFIG).exists():
        fill_in_config(run, json.loads((run.folder / CONFIG).read_bytes()))
    if not job:
        name_from_flags(run)
    run.episodes = read_episodes(run.folder)
    result = read_json(run.folder / RESULT)
    if result:
        fill_in_result(run, result)
    else:
        fill_in_unfinished(run)


def read_run(folder: Path) -> Run:
    run = Run(folder, variant=folder.name)
    try:
        fill_in(run)
    except Exception as error:  # Whatever is wrong with one run, it is listed and the others are still reported.
        run.status = "unreadable"
        run.detail = f"{type(error).__name__}: {error!s:.300}"
        run.returns = {}
    return run


def differing_flags(runs: list[Run]) -> list[str]:
    tables = [run.args for run in runs if run.args]
    flags = dict.fromkeys(flag for table in tables for flag in table if not INCIDENTAL_FLAGS.fullmatch(flag))
    return [flag for flag in flags if any(table.get(flag) != tables[0].get(flag) for table in tables)]


def tell_apart(namesakes: list[Run]) -> None:
    """Adds the flags in which the runs differ to their variant's name."""
    flags = differing_flags(namesakes)
    if not flags:
        return
    for run in namesakes:
        settings = ", ".join(f"{flag}={run.args.get(flag)}" for flag in flags)
        run.variant += f" ({settings})"


def group(runs: list[Run]) -> Cells:
    cells: Cells = collections.defaultdict(list)
    for run in runs:
        cells[run.env, run.variant].append(run)
    return dict(cells)


def read_cells(root: Path) -> Cells:
    """In the suite's order. Runs that were started by hand come last, and are told apart by their flags."""
    markers = (JOB, RESULT, "events.out.tfevents.*")
    folders = {path.parent for marker in markers for path in root.rglob(marker)}
    runs = [read_run(folder) for folder in sorted(folders)]

    started_by_hand = [run for run in runs if run.index is None]
    for namesakes in group(started_by_hand).values():
        tell_apart(namesakes)

    runs.sort(key=lambda run: (run.index is None, run.index or 0, run.variant, run.env, run.seed or 0))
    envs = dict.fromkeys(run.env for run in runs)
    env_ranks = {env: rank for rank, env in enumerate(envs)}
    runs.sort(key=lambda run: env_ranks[run.env])
    return group(runs)
