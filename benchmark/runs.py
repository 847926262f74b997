"""Reads a folder of runs, finished or not, and groups them into cells: one for each variant on each env."""

import collections
import dataclasses
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from plainrl.benchmark.folders import FAILURE, JOB, log_tail, read_json

RETURN_TAG = "charts/episodic_return"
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
    # Columns: the step, the seconds and the return at each training episode's end.
    episodes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 3)))


Cells = dict[tuple[str, str], list[Run]]  # By env and variant.


def records(path: Path) -> Iterator[bytes]:
    """An event file's whole records. TensorBoard's reader checks sums in Python, which is many times slower."""
    content, position = path.read_bytes(), 0
    while position + 12 <= len(content):
        start = position + 12
        end = start + struct.unpack_from("<Q", content, position)[0]
        if end + 4 > len(content) or end == start:  # Still being written, or cut short by a kill.
            return
        yield content[start:end]
        position = end + 4


def read_episodes(folder: Path) -> np.ndarray:
    """Each start of a run has its own file, so the time for which it was stopped can be left out."""
    rows, earlier = [], 0.0
    for path in sorted(folder.glob("events.out.tfevents.*")):
        first, seconds = None, earlier
        for event in map(Event.FromString, records(path)):
            first = first or event.wall_time
            seconds = earlier + event.wall_time - first
            rows += [(event.step, seconds, item.simple_value) for item in event.summary.value if item.tag == RETURN_TAG]
        earlier = seconds
    return np.array(rows).reshape(-1, 3)


def fill_in(run: Run) -> None:
    if job := read_json(run.folder / JOB):
        run.variant, run.env, run.seed, run.script, run.index = (
            job[key] for key in ("variant", "env", "seed", "script", "index")
        )
    if started := not job or (run.folder / "config.json").exists():
        config = json.loads((run.folder / "config.json").read_bytes())
        run.args, run.versions, run.script_hash = config["args"], config["versions"], config["script_hash"]
        options = run.args["env_kwargs"] = json.loads(run.args["env_kwargs"])
        if not job:
            run.env = run.args["env_id"] + (f" {json.dumps(options, sort_keys=True)}" if options else "")
            run.variant, run.script, run.seed = run.args["exp_name"], run.args["exp_name"], run.args["seed"]
    run.episodes = read_episodes(run.folder)
    if result := read_json(run.folder / "result.json"):
        run.steps, run.steps_per_second = result["global_step"], result["sps"]
        scores = {"train": result["train_return"], "eval": fmean(result["eval_returns"] or [np.nan])}
        run.returns = {metric: score for metric, score in scores.items() if score is not None and np.isfinite(score)}
        run.status = "finished"
        return
    run.steps = int(run.episodes[-1, 0]) + 1 if len(run.episodes) else None
    if (run.folder / FAILURE).exists():
        last_line = "".join(log_tail(run.folder, 1))
        run.status, run.detail = "failed", f"Status {(run.folder / FAILURE).read_text()}. {last_line:.300}"
    else:
        run.status = "unfinished" if started else "not started"


def read_run(folder: Path) -> Run:
    run = Run(folder, variant=folder.name)
    try:
        fill_in(run)
    except Exception as error:  # Whatever is wrong with one run, it is listed and the others are still reported.
        run.status, run.detail, run.returns = "unreadable", f"{type(error).__name__}: {error!s:.300}", {}
    return run


def differing_flags(runs: list[Run]) -> list[str]:
    tables = [run.args for run in runs if run.args]
    flags = dict.fromkeys(flag for table in tables for flag in table if not INCIDENTAL_FLAGS.fullmatch(flag))
    return [flag for flag in flags if any(table.get(flag) != tables[0].get(flag) for table in tables)]


def group(runs: list[Run]) -> Cells:
    cells: Cells = collections.defaultdict(list)
    for run in runs:
        cells[run.env, run.variant].append(run)
    return dict(cells)


def read_cells(root: Path) -> Cells:
    """In the suite's order. Runs that were started by hand come last, and are told apart by their flags."""
    markers = (JOB, "result.json", "events.out.tfevents.*")
    runs = [read_run(folder) for folder in sorted({path.parent for name in markers for path in root.rglob(name)})]
    for namesakes in group([run for run in runs if run.index is None]).values():
        if flags := differing_flags(namesakes):
            for run in namesakes:
                run.variant += f" ({', '.join(f'{flag}={run.args.get(flag)}' for flag in flags)})"
    runs.sort(key=lambda run: (run.index is None, run.index or 0, run.variant, run.env, run.seed or 0))
    env_order = {env: rank for rank, env in enumerate(dict.fromkeys(run.env for run in runs))}
    return group(sorted(runs, key=lambda run: env_order[run.env]))
