"""The figures of a GP."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from linear_operator import to_dense
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Normal

from lit_pso.callbacks.dashboard import Figures
from lit_pso.core.tensors import nanmedian
from lit_pso.data import Batch
from lit_pso.gp.exact import Rows
from lit_pso.gp.kernel_search import split_in_time
from lit_pso.io.tables.dates import SECONDS
from lit_pso.modules import GPClassification, GPRegression
from lit_pso.plots.calibration import coverage_figure, reliability_figure
from lit_pso.plots.gp import forecast_figure, parts_figure, posterior_figure, relevance_figure

_ROWS = 1024
_GRID, _SERIES_GRID = 300, 1500
_MOST_INPUTS = 100


class GPFigures(Figures):
    """Calibration and the inputs that matter; for a series, the kernel's parts and a forecast.

    A regression on one input also gets its posterior, with the parallel and orthogonal parts of f.
    """

    def figures(self, module: GPRegression | GPClassification) -> Iterator[tuple[str, Figure]]:
        held_out = module.data.split("val")[:_ROWS].to(module.device)
        if module.inputs is not module.schema:  # A backbone's features have no names.
            return
        assert held_out.y is not None
        rows = module.regressed(module.prepared(_known_rows(module))).once()
        if 1 < len(module.schema.inputs) <= _MOST_INPUTS:
            yield "gp/relevance", relevance_figure(*relevance(module, rows))
        if isinstance(module, GPClassification):
            yield "gp/calibration", reliability_figure(module(held_out.x).probs, held_out.y)
            return
        own, y = module.predictive(held_out.x), held_out.y
        ranks = own.cdf(y)
        if module.noise_model.counts:
            ranks = ranks.lerp(own.cdf(y - 1), torch.rand_like(y))
        yield "gp/calibration", coverage_figure((2 * ranks - 1).abs().flatten().cpu())
        structure = getattr(module.gp.covar_module, "structure", None)
        if structure and (structure.seasons or structure.trend):
            yield from _series_figures(module, rows, structure.time)
        elif module.schema.features == 1:
            train = module.data.split("train")[:_ROWS]
            assert train.y is not None
            yield "gp/posterior", curve_figure(module, torch.cat([train.x, train.y[:, :1]], dim=1))


def _known_rows(module: GPRegression | GPClassification) -> Batch:
    """A sample of the training rows and, once the model has seen them, of a series' latest."""
    train = module.data.split("train")
    has_caught_up = isinstance(module, GPRegression) and module.forecast_rmse is not None
    if not (has_caught_up and (latest := module.data.latest_rows())):
        return train[:_ROWS]
    return Batch.cat([train[:_ROWS], latest[:: len(train) // _ROWS + 1]])


def relevance(module: GPRegression | GPClassification, rows: Rows) -> tuple[list[str], Tensor]:
    """The columns, and how far f moves when each is shuffled, as a share of its own spread."""
    weights, x, schema = module.exact.weights(rows)[0], rows.x[:256], module.schema
    owners = torch.tensor(
        [i for i, c in enumerate(schema.inputs) for _ in c.feature_names], device=x.device
    )
    shuffled = [x.roll(1, 0).where(owners == index, x) for index in range(len(schema.inputs))]
    f, *moved = (
        module.gp.covar_module(z, rows.x).to_dense().double() @ weights for z in (x, *shuffled)
    )
    shares = torch.stack([(g - f).square().mean() for g in moved]) / (2 * f.var()).clamp_min(1e-30)
    return [column.name for column in schema.inputs], shares.sqrt().cpu()


def _series_figures(module: GPRegression, rows: Rows, time: int) -> Iterator[tuple[str, Figure]]:
    """Other inputs stand at their medians. The rows are a sample, on which the GP is exact."""
    exact, t, name = module.exact, rows.x[:, time], module.schema.feature_names[time]
    grid = nanmedian(rows.x, 0).repeat(_SERIES_GRID, 1)
    grid[:, time] = t.min() + (t.max() - t.min()) * torch.linspace(0, 1.15, _SERIES_GRID).to(t)
    is_date = any(column.name == name and column.date_format for column in module.schema.inputs)

    def axis(x: Tensor) -> np.ndarray:
        values = module.scaling.inverse(x)[:, time].numpy(force=True)
        return (values * SECONDS).astype("datetime64[s]") if is_date else values

    weights, scale = exact.weights(rows)[0], module.target_scaling.std[0]
    parts = {
        part: (scale * to_dense(kernel(grid, rows.x)).double() @ weights)[:, 0].cpu()
        for part, kernel in exact.kernel.parts.items()
    }
    yield "gp/parts", parts_figure(axis(grid), parts, name)

    earlier, _ = split_in_time(rows, time)
    ahead = grid[grid[:, time] > (line := earlier.x[:, time].max())]
    exact.kernel.walk[1:2] = line
    backtest = replace(
        exact.noise_model, centre=module.target_scaling.mean[:1], scale=scale
    ).predictive(ahead, *exact.marginals(earlier, ahead), exact.noise[:1])
    shown = grid[grid[:, time] > 2 * ahead[0, time] - ahead[-1, time]]
    both = {
        "from all rows": (axis(shown), module.predictive(module.scaling.inverse(shown))),
        "from the rows before the line": (axis(ahead), backtest),
    }
    bands = {
        label: (at, *(v[:, 0].cpu() for v in (own.mean, own.icdf(0.025), own.icdf(0.975))))
        for label, (at, own) in both.items()
    }
    seen = rows.take(t >= shown[0, time])
    names = name, module.schema.targets[0].name
    yield "gp/forecast", forecast_figure(bands, (axis(seen.x), seen.y[:, 0].cpu()), names)


def curve_figure(module: GPRegression, data: Tensor) -> Figure:
    """Draw the first target of a regression on one input, over (N, 2) inputs and targets."""
    low, high = data[:, 0].aminmax()
    grid = low + (high - low).clamp(min=1e-9) * torch.linspace(-0.15, 1.15, _GRID, dtype=data.dtype)
    whole, (parallel, orthogonal) = module(grid[:, None]), module.decompose(grid[:, None])
    parts = on_grid(parallel), on_grid(orthogonal)
    names = module.schema.feature_names[0], module.schema.targets[0].name
    return posterior_figure(grid, on_grid(whole), parts, data, inducing_inputs(module), names)


def on_grid(predicted: Normal) -> Normal:
    """The first target's Gaussians, on the CPU."""
    return Normal(predicted.mean[:, 0].cpu(), predicted.stddev[:, 0].cpu(), validate_args=False)


def inducing_inputs(module: GPRegression) -> list[Tensor]:
    """Where each block's points lie along the first input, in the data's units."""
    blocks = module.gp.variational_strategy.point_blocks
    return [module.scaling.inverse(block)[:, 0].cpu() for block in blocks]
