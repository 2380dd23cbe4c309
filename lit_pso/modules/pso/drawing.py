"""What the models that draw whole rows share: blocks of draws, valid ones, and a report."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.seeding import seeded
from lit_pso.core.tensors import thinned
from lit_pso.data.coding import to_features
from lit_pso.data.datamodule import Split
from lit_pso.data.structure import Structure
from lit_pso.metrics.draws import draws_auc, draws_nearer

_TRAINING_ROWS = 50_000
_REPORTED_ROWS = range(100, 3000)


class Reservoir:
    """Draws that are made in large blocks, which is far cheaper than making them for each step."""

    def __init__(self, block: int, uses: int = 1) -> None:
        self.block, self.uses = block, uses
        self._rows, self._taken = torch.empty(0), 0

    @torch.compiler.disable
    @torch.no_grad()
    def take(self, count: int, draw: Callable[[int], Tensor]) -> Tensor:
        """The next rows. After so many `uses` of a block, `draw` makes another."""
        start = self._taken % max(1, len(self._rows))
        if start + count > len(self._rows):
            self._taken, start = self._taken + len(self._rows) - start, 0
        if count > len(self._rows) or self._taken >= self.uses * len(self._rows):
            self._rows, self._taken, start = draw(max(count, self.block)), 0, 0
        self._taken += count
        return self._rows[start : start + count]


def with_gaps(model: Any, draws: Tensor) -> Tensor:
    """Empty the cells of draws as often as the table does, given their other cells."""
    # Only a checkpoint whose schema has no `gap_trees` has patterns: some rows' empty cells.
    if not len(patterns := model.gap_patterns.to(draws.device)):
        return Structure(model.schema).with_gaps(draws)
    chosen = torch.randint(len(patterns), (len(draws),), device=draws.device)
    return draws.masked_fill(patterns[chosen] > 0, math.nan)


def valid_draws(model: Any, draw: Callable[[int], Tensor], count: int) -> Tensor:
    """So many rows of `draw` that keep to the table's structure."""
    blank = torch.full((1, model.schema.features), math.nan, device=model.device)
    return Structure(model.schema).draws(lambda _, n: draw(n)[None], blank, count)[0]


@torch.no_grad()
def draws_report(model: Any, split: Split) -> dict[str, float]:
    """`draws_auc` against a split and, if the training rows are at hand, `draws_nearer`."""
    real = thinned(model.data.noiseless(split).x, _REPORTED_ROWS.stop)
    columns = model.schema.inputs
    if len(real) < _REPORTED_ROWS.start:
        return {}
    with seeded(model.device, "report"):
        draws = with_gaps(model, model.sample(len(real))).cpu()
    labels = [0 < len(column.categories or ()) < 256 for column in columns]
    report = {"draws_auc": draws_auc(real, draws, labels)}
    with suppress(UserError, KeyError):  # The training file is gone, or a loader stands alone.
        train = thinned(model.data.noiseless("train").x, _TRAINING_ROWS)
        train, real, draws = (to_features(x.double(), columns) for x in (train, real, draws))
        flags = ((train == 0) | (train == 1)).all(0)
        mean, unit = train.mean(0), train.std(0).clamp_min(1e-30).where(~flags, 1)
        report["draws_nearer"] = draws_nearer(*((x - mean) / unit for x in (train, real, draws)))
    return report


def log_test_report(model: Any) -> None:
    """Log the `draws_report` of the test rows, which the first device makes."""
    report = draws_report(model, "test") if model.trainer.is_global_zero else {}
    report = model.trainer.strategy.broadcast(report)
    model.log_dict({f"test/{k}": v for k, v in report.items()}, sync_dist=True, reduce_fx="max")
