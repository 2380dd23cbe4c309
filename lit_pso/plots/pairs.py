"""Pairs of columns, in real rows and in draws."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.plots.colours import ORANGE
from lit_pso.plots.density import Labels, name_ticks

_PAIRS, _FEW_VALUES, _COLUMNS = 4, 25, 60


def pairs_figure(data: Tensor, draws: Tensor, names: Sequence[str], labels: Labels) -> Figure:
    """The pairs whose ranks go together most. A column with few values is jittered."""
    likeness = np.triu(
        pd.DataFrame(data[:, :_COLUMNS].numpy()).rank().corr().abs().fillna(0) + 1e-9, 1
    )
    pairs = list[list[int]]()
    while len(pairs) < _PAIRS and likeness.any():
        pairs.append(pair := list(divmod(int(likeness.argmax()), len(likeness))))
        likeness[pair[0], pair[1]] = 0
        likeness[pair] /= 2  # So that other columns get a turn.
        likeness[:, pair] /= 2
    figure = Figure(figsize=(max(3.5, 3 * len(pairs)), 5.6), layout="constrained")
    rng = np.random.default_rng(0)
    panels = figure.subplots(2, len(pairs), sharex="col", sharey="col", squeeze=False)
    for (top, bottom), pair in zip(panels.T, pairs, strict=True):
        real = data[:, pair].numpy()
        values = [np.unique(column[~np.isnan(column)]) for column in real.T]
        steps = [np.diff(v).min() if 1 < len(v) <= _FEW_VALUES else 0 for v in values]
        for panel, rows, title, colour in (
            (top, real, "data", "0.3"),
            (bottom, draws[:, pair].numpy(), "model", ORANGE),
        ):
            shown = rows + steps * rng.uniform(-0.3, 0.3, rows.shape)
            panel.scatter(*shown.T, s=4, color=colour, alpha=0.4, linewidths=0)
            panel.set_title(title, fontsize=9)
            panel.set_ylabel(names[pair[1]][:30], parse_math=False)
        low, high = np.nanquantile(real, [0.002, 0.998], axis=0)
        margin = 0.08 * (high - low) + 0.4 * np.array(steps) + (high == low)
        across, upwards = zip(low - margin, high + margin, strict=True)
        for axis, index in (bottom.xaxis, pair[0]), (bottom.yaxis, pair[1]), (top.yaxis, pair[1]):
            name_ticks(axis, labels.get(index))
        bottom.set(xlim=across, ylim=upwards)
        bottom.set_xlabel(names[pair[0]][:30], parse_math=False)
    return figure
