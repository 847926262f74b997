"""The report's comparisons between variants, its further curves, and its archives."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import PPO, ROOT, curves
from report_support import copy_of, write_run
from scipy import stats
from sweep_support import dry_run, own_import_path  # noqa: F401

from plainrl.benchmark import archived_runs, comparison_figures, comparisons, estimates, figures, report, tables
from plainrl.benchmark.archives import read_archive
from plainrl.benchmark.results_page import compose
from plainrl.benchmark.runs import read_cells
from plainrl.benchmark.suite import read_suite, read_toml

RESULTS = ROOT / "benchmark/results"


def write_scores(scores):
    for (variant, env), values in scores.items():
        for seed, value in enumerate(values):
            write_run(variant, seed, value, env=env)
    return read_cells(Path("runs"))


def test_the_probability_of_improvement_is_a_mean_over_shared_envs_with_ties_at_half():
    cells = write_scores(
        {("a", "x"): [1, 3], ("a", "y"): [0, 0], ("b", "x"): [2, 3], ("b", "y"): [5, 6, 7], ("b", "z"): [0, 0]}
    )
    # On x, b wins 2 pairs of 4 and ties 1, so 0.625. On y it wins all. A redraw of x gives 0 or 1 often enough.
    assert tables.improvement_table(comparisons.improvements(cells)).rows == [
        ["b", "a", "x, y", "0.81 [0.50, 1.00]", ""]
    ]
    assert comparisons.improvements(cells, baseline="b")[0].estimates["train"].value == 1 - 0.8125
    (axes,) = comparison_figures.draw_improvements(comparisons.improvements(cells)).axes
    assert [list(line.get_xdata()) for line in axes.lines[1:]] == [[0.5, 1], [0.8125]]


def test_the_probability_and_its_interval_are_scipys():
    generator = np.random.default_rng(0)
    ours, theirs = generator.normal(0.5, size=20), generator.normal(size=15)

    def share(first, second, axis=-1):
        return stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic / 300

    interval = stats.bootstrap((ours, theirs), share, n_resamples=4000, method="percentile", rng=1).confidence_interval
    assert estimates.improvement_probability([ours], [theirs]) == pytest.approx(
        (share(ours, theirs), *interval), abs=0.02
    )


def test_many_variants_are_each_set_against_the_first():
    cells = write_scores({(name, "x"): [index] for index, name in enumerate("abcdefg")})
    assert [(entry.variant, entry.rival) for entry in comparisons.improvements(cells)] == [
        (name, "a") for name in "bcdefg"
    ]


def test_a_profile_is_the_share_of_runs_that_reach_each_score_with_each_env_weighing_alike():
    cells = write_scores({("a", "x"): [0, 40], ("a", "y"): [5, 5, 5, 7], ("b", "x"): [100, 100], ("b", "y"): [6, 9]})
    (axes,) = comparison_figures.draw_profiles(cells).axes
    # a has 0 and 0.4 on x, and 0, 0, 0 and 0.5 on y. b has 1 and 1, and 0.25 and 1.
    heights = [np.interp([0, 0.1, 0.45, 0.6], *line.get_data()).tolist() for line in axes.lines]
    assert heights == [[1, 0.375, 0.125, 0], [1, 1, 0.75, 0.75]]
    assert estimates.performance_profile([np.array([0, 1])], np.array([0.5])).tolist() == [[0.5], [0], [1]]


def test_evaluations_and_a_named_tag_are_drawn_and_old_figures_go():
    PPO.run(eval_frequency=64, eval_episodes=1, run_dir="runs/one")
    with pytest.raises(SystemExit, match=r"no curve named losses/entrpy\. Did you mean losses/entropy"):
        report.main(["runs", "--tags", "losses/entrpy"])
    cells = read_cells(Path("runs"), ["losses/entropy"])
    for tag in ("eval/episodic_return", "losses/entropy"):
        points = figures.draw(cells, "steps", tag).axes[0].lines[0].get_xydata()
        logged = curves("runs/one")[tag]
        assert [*map(tuple, points[[0, -1]])] == [logged[0], logged[-1]]

    Path("runs/report").mkdir()
    Path("runs/report/curves-tag-old.png").touch()
    report.main(["runs", "--tags", "losses/entropy"])
    drawn = {path.name for path in Path("runs/report").glob("*.png")}
    assert drawn == {f"curves-{name}.png" for name in ("steps", "time", "eval", "tag-losses.entropy")}
    assert all(f"]({name})" in Path("runs/report/report.md").read_text("utf-8") for name in drawn)


def test_an_archive_keeps_scores_and_commits_spares_a_sweep_its_runs_and_makes_a_page(capsys):
    Path("mine.py").write_text("")
    for words in ("init -q", "add mine.py", "-c user.name=a -c user.email=a@a commit -qm a"):
        subprocess.run(["git", *words.split()], check=True)
    commit = subprocess.check_output(["git", "log", "--format=%h"], text=True).strip()
    empty_file = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    for seed, train in (1, 100), (2, 300):
        folder = write_run("base", seed, train, config=copy_of("ppo") | {"script_hash": empty_file})
        result = json.loads((folder / "result.json").read_text()) | {"global_step": 500_000}
        (folder / "result.json").write_text(json.dumps(result))
        archived_runs.add_to_archive(read_cells(Path("runs")), Path("kept/suite.jsonl"))
        (folder / "result.json").unlink()  # So the second call must keep the first one's run.

    write_run("base", 1, 7, total_timesteps=9)
    with pytest.raises(SystemExit, match="It has base on CartPole-v1, seed 1, with total_timesteps = 1000"):
        report.main([str(max(Path("runs").iterdir())), "--archive", "kept/suite.jsonl"])

    Path("suite.toml").write_text(
        "seeds = [1, 2, 3]\nenvs.CartPole-v1.env-id = 'CartPole-v1'\nvariants.base.script = 'ppo'"
    )
    assert [words[-2] for words in dry_run(capsys, "suite.toml", "--archive", "kept/suite.jsonl")] == ["--seed=3"]
    Path("kept/page.toml").write_text("[[sections]]\nsuite = 'suite.toml'")
    report.main(["kept", "--page", "page.md"])
    text = Path("page.md").read_text("utf-8")
    assert (
        f"| base | CartPole-v1 | 200 ± 1271 | 490.0 ± 6.1 (CleanRL, training) ▼ | 1, 2 | 500,000 | {commit} |" in text
    )
    assert "**Not run:** base (1 of 3 runs)." in text
    assert Path("page/suite.png").exists()
    with pytest.raises(SystemExit, match="was not written by --page"):
        report.main(["kept", "--page", "suite.toml"])


def test_the_results_page_is_what_the_archives_give():
    page = ROOT / "docs/results.md"
    text, drawings = compose(RESULTS, page)
    assert page.read_text("utf-8") == text, "Run: plainrl report benchmark/results --page docs/results.md"
    assert set(drawings) == set(page.with_suffix("").iterdir())


def test_each_archived_run_is_on_the_page_and_had_its_suites_settings():
    suites = [section["suite"] for section in read_toml(RESULTS / "page.toml", "")["sections"]]
    for path in RESULTS.glob("*.jsonl"):
        assert path.stem in suites
        cells = {(cell.variant, cell.env): cell for cell in read_suite(path.stem).cells}
        for (variant, env, seed), entry in read_archive(path).items():
            cell = cells[variant, env]
            assert (seed in cell.seeds, entry["script"]) == (True, cell.script.stem)
            wanted = {flag.replace("-", "_"): setting.value for flag, setting in cell.settings.items()}
            wanted |= (
                {"eval_env_kwargs": json.dumps(wanted["eval_env_kwargs"], sort_keys=True)}
                if "eval_env_kwargs" in wanted
                else {}
            )
            assert {flag: entry["args"].get(flag, value) for flag, value in wanted.items()} == wanted, (path, variant)
