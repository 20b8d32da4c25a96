"""Draws the plots of docs/internals/performance.md from the files that `cargo bench` saves. Needs matplotlib.

Usage: plot.py target/tmp docs/internals/experiments.png
"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt

MERGES = {
    "rising_key": "rising key",
    "uuid": "UUID",
    "uuid_scattered": "UUID, scattered",
    "uuid_scattered_no_index": "UUID, scattered, no index",
}


def read(file: Path) -> list[dict[str, str]]:
    with file.open() as lines:
        return list(csv.DictReader(lines))


def column(rows: list[dict[str, str]], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def main() -> None:
    folder, picture = map(Path, sys.argv[1:])
    figure, (history, runs, share) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")

    for merge, label in MERGES.items():
        rows = [row for row in read(folder / "history.csv") if row["merge"] == merge]
        history.loglog(column(rows, "rows"), column(rows, "ms"), marker="o", label=label)
    history.set(title="The same batch into more history", xlabel="rows stored", ylabel="ms")
    history.legend()

    rows = read(folder / "many_runs.csv")
    runs.plot(column(rows, "run"), column(rows, "mean_ms"), marker="o")
    runs.set(title="1,000 small merges", xlabel="run", ylabel="mean ms of the last 100")
    runs.set_ylim(0, 1.3 * max(column(rows, "mean_ms")))

    rows = read(folder / "changed_share.csv")
    share.loglog(column(rows, "percent"), column(rows, "merge_ms"), marker="o", label="merge")
    share.loglog(column(rows, "percent"), column(rows, "rebuild_ms"), linestyle="--", label="rebuild")
    share.set(title="Merge or rebuild", xlabel="% of rows changed", ylabel="ms")
    share.legend()

    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
