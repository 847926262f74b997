"""What the report's tables say."""

import collections
import csv
import math
import re
from pathlib import Path
from typing import Any

from plainrl.benchmark.estimates import Estimate, interquartile_mean, mean_with_interval, normalize
from plainrl.benchmark.formats import Figures, Table
from plainrl.benchmark.runs import Cells, Run, differing_flags

METRICS = {"train": "Training", "eval": "Evaluation"}
FAR_BELOW = 0.25  # A share of the training return's size.


def scores(runs: list[Run], metric: str) -> list[float]:
    return [run.returns[metric] for run in runs if metric in run.returns]


def finished(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.status == "finished"]


def plus_minus(value: float, margin: float) -> Figures:
    """Four significant figures, or whole numbers from 1000 on."""
    size = abs(value) if math.isnan(margin) else max(abs(value), margin)
    decimals = max(0, 3 - math.floor(math.log10(size))) if size else 0
    return Figures(f"{value:z.{decimals}f}" + ("" if math.isnan(margin) else f" ± {margin:.{decimals}f}"))


def mean_cell(runs: list[Run], metric: str) -> str:
    if not (values := scores(runs, metric)):
        return ""
    estimate = mean_with_interval(values)
    count = f" (n={len(values)})" if len(values) < len(finished(runs)) else ""
    return Figures(plus_minus(estimate.value, estimate.high - estimate.value) + count)


def steps_cell(runs: list[Run]) -> Figures:
    budgets = sorted({run.args["total_timesteps"] for run in finished(runs)})
    return Figures(" to ".join(f"{budget:,}" for budget in budgets[:1] + budgets[1:][-1:]))


def far_below(run: Run) -> bool:
    train, evaluation = run.returns.get("train", math.nan), run.returns.get("eval", math.nan)
    return evaluation < train - FAR_BELOW * abs(train)


def mixtures(runs: list[Run]) -> dict[str, list[str]]:
    """What should be the same in all of a cell's runs and isn't, with the values."""
    started = [run for run in runs if run.args]
    found = {"scripts": {run.script_hash[:8] for run in started}}
    for library in sorted({library for run in started for library in run.versions}):
        found[f"{library} versions"] = {run.versions[library] for run in started if library in run.versions}
    for flag in differing_flags(runs):
        found[f"--{flag.replace('_', '-')}"] = {str(run.args.get(flag)) for run in started}
    return {subject: sorted(values) for subject, values in found.items() if len(values) > 1}


def remarks(runs: list[Run]) -> str:
    statuses = collections.Counter(run.status for run in runs if run.status != "finished")
    notes = [f"{count} {status}" for status, count in statuses.items()]
    if seeds := [str(run.seed) for run in runs if far_below(run)]:
        notes.append(f"low evaluation (seed {', '.join(seeds)})")
    notes += [f"mixed {subject} ({', '.join(values)})" for subject, values in mixtures(runs).items()]
    if len({run.seed for run in runs}) < len(runs):
        notes.append("repeated seed")
    return "; ".join(notes)


def score_table(cells: Cells) -> Table:
    rows = []
    for (env, variant), runs in cells.items():
        count = len(finished(runs))
        seeds = Figures(count if count == len(runs) else f"{count} of {len(runs)}")
        means = [mean_cell(runs, metric) for metric in METRICS]
        rows.append([env, variant, seeds, steps_cell(runs), *means, remarks(runs)])
    caption = (
        "The mean over finished seeds, with its 95% t-interval. Training is the mean return of a run's last 100"
        " episodes, and evaluation that of its last evaluation. An evaluation is low if it is under the run's"
        f" training return by more than {FAR_BELOW:.0%} of that return's size."
    )
    return Table("Returns", caption, ["Env", "Variant", "Seeds", "Steps", *METRICS.values(), "Remarks"], rows)


def interval_cell(estimate: Estimate) -> Figures:
    interval = "" if math.isnan(estimate.low) else f" [{estimate.low:.2f}, {estimate.high:.2f}]"
    return Figures(f"{estimate.value:.2f}{interval}")


def aggregate_table(cells: Cells) -> Table:
    """Variants are compared only on the same envs: each set that some variant has, with all that have it."""
    envs_of: dict[str, list[str]] = collections.defaultdict(list)
    runs_on: dict[str, list[Run]] = collections.defaultdict(list)
    for (env, variant), runs in cells.items():
        envs_of[variant].append(env)
        runs_on[env] += runs
    rows = []
    for envs in dict.fromkeys(tuple(envs) for envs in envs_of.values() if len(envs) > 1):
        for variant in (variant for variant in envs_of if set(envs) <= set(envs_of[variant])):
            runs = [run for env in envs for run in cells[env, variant]]
            name = ", ".join(envs) if len(envs) <= 4 else f"{envs[0]} and {len(envs) - 1} more"
            row = [name, variant, Figures(f"{len(finished(runs))} of {len(runs)}")]
            for metric in METRICS:
                pairs = [(scores(cells[env, variant], metric), scores(runs_on[env], metric)) for env in envs]
                complete = all(own for own, _ in pairs)
                row.append(interval_cell(interquartile_mean([normalize(*pair) for pair in pairs])) if complete else "")
            rows.append(row)
    caption = (
        "The interquartile mean of normalised returns, with its 95% stratified bootstrap interval. On each env and"
        " metric, 0 is the worst finished run in this report and 1 the best. A variant needs a finished run on"
        " every env for a value, and two for an interval."
    )
    return Table("Across envs", caption, ["Envs", "Variant", "Runs", *METRICS.values()], rows)


def published_match(run: Run, metric: str, published: list[dict[str, str]]) -> dict[str, str] | None:
    """The same algorithm, metric and unaltered env, in the same framework if there is a choice."""
    words = re.split("[^a-z0-9]", run.script.lower())
    framework = "jax" if "flax" in run.versions else "torch"  # EnvPool imports JAX in a torch run too.
    wanted = run.args["env_id"], metric
    rows = [row for row in published if row["algorithm"] in words and (row["env_id"], row["metric"]) == wanted]
    return None if run.args["env_kwargs"] else min(rows, key=lambda row: row["framework"] != framework, default=None)


def published_table(cells: Cells) -> Table:
    with Path(__file__).with_name("published_scores.csv").open(encoding="utf-8") as file:
        published = list(csv.DictReader(file))
    rows = []
    for (env, variant), runs in cells.items():
        for metric, label in METRICS.items():
            if scores(runs, metric) and (match := published_match(finished(runs)[0], metric, published)):
                theirs = plus_minus(float(match["mean"]), float(match["deviation"]))
                steps, source = Figures(f"{int(match['total_timesteps']):,}"), f"{match['name']} ({match['source']})"
                rows.append([env, variant, label, mean_cell(runs, metric), steps_cell(runs), theirs, steps, source])
    caption = (
        "Ours has a 95% t-interval, and the published score a standard deviation: over seeds for CleanRL, and over"
        " one agent's episodes for the RL Zoo. The budgets may differ."
    )
    header = ["Env", "Variant", "Metric", "Ours", "Steps", "Published", "Steps", "Source"]
    return Table("Beside published scores", caption, header, rows)


def unfinished_table(cells: Cells, root: Path) -> Table:
    rows = []
    for run in (run for runs in cells.values() for run in runs if run.status != "finished"):
        steps = Figures(f"{run.steps:,}" if run.steps else "")
        rows.append([run.folder.relative_to(root).as_posix(), run.status, steps, run.detail])
    caption = "These are in no mean. Steps are those up to the last logged episode."
    return Table("Runs without a result", caption, ["Folder", "Status", "Steps", "Detail"], rows)


def tidy_rows(cells: Cells, root: Path) -> list[dict[str, Any]]:
    return [
        {
            "env": run.env,
            "variant": run.variant,
            "seed": run.seed,
            "status": run.status,
            "env_id": run.args.get("env_id"),
            "steps": run.steps,
            "train_return": run.returns.get("train"),
            "eval_return": run.returns.get("eval"),
            "low_evaluation": far_below(run),
            "steps_per_second": run.steps_per_second,
            "script_hash": run.script_hash,
            "folder": run.folder.relative_to(root).as_posix(),
        }
        for runs in cells.values()
        for run in runs
    ]
