"""The figures of a functional BNN."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

from lit_pso.callbacks.dashboard import Figures
from lit_pso.modules import FunctionalBNN
from lit_pso.plots.calibration import coverage_figure
from lit_pso.plots.functions import functions_figure

_ROWS = 1024
_GRID = 400


class FunctionalBNNFigures(Figures):
    """Calibration and, for one input, the functions as far out as the measurement points go."""

    def figures(self, module: FunctionalBNN) -> Iterator[tuple[str, Figure]]:
        train, held_out = (module.data.split(name)[:_ROWS] for name in ("train", "val"))
        assert train.y is not None
        assert held_out.y is not None
        predicted = module(held_out.x)
        errors = (held_out.y[:, 0] - predicted.mean.cpu()) / predicted.stddev.cpu()
        yield "fbnn/calibration", coverage_figure(torch.erf(errors.abs() / 2**0.5))
        if module.schema.features == 1:
            low, high = train.x.aminmax()
            shares = torch.linspace(-module.margin, 1 + module.margin, _GRID, dtype=low.dtype)
            grid = low + (high - low).clamp(min=1e-9) * shares
            values = module.sample_posterior(grid[:, None]).cpu()
            names = module.schema.feature_names[0], module.schema.targets[0].name
            data = torch.cat([train.x, train.y], 1)
            yield "fbnn/functions", functions_figure(grid, values, data, names)
