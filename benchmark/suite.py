"""Reads a suite's TOML file into cells: one for each variant on each of its envs."""

import contextlib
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
    seeds: list[int]


@dataclasses.dataclass(frozen=True)
class Suite:
    path: Path
    seeds: list[int]
    cells: list[Cell]
    slurm: dict[str, Setting]


class Layer(NamedTuple):
    env: str | None  # The one env that these flags are for, or None for all.
    flags: dict[str, Setting]


class Variant(NamedTuple):
    script: Path | None
    envs: list[str]
    seeds: list[int]
    layers: list[Layer]


def require(condition: Any, place: str, message: str) -> None:
    if not condition:
        raise SweepError(f"{place}: {message}")


def require_among(name: Any, choices: Iterable[str], place: str, kind: str) -> None:
    if not isinstance(name, str) or name not in choices:
        hint = suggestion(str(name), choices) or f" Choose from: {', '.join(choices) or 'none'}."
        raise SweepError(f"{place}: There is no {kind} {name}.{hint}")


def toml_key(key: str) -> str:
    """A key as the file must spell it: bare, or in quotes."""
    if re.fullmatch(r"[\w-]+", key):
        return key
    return json.dumps(key, ensure_ascii=False)


def entries(table: Setting | None, separator: str = ".") -> dict[str, Setting]:
    """A table's values, each with its place."""
    if table is None:
        return {}
    require(isinstance(table.value, dict), table.place, f"This must be a table, not {table.value!r}.")
    return {key: Setting(value, table.place + separator + toml_key(key)) for key, value in table.value.items()}


def flag_entries(table: Setting | None) -> dict[str, Setting]:
    flags: dict[str, Setting] = {}
    for key, setting in entries(table).items():
        flag = key.replace("_", "-")
        require(flag not in flags, setting.place, "This is set twice, with - and with _.")
        own = flag in ("seed", "num-seeds", "run-dir")
        require(not own, setting.place, "The sweep sets this, from `seeds` and --out.")
        flags[flag] = setting
    return flags


def named_tables(table: Setting | None, place: str, kind: str) -> dict[str, Setting]:
    tables = entries(table)
    require(tables, place, f"There must be at least one [{kind}.NAME] table.")
    folders = set()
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


def choose_envs(only: Setting, envs: dict[str, Any]) -> list[str]:
    """In the suite's order, whatever the list's."""
    require(isinstance(only.value, list) and only.value, only.place, "This must be a list of the envs' names.")
    for env in only.value:
        require_among(env, envs, only.place, "env")
    return [env for env in envs if env in only.value]


def choose_seeds(only: Setting, seeds: list[int]) -> list[int]:
    strangers = set(read_seeds(only)) - set(seeds)
    require(not strangers, only.place, f"The suite's `seeds` don't have {min(strangers, default=0)}.")
    return [seed for seed in seeds if seed in only.value]


def read_variant(
    table: Setting, earlier: dict[str, Variant], envs: dict[str, Any], seeds: list[int], suite: Path
) -> Variant:
    flags = flag_entries(table)  # The variant's own keys are taken out below, which leaves the script's flags.
    variant = Variant(script=None, envs=list(envs), seeds=seeds, layers=[])
    if "extends" in flags:
        parent = flags.pop("extends")
        require_among(parent.value, earlier, parent.place, "earlier variant")
        variant = earlier[parent.value]
    if "script" in flags:
        variant = variant._replace(script=find_script(flags.pop("script"), suite))
    require(variant.script, table.place, 'This needs a script, as in script = "ppo".')
    if "only-envs" in flags:
        variant = variant._replace(envs=choose_envs(flags.pop("only-envs"), envs))
    if "only-seeds" in flags:
        variant = variant._replace(seeds=choose_seeds(flags.pop("only-seeds"), seeds))

    env_tables = entries(flags.pop("envs", None))
    layers = [*variant.layers, Layer(None, flags)]
    for env, env_table in env_tables.items():
        require_among(env, variant.envs, env_table.place, "env of this variant named")
        layers.append(Layer(env, flag_entries(env_table)))
    return variant._replace(layers=layers)


def as_table(value: Any) -> dict[str, Any] | None:
    """A TOML table, or a string that holds a JSON object. None for anything else."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, dict) else None


def lay_over(earlier: Setting, later: Setting) -> Setting:
    later_table = as_table(later.value)
    if later_table is None or earlier.value == "None":
        return later
    earlier_table = as_table(earlier.value)
    if earlier_table is None:
        raise SweepError(f"{earlier.place}: This must be a table or a JSON object, to merge with {later.place}.")
    if earlier_table.keys() <= later_table.keys():
        return later  # Spelt as it was written, which is how a run that goes on has it saved.
    return Setting(earlier_table | later_table, later.place)


def merge(tables: Iterable[dict[str, Setting]]) -> dict[str, Setting]:
    """Later tables win, and within a flag such as env-kwargs they win key by key."""
    merged: dict[str, Setting] = {}
    for table in tables:
        for flag, setting in table.items():
            merged[flag] = lay_over(merged[flag], setting) if flag in merged else setting
    return merged


def read_toml(path: Path, name: str) -> dict[str, Any]:
    require(path.is_file(), name, f"This is no file, and no shipped suite ({', '.join(SUITES)}).")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise SweepError(f"{name}: Save this file as UTF-8. ({error})") from error
    except tomllib.TOMLDecodeError as error:
        raise SweepError(f"{name}: This is not valid TOML: {error}") from error


def read_suite(name: str) -> Suite:
    path = SUITES.get(name, Path(name))
    sections = entries(Setting(read_toml(path, name), name), separator=": ")
    for key, section in sections.items():
        require_among(key, ("seeds", "args", "envs", "variants", "slurm"), section.place, "key")

    seeds = read_seeds(sections.get("seeds", Setting(None, f"{name}: seeds")))
    shared_flags = flag_entries(sections.get("args"))
    env_tables = named_tables(sections.get("envs"), name, "envs")
    env_flags = {env: flag_entries(table) for env, table in env_tables.items()}

    variants: dict[str, Variant] = {}
    run_count = 0
    for label, table in named_tables(sections.get("variants"), name, "variants").items():
        variants[label] = read_variant(table, variants, env_flags, seeds, path)
        run_count += len(variants[label].envs) * len(variants[label].seeds)
        require(run_count <= MAX_RUNS, name, f"A suite may have at most {MAX_RUNS:,} runs. Split this one.")

    cells = []
    for label, variant in variants.items():
        assert variant.script
        for env in variant.envs:
            variant_flags = [layer.flags for layer in variant.layers if layer.env in (None, env)]
            settings = merge([shared_flags, env_flags[env], *variant_flags])
            # Otherwise each script would train on its own default env, under this one's name.
            require("env-id" in settings, env_tables[env].place, "This needs an env-id.")
            cells.append(Cell(label, env, variant.script, settings, variant.seeds))
    return Suite(path, seeds, cells, flag_entries(sections.get("slurm")))
