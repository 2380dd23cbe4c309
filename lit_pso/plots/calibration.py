"""Figures of calibration. Column names are drawn as text, never as maths."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.plots.colours import ORANGE

_MAX_PANELS, _BINS = 16, 16
_CHANCE = "0.85"


def ranks_figure(ranks: Tensor, names: Sequence[str]) -> Figure:
    """A histogram of each column of (N, d) ranks, over the band of 99% of a fair one's bars.

    A U says that the model is too narrow, a hump too wide, and a slope that it is biased.
    """
    count = min(len(names), _MAX_PANELS)
    across, down = min(count, 4), math.ceil(count / 4)
    figure = Figure(figsize=(1.4 + 2.4 * across, 0.6 + 2 * down), layout="constrained")
    reach = 2.58 * math.sqrt((_BINS - 1) / len(ranks))
    for index in range(count):
        panel = figure.add_subplot(down, across, index + 1, xlim=(0, 1))
        panel.axhspan(max(0, 1 - reach), 1 + reach, color=_CHANCE, linewidth=0)
        heights = np.histogram(ranks[:, index].numpy(), _BINS, (0, 1), density=True)
        panel.stairs(*heights, color=ORANGE, linewidth=2)
        panel.set_title(names[index], parse_math=False, fontsize="medium")
    figure.supxlabel("rank of the true value (grey: chance)", fontsize="medium")
    return figure


def coverage_figure(levels: Tensor) -> Figure:
    """How often highest-density regions hold the truth, from the (N,) least levels that do."""
    figure = Figure(figsize=(4.4, 4.2), layout="constrained")
    panel, nominal = figure.subplots(), np.linspace(0, 1, 101)
    reach = 2.58 * np.sqrt(nominal * (1 - nominal) / len(levels))
    panel.fill_between(nominal, nominal - reach, nominal + reach, color=_CHANCE, label="chance")
    covered = (levels.numpy()[:, None] <= nominal).mean(0)
    panel.plot(nominal, covered, color=ORANGE, linewidth=2, label="model")
    panel.text(0.97, 0.03, "overconfident", ha="right", color="0.4")
    panel.set(xlim=(0, 1), ylim=(0, 1), xlabel="mass of the region", ylabel="share of rows in it")
    panel.legend(loc="upper left", frameon=False)
    return figure
