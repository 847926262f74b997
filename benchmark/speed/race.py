"""Time whole commands of plainrl's scripts and their peers on the same work, taking turns. Linux only.

    python benchmark/speed/race.py ppo-cartpole --repeats 3

The cases are in speed.toml. The peers need uv, which installs them on first use. steady.py gives closer ratios of
steady rates, in less time.
"""

import dataclasses
import json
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

from plainrl.benchmark.suites.flags import command_line

HERE = Path(__file__).parent
CASES = tomllib.loads((HERE / "speed.toml").read_text("utf-8"))
PEERS = {
    "sb3": "peers/stable_baselines.py",
    "sbx": "peers/stable_baselines.py",
    "sb3-contrib": "peers/recurrent_ppo.py",
    "rejax": "peers/rejax_ppo.py",
    "rsl_rl": "peers/rsl_rl_ppo.py",
}
ENVS_ALONE = ("gymnasium", "envpool")


@dataclasses.dataclass(frozen=True)
class Options:
    cases: tyro.conf.Positional[tuple[str, ...]] = tuple(CASES)  # Tables of speed.toml
    only: tuple[str, ...] = ()  # Time these scripts and peers alone
    repeats: int = 3  # Turns that each entrant takes
    unpinned: bool = False  # Leave every entrant all the cores


class Timing(NamedTuple):
    steps_per_second: float
    seconds: float
    start_up: float  # Seconds that the steady rate doesn't explain: imports, compiling, warm-up and exit.
    peak_megabytes: float


def command(name: str, algorithm: str, flags: dict[str, Any], folder: str) -> list[str]:
    if name in PEERS:
        script = str(HERE / PEERS[name])
        return ["uv", "run", "--quiet", "--compile-bytecode", "--script", script, name, algorithm, json.dumps(flags)]
    if name in ENVS_ALONE:
        return [sys.executable, str(HERE / "envs_alone.py"), name, json.dumps(flags)]
    quiet = {"run_dir": folder, "eval_episodes": 0, "save_model": False}
    return [sys.executable, "-m", f"plainrl.{name}", *command_line(quiet | flags)]


def run_measured(name: str, words: list[str], variables: dict[str, str]) -> tuple[str, float, float]:
    """A command's output, its seconds and its peak megabytes. Exits if it fails."""
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True, env=variables) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)  # Popen's own wait doesn't give the memory.
        seconds = time.perf_counter() - started
        if status:
            errors.seek(0)
            sys.exit(f"{name} failed:\n{errors.read()}")
    return output, seconds, usage.ru_maxrss / 1024


def confined(cores: int | None, place: int = 0) -> tuple[list[str], dict[str, str]]:
    """The words before a command, and its environment, that give it that many cores and no GPU. None does neither.

    Commands with different `place`s get different cores, as far as those go round.
    """
    if not cores:
        return [], dict(os.environ)
    usable = sorted(os.sched_getaffinity(0), reverse=True)
    allowed_cores = (usable[place % len(usable) :] + usable)[:cores]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(cores)}
    return ["taskset", "--cpu-list", ",".join(map(str, allowed_cores))], variables


def time_once(algorithm: str, name: str, cores: int | None = 1, cache: str | None = None, **flags: Any) -> Timing:
    """`cache` is "empty" for a script's first run on a machine, with nothing compiled. Otherwise it is the user's."""
    pinning, variables = confined(cores)
    with tempfile.TemporaryDirectory() as folder:
        if cache == "empty":
            variables["XDG_CACHE_HOME"] = folder
        words = pinning + command(name, algorithm, flags, folder)
        output, seconds, peak_megabytes = run_measured(name, words, variables)
        # A script saves a result for each seed, and a peer prints its own last.
        texts = [path.read_text() for path in Path(folder).rglob("result.json")] or output.splitlines()[-1:]
    results = [json.loads(text) for text in texts]
    result = results[0] | {key: sum(one[key] for one in results) for key in ("global_step", "sps")}

    steady_steps = result["global_step"] - flags.get("learning_starts", 0)
    start_up = seconds - steady_steps / result["sps"]
    return Timing(result["sps"], seconds, start_up, peak_megabytes)


def median_timing(turns: list[Timing]) -> Timing:
    return Timing(*(statistics.median(values) for values in zip(*turns)))


def table_row(label: str, turns: list[Timing], baseline_rates: dict[str, float]) -> dict[str, str]:
    """An entrant's cells, by their headings."""
    median = median_timing(turns)
    rates = [turn.steps_per_second for turn in turns]
    row = {"": label, "Steps/s": f"{median.steps_per_second:,.0f}", "Range": f"{min(rates):,.0f}-{max(rates):,.0f}"}
    for baseline, rate in baseline_rates.items():
        row[f"x {baseline}"] = f"{median.steps_per_second / rate:.2f}"
    row["Start-up, s"] = f"{median.start_up:.1f}"
    row["Peak MB"] = f"{median.peak_megabytes:,.0f}"
    seconds = [turn.seconds for turn in turns]
    row["Whole command, s"] = f"{median.seconds:.1f} ({min(seconds):.1f}-{max(seconds):.1f})"
    return row


def table(timings: dict[str, list[Timing]], baselines: Sequence[str]) -> str:
    baseline_rates = {label: median_timing(timings[label]).steps_per_second for label in baselines if label in timings}
    rows = [table_row(label, turns, baseline_rates) for label, turns in timings.items()]
    header = list(rows[0])
    rule = ["---"] * len(header)
    body = [list(row.values()) for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *body])


def race(title: str, entrants: dict[str, dict[str, Any]], baselines: Sequence[str], repeats: int) -> None:
    """Each entrant is `time_once`'s keywords, under its label. Turn N has the seed N."""
    algorithm = title.split("-")[0]
    timings: dict[str, list[Timing]] = {label: [] for label in entrants}
    for seed in range(1, repeats + 1):
        for label, entrant in entrants.items():
            timings[label].append(time_once(algorithm, seed=seed, **entrant))
    print(f"\n{title}\n\n{table(timings, baselines)}", flush=True)


def choose_entrants(case: dict[str, Any], only: Sequence[str]) -> dict[str, dict[str, Any]]:
    entrants = {}
    for label, own_flags in case["entrants"].items():
        name = label.split()[0]
        if not only or name in only:
            entrants[label] = case.get("flags", {}) | {"name": name} | own_flags
    return entrants


def require_cases(titles: Sequence[str]) -> None:
    unknown = set(titles) - CASES.keys()
    if unknown:
        sys.exit(f"No such case: {', '.join(unknown)}. Choose from {', '.join(CASES)}.")


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    require_cases(options.cases)
    if options.repeats < 1:
        sys.exit("--repeats must be 1 or more.")
    for title in options.cases:
        case = CASES[title]
        entrants = choose_entrants(case, options.only)
        if options.unpinned:
            entrants = {label: entrant | {"cores": None} for label, entrant in entrants.items()}
        if entrants:
            race(title, entrants, case.get("baselines", ["sb3", "sbx"]), options.repeats)


if __name__ == "__main__":
    main()
