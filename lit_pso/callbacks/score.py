"""The figure of a score."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

from lit_pso.callbacks.dashboard import Figures
from lit_pso.modules.score.table import ScoreModule
from lit_pso.plots.score import field_figure

_SAMPLES, _ARROWS = 1000, 400
_GRIDS = {1: 300, 2: 26}  # Points along each axis, by the number of columns.


class ScoreFigures(Figures):
    """The vector field: on a grid for one or two columns, and at held-out rows for more."""

    def figures(self, module: ScoreModule) -> Iterator[tuple[str, Figure]]:
        names, data = module.schema.feature_names, module.data.split("train").x[:_SAMPLES]
        if len(names) in _GRIDS:
            low, high = data.aminmax(dim=0)
            steps = torch.linspace(-0.05, 1.05, _GRIDS[len(names)], dtype=data.dtype)
            axes = low + (high - low) * steps[:, None]
            points = torch.cartesian_prod(*axes.T).reshape(-1, len(names))
        else:
            points = module.data.split("val").x[:_ARROWS]
        yield "score/field", field_figure(points, module(points).cpu(), data, names)
