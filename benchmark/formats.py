"""Writes a table as Markdown, LaTeX or CSV. Whatever a cell holds comes out as plain text."""

import csv
import re
from pathlib import Path
from typing import Any, NamedTuple

# People name variants after hyperparameters, and pdfLaTeX stops at a Greek letter.
GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθκλμνξπρστφχψω", GREEK.split())}
    # In braces, these can't be an argument of the \\ before them, or join their neighbour in a ligature.
    | {character: f"{{{character}}}" for character in "[]*`'"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)


class Figures(str):
    """A cell that we made of numbers, in which a hyphen is a minus sign."""


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    # An underscore inside a word starts no emphasis, and ppo_jax should be readable in the source too.
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return text if isinstance(text, Figures) else re.sub(special, r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    escaped = one_line(text).translate(LATEX_ESCAPES)
    return escaped.replace("-", "$-$") if isinstance(text, Figures) else re.sub("-(?=-)", "-{}", escaped)


def alignments(table: Table) -> list[str]:
    columns = ([row[index] for row in table.rows] for index in range(len(table.header)))
    return ["r" if any(isinstance(cell, Figures) for cell in column) else "l" for column in columns]


def markdown(table: Table) -> str:
    rule = ["--:" if side == "r" else "---" for side in alignments(table)]
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in (table.header, rule, *table.rows)]
    return "\n".join([f"## {table.title}", "", table.caption, "", *lines, ""])


def latex(table: Table) -> str:
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in (table.header, *table.rows))
    opening = [f"% {table.caption}", r"% Needs \usepackage{booktabs}."]
    opening += [rf"\begin{{tabular}}{{{''.join(alignments(table))}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*opening, *rows, r"\bottomrule", r"\end{tabular}", ""])


def spreadsheet_cell(value: Any) -> Any:
    """An apostrophe stops a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(map(spreadsheet_cell, row.values()) for row in rows)])
