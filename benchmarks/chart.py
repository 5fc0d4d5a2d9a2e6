"""Draws the README's chart from the table in docs/benchmarks.md: python -m benchmarks.chart"""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

DOCS = Path(__file__).parent.parent / "docs"
OURS, THEIRS = "#1f6fb2", "#aab3bf"

# The job and its rows in the table, and what the chart calls the job and its peer.
SHOWN = [
    ("mice", "1,000,000", "MICE\n1 million rows", "scikit-learn"),
    ("knn, exact", "50,000", "Exact KNN\n50,000 rows", "scikit-learn"),
    ("knn", "1,000,000", "Indexed KNN\n1 million rows", "scikit-learn on 50,000 rows"),
    ("mean, warehouse", "12,000,000", "Mean\n12 million rows", "Polars"),
    ("median, warehouse", "12,000,000", "Median\n12 million rows", "Polars"),
]


def main() -> None:
    lines = (DOCS / "benchmarks.md").read_text().splitlines()
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    table = {(row[0], row[1]): row for row in rows if len(row) == 10}
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for y, (job, size, _, peer) in enumerate(SHOWN):
        ours, theirs, ratio = (table[job, size][i] for i in (2, 6, 9))
        for shift, seconds, colour, said in (
            (-0.19, ours, OURS, f"impute-dask, {ours} s: {ratio} as fast"),
            (0.19, theirs, THEIRS, f"{peer}, {theirs} s"),
        ):
            bar = axes.barh(y + shift, float(seconds), 0.36, color=colour)
            axes.bar_label(bar, [said], padding=4, fontsize=9)
    axes.set_yticks(range(len(SHOWN)), [shown[2] for shown in SHOWN])
    axes.set_xlim(0, 1.25 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g} s"))
    axes.set_title("Parquet in to Parquet out, on two cores; shorter is better", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(DOCS / "images" / "speed.png", dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
