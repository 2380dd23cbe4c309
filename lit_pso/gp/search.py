"""Choosing a GP's kernel, likelihood and hyperparameters, by exact GPs on subsets of the rows."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_pso.core.optim import descend
from lit_pso.core.progress import tracked
from lit_pso.core.seeding import seeded
from lit_pso.gp import kernel_search, noise_search
from lit_pso.gp.exact import Exact, Rows, with_neighbours
from lit_pso.gp.kernels import keep_within_priors, log_prior
from lit_pso.gp.structure import StructuredKernel
from lit_pso.gp.subset import Subset

SEARCH_ROWS = 512


@dataclass
class Search:
    """Tries one change to a model at a time.

    Attributes:
        table: The rows, in random order and without copies.
        count: How many of them each model is fitted to.
        steps: The most steps in one model's fit.
        likelihood: The one that the user asks for.
        times: The inputs along which there may be seasons.
        is_series: Whether the first of those is the time of a series.
        straightened: The inputs with the skewed ones straightened, such as sizes, whose ratios then
            become differences. They replace the table's if they pay.
    """

    table: Rows
    count: int
    steps: int
    likelihood: noise_search.Likelihood = "gaussian"
    times: Sequence[int] = ()
    is_series: bool = False
    straightened: Tensor | None = None

    def __call__(self, model: Exact) -> Exact:
        """The best model found. A user's own kernel gains no parts."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        for change in tracked(self._changes(model), "structure"):
            near = self.is_series or change is kernel_search.fine
            with seeded(self.table.x.device, seed):
                chosen = neighbourly(model, self.table, self.count) if near else slice(self.count)
            model = change(Subset.of(self.table, chosen, self.steps), model)
        return model

    def _changes(self, model: Exact) -> list[Callable[[Subset, Exact], Exact]]:
        def noise(*changes: Callable[..., Exact]) -> list[Callable[[Subset, Exact], Exact]]:
            free = self.likelihood != "gaussian"
            return [partial(change, wanted=self.likelihood) for change in changes if free]

        first = [kernel_search.scales, *noise(noise_search.outliers)]
        links = noise(noise_search.counts, noise_search.warp)
        last = noise(noise_search.scatter, noise_search.scatter)
        if not isinstance(model.kernel, StructuredKernel):
            return [*first, *links, *last]
        seasons = [partial(kernel_search.season, times=self.times)] * 3 * bool(self.times)
        trend = [partial(kernel_search.trend, time=t) for t in self.times[: self.is_series]]
        parts: list[Any] = [kernel_search.linear, *seasons, *trend, kernel_search.fine]
        return [*first, self._straighten, *links, *parts, *last]

    def _straighten(self, subset: Subset, model: Exact) -> Exact:
        if self.straightened is None:
            return model
        table = self.table._replace(x=self.straightened)
        rival, plain = copy.deepcopy(model).reset(table), subset.fit(model)
        rows = subset.rows._replace(x=self.straightened[subset.chosen])
        if replace(subset, rows=rows).fit(rival) > plain + 2:
            self.table = table
            return rival
        return model


def neighbourly(model: Exact, rows: Rows, count: int) -> Tensor:
    """The indices of a subset that holds near neighbours, as the finest part of the kernel sees."""
    finest = dict(getattr(model.kernel, "extras", {})).get("fine", model.kernel).base_kernel
    scales = finest.lengthscale.detach() if isinstance(model.kernel, StructuredKernel) else 1
    return with_neighbours(rows.x / scales, count)


def hold_then_fall(done: float) -> float:
    """The learning rate's multiplier: 1 for half of the steps, then a straight line to zero."""
    return min(1.0, 2 * (1 - done))


def fit_hyperparameters(
    model: Exact, table: Rows, count: int, steps: int, lr: float, searched: bool
) -> None:
    """Raise the evidence of random subsets of `count` rows, by Adam.

    On all the rows the steps have no noise to average out, so a `searched` model needs fewer.
    """
    if searched and len(table.x) <= count:
        is_done = len(table.x) <= SEARCH_ROWS and model.noise_model.iterations == 1
        steps = 0 if is_done else math.ceil(steps / 3)
    near = bool(getattr(model.kernel, "extras", None))  # Only near neighbours show finer parts.

    def loss() -> Tensor:
        keep_within_priors(model.kernel)
        order = torch.randperm(len(table.x), device=table.x.device)
        rows = table.take(neighbourly(model, table, count) if near else order[:count])
        return -model.evidence(rows)[0] - log_prior(model.kernel) / len(rows.x)

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, lr, betas=(0.8, 0.95), fused=True)
    descend("hyperparameters", loss, optimizer, steps, hold_then_fall)
    keep_within_priors(model.kernel)
