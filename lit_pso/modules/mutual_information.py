"""Mutual information, as the mean log-ratio of the joint density to the product of marginals."""

from typing import ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_pso.data import Batch
from lit_pso.metrics import Divergence
from lit_pso.modules.log_ratio import LogRatioModule


class MutualInformation(LogRatioModule):
    """The information that the given columns hold about the others, in nats.

    Up samples are the rows. Down samples take their given columns from one other row and the rest
    from a third. A shuffle would leave some true pairs among them, and bias the estimate low.
    `log_ratio` takes rows with the given columns first, and is the pointwise information.
    """

    monitor = "val/mutual_information"
    charts: ClassVar = {
        "Fit": {"mutual information": ["val/mutual_information$"]},
        **LogRatioModule.charts,
    }
    needs_given = True

    def sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, given = batch.x, self.schema.conditions.features
        shift = max(1, len(x) // 4)
        return x, torch.cat([x[:, :given].roll(shift, 0), x[:, given:].roll(2 * shift, 0)], 1)

    def make_metrics(self) -> dict[str, Metric]:
        name = "mutual_information"
        return {name: Divergence("kl"), f"{name}_se": Divergence("kl", standard_error=True)}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        log_ratio = self.log_ratio(batch.x)
        for metric in metrics.values():
            metric.update(log_ratio, log_ratio[:0])
