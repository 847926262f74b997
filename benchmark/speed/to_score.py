"""Race plainrl's scripts and their peers to a score: whole commands, on every core, one at a time.

    python benchmark/speed/to_score.py ppo-lunarlander

The clock runs from the command's start to its first evaluation at the target. It stands still during evaluations,
so that they cost both sides the same. The races are in to_score.toml. The peers need uv, which installs them.
"""

import dataclasses
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from plainrl.benchmark.suites.flags import command_line

HERE = Path(__file__).parent
RACES = tomllib.loads((HERE / "to_score.toml").read_text("utf-8"))
PEERS = "sb3", "sbx"
ZOO = ["uv", "run", "--quiet", "--compile-bytecode", "--script", str(HERE / "peers/zoo.py")]
EVAL_EPISODES = 10
FIRST_SEED = 701  # No setting was chosen on these.
SECONDS_ALLOWED = 750  # After these a seed has lost. A cheetah on its back would hold the race up for hours.


@dataclasses.dataclass(frozen=True)
class Options:
    races: tyro.conf.Positional[tuple[str, ...]]  # Tables of to_score.toml
    only: tuple[str, ...] = ()  # Race these scripts and peers alone


class Arrival(NamedTuple):
    seconds: float
    step: float


NEVER = Arrival(math.inf, math.inf)


def command(race: dict[str, Any], label: str, seed: int, folder: str) -> list[str]:
    name = label.split()[0]
    shared = {key: race[key] for key in ("env_id", "eval_frequency")} | {"eval_episodes": EVAL_EPISODES, "seed": seed}
    if name in PEERS:
        zoo = {} if label.endswith(" defaults") else race["zoo"]
        return [*ZOO, name, json.dumps(shared), json.dumps(zoo | race["entrants"][label])]
    flags = command_line(shared | race["entrants"][label] | {"run_dir": folder})
    return [sys.executable, "-m", "plainrl.benchmark.speed.peers.plainrl_scores", name, *flags]


def run_to_score(race: dict[str, Any], label: str, seed: int) -> Arrival:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        words = command(race, label, seed, folder)
        scores = []
        started = time.perf_counter()
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(words, text=True, bufsize=1, **streams) as process:  # Closing its stdin ends it.
            assert process.stdin and process.stdout
            for line in process.stdout:
                if line.startswith("score "):
                    step, score, evaluation_seconds = map(float, line.split()[1:])
                    started += evaluation_seconds
                    seconds = time.perf_counter() - started
                    scores.append(score)
                    if seconds > SECONDS_ALLOWED:
                        break
                    if score >= race["target"]:
                        return Arrival(seconds, step)
                    process.stdin.write("\n")
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{label} failed:\n{errors.read()}")
    print(f"{label}, seed {seed}, fell short with {[round(score) for score in scores]}", file=sys.stderr)
    return NEVER


def figure(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}"


def lead(ours: Arrival, peers: list[Arrival]) -> str:
    """Beside a peer that never gets there, only a lower bound is known."""
    if ours == NEVER or not peers:
        return ""
    best = min(peers)
    return f"over {SECONDS_ALLOWED / ours.seconds:.1f}" if best == NEVER else f"{best.seconds / ours.seconds:.1f}"


def table(arrivals: dict[str, list[Arrival]]) -> str:
    """A seed that never gets there is the slowest of its median. A torch script meets SB3's best, a JAX one SBX's."""
    medians = {label: Arrival(*map(statistics.median, zip(*seeds))) for label, seeds in arrivals.items()}
    lines = ["| Entrant | Seconds | Each seed | Steps | Times sooner than its peer |", "|---|--:|---|--:|--:|"]
    for label, median in medians.items():
        library = "sbx" if "jax" in label else "sb3"
        peers = [other for name, other in medians.items() if name.startswith(library)]
        times = "" if label.startswith(PEERS) else lead(median, peers)
        seeds = "; ".join(figure(arrival.seconds) for arrival in arrivals[label])
        lines.append(f"| {label} | {figure(median.seconds)} | {seeds} | {figure(median.step)} | {times} |")
    return "\n".join(lines)


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if unknown := set(options.races) - RACES.keys():
        sys.exit(f"No such race: {', '.join(unknown)}. Choose from {', '.join(RACES)}.")
    for title in options.races:
        race = RACES[title]
        labels = [label for label in race["entrants"] if not options.only or label.split()[0] in options.only]
        if not labels:
            sys.exit(f"--only names no entrant of {title}, which has {', '.join(race['entrants'])}.")
        if any(label.startswith(PEERS) for label in labels):  # With no arguments it only installs.
            subprocess.run(ZOO, check=True)
        arrivals: dict[str, list[Arrival]] = {label: [] for label in labels}
        for seed in range(FIRST_SEED, FIRST_SEED + race["seeds"]):
            for label in labels:  # In turns, so that a machine whose speed drifts slows them alike.
                arrivals[label].append(run_to_score(race, label, seed))
                print(f"{title}, {label}, seed {seed}: {arrivals[label][-1]}", file=sys.stderr)
        print(f"\n{title}\n\n{table(arrivals)}", flush=True)


if __name__ == "__main__":
    main()
