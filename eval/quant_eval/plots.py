"""Figures, made without pyplot so that they need no screen and touch no global state."""

from collections import defaultdict
from typing import Any

from matplotlib.figure import Figure


def plot_benchmarks(results: dict[str, Any]) -> Figure:
    """Time against batch for each matrix, the share of bandwidth, and decoding speed."""
    by_shape: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in results["kernels"]:
        by_shape["{} × {}".format(*row["shape"])][row["name"]].append(row)
    columns = len(by_shape) + bool(results["decoding"])
    figure = Figure(figsize=(max(4.2 * columns, 6), 6.5 if by_shape else 3), layout="constrained")
    figure.suptitle(results["hardware"])
    grid = figure.add_gridspec(2, columns)
    for column, (shape, contenders) in enumerate(by_shape.items()):
        times, shares = (figure.add_subplot(grid[row, column]) for row in (0, 1))
        for name, rows in contenders.items():
            points = [row["batch"] for row in rows], [1000 * row["seconds"] for row in rows]
            [line] = times.loglog(*points, "o-" if rows[0]["speedups"] else "x--", label=name)
            share = 100 * rows[0]["bytes_per_second"] / rows[0]["bandwidth"]
            shares.bar_label(shares.barh(name, share, color=line.get_color()), fmt="%.0f")
        times.set(title=shape, xlabel="batch", ylabel="milliseconds")
        times.legend(fontsize="small")
        shares.set(xlabel=f"% of memory bandwidth at batch {rows[0]['batch']}")
        shares.margins(x=0.12)
    if rows := results["decoding"]:
        axes = figure.add_subplot(grid[:, -1])
        bars = axes.barh([row["name"] for row in rows], [row["tokens_per_second"] for row in rows])
        axes.bar_label(bars, fmt="%.0f")
        axes.set(title="Decoding", xlabel="tokens a second")
        axes.margins(x=0.12)
    return figure
