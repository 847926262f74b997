"""Turns a suite into jobs. All are checked before anything is written."""

import dataclasses
import json
import sys
from pathlib import Path

from plainrl.__main__ import SCRIPTS
from plainrl.benchmark.checks import check_env, check_folder, load_script, make_args
from plainrl.benchmark.flags import command_line
from plainrl.benchmark.folders import JOB, folder_name, write_atomically
from plainrl.benchmark.jobs import Job
from plainrl.benchmark.suite import SUITES, Cell, Suite


@dataclasses.dataclass
class Plan:
    jobs: list[Job] = dataclasses.field(default_factory=list)
    snapshots: dict[Path, bytes] = dataclasses.field(default_factory=dict)

    def write(self) -> None:
        """Every run gets its folder now, so that a report can list those that never started."""
        for path, source in self.snapshots.items():
            write_atomically(path, source)
        for index, job in enumerate(self.jobs):
            names = {"variant": job.variant, "env": job.env, "seed": job.seed, "script": job.script.stem}
            write_atomically(job.folder / JOB, json.dumps(names | {"index": index}, indent=2).encode())


def choose_source(script: Path, snapshot: Path, refresh: bool) -> bytes:
    source = script.read_bytes()
    if snapshot.exists() and not refresh and snapshot.read_bytes() != source:
        note = f"{script} has changed. Runs go on from its snapshot, {snapshot}, unless you add --refresh-scripts."
        print(note, file=sys.stderr)
        return snapshot.read_bytes()
    return source


def import_paths_for(cell: Cell, suite: Suite) -> list[str]:
    """A snapshot lies elsewhere, but must still find the modules beside a user's script and suite."""
    shipped = {*SCRIPTS.values(), *SUITES.values()}
    return [str(path.absolute().parent) for path in (cell.script, suite.path) if path not in shipped]


def make_plan(suite: Suite, out: Path, refresh_scripts: bool = False, check_envs: bool = True) -> Plan:
    plan = Plan()
    tried_envs: set[object] = set()
    for cell in suite.cells:
        snapshot = out / ".scripts" / folder_name(cell.variant) / cell.script.name
        if snapshot not in plan.snapshots:
            plan.snapshots[snapshot] = choose_source(cell.script, snapshot, refresh_scripts)
        import_paths = import_paths_for(cell, suite)
        sys.path[:0] = [path for path in import_paths if path not in sys.path]

        script = load_script(cell.script, plan.snapshots[snapshot])
        args = make_args(script, cell)
        if check_envs:
            check_env(script, cell, args, tried_envs)

        flags = {flag: setting.value for flag, setting in cell.settings.items()}
        for seed in cell.seeds:
            folder = out / folder_name(cell.variant) / folder_name(cell.env) / str(seed)
            if folder.exists():
                check_folder(script, dataclasses.replace(args, seed=seed, run_dir=str(folder)))
            job = Job(
                variant=cell.variant,
                env=cell.env,
                seed=seed,
                folder=folder,
                script=snapshot,
                flags=command_line(flags | {"seed": seed, "run-dir": folder}),
                total_timesteps=args.total_timesteps,
                import_paths=import_paths,
            )
            plan.jobs.append(job)
    return plan
