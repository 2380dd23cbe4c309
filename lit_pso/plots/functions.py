"""A figure of random functions. Column names are drawn as text, never as maths."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.plots.colours import BLUE

_MODEL = BLUE
_CURVES = 8


def draw_functions(panel: Axes, grid: Tensor, values: Tensor, data: Tensor) -> None:
    """Draw the mean, 95% band and first few of (S, G) functions on a grid, over (N, 2) data."""
    low, high = values.quantile(values.new_tensor([0.025, 0.975]), dim=0)
    panel.fill_between(grid, low, high, color=_MODEL, alpha=0.2, linewidth=0, label="95% of f")
    panel.plot(grid, values[:_CURVES].T, color=_MODEL, alpha=0.4, linewidth=0.5)
    panel.plot(grid, values.mean(0), color=_MODEL, label="mean")
    panel.scatter(data[:, 0], data[:, 1], s=12, color="0.15", linewidths=0, zorder=3, label="data")
    panel.set_xlim(*grid[[0, -1]].tolist())


def functions_figure(grid: Tensor, values: Tensor, data: Tensor, names: tuple[str, str]) -> Figure:
    """The picture of `draw_functions`, with the names of the input and the target."""
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panel = figure.subplots()
    draw_functions(panel, grid, values, data)
    panel.set_xlabel(names[0], parse_math=False)
    panel.set_ylabel(names[1], parse_math=False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
