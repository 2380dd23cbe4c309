"""A GP on a series: tested on a forecast of its latest rows, and yet up to date for the next one.

The latest rows choose nothing. They only enter q at the end of the fit, and leave it for a test.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lit_pso.core.tensors import thinned
from lit_pso.data import Batch
from lit_pso.gp.closed_form import Statistics

if TYPE_CHECKING:
    from lit_pso.modules.gp_regression import GPRegression

_ROWS = 2048  # In one projection.


@torch.no_grad()
def catch_up(module: "GPRegression") -> None:
    """Give a series' latest rows their share of the inducing points, and set q from all rows."""
    if not (latest := _latest_rows(module)):
        return
    train, budget = module.data.split("train"), sum(module.inducing)
    assert latest.y is not None
    errors = module.predictive(latest.x).mean - latest.y.to(module.device)
    module.forecast_rmse = float(errors.square().mean().sqrt())

    means, points = _means(module, train), module.gp.variational_strategy.inducing_points
    room = max(budget - len(points), budget * len(latest) // (len(train) + len(latest)), 1)
    place = module.schema.feature_names.index(module.schema.time or "")
    added = module.scaled(latest.x).unique(dim=0)
    added = thinned(added[added[:, place].argsort(descending=True)], room)
    points = torch.cat([points[: budget - len(added)], added])
    module.placed[: len(points)] = points
    module._use_points(points)

    q = module.gp.variational_strategy.q
    earlier, means = _summed(module, Statistics.zeros(q), train, means), None
    for _ in range(module.law.iterations):
        _summed(module, copy.deepcopy(earlier), latest, means).solve(q, module.noise)
        means = _means(module, latest)


@torch.no_grad()
def forget_latest(module: "GPRegression") -> Callable[[], object]:
    """Set q from the training rows alone if it knows the test rows. Return what undoes that."""
    if not _latest_rows(module):
        return lambda: None
    q, train = module.gp.variational_strategy.q, module.data.split("train")
    before = copy.deepcopy(q.state_dict())
    _summed(module, Statistics.zeros(q), train, _means(module, train)).solve(q, module.noise)
    return lambda: q.load_state_dict(before)


def _latest_rows(module: "GPRegression") -> Batch | None:
    """The end of the series that the model was fitted to, if that is the data's test split."""
    latest = module.data.latest_rows() if module.schema.time else None
    return latest if latest and module._checksum() == module.progress.checksum else None


def _means(module: "GPRegression", rows: Batch) -> Tensor | None:
    """The means of f, where the likelihood's sites depend on them."""
    return module.marginals(module.scaled(rows.x))[0] if module.law.iterations > 1 else None


def _summed(module: "GPRegression", sums: Statistics, rows: Batch, f: Tensor | None) -> Statistics:
    for start in range(0, len(rows), _ROWS):
        part = slice(start, start + _ROWS)
        some = module.scaled_rows(rows[part])
        projection = module.gp.variational_strategy.project(some.x)
        module._add(sums, projection, some, None if f is None else f[part])
    return sums
