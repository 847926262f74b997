"""The `plainrl` command. It imports only what it was asked to run, so that --help answers at once."""

import argparse
import difflib
import importlib
import importlib.metadata
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
USAGE = """\
usage: plainrl SCRIPT [FLAG ...]    train with a script, as in: plainrl ppo --env-id CartPole-v1
       plainrl copy SCRIPT [DEST]   make a script a file of your own
       plainrl sweep SUITE          run every variant on every env with every seed
       plainrl report DIR           write figures and tables for a folder of runs

Each takes --help. The scripts:
"""


def suggestion(word: str, choices: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), n=1))


def missing_module(error: ModuleNotFoundError) -> str:
    """Says which extra has the module. The command lists its packages, so it suits any kind of install."""
    extras: dict[str, list[str]] = {}
    for line in importlib.metadata.requires("plainrl") or []:
        if match := re.fullmatch(r'(.+); extra == "(\w+)"', line):
            extras.setdefault(match[2], []).append(match[1])
    for extra, requirements in extras.items():
        if str(error.name).partition(".")[0] in (re.split(r"\W", requirement)[0] for requirement in requirements):
            packages = " ".join(f'"{requirement}"' for requirement in requirements)
            return f"{error}. It is in the extra plainrl[{extra}]. Add that with: pip install {packages}"
    return f"{error}."


def help_text() -> str:
    lines = []
    for name, path in SCRIPTS.items():
        summary = path.read_text("utf-8").partition('"""')[2].partition("\n")[0]
        lines.append(f"  {name:{max(map(len, SCRIPTS))}}  {summary}")
    return USAGE + "\n".join(lines)


def script_name(word: str, *others: str) -> str:
    if (name := word.removesuffix(".py")) not in SCRIPTS:
        sys.exit(f"error: There is no script {word}.{suggestion(name, [*SCRIPTS, *others])} plainrl --help lists them.")
    return name


def copy(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("plainrl copy", description="Make a script a file of your own. Never overwrites.")
    parser.add_argument("script", help="a name from plainrl --help")
    parser.add_argument("destination", nargs="?", default=".", help="a file or a folder (default: this folder)")
    options = parser.parse_args(argv)
    source, target = SCRIPTS[script_name(options.script)], Path(options.destination)
    if target.is_dir() or options.destination.endswith(("/", "\\")):
        target /= source.name
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        sys.exit(f"error: Can't write {target}: {error.strerror}. Choose another name.")
    print(target)


def main(argv: Sequence[str] | None = None) -> None:
    word, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if word in ("-h", "--help"):
        sys.stdout.write(help_text() + "\n")
    elif word == "copy":
        copy(rest)
    else:
        name = f"benchmark.{word}" if word in ("sweep", "report") else script_name(word, "copy", "sweep", "report")
        try:
            module = importlib.import_module(f"plainrl.{name}")
        except ModuleNotFoundError as error:
            sys.exit(f"error: {missing_module(error)}")
        sys.argv[0] = f"plainrl {word}"  # The name in usage lines.
        module.main(rest)


if __name__ == "__main__":
    main()
