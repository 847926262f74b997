"""Finds the published score that a run can be set beside."""

import csv
import re
from pathlib import Path

from plainrl.benchmark.runs import Run


def read_published() -> list[dict[str, str]]:
    with Path(__file__).with_name("published_scores.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def published_match(run: Run, metric: str, published: list[dict[str, str]]) -> dict[str, str] | None:
    """The same algorithm, metric and unaltered env, in the same framework if there is a choice."""
    if run.args["env_kwargs"]:
        return None
    words = re.split("[^a-z0-9]", run.script.lower())
    matches = [
        row
        for row in published
        if row["algorithm"] in words and row["env_id"] == run.args["env_id"] and row["metric"] == metric
    ]
    framework = "jax" if "flax" in run.versions else "torch"  # EnvPool imports JAX in a torch run too.
    for row in matches:
        if row["framework"] == framework:
            return row
    return matches[0] if matches else None
