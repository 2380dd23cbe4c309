"""Figures of a ratio."""

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.plots.density import DOWN_COLOUR, UP_COLOUR


def log_ratios_figure(at_up: Tensor, at_down: Tensor, names: tuple[str, str]) -> Figure:
    """Both samples' log-ratios, and whether their counts bear those log-ratios out."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    low, high = np.quantile(np.concatenate([at_up.numpy(), at_down.numpy()]), [0.002, 0.998])
    edges = np.linspace(low - 0.01, high + 0.01, min(40, 8 + min(len(at_up), len(at_down)) // 25))
    up, down = (np.histogram(side.numpy(), edges)[0] for side in (at_up, at_down))
    left.stairs(up / len(at_up), edges, color=UP_COLOUR, linewidth=1.5, label=names[0])
    left.stairs(down / len(at_down), edges, color=DOWN_COLOUR, linewidth=1.5, label=names[1])
    left.set(title="held-out rows", xlabel="log-ratio", ylabel="share of the rows")
    left.legend(frameon=False)
    both = np.minimum(up, down) >= 3
    counted = np.log(up[both] / len(at_up)) - np.log(down[both] / len(at_down))
    middles, errors = (edges[:-1] + edges[1:])[both] / 2, np.sqrt(1 / up[both] + 1 / down[both])
    right.errorbar(middles, counted, errors, fmt="o", color="0.2", markersize=3)
    right.axline((0, 0), slope=1, color="0.7", zorder=0)
    right.set(title="calibration", xlabel="log-ratio", ylabel="log of the ratio of the shares")
    return figure
