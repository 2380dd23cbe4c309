"""The ratio of two samples' densities, with their divergences and importance weights."""

import dataclasses
import logging
import math
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError
from lit_pso.core.phase import Phase
from lit_pso.core.tensors import register_optional
from lit_pso.core.waits import may_wait
from lit_pso.data import Batch, Schema, TwoSamples
from lit_pso.data.loaders import LoaderData
from lit_pso.data.weighting import normalised, resampled
from lit_pso.metrics import Divergence, EffectiveSampleSize
from lit_pso.metrics.divergences import DIVERGENCES
from lit_pso.metrics.drift import DriftReport, Labelled, drift_report
from lit_pso.modules.judging import judge_ratio
from lit_pso.modules.log_ratio import SAMPLE_ROWS, LogRatioModule
from lit_pso.modules.verdict import Verdict
from lit_pso.pso.folds import Sample, Samples, kept_by_replicas

_QUICK_ROWS = 512  # Of each sample, that set the weights until the last phase sees them all.
_TESTED_ROWS = 20_000  # Of each sample and split, in the drift report.
_MOST_UNREACHED = 0.1
_LEAST_EFFICIENCY = 0.01

log = logging.getLogger(__name__)


class Ratio(LogRatioModule):
    """The numerator's density over the denominator's, from a sample of each.

    Args:
        clip: The largest weight. The others grow to keep the mean at one.

    Attributes:
        efficiency: The weights' effective sample size, as a share of the denominator's rows.
        unreached: The share of the numerator's rows whose ratio is above all the denominator's.
        denominator_rows: The number of those rows, if the checkpoint holds it.
        test_report: After a test, its drift report.
    """

    monitor, mode = "val/logistic_loss", "min"
    adjustable = LogRatioModule.adjustable | {"clip"}
    charts: ClassVar = {
        "Fit": {"logistic loss": ["val/logistic_loss"], "effective sample size": ["val/ess"]},
        "Divergences": {
            "KL": ["val/(reverse_)?kl$"],
            "bounded": ["val/(jensen_shannon|squared_hellinger|total_variation)$"],
        },
        **LogRatioModule.charts,
    }
    batch_keys = "numerator", "denominator"
    efficiency: Tensor
    unreached: Tensor
    denominator_rows: Tensor

    def __init__(self, clip: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if clip is not None and not clip > 1:
            raise UserError(
                f"--model.clip is {clip}, but weights that average one need it above 1."
            )
        self.clip = clip
        self.test_report: DriftReport | None = None

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.weighting = pso.ImportanceWeights()
        register_optional(self, "denominator_rows")
        self.register_buffer("efficiency", torch.tensor(1.0))
        self.register_buffer("unreached", torch.tensor(0.0))

    def initialise(self, train: Batch) -> None:
        if not isinstance(self.data, TwoSamples | LoaderData):
            raise UserError("A ratio needs two samples: datamodules.TwoTables, or TwoTensors.")
        super().initialise(train)

    def sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.y is not None
        if not may_wait():  # A training batch has as many of each.
            down, up = batch.x[batch.y.argsort(stable=True)].chunk(2)
            return up, down
        return batch.x[batch.y == 1], batch.x[batch.y == 0]

    def kept(self, batch: Batch, up: Tensor, down: Tensor) -> Tensor:
        groups = None if batch.group is None else torch.cat(self.sides(Batch(batch.group, batch.y)))
        return kept_by_replicas(torch.cat([up, down]), groups, self.folds)

    def samples(self, train: Batch) -> Samples:
        up, down = (
            Sample.of(self.scaled(side.x), side.weight, self.folds, side.group)
            for side in _parted(train, SAMPLE_ROWS)
        )
        return up, down

    def weights(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N,) importance weights, which average one over the denominator's rows."""
        return self.weighting(self.log_ratio(x).double(), self.clip).exp()

    @property
    def overlap_warning(self) -> str | None:
        """Why the estimates cannot be trusted, if the samples overlap too little."""
        if self.unreached > _MOST_UNREACHED:
            cause = f"{self.unreached:.0%} of the numerator's rows lie beyond all the denominator's"
        elif self.efficiency < _LEAST_EFFICIENCY:
            cause = f"the weights rest on {self.efficiency:.2%} of the denominator's rows"
        else:
            return None
        return (
            f"Warning: the samples overlap too poorly to trust the weights: {cause}. The KL and "
            "the log-ratios are extrapolated there, and their standard errors do not show it."
        )

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_ratio = self.log_ratio(x)
        weight = self.weighting(log_ratio.double(), self.clip).exp()
        own = self.surface_column(log_ratio, pso.Points(x))
        return {"log_ratio": log_ratio, "weight": weight, **own}

    def phases(self) -> list[Phase]:
        def then_weigh(phase: Phase) -> Phase:
            def settle() -> None:
                phase.settle()
                self._weigh(_QUICK_ROWS)

            return dataclasses.replace(phase, settle=settle)

        return [*map(then_weigh, super().phases()), Phase("weights", 1, lambda *_: self._weigh())]

    def make_metrics(self) -> dict[str, Metric]:
        metrics: dict[str, Metric] = {
            "logistic_loss": Divergence("logistic_loss", False, self.folds)
        }
        for name in DIVERGENCES:
            metrics[name] = Divergence(name, False, self.folds)
            metrics[f"{name}_se"] = Divergence(name, True, self.folds)
        return metrics | {"ess": EffectiveSampleSize()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        up, down = _parted(dataclasses.replace(batch, x=self.replicas(batch.x)))
        for name, metric in metrics.items():
            if name == "ess":
                metric.update(self._log_weights(down.x.mean(1), down.weight))
            else:
                metric.update(up.x, down.x, (up.weight, down.weight), (up.group, down.group))

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self.test_report = self._compute(self._drift)
        self._log_metrics({f"test/{name}": v for name, v in self.test_report.figures.items()})

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        verdict.rows = int(val.group_indices().max()) + 1
        judge_ratio(verdict, self.sides(resampled(train)), self.sides(resampled(val)))

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if self.trainer.is_global_zero:
            if stage == "fit":
                rows = len(self._samples()[1])
                size = float(self.efficiency) * rows
                log.info(f"The weights' effective sample size is {size:,.0f} of {rows:,} rows.")
            if self.overlap_warning:
                log.warning(self.overlap_warning)

    def _samples(self) -> tuple[Batch, Batch]:
        """All rows of each side, or a loader's sample of them."""
        if not isinstance(data := self.data, TwoSamples):
            return _parted(data.split("train"))
        both = zip(data.usable_samples, data.usable_weights, strict=True)
        up, down = (Batch(x, weight=weight) for x, weight in both)
        return up, down

    def _log_ratios(self, x: Tensor) -> Tensor:
        return torch.cat([self.log_ratio(rows) for rows in x.split(4096)]).double()

    def _log_weights(self, log_ratio: Tensor, weight: Tensor | None) -> Tensor:
        """The logarithms of the importance weights times the rows' own."""
        own = 0.0 if weight is None else weight.to(log_ratio).log()
        return torch.add(self.weighting(log_ratio, self.clip), own)

    @torch.no_grad()
    def _weigh(self, most: float = math.inf) -> None:
        """Normalise the weights on the denominator's rows, and see how well they cover."""
        samples = self._samples()
        up, down = (rows[:: int(len(rows) / most) + 1] for rows in samples)
        at_up, at_down = self._log_ratios(resampled(normalised(up)).x), self._log_ratios(down.x)
        self.weighting.fit(at_down, down.weight)
        weights = self._log_weights(at_down, down.weight).softmax(0)
        self.efficiency.copy_(1 / weights.square().sum() / len(weights))
        self.denominator_rows = self.denominator_rows.new_full((1,), len(samples[1]))
        # So many would lie beyond the largest even if both samples were of one distribution.
        by_chance = 3 / len(down)
        self.unreached.copy_(((at_up > at_down.max()).float().mean() - by_chance).clamp_min(0))

    def _drift(self) -> DriftReport:
        """Every device makes the whole report."""

        def labelled(split: Batch) -> Labelled:
            rows = Batch.cat(_parted(split, _TESTED_ROWS))
            # In an order that the rows themselves set, so that no loader's changes a p-value.
            flat = rows.x.flatten(1).double()
            rows = rows[(flat @ torch.ones_like(flat[0]).cumsum(0).sqrt()).argsort(stable=True)]
            return Labelled(rows.x, torch.as_tensor(rows.y == 1), rows.weight, rows.group)

        columns = {c.name: len(self.schema.names_of(c)) for c in self.schema.inputs}
        test = labelled(self.data.split("test"))
        train = labelled(self.data.split("train")) if columns and self.tests_own_rows else None
        rows = self.denominator_rows if len(self.denominator_rows) else (~test.up).sum()
        size = float(self.efficiency) * float(rows)
        return drift_report(lambda x: self._log_ratios(x).cpu(), test, train, columns, size)


def _parted(rows: Batch, most: float = math.inf) -> tuple[Batch, Batch]:
    """The numerator's rows and the denominator's, each thinned to about so many at most."""
    sides = (rows[torch.as_tensor(rows.y == label, device=rows.x.device)] for label in (1, 0))
    up, down = (side[:: int(len(side) / most) + 1] for side in sides)
    return up, down
