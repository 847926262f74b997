"""What the report's tables and figures say, and how they are written."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import PPO, curves
from markdown_it import MarkdownIt
from report_support import copy_of, rows, write_events, write_run

from plainrl.benchmark import estimates, figures, formats, report, tables
from plainrl.benchmark.event_files import read_episodes
from plainrl.benchmark.runs import read_cells

AWKWARD = r"_=$\frac{$ a|b *c* <i>&amp; 5% #1 [x](y) `z` ~^--"


def rendered_rows(markdown):
    """What a Markdown reader shows in each table row. Anything but plain text in a cell fails."""
    found = []
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    for before, token in itertools.pairwise(tokens):
        if token.type == "tr_open":
            found.append([])
        elif before.type in ("td_open", "th_open"):
            assert {child.type for child in token.children} <= {"text"}
            found[-1].append("".join(child.content for child in token.children))
    return found


def test_real_runs_finished_or_not_are_all_reported_under_their_names():
    for seed, folder in enumerate(["done/1", "done/2", "stopped"]):  # Each episode of Loop pays 5.
        PPO.run("Loop", seed=seed, run_dir=f"runs/{folder}", exp_name=AWKWARD, eval_episodes=1)
    Path("runs/stopped/result.json").unlink()  # As after a kill during the last evaluation.
    shutil.copytree("runs/done/1", "runs/damaged")
    Path("runs/damaged/config.json").write_text("{")
    Path("runs/waiting").mkdir()
    job = {"variant": "=1+1", "env": "$x^$", "seed": 1, "script": "ppo", "index": 0}
    Path("runs/waiting/job.json").write_text(json.dumps(job))
    report.main(["runs"])

    shown = rendered_rows(Path("runs/report/report.md").read_text("utf-8"))
    env = "probe_envs:Probes/Loop-v0"
    assert [env, AWKWARD, "2 of 3", "128", "5.000 ± 0.000", "5.000 ± 0.000", "1 unfinished"] in shown
    assert ["$x^$", "=1+1", "0 of 1", "", "", "", "1 not started"] in shown
    assert ["stopped", "unfinished", "128", ""] in shown
    assert ["damaged", "unreadable"] in [row[:2] for row in shown]
    with Path("runs/report/runs.csv").open(encoding="utf-8") as file:
        tidy = {row["folder"]: (row["variant"], row["eval_return"]) for row in csv.DictReader(file)}
    assert (len(tidy), tidy["done/2"], tidy["waiting"]) == (5, (AWKWARD, "5.0"), ("'=1+1", ""))
    assert r"\textbackslash{}frac\{\$ a\textbar{}b" in Path("runs/report/returns.tex").read_text("utf-8")
    for name in ("curves-steps", "curves-time"):
        assert Path(f"runs/report/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"/FontFile2" in Path(f"runs/report/{name}.pdf").read_bytes()  # An embedded TrueType font.
    logged = curves("runs/done/1")["charts/episodic_return"]
    assert read_episodes(Path("runs/done/1"))[:, [0, 2]].tolist() == [list(point) for point in logged]


def test_means_have_t_intervals_and_a_low_evaluation_is_flagged():
    for seed, train, evaluation in [(1, 100, 76), (2, 200, 149), (3, 300, 375)]:
        write_run("three", seed, train, evaluation)
    write_run("negative", 1, -100, -126)
    write_run("negative", 2, -100, -124)
    write_run("single", 1, 0.5)
    negative, single, three = rows(tables.score_table)
    # From a printed table, t is 4.303 for 2 degrees of freedom and 12.706 for 1. 4.303 * 100 / sqrt(3) = 248.4.
    assert (three[2], three[4], three[6]) == ("3", "200.0 ± 248.4", "low evaluation (seed 2)")
    assert negative[4:] == ["-100.0 ± 0.0", "-125.0 ± 12.7", "low evaluation (seed 1)"]
    assert single[4:] == ["0.5000", "", ""]


def test_a_cell_that_mixes_things_says_so():
    write_run("ppo", 1, 1)
    write_run("ppo", 1, 1, config={"versions": {"torch": "2.1"}, "script_hash": "b" * 64}, cuda=False)
    assert rows(tables.score_table)[0][-1] == (
        "mixed scripts (aaaaaaaa, bbbbbbbb); mixed torch versions (2.0, 2.1); repeated seed"
    )


def test_a_script_that_was_edited_between_starts_is_pointed_out():
    for seed, hashes in enumerate(["aa", "aba", "a"]):
        starts = [{"global_step": 100 * index, "script_hash": letter * 64} for index, letter in enumerate(hashes)]
        write_run("ppo", seed, 1, config={"starts": starts})
    assert rows(tables.score_table)[0][-1] == "script edited between starts (seed 1)"


def test_steps_are_those_trained_and_not_the_budget():
    write_run("raised", 1, 1, total_timesteps=5000)  # Its result is still the one at 1,000 steps.
    for seed, last_step in enumerate([299, 699]):
        folder = write_run("stopped", seed, 1, total_timesteps=5000)
        (folder / "result.json").unlink()
        write_events(folder / "events.out.tfevents.1", 100, [(last_step, 101, 1)])
    assert [row[3] for row in rows(tables.score_table)] == ["1,000", "300 to 700"]


def test_the_interquartile_mean_is_of_scores_normalised_on_each_env():
    scores = {("a", "x"): [0, 10], ("a", "y"): [-100, -80], ("b", "x"): [40, 100], ("b", "y"): [-90, 0]}
    for (variant, env), values in (scores | {("partial", "x"): [50, 50]}).items():
        for seed, value in enumerate(values):
            write_run(variant, seed, value, env=env)
    # a has 0, 0.1, 0 and 0.2, whose middle two are 0 and 0.1. b has 0.4, 1, 0.1 and 1.
    # A redraw gives a's extremes, 0 and 0.15, one time in 16 each, which is more than a tail's 2.5%.
    assert rows(tables.aggregate_table) == [
        ["x, y", "a", "4 of 4", "0.05 [0.00, 0.15]", ""],
        ["x, y", "b", "4 of 4", "0.70 [0.25, 1.00]", ""],
    ]


@pytest.mark.filterwarnings("error")
def test_the_bootstrap_redraws_within_envs_and_never_across_them():
    assert estimates.interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_published_scores_need_the_same_algorithm_env_and_metric():
    write_run("dqn", 1, 400, 450, config=copy_of("dqn", torch="2", envpool="1", jax="1"))  # EnvPool imports JAX.
    write_run("my_ppo_idea", 1, 400, 450, config=copy_of("c51_jax", jax="1", flax="1"))
    write_run("ppo_from_scratch", 1, 400, 450, config=copy_of(None))
    write_run("ppo_of_unknown_hash", 1, 400, 450)
    write_run("sarsa", 1, 400, 450, config=copy_of("sarsa"))
    write_run("ppo", 1, 400, 450, config=copy_of("ppo"), env_kwargs='{"max_episode_steps": 9}')
    write_run("ppo", 1, 400, 450, config=copy_of("ppo"), env="Hopper-v5")
    write_run("wrapped", 1, 400, 450, config=copy_of("ppo"), env_wrappers=["mine:Easier"])
    found = rows(tables.published_table)
    assert [(row[1], row[2], row[3], row[5], row[6]) for row in found] == [
        ("dqn", "Training", "400.0", "488.7 ± 16.1", "500,000"),
        ("dqn", "Evaluation", "450.0", "500.0 ± 0.0", "50,000"),
        ("my_ppo_idea", "Training", "400.0", "491.1 ± 9.7", "500,000"),
    ]
    assert "docs/rl-algorithms/dqn.md:212" in found[0][-1]


def test_ppo_with_rpo_alpha_is_set_beside_the_published_rpo():
    write_run("rpo", 1, -400, -450, config=copy_of("ppo"), env="Pendulum-v1", rpo_alpha=0.5)
    (row,) = rows(tables.published_table)
    assert row[5] == "-151.1 ± 3.7" and "rpo.md" in row[-1]


def test_a_curve_is_the_finished_seeds_mean_with_its_standard_error():
    write_run("ppo", 1, 10)
    write_events(write_run("ppo", 2, 30) / "events.out.tfevents.1", 100, [(0, 101, 0), (1000, 104, 30)])  # Faster.
    (write_run("ppo", 3, 900) / "result.json").unlink()
    for against, end in (("steps", 1000), ("time", 11)):
        (axes,) = figures.draw(read_cells(Path("runs")), against).axes
        unfinished, mean = axes.lines
        assert (unfinished.get_xydata()[-1].tolist(), mean.get_xydata()[-1].tolist()) == ([end, 900], [end, 20])
        assert {y for x, y in axes.collections[0].get_paths()[0].vertices if x == end} == {10, 30}


def test_twins_share_a_colour_and_no_two_variants_look_the_same():
    looks = figures.choose_looks(["ppo", "sac-short", "ppo_xla_jax", "sac_jax-short", "mine"])
    assert [figures.COLORS.index(look["color"]) for look in looks.values()] == [0, 1, 0, 1, 2]
    for names in list(looks), [f"{number}{twin}" for number in range(20) for twin in ("", "_jax")]:
        assert len({tuple(look.values()) for look in figures.choose_looks(names).values()}) == len(names)


def test_episodes_that_end_together_are_one_point_of_a_curve():
    positions, returns = estimates.smooth(np.array([796, 797, 798, 799]), np.array([1, 2, 3, 10]))
    assert (positions.tolist(), returns.tolist()) == ([797.5], [4])


def test_latex_gets_names_as_text_and_numbers_with_a_minus():
    table = formats.Table("", "", ["A", "B"], [["[a]_1 & 5%--\nλω~", formats.Figures("-1.0 ± 2.0")]])
    assert (
        r"{[}a{]}\_1 \& 5\%-{}- $\lambda$$\omega$\textasciitilde{} & $-$1.0 $\pm$ 2.0 \\"
        in formats.latex(table).splitlines()
    )


def test_too_many_variants_still_get_their_tables():
    for index in range(41):
        write_run(f"variant {index}", 1, index)
    with pytest.raises(SystemExit, match="at most 40 variants"):
        report.main(["runs"])
    assert len(Path("runs/report/runs.csv").read_text().splitlines()) == 42


@pytest.mark.parametrize(("folder", "message"), [(".", "There is no run in"), ("absent", "absent is not a folder")])
def test_a_folder_without_runs_is_refused(folder, message):
    with pytest.raises(SystemExit, match=message):
        report.main([folder])
    assert not list(Path().iterdir())
