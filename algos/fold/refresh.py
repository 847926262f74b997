"""Bring the plumbing of your copies up to date. All above the fold stays as it is, and the old file is kept."""

import argparse
import itertools
import re
import shutil
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from . import library
from .halves import HEADER, Halves, split
from .source import (
    Block,
    FoldError,
    fingerprint,
    imports_of,
    names_defined,
    names_used,
    read_blocks,
)
from .writer import DEFAULTS, KEPT, MAIN_GUARD, Additions, default_lines, lower_half, missing_flags, select

# The fingerprint of each block that a release has had below its folds.
RELEASED = set((Path(__file__).parent / "released.txt").read_text("utf-8").split())


def requirements(text: str) -> dict[str, list[str]]:
    """The dependencies in the PEP 723 block, by package."""
    match = HEADER.search(text)
    try:
        listed = tomllib.loads(re.sub(r"(?m)^# ?", "", match[1])).get("dependencies", []) if match else []
    except tomllib.TOMLDecodeError as error:
        raise FoldError(f"Its `# /// script` block is not valid TOML: {error}") from error
    by_package: dict[str, list[str]] = {}
    for line in listed:
        by_package.setdefault(re.split(r"[^\w.-]", line)[0].replace("-", "_"), []).append(line)
    return by_package


class Survey:
    """Sorts an old lower half into our plumbing, the user's edits to it, and what must be carried over."""

    def __init__(self, halves: Halves) -> None:
        self.halves = halves
        self.offered = library.definitions(halves.words)
        # Blank lines in the place of the PEP 723 block keep the line numbers right.
        lower = HEADER.sub(lambda match: "\n" * match[0].count("\n"), halves.lower)
        blocks = read_blocks(lower.replace(KEPT, ""), halves.upper.count("\n") + 2)
        guards = [block for block in blocks if block.is_main_guard]
        self.guard = guards[-1].text if guards else MAIN_GUARD
        self.blocks = [block for block in blocks if block not in guards[-1:]]

        written = lower.partition(KEPT)[0].partition(self.guard)[0]
        self.known = RELEASED | {fingerprint(definition.block.text) for definition in self.offered.values()}
        if fingerprint(written) == halves.checksum:
            self.known |= {fingerprint(block.text) for block in read_blocks(written)}
        self.imports = set().union(*map(library.library_imports, library.modules_for(halves.words)))
        self.defaults = default_lines(halves.upper, halves.words)
        self.last_comments = lower.rpartition(blocks[-1].text)[2].strip() if blocks else lower.strip()

    def is_ours(self, block: Block) -> bool:
        if block.imports:
            uncommented = "#" not in block.text
            entries = [entry for entry in block.imports if not entry.module.startswith("plainrl.plumbing.")]
            if uncommented and self.imports.issuperset(entries):
                return True
        return fingerprint(block.text) in self.known or block.text.replace(DEFAULTS, "").strip() in self.defaults

    def edited(self) -> list[Block]:
        """Definitions that the new plumbing replaces, but that aren't as we wrote them."""
        return [block for block in self.blocks if block.name in self.offered and not self.is_ours(block)]

    def kept(self) -> list[Block]:
        """The user's own statements, and those of ours that are gone from the plumbing but still in use."""
        candidates = [block for block in self.blocks if block.name not in self.offered]
        kept = [block for block in candidates if not self.is_ours(block)]
        while True:
            text = "\n".join([self.halves.upper, *(block.text for block in kept), self.guard])
            unbound = names_used(text) - names_defined(text)
            needed = [block for block in candidates if block.name in unbound]
            if not needed:
                return sorted(kept, key=lambda block: block.line)
            kept += needed

    def additions(self) -> Additions:
        listed = requirements(self.halves.lower)
        theirs = [
            line for package, lines in listed.items() if package not in library.PINS["packages"] for line in lines
        ]
        blocks = [block.text for block in self.kept()]
        return Additions([*blocks, self.last_comments] if self.last_comments else blocks, self.guard, theirs)


def refuse_clashes(halves: Halves, theirs: str) -> None:
    """A name of the script's own is used in the place of the plumbing's. That must not start to happen by chance."""
    needed = select(theirs, halves.words).values()
    their_imports = imports_of(read_blocks(theirs))
    alike = {entry.name for definition in needed for entry in definition.imports & their_imports}
    alike |= {entry.name for entry in their_imports if not entry.member and not entry.alias}
    meant = names_used(halves.lower) | set(library.module_definitions("protocols")) | alike
    used = set().union(*(definition.uses for definition in needed))
    clashes = sorted((used & names_defined(theirs)) - meant - set(library.module_definitions("binding")))
    if clashes and not halves.short:
        raise FoldError(f"It defines {', '.join(clashes)}, and so does the new plumbing. Rename yours, and try again.")


def findings(survey: Survey, lower: str, backup: Path) -> list[str]:
    halves = survey.halves
    lines = []
    edited = [f"{block.name} (line {block.line})" for block in survey.edited()]
    if edited:
        lines.append(f"Edited below the fold, and now only in {backup}: {', '.join(edited)}.")
        lines.append("To go on using an edit, move the new definition above the fold and make the edit there.")
    kept = [block.name or f"line {block.line}" for block in survey.kept()]
    if kept:
        lines.append(f"Carried over, at the file's end: {', '.join(kept)}.")
    if HEADER.search(halves.lower) and requirements(halves.lower) != requirements(lower):
        lines.append(f"The `# /// script` block has this version's pins. Its earlier ones are in {backup}.")
    flags = [f"--{name.replace('_', '-')}" for name in missing_flags(halves.upper, halves.words)]
    if flags:
        lines.append(f"Args lacks {' '.join(flags)}. To get one, take its line from a new copy's Args.")
    return lines


def refresh(path: Path) -> list[str]:
    """Rewrite the file's lower half. Returns what the user should know."""
    content = path.read_bytes()
    halves = split(content)
    survey = Survey(halves)
    additions = survey.additions()
    refuse_clashes(halves, "\n".join([halves.upper, *additions.blocks]))
    lower = lower_half(halves.upper, halves.words, halves.short, additions)
    if halves.with_lower(lower) == content:
        return ["up to date."]

    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    backup = next(name for name in names if not name.exists())
    with backup.open("xb") as file:
        file.write(content)
    target = path.resolve()  # A link stays a link.
    partial = target.with_name(f"{backup.name}.partial")
    partial.write_bytes(halves.with_lower(lower))
    shutil.copymode(target, partial)
    partial.replace(target)
    return [f"refreshed. The old file is {backup}.", *findings(survey, lower, backup)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("plainrl refresh", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a copy of a script, from any version")
    refused = False
    for path in parser.parse_args(argv).files:
        try:
            print(f"{path}: " + "\n  ".join(refresh(path)))
        except (FoldError, OSError) as error:
            print(f"error: {path} was left as it is. {error}", file=sys.stderr)
            refused = True
    if refused:
        sys.exit(1)
