"""Figures of a score. Column names are drawn as text, never as maths."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.plots.colours import BLUE, ORANGE

_ARROWS, _DATA = BLUE, ORANGE
_STYLE: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 22, "width": 0.003}


def draw_field(panel: Axes, points: Tensor, scores: Tensor, data: Tensor) -> None:
    """Draw (Q, 2) scores as arrows from their points, over (N, 2) samples.

    The picture is that of columns scaled to one range, so arrows cross the density's contours at
    right angles in any units. The longer half of them are cut to one length.
    """
    spread = data.amax(0) - data.amin(0)
    lengths = (scores * spread).norm(dim=1, keepdim=True)
    arrows = scores * spread.square() / lengths.clamp(min=float(lengths.median()) or 1.0)
    alpha = 0.7 if len(data) < 500 else 0.25
    panel.scatter(data[:, 0], data[:, 1], s=9, color=_DATA, alpha=alpha, linewidths=0)
    panel.quiver(*points.numpy().T, *arrows.numpy().T, color=_ARROWS, **_STYLE)
    panel.set_aspect(float(spread[0] / spread[1]))


def field_figure(points: Tensor, scores: Tensor, data: Tensor, names: Sequence[str]) -> Figure:
    """The first two columns of the scores at (Q, d) points, or for d = 1, a curve."""
    figure = Figure(figsize=(5.5, 5.2), layout="constrained")
    panel = figure.subplots()
    if len(names) == 1:
        panel.axhline(0, color="0.8")
        panel.plot(data, 0 * data, "|", color=_DATA, alpha=0.2)
        panel.plot(points, scores, color=_ARROWS)
    else:
        draw_field(panel, points[:, :2], scores[:, :2], data[:, :2])
    panel.set_title("estimated score, over the samples")
    panel.set_xlabel(names[0], parse_math=False)
    panel.set_ylabel([*names, "score"][1], parse_math=False)
    return figure
