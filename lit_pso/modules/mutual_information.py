"""Mutual information, as the mean log-ratio of the joint density to the product of marginals."""

import math
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from lit_pso.core.phase import Phase
from lit_pso.core.seeding import generator
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.data.weighting import resampled
from lit_pso.metrics import Divergence
from lit_pso.modules.judging import judge_information, judge_shortfall
from lit_pso.modules.log_ratio import SAMPLE_ROWS, LogRatioModule
from lit_pso.modules.verdict import Verdict
from lit_pso.pso import CrossFittedRatio
from lit_pso.pso.folds import Sample, Samples, effective, kept_by_replicas

_FEW_SYMBOLS, _COUNTED_ROWS, _JUDGED_ROWS = 32, 200_000, 3000
_DOWN_ROWS = 4000  # A smaller table's rows are paired in several ways, to make about so many.
_POOLED_ROWS = 20_000  # Up to so many training rows count in a test too.
_NORMALISING_ROWS, _MOST_WAYS = 400_000, 32
_LOWER_BOUND = (
    "The mutual information is a lower bound: its standard error cannot cover dependence that the "
    "fit has missed."
)


class MutualInformation(LogRatioModule):
    """A lower bound on the information that the given columns hold about the others, in nats.

    Up samples are the rows. Down samples take their given columns from one other row and the rest
    from a third. A shuffle would leave some true pairs among them, and bias the estimate low.
    `log_ratio` takes rows with the given columns first, and is the pointwise information.

    A small table's test rows are too few for a steady mean. So a test on the fit's own table takes
    all its rows, each training row under the replica that left it out.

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
    test_report = _LOWER_BOUND
    symbols: Tensor

    def build(self, schema: Schema) -> None:
        super().build(schema)
        register_optional(self, "symbols")

    def initialise(self, train: Batch) -> None:
        super().initialise(train)
        x, most = (
            self.unweighted(train).x[:_COUNTED_ROWS].double(),
            min(_FEW_SYMBOLS, len(train) // 5),
        )
        is_given = torch.arange(x.shape[1], device=x.device) < self.schema.conditions.features
        for side in (is_given, ~is_given):
            values, counts = x[:, side].unique(dim=0, return_counts=True)
            if len(values) <= most:
                rows, most = x.new_full((len(values), x.shape[1]), math.nan), len(values)
                rows[:, side] = values
                self.symbols = torch.column_stack([rows, (counts / len(x)).log()]).to(self.symbols)

    def replicas(self, x: Tensor | ArrayLike) -> Tensor:
        points, unnormalised = (
            torch.atleast_2d(self.rows(x, self.schema.feature_names)),
            super().replicas,
        )
        if not len(self.symbols):
            return unnormalised(points)
        each = [
            unnormalised(points.where(row[:-1].isnan(), row[:-1])) + row[-1] for row in self.symbols
        ]
        return unnormalised(points) - torch.stack(each).logsumexp(0)

    def unweighted(self, rows: Batch) -> Batch:
        """Shuffled, since `sides` would pair the rows of a sorted file with their opposites."""
        return _shuffled(resampled(rows))

    def sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, given = batch.x, self.schema.conditions.features
        first, second = _partners(x)
        return x, torch.cat([first[:, :given], second[:, given:]], 1)

    def samples(self, train: Batch) -> Samples:
        rows = _shuffled(train)[:SAMPLE_ROWS]
        up = Sample.of(self.scaled(rows.x), rows.weight, self.folds, rows.group)
        down = self._paired(up, 1 + min(7, _DOWN_ROWS // len(rows)))
        # Pairs of subjects are fewer than pairs of rows, by as much as subjects are than rows.
        share = up.weight.sum() / effective(up.x, rows.weight).sum()
        return up, down._replace(weight=share * down.weight)

    def kept(self, batch: Batch, up: Tensor, down: Tensor) -> Tensor:
        own = kept_by_replicas(up, batch.group, self.folds)
        first, second = _partners(own)
        return torch.cat([own, first * second * self.folds / (self.folds - 1)])

    def phases(self) -> list[Phase]:
        return [*super().phases(), Phase("normaliser", 1, lambda *_: self._normalise())]

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        verdict.rows = int(val.group_indices().max()) + 1
        verdict.notes.append(_LOWER_BOUND)
        train, val = resampled(train), resampled(val)
        judge_information(verdict, train.x, val.x, self.schema)
        # One row of each subject, since neighbours would find the others.
        first = np.unique(train.group_indices().numpy(), return_index=True)[1]
        rows = train.x[first[:_JUDGED_ROWS]]
        judge_shortfall(verdict, rows, self.log_ratio(rows), self.schema)

    def make_metrics(self) -> dict[str, Metric]:
        name = "mutual_information"
        return {
            name: Divergence("kl", False, self.folds),
            f"{name}_se": Divergence("kl", True, self.folds),
        }

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        _add(metrics, self.replicas(batch.x), batch)

    def on_test_epoch_start(self) -> None:
        super().on_test_epoch_start()
        if self.folds > 1 and self.global_rank == 0 and self.tests_own_rows:
            self._compute(self._add_other_rows)

    def _add_other_rows(self) -> None:
        """Count the validation rows in the test, and training rows that a replica left out."""
        if len(train := self.data.split("train")) > _POOLED_ROWS:
            return
        if not self.ratio.is_bridged:  # Bridges are fitted to all folds.
            rows, fold = _shuffled(train).to(self.device), self.samples(train)[0].fold
            _add(self._metrics, self.replicas(rows.x).gather(1, fold[:, None])[:, 0], rows)
        if not self.data.arguments.get("val_path"):
            self.evaluate(self.data.split("val").to(self.device), self._metrics)

    def _paired(self, up: Sample, ways: int) -> Sample:
        """A down row joins two rows of one fold, so a replica sees nothing of those it left out."""
        given = self.schema.conditions.features
        folds = [(up.fold == k).nonzero().flatten() for k in range(self.folds)]
        shifts = [(own, shift) for own in folds for shift in range(1, 1 + ways)]
        first = torch.cat([own for own, _ in shifts])
        second = torch.cat([own.roll(shift) for own, shift in shifts])
        x = torch.cat([up.x[first, :given], up.x[second, given:]], 1)
        weight = effective(x, up.weight[first] * up.weight[second])
        return Sample(x, weight, up.fold[first], up.fold[first])

    @torch.no_grad()
    def _normalise(self) -> None:
        """Make the ratio average one over many more down rows. Only then is its mean a bound."""
        ratio = self.ratio
        if isinstance(ratio, CrossFittedRatio) and ratio.factors.any() and not len(self.symbols):
            up = self.samples(self.data.split("train"))[0]
            ways = min(_MOST_WAYS, _NORMALISING_ROWS // len(up.x), len(up.x) // (2 * self.folds))
            ratio.normalise((up, self._paired(up, max(1, ways))))


def _add(metrics: dict[str, Metric], log_ratio: Tensor, rows: Batch) -> None:
    for metric in metrics.values():
        metric.update(log_ratio, log_ratio[:0], (rows.weight, None), (rows.group, None))


def _partners(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the two that its down sample is made of."""
    shift = max(1, len(rows) // 4)
    return rows.roll(shift, 0), rows.roll(2 * shift, 0)


def _shuffled(rows: Batch) -> Batch:
    return rows[torch.randperm(len(rows), generator=generator("pairs"), device="cpu")]
