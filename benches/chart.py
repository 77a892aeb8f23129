"""Draw docs/leads.svg from the tables of docs/figures.md, so that the two agree.

python benches/chart.py [FILE]
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# A heading of the page, the column to draw from its first table, and what that is over.
PANELS = [
    ("Layers", "Lead", "PyTorch, ONNX Runtime or OpenVINO"),
    ("Your own cell", "Training lead", "a loop, torch.compile or JAX"),
    ("Whole models", "Gain", "the same program without unpad"),
    ("Everyday calls", "Gain", "PyTorch"),
]


def column(page: str, heading: str, name: str) -> Iterator[tuple[str, float]]:
    """Each row's first cell, and its number in the column `name`."""
    section = page.split(f"\n## {heading}\n\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    header, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    return ((row[0], float(row[header.index(name)])) for row in rows)


def bars(axes: Axes, leads: Mapping[str, float], title: str, label: str) -> None:
    axes.bar_label(axes.barh(list(leads), list(leads.values()), color="#1f6fb2"), fmt="%.1f", padding=3, size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel=label, xlim=(0, max(leads.values()) * 1.1))
    axes.tick_params(labelsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, path: Path) -> None:
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "unpad"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw(leads: Mapping[str, float], title: str, path: Path) -> None:
    """The leads of one race."""
    figure = Figure(figsize=(7.5, 1.3 + 0.28 * len(leads)), layout="constrained")
    bars(figure.subplots(), leads, title, "the fastest peer's time over unpad's")
    save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=DOCS / "leads.svg")
    path, page = parser.parse_args().file, (DOCS / "figures.md").read_text("utf-8")
    figure = Figure(figsize=(10, 8), layout="constrained")
    for axes, (heading, name, peer) in zip(figure.subplots(2, 2, height_ratios=[2, 3]).flat, PANELS, strict=True):
        bars(axes, dict(column(page, heading, name)), heading, f"{name.lower()} over {peer}")
    save(figure, path)


if __name__ == "__main__":
    main()
