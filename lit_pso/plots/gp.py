"""Figures of a GP. Column names are drawn as text, never as maths."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Normal

from lit_pso.plots.colours import BLUE, ORANGE

_WHOLE, _PARALLEL, _ORTHOGONAL = "#333333", BLUE, ORANGE


def draw_posterior(
    panel: Axes, grid: Tensor, predicted: Normal, data: Tensor, points: Sequence[Tensor]
) -> None:
    """Draw a 1-D prediction over its data, with the inducing points along the foot.

    Args:
        panel: Where to draw.
        grid: The (G,) inputs.
        predicted: The prediction at each.
        data: (N, 2) inputs and targets.
        points: The inducing inputs of each block.
    """
    panel.scatter(data[:, 0], data[:, 1], s=7, color="0.55", linewidths=0)
    _draw_band(panel, grid, predicted, _WHOLE)
    _draw_points(panel, points[:1], _PARALLEL, "+", "inducing points")
    _draw_points(panel, points[1:], _ORTHOGONAL, "^", "orthogonal inducing points")
    panel.set_xlim(*grid[[0, -1]].tolist())


def posterior_figure(
    grid: Tensor,
    predicted: Normal,
    parts: tuple[Normal, Normal],
    data: Tensor,
    points: Sequence[Tensor],
    names: tuple[str, str],
) -> Figure:
    """A 1-D prediction beside the parallel and orthogonal `parts` of f, with 95% bands.

    `names` are the input's and the target's. The other arguments are those of `draw_posterior`.
    """
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    whole, parallel, orthogonal = panels = figure.subplots(1, 3, sharex=True)
    draw_posterior(whole, grid, predicted, data, points)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _draw_band(parallel, grid, parts[0], _PARALLEL)
    _draw_points(parallel, points[:1], _PARALLEL, "+")
    _draw_band(orthogonal, grid, parts[1], _ORTHOGONAL)
    _draw_points(orthogonal, points[1:], _ORTHOGONAL, "^")
    # All three have one scale, so that the parts can be added by eye.
    low, high = whole.get_ylim()
    parallel.set_ylim(low, high)
    orthogonal.set_ylim((low - high) / 2, (high - low) / 2)
    titles = "prediction, with noise", "parallel part of f", "orthogonal part of f"
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        panel.set_xlabel(names[0], parse_math=False)
    whole.set_ylabel(names[1], parse_math=False)
    return figure


def parts_figure(time: ArrayLike, parts: Mapping[str, Tensor], name: str) -> Figure:
    """The mean of each part of f along the time."""
    figure = Figure(figsize=(10, 0.6 + 1.4 * len(parts)), layout="constrained")
    panels = figure.subplots(len(parts), sharex=True, squeeze=False)[:, 0]
    for panel, (part, values) in zip(panels, parts.items(), strict=True):
        panel.plot(time, values, color=BLUE, linewidth=1)
        panel.set_ylabel(part)
    panels[0].set_title("the parts that add up to f")
    panels[-1].set_xlabel(name, parse_math=False)
    return figure


def forecast_figure(
    bands: Mapping[str, Sequence[Any]], data: tuple[ArrayLike, Tensor], names: tuple[str, str]
) -> Figure:
    """The latest rows and two forecasts, each as times, means, and the ends of 95% intervals."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panel = figure.subplots()
    for (label, (time, mean, low, high)), colour in zip(bands.items(), (BLUE, ORANGE), strict=True):
        panel.fill_between(time, low, high, color=colour, alpha=0.18, linewidth=0)
        panel.plot(time, mean, color=colour, linewidth=1, label=label)
    panel.axvline(time[0], color="0.6", linestyle=":")
    panel.scatter(*data, s=6, color="0.25", linewidths=0, zorder=3)
    panel.set_title("forecasts, with 95% intervals")
    panel.set_xlabel(names[0], parse_math=False)
    panel.set_ylabel(names[1], parse_math=False)
    panel.legend(frameon=False)
    return figure


def relevance_figure(names: Sequence[str], shares: Tensor) -> Figure:
    """The twenty inputs that matter most."""
    order = shares.argsort()[-20:].tolist()
    figure = Figure(figsize=(6, 1 + 0.25 * len(order)), layout="constrained")
    panel = figure.subplots()
    panel.barh(range(len(order)), shares[order], color=BLUE)
    panel.set_yticks(range(len(order)), [names[i][:30] for i in order], parse_math=False)
    panel.set_xlabel("change in f when the input is shuffled, over its spread")
    return figure


def _draw_band(panel: Axes, grid: Tensor, values: Normal, colour: str) -> None:
    low, high = values.mean - 1.96 * values.stddev, values.mean + 1.96 * values.stddev
    panel.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
    panel.plot(grid, values.mean, color=colour)


def _draw_points(
    panel: Axes, blocks: Sequence[Tensor], colour: str, marker: str, label: str | None = None
) -> None:
    if blocks:
        x = torch.cat(list(blocks))
        foot = panel.get_xaxis_transform()
        height = torch.full_like(x, 0.03 if marker == "+" else 0.075)
        panel.plot(x, height, marker, color=colour, label=label, transform=foot, scaley=False)
