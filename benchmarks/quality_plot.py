"""Draw the README's plot from the first table of docs/benchmarks.md.

python benchmarks/quality_plot.py
"""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
NOMINAL = 4, 3, 2
FLOAT, TOP = 16.90, 100  # the float model's perplexity, and the highest that is shown
STYLES = {"Peers": ("0.45", ":"), "Grid": ("tab:orange", "--"), "Trellis": ("tab:blue", "-")}


def rows() -> list[tuple[str, str, list[tuple[float, float]]]]:
    """Each row's kind and label, and its stored bits and perplexity at each bit-width."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text("utf-8"), re.MULTILINE)
    assert table is not None
    found = []
    for line in table[0].splitlines()[2:]:
        kind, label, extra, *scores, _ = (cell.strip() for cell in line[1:-1].split("|"))
        pairs = zip(NOMINAL, scores, strict=True)
        points = [
            (bits + float(extra), float(score)) for bits, score in pairs if score[:1].isdigit()
        ]
        found.append((kind, label.replace("`", ""), points))
    return found


def main() -> None:
    mpl.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "quant"}
    figure = Figure((7.2, 4.4), layout="constrained")
    axes, markers = figure.subplots(), {kind: iter("os^") for kind in STYLES}
    for kind, label, points in rows():
        colour, line = STYLES[kind]
        name = label if kind == "Peers" else f"quant, {kind.lower()}: {label}"
        axes.plot(
            *zip(*points, strict=True), line, marker=next(markers[kind]), c=colour, label=name
        )
    axes.axhline(FLOAT, c="black", lw=0.8, label="float model")
    axes.set(xlabel="Stored bits per weight", ylabel="WikiText-2 perplexity", yscale="log")
    ticks = [17, 20, 25, 30, 40, 60, TOP]
    axes.set(ylim=(16, TOP), yticks=ticks, yticklabels=map(str, ticks), title="SmolLM2-135M")
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)
    figure.savefig(DOCS / "quality.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
