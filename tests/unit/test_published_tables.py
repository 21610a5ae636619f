"""The benchmarks write their figures into the manual, and the README repeats only those."""

import re

from benchmarks.tables import with_cells
from tests.support.workspace import ROOT


def test_a_run_changes_only_the_cells_that_it_measured():
    page = "Before.\n\n| Case | A |\n|---|---|\n| old | 1 |\n| both | 2 |\n\nAfter.\n"
    assert with_cells(page, ["Case", "B"], [["both", "3"], ["new", "4"]]) == (
        "Before.\n\n| Case | A | B |\n|---|---|---|\n| old | 1 |  |\n| both | 2 | 3 |\n"
        "| new |  | 4 |\n\nAfter.\n"
    )


def test_each_figure_of_the_readme_stands_in_a_table_of_the_manual():
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    figures = re.findall(r"\d+ of \d+|-?[\d.]+%(?: \(.*?\))?", (ROOT / "README.md").read_text())
    assert len(figures) > 4
    assert [one for one in figures if not re.search(rf"[|,] {re.escape(one)} \|", pages)] == []
