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
from lit_pso.core.waits import may_wait
from lit_pso.data import Batch, Schema, TwoSamples
from lit_pso.data.loaders import LoaderData
from lit_pso.loop.verdict import Verdict
from lit_pso.metrics import Divergence, EffectiveSampleSize
from lit_pso.metrics.divergences import DIVERGENCES
from lit_pso.modules.judging import judge_ratio
from lit_pso.modules.log_ratio import LogRatioModule

_QUICK_ROWS = 1024  # Of each sample, that set the weights until the last phase sees them all.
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

    def __init__(self, clip: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if clip is not None and not clip > 1:
            raise UserError(
                f"--model.clip is {clip}, but weights that average one need it above 1."
            )
        self.clip = clip

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.weighting = pso.ImportanceWeights()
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
        metrics: dict[str, Metric] = {"logistic_loss": Divergence("logistic_loss")}
        for name in DIVERGENCES:
            metrics |= {name: Divergence(name), f"{name}_se": Divergence(name, True)}
        return metrics | {"ess": EffectiveSampleSize()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        up, down = self.sides(Batch(self.log_ratio(batch.x), batch.y))
        for name, metric in metrics.items():
            if name == "ess":
                metric.update(self.weighting(down, self.clip))
            else:
                metric.update(up, down)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        judge_ratio(verdict, self.sides(train), self.sides(val))

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if self.trainer.is_global_zero:
            if stage == "fit":
                rows = len(self._samples()[1])
                size = float(self.efficiency) * rows
                log.info(f"The weights' effective sample size is {size:,.0f} of {rows:,} rows.")
            if self.overlap_warning:
                log.warning(self.overlap_warning)

    def _samples(self) -> tuple[Tensor, Tensor]:
        data = self.data
        return (
            data.usable_samples if isinstance(data, TwoSamples) else self.sides(data.split("train"))
        )

    @torch.no_grad()
    def _weigh(self, most: float = math.inf) -> None:
        """Normalise the weights on the denominator's rows, and see how well they cover."""
        up, down = (
            torch.cat([self.log_ratio(x) for x in rows[:: int(len(rows) / most) + 1].split(4096)])
            for rows in self._samples()
        )
        self.weighting.fit(down)
        weights = self.weighting(down.double(), self.clip).exp()
        self.efficiency.copy_(weights.mean().square() / weights.square().mean())
        # So many would lie beyond the largest even if both samples were of one distribution.
        by_chance = 3 / len(down)
        self.unreached.copy_(((up > down.max()).float().mean() - by_chance).clamp_min(0))
