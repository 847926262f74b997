"""Turns a suite into jobs. Each script judges its own flags, envs and folders, before anything is written."""

import dataclasses
import functools
import hashlib
import json
import re
import sys
import types
import typing
from pathlib import Path
from typing import Any

import tyro

from plainrl.__main__ import SCRIPTS, missing_module
from plainrl.benchmark.flags import command_line
from plainrl.benchmark.folders import JOB, folder_name, write_atomically
from plainrl.benchmark.jobs import Job
from plainrl.benchmark.suite import SUITES, Cell, Setting, Suite, SweepError, require, require_among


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


@functools.cache
def load_script(path: Path, source: bytes) -> Any:
    """Imports the very bytes that the snapshot will hold."""
    module = types.ModuleType(f"script_{hashlib.sha256(bytes(path) + source).hexdigest()}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their annotations up here.
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except ModuleNotFoundError as error:
        raise SweepError(f"{path}: {missing_module(error)}") from error
    except SyntaxError as error:
        raise SweepError(f"{path}: {error}") from error
    for name in ("Args", "Envs", "Run", "RunError"):
        require(hasattr(module, name), str(path), f"This has no {name}. Start from a script that plainrl copy makes.")
    return module


@functools.cache
def flag_types(script: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(script.Args, include_extras=True)
    return {name.replace("_", "-"): hint for name, hint in hints.items()}


@functools.cache
def parse_words(flag: str, hint: Any, words: tuple[str, ...]) -> Any:
    """Parses one flag alone, so that a refusal can be laid at its place."""
    name = flag.replace("-", "_")
    single = dataclasses.make_dataclass("Flag", [(name, hint, False if hint is bool else tyro.MISSING)])
    return getattr(tyro.cli(single, args=words, console_outputs=False, add_help=False), name)


def parse_flag(script: Any, flag: str, setting: Setting) -> Any:
    hints, (value, place) = flag_types(script), setting
    require_among(flag, hints, place, f"flag of {Path(script.__file__).name} named")
    hint = hints[flag]
    fault = f"{value!r} doesn't fit this flag's type, {hint.__name__ if isinstance(hint, type) else hint}."
    require(isinstance(value, bool) == (hint is bool), place, fault)
    try:
        words = command_line({flag: value})
        require("\0" not in "".join(words), place, "A command line can't hold a NUL character.")
        return parse_words(flag, hint, tuple(words))
    except (SystemExit, TypeError) as error:  # From tyro, and from JSON for a TOML date.
        raise SweepError(f"{place}: {fault}") from error


def check_cell(script: Any, cell: Cell, tried_envs: set[Any] | None) -> Any:
    """The cell's `Args`. Its env is made once, unless `tried_envs` is None or has it already."""
    values = {flag.replace("-", "_"): parse_flag(script, flag, setting) for flag, setting in cell.settings.items()}
    suspects = list(cell.settings)
    try:
        args = script.Args(**values)
        suspects = ["env-id"]
        env = script, args.env_id, args.env_kwargs, values.get("env_backend"), args.capture_video
        if tried_envs is not None and env not in tried_envs:
            tried_envs.add(env)
            # A spawned worker couldn't import `script`, and would only make the same env.
            in_process = {"env_backend": "gymnasium"} if values.get("env_backend") == "gymnasium-async" else {}
            script.Envs(dataclasses.replace(args, **in_process), 1, "evaluation").close()
    except script.RunError as error:
        named = [flag for flag in re.findall(r"--([\w-]+)", str(error)) if flag in cell.settings]
        places = " and ".join(cell.settings[flag].place for flag in dict.fromkeys(named or suspects))
        raise SweepError(f"{places}: {error} (variant {cell.variant}, env {cell.env})") from error
    return args


def choose_source(script: Path, snapshot: Path, refresh: bool) -> bytes:
    source = script.read_bytes()
    if snapshot.exists() and not refresh and snapshot.read_bytes() != source:
        note = f"{script} has changed. Runs go on from its snapshot, {snapshot}, unless you add --refresh-scripts."
        print(note, file=sys.stderr)
        return snapshot.read_bytes()
    return source


def make_plan(suite: Suite, out: Path, refresh_scripts: bool = False, check_envs: bool = True) -> Plan:
    plan = Plan()
    tried_envs: set[Any] | None = set() if check_envs else None
    for cell in suite.cells:
        snapshot = out / ".scripts" / folder_name(cell.variant) / cell.script.name
        if snapshot not in plan.snapshots:
            plan.snapshots[snapshot] = choose_source(cell.script, snapshot, refresh_scripts)
        # The snapshot lies elsewhere, but must still find the modules beside a user's script and suite.
        own_files = [path for path in (cell.script, suite.path) if path not in (*SCRIPTS.values(), *SUITES.values())]
        import_paths = [str(path.absolute().parent) for path in own_files]
        sys.path[:0] = [path for path in import_paths if path not in sys.path]

        script = load_script(cell.script, plan.snapshots[snapshot])
        args = check_cell(script, cell, tried_envs)
        flags = {flag: setting.value for flag, setting in cell.settings.items()}
        for seed in suite.seeds:
            folder = out / folder_name(cell.variant) / folder_name(cell.env) / str(seed)
            if folder.exists():
                try:
                    script.Run(dataclasses.replace(args, seed=seed, run_dir=str(folder)))
                except script.RunError as error:
                    raise SweepError(str(error).replace("--run-dir", "--out or variant name")) from error
            words = command_line(flags | {"seed": seed, "run-dir": folder})
            plan.jobs.append(
                Job(cell.variant, cell.env, seed, folder, snapshot, words, args.total_timesteps, import_paths)
            )
    return plan
