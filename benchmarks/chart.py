"""chart.py ROWS.json OUTPUT: the speed-ups of whole models and commands, from `run.py --json`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

_TARGETS = ("P1", "P2", "P10", "M")


def draw(rows_file: str, output: str) -> None:
    rows = [
        row
        for row in json.loads(Path(rows_file).read_text())
        if row["target"] in _TARGETS and not row["is_overhead"] and "fp8" not in row["ours"]["name"]
    ]
    figure = Figure(figsize=(9, 1 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row['ours']['name']}, against {row['peer']['name']}" for row in rows],
        [row["peer"]["seconds"] / row["ours"]["seconds"] for row in rows],
    )
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.set_xlabel("Times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output)


if __name__ == "__main__":
    draw(*sys.argv[1:])
