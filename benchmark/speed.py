"""Time plainrl's scripts and their peers on the same work, taking turns on the same cores. Linux only.

    python benchmark/speed.py ppo-cartpole --repeats 3

The cases are in speed.toml. The peers need uv, which installs them on first use.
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
from pathlib import Path
from typing import Any, NamedTuple

import tyro

HERE = Path(__file__).parent
CASES = tomllib.loads((HERE / "speed.toml").read_text("utf-8"))
PEERS = ("sb3", "sbx")


@dataclasses.dataclass(frozen=True)
class Options:
    cases: tyro.conf.Positional[tuple[str, ...]] = tuple(CASES)  # Tables of speed.toml
    only: tuple[str, ...] = ()  # Time these scripts and peers alone
    repeats: int = 3  # Turns that each entrant takes
    cores: int = 1  # Cores that every process is confined to


class Timing(NamedTuple):
    steps_per_second: float
    start_up: float  # Seconds that the steady rate doesn't explain: imports, compiling, warm-up and exit.
    peak_megabytes: float


def command_line(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return words


def time_once(entrant: str, algorithm: str, flags: dict[str, Any]) -> Timing:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        if entrant in PEERS:
            command = [
                "uv",
                "run",
                "--compile-bytecode",
                "--script",
                str(HERE / "peers.py"),
                entrant,
                algorithm,
                json.dumps(flags),
            ]
        else:
            words = command_line(flags | {"run_dir": folder, "eval_episodes": 0, "save_model": False})
            command = [sys.executable, "-m", f"plainrl.{entrant}", *words]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            errors.seek(0)
            sys.exit(f"{entrant} failed:\n{errors.read()}")
        report = output.splitlines()[-1] if entrant in PEERS else Path(folder, "result.json").read_text()
    rate = json.loads(report)["sps"]
    return Timing(
        rate, seconds - (flags["total_timesteps"] - flags.get("learning_starts", 0)) / rate, usage.ru_maxrss / 1024
    )


def print_table(timings: dict[str, list[Timing]]) -> None:
    medians = {entrant: Timing(*map(statistics.median, zip(*turns))) for entrant, turns in timings.items()}
    peers = [peer for peer in PEERS if peer in medians]
    columns = ["", "Steps/s", "Range", *(f"x {peer.upper()}" for peer in peers), "Start-up, s", "Peak MB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for entrant, median in medians.items():
        rates = [turn.steps_per_second for turn in timings[entrant]]
        ratios = [f"{median.steps_per_second / medians[peer].steps_per_second:.2f}" for peer in peers]
        cells = [entrant, f"{median.steps_per_second:,.0f}", f"{min(rates):,.0f}-{max(rates):,.0f}", *ratios]
        print(f"| {' | '.join(cells)} | {median.start_up:.1f} | {median.peak_megabytes:,.0f} |", flush=True)


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if unknown := set(options.cases) - CASES.keys():
        sys.exit(f"No such case: {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in options.cases:
        entrants = [entrant for entrant in CASES[name]["entrants"] if not options.only or entrant in options.only]
        timings: dict[str, list[Timing]] = {entrant: [] for entrant in entrants}
        for _ in range(options.repeats):
            for entrant in entrants:
                timings[entrant].append(time_once(entrant, name.split("-")[0], CASES[name]["flags"]))
        print(f"\n{name}\n")
        print_table(timings)


if __name__ == "__main__":
    main()
