"""What the models that draw whole rows share: valid draws, and a report on them."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.seeding import seeded
from lit_pso.core.tensors import register_optional, thinned
from lit_pso.data import Schema
from lit_pso.data.coding import to_features
from lit_pso.data.datamodule import Split
from lit_pso.data.structure import Structure
from lit_pso.metrics.draws import draws_auc, draws_nearer
from lit_pso.modules.surface import SurfaceModule

_TRAINING_ROWS = 50_000
_REPORTED_ROWS = range(100, 3000)


class DrawingModule(SurfaceModule):
    """A model of whole rows, which it can draw.

    Attributes:
        gap_patterns: In a checkpoint whose schema has no `gap_trees`, some rows' empty cells.
    """

    gap_patterns: Tensor
    sample: Callable[..., Tensor]

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        register_optional(self, "gap_patterns")

    def with_gaps(self, draws: Tensor) -> Tensor:
        """Empty the cells of draws as often as the table does, given their other cells."""
        if not len(patterns := self.gap_patterns.to(draws.device)):
            return Structure(self.schema).with_gaps(draws)
        chosen = torch.randint(len(patterns), (len(draws),), device=draws.device)
        return draws.masked_fill(patterns[chosen] > 0, math.nan)

    def valid_draws(self, draw: Callable[[int], Tensor], count: int) -> Tensor:
        """So many rows of `draw` that keep to the table's structure."""
        blank = torch.full((1, self.schema.features), math.nan, device=self.device)
        return Structure(self.schema).draws(lambda _, n: draw(n)[None], blank, count)[0]

    @torch.no_grad()
    def draws_report(self, split: Split) -> dict[str, float]:
        """`draws_auc` against a split and, if the training rows are at hand, `draws_nearer`."""
        real = thinned(self.data.noiseless(split).x, _REPORTED_ROWS.stop)
        columns = self.schema.inputs
        if len(real) < _REPORTED_ROWS.start:
            return {}
        with seeded(self.device, "report"):
            draws = self.with_gaps(self.sample(len(real))).cpu()
        labels = [0 < len(column.categories or ()) < 256 for column in columns]
        report = {"draws_auc": draws_auc(real, draws, labels)}
        with suppress(UserError, KeyError):  # The training file is gone, or a loader stands alone.
            train = thinned(self.data.noiseless("train").x, _TRAINING_ROWS)
            train, real, draws = (to_features(x.double(), columns) for x in (train, real, draws))
            flags = ((train == 0) | (train == 1)).all(0)
            mean, unit = train.mean(0), train.std(0).clamp_min(1e-30).where(~flags, 1)
            report["draws_nearer"] = draws_nearer(
                *((x - mean) / unit for x in (train, real, draws))
            )
        return report

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        report = self.draws_report("test") if self.trainer.is_global_zero else {}
        report = self.trainer.strategy.broadcast(report)
        self._log_metrics({f"test/{name}": value for name, value in report.items()})
