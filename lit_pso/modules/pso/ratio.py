"""The ratio of two samples' densities, with their divergences and importance weights."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError
from lit_pso.core.tensors import as_tensor, register_optional
from lit_pso.data import Batch, Schema, TwoSamples
from lit_pso.data.inputs import require_image_shape
from lit_pso.data.loaders import LoaderData
from lit_pso.data.weighting import normalised, resampled
from lit_pso.metrics import Divergence, EffectiveSampleSize
from lit_pso.metrics.divergences import DIVERGENCES
from lit_pso.metrics.drift import DriftReport, Labelled, drift_report
from lit_pso.modules.judging import judge_ratio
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
from lit_pso.pso.starts.folds import Sample, kept_by_replicas

_QUICK_ROWS = 512  # Of each sample, that set the weights until the fit ends.
_TESTED_ROWS = 20_000  # Of each sample and split, in the drift report.
_MOST_UNREACHED = 0.1
_LEAST_EFFICIENCY = 0.01

log = logging.getLogger(__name__)


class Ratio(SurfaceModule):
    """The numerator's density over the denominator's, from a sample of each.

    Args:
        clip: The largest weight. The others grow to keep the mean at one.
        bridges: The steps from one sample to the other. By default 1, or 4 if they barely overlap.
        gaussian_start: If false, a single network learns the whole log-ratio, with no start and no
            trees. Several bridges still pass through Gaussians.
        folds: The replicas of a table's fit, each of which leaves out a fold of the rows. With 1,
            a single network adds to the Gaussians, and validation rows make all choices.
        trees: The most trees in each replica.

    Attributes:
        ratio: The log-ratio on scaled points, a `lit_pso.pso.TelescopedRatio`.
        efficiency: The weights' effective sample size, as a share of the denominator's rows.
        unreached: The share of the numerator's rows whose ratio is above all the denominator's.
        denominator_rows: The number of those rows, if the checkpoint holds it.
        test_report: After a test, its drift report.
    """

    monitor, mode = "val/logistic_loss", "min"
    adjustable = SurfaceModule.adjustable | {"clip"}
    charts: ClassVar = {
        "Fit": {"logistic loss": ["val/logistic_loss"], "effective sample size": ["val/ess"]},
        "Divergences": {
            "KL": ["val/(reverse_)?kl$"],
            "bounded": ["val/(jensen_shannon|squared_hellinger|total_variation)$"],
        },
        **SurfaceModule.charts,
    }
    batch_keys = "numerator", "denominator"
    takes_weights = True
    efficiency: Tensor
    unreached: Tensor
    denominator_rows: Tensor

    def __init__(
        self,
        clip: float | None = None,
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
        if clip is not None and not clip > 1:
            raise UserError(
                f"--model.clip is {clip}, but weights that average one need it above 1."
            )
        self.clip = clip
        self.test_report: DriftReport | None = None

    def build(self, schema: Schema) -> None:
        self.scaling, self.online, self.ratio = ratio_layers(self, schema, self.settings)
        self.patience = PATIENCE if self.ratio.folds > 1 else None
        self.weighting = pso.ImportanceWeights()
        register_optional(self, "denominator_rows")
        self.register_buffer("efficiency", torch.tensor(1.0))
        self.register_buffer("unreached", torch.tensor(0.0))

    def initialise(self, train: Batch) -> None:
        if not isinstance(self.data, TwoSamples | LoaderData):
            raise UserError("A ratio needs two samples: datamodules.TwoTables, or TwoTensors.")
        fit_scaling(self, *self.sides(train))

    def warm_start(self, train: Batch, val: Batch) -> None:
        self.ratio.fit(self.fit_rows, self.settings)
        self._weigh(_QUICK_ROWS)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x = self.scaled(batch.x)  # The numerator's rows, and then as many of the denominator's.
        up, down = x.chunk(2)
        kept = kept_by_replicas(x, batch.group, self.ratio.folds)
        heights, points = self.ratio.heights(self.online, up, down, kept)
        return self.force_loss(heights, points, len(heights) // 2)

    def calibrate(self, val: Batch) -> float:
        super().calibrate(val)
        loss = self.ratio.calibrate(self.fit_rows)
        self._weigh(_QUICK_ROWS)
        return -loss

    def finish(self, train: Batch, val: Batch) -> None:
        self._weigh()

    def forward(self, x: Tensor) -> Tensor:
        return self.log_ratio(x)

    def log_ratio(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N,) log-ratios at N points in the data's units, differentiable in `x`."""
        return self.replicas(x).mean(1)

    def replicas(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N, folds) log-ratios of the replicas, whose spread shows the fit's own variation."""
        if self.schema.image_shape:
            require_image_shape(points := as_tensor(x).to(self.device), self.schema)
        else:
            points = torch.atleast_2d(self.rows(x))
        return self.exportable().replicas(points)

    def exportable(self) -> LogRatio:
        """A plain module that gives `log_ratio` for a tensor of points, for `torch.export`."""
        return LogRatio(self.scaling, self.ratio)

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

    def sides(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """Some rows' up and down samples, each repeated about as often as its weight says."""
        up, down = _parted(resampled(rows))
        return up.x, down.x

    @functools.cached_property
    def fit_rows(self) -> RatioRows:
        """The current fit's rows, as `ratio` takes them."""
        up, down = map(self.scaled, self.sides(self.data.split("val")))
        if self.schema.image_shape:
            return RatioRows(None, (up, down))
        first, second = (
            Sample.of(self.scaled(side.x), side.weight, self.ratio.folds, side.group)
            for side in _parted(self.data.split("train"), SAMPLE_ROWS)
        )
        return RatioRows((first, second), (up, down))

    def averaged(self) -> tuple[nn.Module, nn.Module]:
        return self.ratio.surface, self.online

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up, down = self.sides(self.data.split("train"))
        count = min(count, len(up), len(down))
        return self.scaled(up[:count]), self.scaled(down[:count])

    def probed(self, inputs: Tensor) -> tuple[nn.Module, Tensor | float, Tensor | None]:
        return self.ratio.probed(self.online), self.ratio.start(inputs), None

    def make_metrics(self) -> dict[str, Metric]:
        metrics: dict[str, Metric] = {
            "logistic_loss": Divergence("logistic_loss", False, self.ratio.folds)
        }
        for name in DIVERGENCES:
            metrics[name] = Divergence(name, False, self.ratio.folds)
            metrics[f"{name}_se"] = Divergence(name, True, self.ratio.folds)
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
        self.test_report = self._drift()
        self._log_metrics({f"test/{name}": v for name, v in self.test_report.figures.items()})

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        verdict.rows = int(val.group_indices().max()) + 1
        judge_ratio(verdict, self.sides(train), self.sides(val))

    def setup(self, stage: str) -> None:
        vars(self).pop("fit_rows", None)  # An interrupted fit has left them.
        super().setup(stage)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        vars(self).pop("fit_rows", None)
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
        train = labelled(self.data.split("train")) if columns and tests_own_rows(self) else None
        rows = self.denominator_rows if len(self.denominator_rows) else (~test.up).sum()
        size = float(self.efficiency) * float(rows)
        return drift_report(lambda x: self._log_ratios(x).cpu(), test, train, columns, size)


def _parted(rows: Batch, most: float = math.inf) -> tuple[Batch, Batch]:
    """The numerator's rows and the denominator's, each thinned to about so many at most."""
    sides = (rows[torch.as_tensor(rows.y == label, device=rows.x.device)] for label in (1, 0))
    up, down = (side[:: int(len(side) / most) + 1] for side in sides)
    return up, down
