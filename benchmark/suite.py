"""Reads a suite's TOML file into cells: one for each variant on each of its envs."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from plainrl.__main__ import SCRIPTS, suggestion
from plainrl.benchmark.folders import folder_name

SUITES = {path.stem: path for path in sorted((Path(__file__).parent / "suites").glob("*.toml"))}
MAX_RUNS = 100_000


class SweepError(Exception):
    """A fault whose message says it all, so the command line shows it without a traceback."""


class Setting(NamedTuple):
    value: Any
    place: str  # The file and the dotted key that gave it.


@dataclasses.dataclass(frozen=True)
class Cell:
    variant: str
    env: str
    script: Path
    settings: dict[str, Setting]  # By flag, spelt with `-`.


@dataclasses.dataclass(frozen=True)
class Suite:
    path: Path
    seeds: list[int]
    cells: list[Cell]
    slurm: dict[str, Setting]


class Variant(NamedTuple):
    script: Path | None
    envs: list[str]
    layers: list[tuple[str | None, dict[str, Setting]]]  # Tables of flags, each for one env or for all.


def require(condition: Any, place: str, message: str) -> None:
    if not condition:
        raise SweepError(f"{place}: {message}")


def require_among(name: Any, choices: Iterable[str], place: str, kind: str) -> None:
    if not isinstance(name, str) or name not in choices:
        hint = suggestion(str(name), choices) or f" Choose from: {', '.join(choices) or 'none'}."
        raise SweepError(f"{place}: There is no {kind} {name}.{hint}")


def entries(table: Setting | None, separator: str = ".") -> dict[str, Setting]:
    """A table's values, each with its place."""
    if table is None:
        return {}
    require(isinstance(table.value, dict), table.place, f"This must be a table, not {table.value!r}.")
    keys = {key: key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False) for key in table.value}
    return {key: Setting(value, table.place + separator + keys[key]) for key, value in table.value.items()}


def flag_entries(table: Setting | None) -> dict[str, Setting]:
    flags: dict[str, Setting] = {}
    for key, setting in entries(table).items():
        flag = key.replace("_", "-")
        require(flag not in flags, setting.place, "This is set twice, with - and with _.")
        require(flag not in ("seed", "run-dir"), setting.place, "The sweep sets this, from `seeds` and --out.")
        flags[flag] = setting
    return flags


def named_tables(table: Setting | None, place: str, kind: str) -> dict[str, Setting]:
    tables, folders = entries(table), set()
    require(tables, place, f"There must be at least one [{kind}.NAME] table.")
    for name, setting in tables.items():
        require(name.strip(), setting.place, "The name is empty.")
        folder = folder_name(name).casefold()
        require(folder not in folders, setting.place, "Names that differ only in case would share a folder.")
        folders.add(folder)
    return tables


def read_seeds(setting: Setting) -> list[int]:
    seeds = setting.value
    valid = isinstance(seeds, list) and seeds and all(type(seed) is int and seed >= 0 for seed in seeds)
    require(valid, setting.place, "This must be a list of whole numbers, 0 or more, like [1, 2, 3].")
    require(len(set(seeds)) == len(seeds), setting.place, "A seed is listed twice.")
    return seeds


def find_script(setting: Setting, suite: Path) -> Path:
    name = str(setting.value)
    if not name.endswith(".py"):
        require_among(name, SCRIPTS, setting.place, "shipped script")
        return SCRIPTS[name]
    path = (suite.parent / Path(name).expanduser()).absolute()
    require(path.is_file(), setting.place, f"There is no file {path}. A shipped script's name has no .py.")
    return path


def read_variant(table: Setting, earlier: dict[str, Variant], envs: dict[str, Any], suite: Path) -> Variant:
    flags = flag_entries(table)
    script, chosen, layers = Variant(None, list(envs), [])
    if parent := flags.pop("extends", None):
        require_among(parent.value, earlier, parent.place, "earlier variant")
        script, chosen, layers = earlier[parent.value]
    if named := flags.pop("script", None):
        script = find_script(named, suite)
    require(script, table.place, 'This needs a script, as in script = "ppo".')
    if only := flags.pop("only-envs", None):
        require(isinstance(only.value, list) and only.value, only.place, "This must be a list of the envs' names.")
        for env in only.value:
            require_among(env, envs, only.place, "env")
        chosen = [env for env in envs if env in only.value]
    tables = entries(flags.pop("envs", None))
    for env, setting in tables.items():
        require_among(env, chosen, setting.place, "env of this variant named")
    return Variant(script, chosen, [*layers, (None, flags), *((env, flag_entries(tables[env])) for env in tables)])


def merge(tables: Iterable[dict[str, Setting]]) -> dict[str, Setting]:
    """Later tables win, and within env-kwargs they win key by key."""
    merged: dict[str, Setting] = {}
    for table in tables:
        for flag, (value, place) in table.items():
            if flag in merged and isinstance(value, dict) and isinstance(merged[flag].value, dict):
                value = merged[flag].value | value
            merged[flag] = Setting(value, place)
    return merged


def read_suite(name: str) -> Suite:
    path = SUITES.get(name, Path(name))
    require(path.is_file(), name, f"This is no file, and no shipped suite ({', '.join(SUITES)}).")
    try:
        top = entries(Setting(tomllib.loads(path.read_text("utf-8-sig")), name), separator=": ")
    except UnicodeDecodeError as error:
        raise SweepError(f"{name}: Save this file as UTF-8. ({error})") from error
    except tomllib.TOMLDecodeError as error:
        raise SweepError(f"{name}: This is not valid TOML: {error}") from error
    for key, setting in top.items():
        require_among(key, ("seeds", "args", "envs", "variants", "slurm"), setting.place, "key")

    seeds = read_seeds(top.get("seeds", Setting(None, f"{name}: seeds")))
    shared = flag_entries(top.get("args"))
    envs = {env: flag_entries(table) for env, table in named_tables(top.get("envs"), name, "envs").items()}
    variants: dict[str, Variant] = {}
    count = 0
    for label, table in named_tables(top.get("variants"), name, "variants").items():
        variants[label] = read_variant(table, variants, envs, path)
        count += len(variants[label].envs) * len(seeds)
        require(count <= MAX_RUNS, name, f"A suite may have at most {MAX_RUNS:,} runs. Split this one.")

    cells = []
    for label, (script, chosen, layers) in variants.items():
        assert script
        for env in chosen:
            settings = merge([shared, envs[env], *(flags for target, flags in layers if target in (None, env))])
            # Otherwise each script would train on its own default env, under this one's name.
            require("env-id" in settings, entries(top["envs"])[env].place, "This needs an env-id.")
            cells.append(Cell(label, env, script, settings))
    return Suite(path, seeds, cells, flag_entries(top.get("slurm")))
