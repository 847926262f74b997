"""Time plainrl's scripts and their peers on the same work, taking turns on the same cores. Linux only.

    python benchmark/speed.py ppo-cartpole --repeats 3

The cases are in speed.toml. The peers need uv, which installs them on first use.
"""

import dataclasses
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from plainrl.benchmark.flags import command_line

HERE = Path(__file__).parent
CASES = tomllib.loads((HERE / "speed.toml").read_text("utf-8"))
PEERS = {"sb3": "peer_baselines.py", "sbx": "peer_baselines.py", "rejax": "peer_rejax.py"}
ENVS_ALONE = ("gymnasium", "envpool")


@dataclasses.dataclass(frozen=True)
class Options:
    cases: tyro.conf.Positional[tuple[str, ...]] = tuple(CASES)  # Tables of speed.toml
    only: tuple[str, ...] = ()  # Time these scripts and peers alone
    repeats: int = 3  # Turns that each entrant takes


class Timing(NamedTuple):
    steps_per_second: float
    seconds: float
    start_up: float  # Seconds that the steady rate doesn't explain: imports, compiling, warm-up, evaluation and exit.
    peak_megabytes: float
    eval_return: float


def command(name: str, algorithm: str, flags: dict[str, Any], folder: str) -> list[str]:
    if name in PEERS:
        script = str(HERE / PEERS[name])
        return ["uv", "run", "--quiet", "--compile-bytecode", "--script", script, name, algorithm, json.dumps(flags)]
    if name in ENVS_ALONE:
        return [sys.executable, str(HERE / "envs_alone.py"), name, json.dumps(flags)]
    quiet = {"run_dir": folder, "eval_episodes": 0, "save_model": False}
    return [sys.executable, "-m", f"plainrl.{name}", *command_line(quiet | flags)]


def time_once(algorithm: str, name: str, cores: int | None = 1, **flags: Any) -> Timing:
    """`cores` confines the process to that many cores and hides every GPU. None does neither."""
    chosen = sorted(os.sched_getaffinity(0))[-(cores or 0) :]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        words = ["taskset", "--cpu-list", ",".join(map(str, chosen)), *command(name, algorithm, flags, folder)]
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(cores)} if cores else {}
        started = time.perf_counter()
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | variables
        ) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            errors.seek(0)
            sys.exit(f"{name} failed:\n{errors.read()}")
        saved = Path(folder, "result.json")
        result = json.loads(saved.read_text() if saved.exists() else output.splitlines()[-1])
    start_up = seconds - (result["global_step"] - flags.get("learning_starts", 0)) / result["sps"]
    eval_return = statistics.fmean(result.get("eval_returns") or [math.nan])
    return Timing(result["sps"], seconds, start_up, usage.ru_maxrss / 1024, eval_return)


def table(timings: dict[str, list[Timing]], baselines: Sequence[str]) -> str:
    medians = {label: Timing(*map(statistics.median, zip(*turns))) for label, turns in timings.items()}
    rows = []
    for label, median in medians.items():
        rates, seconds, *_, returns = zip(*timings[label])
        row = {"": label, "Steps/s": f"{median.steps_per_second:,.0f}", "Range": f"{min(rates):,.0f}-{max(rates):,.0f}"}
        for baseline in filter(medians.__contains__, baselines):
            row[f"x {baseline}"] = f"{median.steps_per_second / medians[baseline].steps_per_second:.2f}"
        row |= {"Start-up, s": f"{median.start_up:.1f}", "Peak MB": f"{median.peak_megabytes:,.0f}"}
        if not math.isnan(median.eval_return):
            row["Whole command, s"] = f"{median.seconds:.1f} ({min(seconds):.1f}-{max(seconds):.1f})"
            row["Evaluations"] = ", ".join(f"{value:.0f}" for value in returns)
        rows.append(row)
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def race(title: str, entrants: dict[str, dict[str, Any]], baselines: Sequence[str], repeats: int) -> None:
    """Each entrant is `time_once`'s keywords, under its label. Turn N has the seed N."""
    timings: dict[str, list[Timing]] = {label: [] for label in entrants}
    for seed in range(1, repeats + 1):
        for label, entrant in entrants.items():
            timings[label].append(time_once(title.split("-")[0], seed=seed, **entrant))
    print(f"\n{title}\n\n{table(timings, baselines)}", flush=True)


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if unknown := set(options.cases) - CASES.keys():
        sys.exit(f"No such case: {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    if options.repeats < 1:
        sys.exit("--repeats must be 1 or more.")
    for title in options.cases:
        entrants = {
            label: CASES[title].get("flags", {}) | {"name": label.split()[0]} | own
            for label, own in CASES[title]["entrants"].items()
            if not options.only or label.split()[0] in options.only
        }
        if entrants:
            race(title, entrants, CASES[title].get("baselines", ["sb3", "sbx"]), options.repeats)


if __name__ == "__main__":
    main()
