"""Figures of a density. Column names are drawn as text, never as maths."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.plots.colours import BLUE, ORANGE

UP_COLOUR, DOWN_COLOUR, _DATA = ORANGE, BLUE, "0.8"
_MAX_PANELS, _NAMED_TICKS = 16, 8

# For some columns, by their places: the names of their categories, or the word "date".
Labels = Mapping[int, Sequence[str] | Literal["date"]]


def name_ticks(axis: Axis, labels: Sequence[str] | None) -> None:
    """Show days as dates, and the indices of a few categories as their names."""
    if labels == "date":
        axis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=4))
        axis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))
    elif labels and len(labels) <= _NAMED_TICKS:
        shown = [label[: max(3, 30 // len(labels))] for label in labels]
        axis.set_ticks(range(len(labels)), shown, parse_math=False, fontsize=7)


def surface_figure(
    axes: Tensor, heights: Tensor, up: Tensor, down: Tensor, names: Sequence[str]
) -> Figure:
    """A 2-D log-density, beside the samples that push it up and down.

    Args:
        axes: The grid's (G, 2) coordinates along each column.
        heights: The (G, G) log-densities, the first column's coordinate first.
        up: (N, 2) up samples.
        down: (N, 2) down samples.
        names: The two columns' names.
    """
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    top = float(heights.max())
    shown = heights.T.clamp_min(top - 8).numpy()
    mesh = left.pcolormesh(*axes.numpy().T, shown, vmin=top - 8, cmap="magma")
    figure.colorbar(mesh, ax=left, label="log-density")
    size = 4 if len(up) > 500 else 12
    right.scatter(
        *down.numpy().T, s=size, color=DOWN_COLOUR, alpha=0.6, linewidths=0, label="down samples"
    )
    right.scatter(
        *up.numpy().T, s=size, color=UP_COLOUR, alpha=0.6, linewidths=0, label="up samples (data)"
    )
    right.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, markerscale=2)
    left.set(title="surface", xlim=axes[[0, -1], 0].tolist(), ylim=axes[[0, -1], 1].tolist())
    left.set_ylabel(names[1], parse_math=False)
    for panel in (left, right):
        panel.set_xlabel(names[0], parse_math=False)
    return figure


def marginals_figure(
    data: Tensor,
    draws: Tensor,
    weights: Mapping[str, Tensor],
    names: Sequence[str],
    label: str = "data",
    labels: Labels | None = None,
) -> Figure:
    """Histograms of the data and of draws under one or two named weightings, for 16 columns."""
    count = min(len(names), _MAX_PANELS)
    across = min(count, 4)
    rows = math.ceil(count / across)
    figure = Figure(figsize=(max(6, 2.5 * across), 0.9 + 1.8 * rows))
    height = figure.get_figheight()
    margins = {"left": 0.04, "right": 0.96, "bottom": 0.55 / height, "top": 1 - 0.4 / height}
    grid = figure.add_gridspec(rows, across, hspace=0.5, wspace=0.15, **margins)
    bins = min(60, round(1.5 * math.sqrt(len(data))))
    for index in range(count):
        panel = figure.add_subplot(grid[index])
        column = data[:, index].numpy()
        low, high = np.nanquantile(column, [0.002, 0.998])
        edges = low + (high - low or 1) * np.linspace(-0.05, 1.05, bins + 1)
        if not np.nan_to_num(column % 1).any():  # Each bin holds as many whole numbers.
            step = math.ceil((high - low + 1) / bins)
            edges = np.arange(math.floor(low) - 0.5, high + step + 0.5, step)
        observed = np.histogram(column, edges)[0] / len(column)
        panel.stairs(observed, edges, fill=True, color=_DATA, label=label)
        colours = [DOWN_COLOUR, UP_COLOUR][-len(weights) :]
        for (name, weight), colour in zip(weights.items(), colours, strict=True):
            shares = (weight.double() / weight.sum()).numpy()
            model, _ = np.histogram(draws[:, index].numpy(), edges, weights=shares)
            panel.stairs(model, edges, color=colour, linewidth=1.3, label=name)
        panel.set_xlabel(names[index][:30], parse_math=False)
        panel.set_yticks([])
        panel.locator_params("x", nbins=3)
        name_ticks(panel.xaxis, (labels or {}).get(index))
    figure.legend(*panel.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False)
    return figure


def forces_figure(at_up: Tensor, at_down: Tensor, m_up: Tensor, m_down: Tensor) -> Figure:
    """The up and down forces, summed over the points at each height of the surface.

    In balance, P^U M^U = P^D M^D at every point, so the two curves coincide.

    Args:
        at_up: The heights f - log P^D at up samples.
        at_down: The heights at down samples.
        m_up: M^U at the up samples.
        m_down: M^D at the down samples.
    """
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    panel = figure.subplots()
    reach = np.quantile(at_up.numpy(), [0.001, 0.999])
    edges = np.linspace(reach[0] - 1e-3, reach[1] + 1e-3, min(40, len(at_up) // 20 + 8))
    sides = (
        (at_up, m_up, UP_COLOUR, "up (held-out rows)"),
        (at_down, m_down, DOWN_COLOUR, "down"),
    )
    for heights, m, colour, label in sides:
        force, _ = np.histogram(heights.numpy(), edges, weights=m.numpy() / len(m))
        panel.stairs(force, edges, color=colour, linewidth=1.5, label=label)
    panel.set(xlabel="height of the surface above the down density (nats)", ylabel="force")
    panel.legend(frameon=False)
    return figure
