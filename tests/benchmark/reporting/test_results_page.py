"""Archives, and the page that is written from them."""

import json
import subprocess
from pathlib import Path

import pytest
from harness import ROOT
from report_support import write_run
from sweep_support import dry_run

from plainrl.benchmark import report
from plainrl.benchmark.reporting import archived_runs
from plainrl.benchmark.reporting.grouping import read_cells
from plainrl.benchmark.reporting.results_page import compose
from plainrl.benchmark.results.archives import read_archive, write_archive
from plainrl.benchmark.suites.suite import read_suite, read_toml

RESULTS = ROOT / "benchmark/results"


def test_an_archive_keeps_scores_and_commits_spares_a_sweep_its_runs_and_makes_a_page(capsys):
    Path("ppo.py").write_text("")
    early = {("base", "CartPole-v1", 1): {"script": "ppo", "script_hash": ""}}
    write_archive(Path("early.jsonl"), early)  # That there was no commit then must not be remembered.
    for words in ("init -q", "add ppo.py", "-c user.name=a -c user.email=a@a commit -qm a"):
        subprocess.run(["git", *words.split()], check=True)
    commit = subprocess.check_output(["git", "log", "--format=%h"], text=True).strip()
    empty_file = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    script = {"name": "ppo", "file": "ppo.py"}
    for seed, train in (1, 100), (2, 300):
        folder = write_run("base", seed, train, config={"script": script, "script_hash": empty_file})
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
    Path("suite.toml").write_text(Path("suite.toml").read_text() + "\nargs.total-timesteps = 2e3")
    with pytest.raises(SystemExit, match=r"args\.total-timesteps: The archive has base on CartPole-v1 with 1000"):
        report.main(["kept", "--page", "page.md"])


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
            assert {flag: entry["args"].get(flag, value) for flag, value in wanted.items()} == wanted, (path, variant)
