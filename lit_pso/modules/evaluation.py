"""A model's metrics, over all the devices."""

import itertools
import warnings

import torch
from torchmetrics import Metric

from lit_pso.core.collectives import ProcessGroup


def computed(
    metrics: dict[str, Metric], group: ProcessGroup, device: torch.device
) -> dict[str, float]:
    """The values of those metrics that any device has updated."""
    parts = (metric.modules() for metric in metrics.values())  # A sum of metrics has two.
    updated = [sum(getattr(part, "update_called", 0) for part in each) for each in parts]
    anywhere = group.all_reduce(torch.tensor(updated, device=device)).tolist()
    with warnings.catch_warnings():  # A device that had no rows still takes part.
        warnings.filterwarnings("ignore", ".*was called before the ``update``")
        used = itertools.compress(metrics.items(), anywhere)
        return {name: float(metric.compute()) for name, metric in used}
