"""A regression on a series: the doubt in its forecasts, and its latest rows, which test them."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lit_pso import gp
from lit_pso.core.tensors import thinned
from lit_pso.data import Batch
from lit_pso.data.series import is_clock
from lit_pso.gp.structure import StructuredKernel

if TYPE_CHECKING:
    from lit_pso.modules.gp.regression import GPRegression

_AHEAD = 0.25  # How far the forecast that sets the walk's rate goes, as a share of the series.
_MISSED = 1.5  # The variance that a forecast misses, over what it gains. Found on 13 real series.


def start_walk(module: "GPRegression", train: Batch) -> None:
    """Let f wander off after a series' last row, since its future may be unlike its past.

    The kernel's structure and scales are fitted to one stretch of history, and are then taken as
    known. So real forecasts err by more than their variance says, and no backtest under the same
    kernel shows it. The walk leaves f's mean, and every earlier time, as they are.
    """
    kernel = module.gp.covar_module
    if not (isinstance(kernel, StructuredKernel) and any(map(is_clock, module.inputs.inputs))):
        return
    stop_walk(module)
    if module.noise_model.counts or module.noise_model.knee:
        return  # A walk of the logarithm would raise the target's mean exponentially.
    (first, last), time = _span(module, train), _time(module)
    end = last.maximum(module.gp.variational_strategy.inducing_points[:, time].max())
    horizon, variances = _AHEAD * (end - first), []
    some = module.scaled_features(thinned(train.x, 256)).clone()
    for t in (end, end + horizon):
        some[:, time] = t
        variances.append(module.marginals(some)[1].mean())
    rate = _MISSED * (variances[1] - variances[0]).relu() / horizon
    kernel.walk = torch.stack([end.new_tensor(time), end, rate.nan_to_num()]).to(kernel.walk)


def stop_walk(module: "GPRegression") -> None:
    """Take the walk out of the kernel, as a further fit must."""
    if isinstance(kernel := module.gp.covar_module, StructuredKernel):
        kernel.walk = kernel.walk[:0]


def forget_latest(module: "GPRegression") -> dict[str, Any]:
    """Make the GP forecast from the training rows alone, and return the state that it had."""
    informed, train = copy.deepcopy(module.gp.state_dict()), module.data.split("train")
    _walk_from(module, train)
    module.new_pass().over(module.batches(train)).solve()
    return informed


def latest_rows(module: "GPRegression") -> Batch | None:
    """The end of the series that the model was fitted to, if that is the data's test split."""
    latest = module.data.latest_rows() if module.inputs.time else None
    return latest if latest and module.has_training_rows else None


def catch_up(module: "GPRegression", train: Batch, latest: Batch, iterations: int) -> float:
    """Give the latest rows, which chose nothing, their share of the points and of q.

    Args:
        module: The model, fitted to `train`.
        train: The earlier rows.
        latest: The latest ones.
        iterations: The passes that its noise model takes.

    Returns:
        The RMSE with which the model forecast them beforehand.
    """
    rows, budget = module.prepared(latest), sum(module.inducing)
    errors = module.predictive(latest.x).mean - rows.y

    _walk_from(module, latest)
    points = module.gp.variational_strategy.inducing_points
    room = max(budget - len(points), budget * len(latest) // (len(train) + len(latest)), 1)
    added, time = rows.x.unique(dim=0), _time(module)
    added = thinned(added[added[:, time].argsort(descending=True)], room)
    points = torch.cat([points[: budget - len(added)], added]).unique(dim=0)
    points = points[torch.randperm(len(points), device=points.device)]
    means = module.marginals(points)[0] if iterations > 1 else None
    module.use_points(points)
    if means is not None:
        gp.fit_closed_form(module.gp, points, means, 1e-4)
    earlier = module.new_pass().over(module.batches(train)).sums
    for index in range(iterations):
        module.new_pass().over(module.batches(latest), unforeseen=not index).solve(earlier)
    return float(errors.square().mean().sqrt())


def _walk_from(module: "GPRegression", rows: Batch) -> None:
    if len(walk := getattr(module.gp.covar_module, "walk", [])):
        walk[1] = _span(module, rows)[1]


def _span(module: "GPRegression", rows: Batch) -> Tensor:
    """The first and the last time, scaled. The scaling keeps their order, so two rows will do."""
    times = rows.x[:, (time := _time(module))]
    return module.scaled_features(rows.x[torch.stack([times.argmin(), times.argmax()])])[:, time]


def _time(module: "GPRegression") -> int:
    """The input that the rows were split by. Without test rows it is a date, or any other clock."""
    schema = module.inputs
    clocks = filter(is_clock, schema.inputs)
    column = max(clocks, key=lambda each: (each.name == schema.time, bool(each.date_format)))
    return schema.feature_names.index(column.name)
