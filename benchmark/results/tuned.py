"""Writes what --preset tuned reads: for each algorithm and env id, the shipped settings that evaluated best."""

import collections
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from plainrl.benchmark.results.archives import read_archive
from plainrl.benchmark.suites.flags import as_word
from plainrl.benchmark.suites.suite import read_suite
from plainrl.extras.presets import TUNED, settings_name

# The other suites change an env's task, hold an algorithm back for a comparison, or have untuned envs.
SOURCES = (
    "panel", "quick", "classic-tuned", "mountain-car-best", "rainbow", "mujoco", "minatar", "pong", "pure-jax",
    "pure-jax-minatar",
)  # fmt: skip
LEFT_OUT = ("eval-", "torch-")  # These suit a measurement or a machine, and not an env.


def best_settings() -> dict[str, dict[str, Any]]:
    """Twins' runs with the same flags are pooled. A lone run may be lucky, so it loses to any setting with more.

    Of equal scores, the smaller budget wins.
    """
    runs: dict[tuple[str, str, str, str], list[dict[str, Any]]] = collections.defaultdict(list)
    for suite in SOURCES:
        archive = read_archive(Path(__file__).with_name(f"{suite}.jsonl"))
        for cell in read_suite(suite).cells:
            values = {flag: setting.value for flag, setting in cell.settings.items() if not flag.startswith(LEFT_OUT)}
            flags = {flag: as_word(value) if isinstance(value, dict) else value for flag, value in values.items()}
            place = settings_name(cell.script.stem), flags.pop("env-id"), suite, json.dumps(flags, sort_keys=True)
            runs[place] += [entry for key, entry in archive.items() if key[:2] == (cell.variant, cell.env)]

    ranks = {
        place: (len(entries) > 1, fmean(entry["returns"]["eval"] for entry in entries), -entries[0]["steps"])
        for place, entries in runs.items()
        if entries
    }
    best: dict[str, dict[str, Any]] = {}
    for place in sorted(ranks, key=ranks.__getitem__):  # The best comes last, and so stays.
        name, env_id, suite, text = place
        entry = {"suite": suite, "evaluation": float(f"{ranks[place][1]:.4g}"), "flags": json.loads(text)}
        best.setdefault(name, {})[env_id] = entry
    return best


if __name__ == "__main__":
    TUNED.write_text(json.dumps(best_settings(), indent=1, sort_keys=True) + "\n", "utf-8", newline="\n")
