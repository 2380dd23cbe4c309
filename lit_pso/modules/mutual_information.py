"""Mutual information, as the mean log-ratio of the joint density to the product of marginals."""

import math
from typing import ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from lit_pso.core.seeding import generator
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.loop.verdict import Verdict
from lit_pso.metrics import Divergence
from lit_pso.modules.judging import judge_information, judge_shortfall
from lit_pso.modules.log_ratio import LogRatioModule

_FEW_SYMBOLS, _COUNTED_ROWS, _JUDGED_ROWS = 32, 200_000, 3000


class MutualInformation(LogRatioModule):
    """The information that the given columns hold about the others, in nats.

    Up samples are the rows. Down samples take their given columns from one other row and the rest
    from a third. A shuffle would leave some true pairs among them, and bias the estimate low.
    `log_ratio` takes rows with the given columns first, and is the pointwise information.

    Attributes:
        symbols: If one side has few values, a row for each, with NaN on the other side, and then
            the logarithm of its share. The ratio is normalised over them exactly, so the estimate
            cannot pass that side's entropy.
    """

    monitor = "val/mutual_information"
    charts: ClassVar = {
        "Fit": {"mutual information": ["val/mutual_information$"]},
        **LogRatioModule.charts,
    }
    needs_given = True
    batch_keys = "x", "given"
    symbols: Tensor

    def build(self, schema: Schema) -> None:
        super().build(schema)
        register_optional(self, "symbols")

    def initialise(self, train: Batch) -> None:
        super().initialise(train)
        x, most = train.x[:_COUNTED_ROWS].double(), min(_FEW_SYMBOLS, len(train) // 5)
        is_given = torch.arange(x.shape[1], device=x.device) < self.schema.conditions.features
        for side in (is_given, ~is_given):
            values, counts = x[:, side].unique(dim=0, return_counts=True)
            if len(values) <= most:
                rows, most = x.new_full((len(values), x.shape[1]), math.nan), len(values)
                rows[:, side] = values
                self.symbols = torch.column_stack([rows, (counts / len(x)).log()]).to(self.symbols)

    def log_ratio(self, x: Tensor | ArrayLike) -> Tensor:
        points, unnormalised = (
            torch.atleast_2d(self.rows(x, self.schema.feature_names)),
            super().log_ratio,
        )
        if not len(self.symbols):
            return unnormalised(points)
        each = [
            unnormalised(points.where(row[:-1].isnan(), row[:-1])) + row[-1] for row in self.symbols
        ]
        return unnormalised(points) - torch.stack(each).logsumexp(0)

    def held_out(self) -> Batch:
        """Shuffled, since `sides` would pair the rows of a sorted file with their opposites."""
        val = super().held_out()
        return val[torch.randperm(len(val), generator=generator("pairs"), device="cpu")]

    def sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, given = batch.x, self.schema.conditions.features
        shift = max(1, len(x) // 4)
        return x, torch.cat([x[:, :given].roll(shift, 0), x[:, given:].roll(2 * shift, 0)], 1)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        judge_information(verdict, train.x, val.x, self.schema)
        rows = train.x[:_JUDGED_ROWS]
        judge_shortfall(verdict, rows, self.log_ratio(rows), self.schema)

    def make_metrics(self) -> dict[str, Metric]:
        name = "mutual_information"
        return {name: Divergence("kl"), f"{name}_se": Divergence("kl", standard_error=True)}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        log_ratio = self.log_ratio(batch.x)
        for metric in metrics.values():
            metric.update(log_ratio, log_ratio[:0])
