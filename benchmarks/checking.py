"""How long the checks before the first step take, on the corpus and on a very long one."""

from pathlib import Path

from .process import run
from .tables import publish_table
from .workload import SWITCHES, Workload

_LONG = 10_000_000


def measure(workload: Workload) -> None:
    lines = len(workload.src.read_bytes().splitlines())
    rows = []
    for copies in (1, -(-_LONG // lines)):
        paths = {
            f"path_{side}": str(_repeated(path, copies, workload.folder / f"repeated.{side}"))
            for side, path in (("src", workload.src), ("tgt", workload.tgt))
        }
        keys = {"data": {"corpus": paths}, "train_steps": 1}
        check = run("check", "-config", workload.config("small-transformer", **keys))
        stock = run("stock", workload.config("small-transformer", **keys))
        ours = run("ours", workload.config("small-transformer", **keys, **SWITCHES))
        figures = (check["wall"], check["peak"], ours["wall"] - stock["wall"])
        rows.append([f"{copies * lines:,}", *(f"{figure:.1f}" for figure in figures)])
    header = ["Pairs", "`check`, seconds", "Its peak, MB", "Added to a training's start, seconds"]
    publish_table("The checks before the first step, without the imports", header, rows)


def _repeated(path: Path, copies: int, output: Path) -> Path:
    content = path.read_bytes()
    with output.open("wb") as file:
        for _ in range(copies):
            file.write(content)
    return output
