"""Figures of calibration. Column names are drawn as text, never as maths."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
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


def coverage_figure(levels: Tensor, region: str = "central interval") -> Figure:
    """How often a kind of region holds the truth, from the (N,) least levels at which it does."""
    figure, panel = _unit_square(f"mass of the {region}", "share of validation rows in it")
    nominal = np.linspace(0, 1, 101)
    reach = 2.58 * np.sqrt(nominal * (1 - nominal) / len(levels))
    panel.fill_between(nominal, nominal - reach, nominal + reach, color=_CHANCE, label="chance")
    covered = (levels.numpy()[:, None] <= nominal).mean(0)
    panel.plot(nominal, covered, color=ORANGE, linewidth=2, label="model")
    panel.legend(loc="upper left", frameon=False)
    return figure


def reliability_figure(probs: Tensor, labels: Tensor) -> Figure:
    """Accuracy against confidence, from (N, classes) probabilities and the true labels."""
    confidence, guess = (part.numpy(force=True) for part in probs.double().clamp(max=1).max(1))
    rows, claimed, right = (
        np.histogram(confidence, _BINS, (0, 1), weights=weights)[0]
        for weights in (None, confidence, 1.0 * (guess == labels.numpy(force=True)))
    )
    rows, claimed, right = (sums[rows > 0] for sums in (rows, claimed, right))
    figure, panel = _unit_square("confidence", "accuracy on validation rows")
    panel.bar(claimed / rows, rows / rows.sum(), 0.6 / _BINS, color=_CHANCE, label="share of rows")
    panel.plot(claimed / rows, right / rows, "o-", color=ORANGE, markersize=4, label="model")
    panel.legend(loc="upper left", frameon=False)
    return figure


def _unit_square(across: str, up: str) -> tuple[Figure, Axes]:
    """A panel whose diagonal is perfect calibration."""
    figure = Figure(figsize=(4.4, 4.2), layout="constrained")
    panel = figure.add_subplot(xlabel=across, ylabel=up)
    panel.plot([0, 1], [0, 1], "--", color="0.6", label="calibrated")
    panel.text(0.97, 0.03, "below the line: overconfident", ha="right", color="0.4")
    return figure, panel
