"""Write learning curves and tables for a folder of runs, finished or not, into its report/."""

import dataclasses
import io
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from plainrl.benchmark import figures, formats, tables
from plainrl.benchmark.folders import REPORT
from plainrl.benchmark.runs import Cells, read_cells

CURVES = """\
## Learning curves

Lines are means over finished seeds, and bands are one standard error either side.

![Training return against steps](curves-steps.png)

![Training return against time](curves-time.png)
"""


@dataclasses.dataclass(frozen=True)
class Options:
    folder: tyro.conf.Positional[Path]  # A sweep's folder, or any other with runs in it at any depth


def write_report(cells: Cells, root: Path) -> None:
    folder = root / REPORT
    folder.mkdir(exist_ok=True)
    contents = {
        "returns": tables.score_table(cells),
        "aggregate": tables.aggregate_table(cells),
        "published": tables.published_table(cells),
        "unfinished": tables.unfinished_table(cells, root),
    }
    for name, table in contents.items():  # Empty ones too, so that none is left over from an earlier report.
        (folder / f"{name}.tex").write_text(formats.latex(table), "utf-8")
    sections = [formats.markdown(table) for table in contents.values() if table.rows]
    (folder / "report.md").write_text("\n".join(["# Report\n", *sections, CURVES]), "utf-8")
    formats.write_csv(folder / "runs.csv", tables.tidy_rows(cells, root))

    envs = len({env for env, _ in cells})
    variants = len({variant for _, variant in cells})
    if envs > figures.MAX_ENVS or variants > figures.MAX_VARIANTS:
        sys.exit(
            f"error: The tables are in {folder}, but a figure takes at most {figures.MAX_VARIANTS} variants and"
            f" {figures.MAX_ENVS} envs, not {variants} and {envs}. Report on a part of {root}."
        )
    figures.save_figures(cells, folder)
    runs = [run for runs in cells.values() for run in runs]
    print(formats.markdown(contents["returns"]))
    print(f"{len(tables.finished(runs))} of {len(runs)} runs are finished. The report is {folder / 'report.md'}")


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows can't take every user's names.
        sys.stdout.reconfigure(errors="backslashreplace")
    root = tyro.cli(Options, args=argv, description=__doc__).folder
    if not root.is_dir():
        sys.exit(f"error: {root} is not a folder.")
    cells = read_cells(root)
    if not cells:
        sys.exit(f"error: There is no run in {root}, or in any folder below it.")
    try:
        write_report(cells, root)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
