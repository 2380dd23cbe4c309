"""Mutual information, as the mean log-ratio of the joint density to the product of marginals."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.seeding import generator
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.data.weighting import resampled
from lit_pso.metrics import Divergence
from lit_pso.modules.judging import judge_information, judge_shortfall
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.pso.log_ratio import (
    PATIENCE,
    SAMPLE_ROWS,
    LogRatio,
    fit_scaling,
    ratio_layers,
    tests_own_rows,
)
from lit_pso.modules.pso.surface import SurfaceModule
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import RatioSurface
from lit_pso.pso import Logistic
from lit_pso.pso.ratio import RatioRows, RatioSettings
from lit_pso.pso.starts.folds import Sample, effective, kept_by_replicas

_FEW_SYMBOLS, _COUNTED_ROWS, _JUDGED_ROWS = 32, 200_000, 3000
_DOWN_ROWS = 4000  # A smaller table's rows are paired in several ways, to make about so many.
_POOLED_ROWS = 20_000  # Up to so many training rows count in a test too.
_NORMALISING_ROWS, _MOST_WAYS = 400_000, 32
_LOWER_BOUND = (
    "The mutual information is a lower bound: its standard error cannot cover dependence that the "
    "fit has missed."
)


class MutualInformation(SurfaceModule):
    """A lower bound on the information that the given columns hold about the others, in nats.

    Up samples are the rows. Down samples take their given columns from one other row and the rest
    from a third. A shuffle would leave some true pairs among them, and bias the estimate low.
    `log_ratio` takes rows with the given columns first, and is the pointwise information.

    A small table's test rows are too few for a steady mean. So a test on the fit's own table takes
    all its rows, each training row under the replica that left it out.

    Args:
        bridges: The steps from one sample to the other. By default 1, or 4 if they barely overlap.
        gaussian_start: If false, a single network learns the whole log-ratio, with no start and no
            trees. Several bridges still pass through Gaussians.
        folds: The replicas of a table's fit, each of which leaves out a fold of the rows. With 1,
            a single network adds to the Gaussians, and validation rows make all choices.
        trees: The most trees in each replica.

    Attributes:
        ratio: The log-ratio on scaled points, a `lit_pso.pso.TelescopedRatio`.
        symbols: If one side has few values, a row for each, with NaN on the other side, and then
            the logarithm of its share. The ratio is normalised over them exactly, so the estimate
            cannot pass that side's entropy.
    """

    monitor = "val/mutual_information"
    charts: ClassVar = {
        "Fit": {"mutual information": ["val/mutual_information$"]},
        **SurfaceModule.charts,
    }
    needs_given = takes_weights = True
    batch_keys = "x", "given"
    test_report = _LOWER_BOUND
    symbols: Tensor

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = RatioSurface,
        instance: pso.Instance = Logistic(),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 3000,
        epochs: int = 30,
        bridges: int | None = None,
        gaussian_start: bool = True,
        folds: int = 5,
        trees: int = 400,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        self.settings = RatioSettings(bridges, gaussian_start, folds, trees)

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        self.scaling, self.online, self.ratio = ratio_layers(self, schema, self.settings)
        self.patience = PATIENCE if self.ratio.folds > 1 else None
        register_optional(self, "symbols")

    def initialise(self, train: Batch) -> None:
        fit_scaling(self, *self.sides(train))

    def warm_start(self, train: Batch, val: Batch) -> None:
        self.ratio.fit(self.fit_rows, self.settings)

    def start(self) -> None:
        """Every fit counts the symbols of its own rows."""
        super().start()
        rows = _shuffled(resampled(self.data.split("train")))[:_COUNTED_ROWS]
        self.symbols = _symbols(rows.x.double(), self.schema.conditions.features).to(self.symbols)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        up, folds = self.scaled(batch.x), self.ratio.folds
        kept = kept_by_replicas(up, batch.group, folds)
        # A replica keeps a down sample only if it keeps both of the rows that it is made of.
        kept_down = torch.mul(*_partners(kept)) * folds / max(1, folds - 1)
        heights, points = self.ratio.heights(
            self.online, up, self._independent(up), torch.cat([kept, kept_down])
        )
        return self.force_loss(heights, points, len(heights) // 2)

    def calibrate(self, val: Batch) -> float:
        super().calibrate(val)
        return -self.ratio.calibrate(self.fit_rows)

    def finish(self, train: Batch, val: Batch) -> None:
        """Make the ratio average one over many more down rows. Only then is its mean a bound."""
        ratio, samples = self.ratio, self.fit_rows.train
        if samples and isinstance(ratio, pso.CrossFittedRatio) and not len(self.symbols):
            rows = len((up := samples[0]).x)
            ways = min(_MOST_WAYS, _NORMALISING_ROWS // rows, rows // (2 * ratio.folds))
            ratio.normalise((up, self._paired(up, max(1, ways))))

    def forward(self, x: Tensor) -> Tensor:
        return self.log_ratio(x)

    def log_ratio(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N,) pointwise informations of N rows in the data's units, differentiable in `x`."""
        return self.replicas(x).mean(1)

    def replicas(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N, folds) log-ratios of the replicas, whose spread shows the fit's own variation."""
        return self.exportable().replicas(torch.atleast_2d(self.rows(x)))

    def exportable(self) -> LogRatio:
        """A plain module that gives `log_ratio` for a tensor of points, for `torch.export`."""
        return LogRatio(self.scaling, self.ratio, self.symbols)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_ratio = self.log_ratio(x)
        return {"log_ratio": log_ratio, **self.surface_column(log_ratio, pso.Points(x))}

    def sides(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """Up and down samples of some rows. Unshuffled, a sorted file would pair opposites."""
        up = _shuffled(resampled(rows)).x
        return up, self._independent(up)

    @functools.cached_property
    def fit_rows(self) -> RatioRows:
        """The current fit's rows, as `ratio` takes them."""
        rows = _shuffled(self.data.split("train"))[:SAMPLE_ROWS]
        up = Sample.of(self.scaled(rows.x), rows.weight, self.ratio.folds, rows.group)
        down = self._paired(up, 1 + min(7, _DOWN_ROWS // len(rows)))
        # Pairs of subjects are fewer than pairs of rows, by as much as subjects are than rows.
        share = up.weight.sum() / effective(up.x, rows.weight).sum()
        joint, apart = map(self.scaled, self.sides(self.data.split("val")))
        return RatioRows((up, down._replace(weight=share * down.weight)), (joint, apart))

    def averaged(self) -> tuple[nn.Module, nn.Module]:
        return self.ratio.surface, self.online

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up, down = self.sides(self.data.split("train"))
        count = min(count, len(up), len(down))
        return self.scaled(up[:count]), self.scaled(down[:count])

    def probed(self, inputs: Tensor) -> tuple[nn.Module, Tensor | float, Tensor | None]:
        return self.ratio.probed(self.online), self.ratio.start(inputs), None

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
            name: Divergence("kl", False, self.ratio.folds),
            f"{name}_se": Divergence("kl", True, self.ratio.folds),
        }

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        _add(metrics, self.replicas(batch.x), batch)

    def on_test_epoch_start(self) -> None:
        super().on_test_epoch_start()
        if self.ratio.folds > 1 and self.global_rank == 0 and tests_own_rows(self):
            self._add_other_rows()

    def setup(self, stage: str) -> None:
        vars(self).pop("fit_rows", None)  # An interrupted fit has left them.
        super().setup(stage)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        vars(self).pop("fit_rows", None)

    def _add_other_rows(self) -> None:
        """Count the validation rows in the test, and training rows that a replica left out."""
        if len(train := self.data.split("train")) > _POOLED_ROWS:
            return
        if not self.ratio.is_bridged:  # Bridges are fitted to all folds.
            rows = _shuffled(train).to(self.device)
            fold = Sample.of(self.scaled(rows.x), None, self.ratio.folds, rows.group).fold
            _add(self._metrics, self.replicas(rows.x).gather(1, fold[:, None])[:, 0], rows)
        if not self.data.arguments.get("val_path"):
            self.evaluate(self.data.split("val").to(self.device), self._metrics)

    def _paired(self, up: Sample, ways: int) -> Sample:
        """A down row joins two rows of one fold, so a replica sees nothing of those it left out."""
        given = self.schema.conditions.features
        folds = [(up.fold == k).nonzero().flatten() for k in range(self.ratio.folds)]
        shifts = [(own, shift) for own in folds for shift in range(1, 1 + ways)]
        first = torch.cat([own for own, _ in shifts])
        second = torch.cat([own.roll(shift) for own, shift in shifts])
        x = torch.cat([up.x[first, :given], up.x[second, given:]], 1)
        weight = effective(x, up.weight[first] * up.weight[second])
        return Sample(x, weight, up.fold[first], up.fold[first])

    def _independent(self, x: Tensor) -> Tensor:
        """Down samples, each with the given columns of one other row and the rest of a third."""
        (first, second), given = _partners(x), self.schema.conditions.features
        return torch.cat([first[:, :given], second[:, given:]], 1)


def _symbols(x: Tensor, given: int) -> Tensor:
    """`MutualInformation.symbols` for the side with fewer values, or nothing if both have many."""
    symbols, most = x.new_empty(0), min(_FEW_SYMBOLS, len(x) // 5)
    for side in (slice(given), slice(given, None)):
        values, counts = x[:, side].unique(dim=0, return_counts=True)
        if len(values) <= most:
            rows, most = x.new_full((len(values), x.shape[1]), math.nan), len(values)
            rows[:, side] = values
            symbols = torch.column_stack([rows, (counts / len(x)).log()])
    return symbols


def _add(metrics: dict[str, Metric], log_ratio: Tensor, rows: Batch) -> None:
    for metric in metrics.values():
        metric.update(log_ratio, log_ratio[:0], (rows.weight, None), (rows.group, None))


def _partners(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the two that its down sample is made of."""
    shift = max(1, len(rows) // 4)
    return rows.roll(shift, 0), rows.roll(2 * shift, 0)


def _shuffled(rows: Batch) -> Batch:
    return rows[torch.randperm(len(rows), generator=generator("pairs"), device="cpu")]
