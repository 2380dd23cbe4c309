"""The figures of a GP."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Normal

from lit_pso.callbacks.dashboard import Figures
from lit_pso.metrics import CalibrationError
from lit_pso.modules import GPClassification, GPRegression
from lit_pso.plots.gp import coverage_figure, posterior_figure, reliability_figure

_ROWS = 1024
_GRID = 300


class GPFigures(Figures):
    """Calibration and, for a regression on one input, the posterior and the two parts of f."""

    def figures(self, module: GPRegression | GPClassification) -> Iterator[tuple[str, Figure]]:
        held_out = module.data.split("val")[:_ROWS].to(module.device)
        predicted = module(held_out.x)
        assert held_out.y is not None
        if isinstance(module, GPClassification):
            error = CalibrationError().to(module.device)
            error.update(predicted.probs, held_out.y)
            yield "gp/calibration", reliability_figure(error.sums.cpu())
            return
        scores = (held_out.y - predicted.mean) / predicted.stddev
        yield "gp/calibration", coverage_figure(scores.flatten().cpu())
        if module.schema.features == 1:
            train = module.data.split("train")[:_ROWS]
            assert train.y is not None
            yield "gp/posterior", curve_figure(module, torch.cat([train.x, train.y[:, :1]], dim=1))


def curve_figure(module: GPRegression, data: Tensor) -> Figure:
    """Draw the first target of a regression on one input, over (N, 2) inputs and targets."""
    low, high = data[:, 0].aminmax()
    grid = low + (high - low).clamp(min=1e-9) * torch.linspace(-0.15, 1.15, _GRID, dtype=data.dtype)
    whole, (parallel, orthogonal) = module(grid[:, None]), module.decompose(grid[:, None])
    parts = on_grid(parallel), on_grid(orthogonal)
    names = module.schema.feature_names[0], module.schema.targets[0].name
    return posterior_figure(grid, on_grid(whole), parts, data, inducing_inputs(module), names)


def on_grid(predicted: Normal) -> Normal:
    """The first target's predictions, on the CPU."""
    return Normal(predicted.mean[:, 0].cpu(), predicted.stddev[:, 0].cpu(), validate_args=False)


def inducing_inputs(module: GPRegression) -> list[Tensor]:
    """Where each block's points lie along the first input, in the data's units."""
    blocks = module.gp.variational_strategy.point_blocks
    return [module.scaling.inverse(block)[:, 0].cpu() for block in blocks]
