"""What the models that draw whole rows share: valid draws, and a report on them."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.core.seeding import seeded
from lit_pso.core.tensors import register_optional, thinned
from lit_pso.data import Batch, Schema
from lit_pso.data.coding import to_features
from lit_pso.data.datamodule import Split
from lit_pso.metrics.draws import draws_auc, draws_nearer
from lit_pso.modules.surface import SurfaceModule

_REDRAWS, _PATTERNS, _TRAINING_ROWS = 4, 1000, 50_000
_REPORTED_ROWS = range(100, 3000)


class DrawingModule(SurfaceModule):
    """A model of whole rows, which it can draw.

    Attributes:
        gap_patterns: If the training rows had empty cells, a sample of which ones, row by row.
    """

    gap_patterns: Tensor
    sample: Callable[..., Tensor]

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        register_optional(self, "gap_patterns")

    def initialise(self, train: Batch) -> None:
        if (empty := thinned(train.x, _PATTERNS).isnan()).any():
            self.gap_patterns = empty.to(self.gap_patterns)

    def with_gaps(self, draws: Tensor) -> Tensor:
        """Empty the cells of draws as the training rows had them, whatever their values."""
        if not len(patterns := self.gap_patterns.to(draws.device)):
            return draws
        chosen = torch.randint(len(patterns), (len(draws),), device=draws.device)
        return draws.masked_fill(patterns[chosen] > 0, math.nan)

    def limits(self) -> tuple[Tensor, Tensor]:
        """Each column's least and greatest valid value, widened by its dequantising noise."""
        sides = [
            [
                sign * math.inf if limit is None else limit + sign * 0.499 * column.resolution
                for sign, limit in zip((-1, 1), column.limits or (None, None), strict=True)
            ]
            for column in self.schema.inputs
        ]
        low, high = torch.tensor(sides, dtype=torch.float64, device=self.device).T
        return low, high

    def within_limits(self, draw: Callable[[int], Tensor], count: int) -> Tensor:
        """Draws of a smooth model, made again where they pass a limit that all the data keeps."""
        x, limits = draw(count), self.limits()
        for _ in range(_REDRAWS):
            if (outside := (x != x.clamp(*limits)).any(1)).any():
                x[outside] = draw(int(outside.sum()))
        return x.clamp(*limits)

    @torch.no_grad()
    def draws_report(self, split: Split) -> dict[str, float]:
        """`draws_auc` against a split and, if the training rows are at hand, `draws_nearer`."""
        real, columns = thinned(self.data.split(split).x, _REPORTED_ROWS.stop), self.schema.inputs
        if len(real) < _REPORTED_ROWS.start:
            return {}
        with seeded(self.device, "report"):
            draws = self.with_gaps(self.sample(len(real))).cpu()
        labels = [0 < len(column.categories or ()) < 256 for column in columns]
        report = {"draws_auc": draws_auc(real, draws, labels)}
        with suppress(UserError, KeyError):  # The training file is gone, or a loader stands alone.
            train = thinned(self.data.split("train").x, _TRAINING_ROWS)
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
