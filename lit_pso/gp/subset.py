"""The rows on which exact GPs are compared, and the figures that compare them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lit_pso.gp.exact import Exact, Rows
from lit_pso.gp.predictive import Continuous, Counts
from lit_pso.gp.structure import StructuredKernel

_STEPS, _PULL, _OTHERS = 40, 0.25, 8192


@dataclass
class Subset:
    """A few hundred rows of a table.

    Attributes:
        rows: Those that models are fitted to.
        table: Many more rows, with these among them.
        chosen: Where they are in it.
        others: Some of the table's other rows, among which rare outliers show.
        steps: The most steps in one model's fit.
    """

    rows: Rows
    table: Rows
    chosen: Tensor | slice
    others: Rows
    steps: int

    @classmethod
    def of(cls, table: Rows, chosen: Tensor | slice, steps: int) -> Self:
        """The subset of a table's chosen rows."""
        unseen = torch.ones_like(table.x[:, 0], dtype=torch.bool)
        unseen[chosen] = False
        others = table.take(unseen).take(slice(_OTHERS))
        return cls(table.take(chosen), table, chosen, others, steps)

    def fit(self, model: Exact, steps: int = _STEPS) -> float:
        """Fit a model in place, and give its log-evidence."""
        pull = _PULL if isinstance(model.kernel, StructuredKernel) else 0.0
        return model.fit(self.rows, min(self.steps, steps), pull)

    def best(
        self,
        model: Exact,
        rivals: Sequence[Exact] = (),
        price: float = 0.0,
        bonus: Callable[[Exact], float] = lambda model: 0.0,
    ) -> Exact:
        """Fit them all, and keep the model unless a rival beats it by `price` nats."""
        scores = [self.fit(each) + bonus(each) for each in (model, *rivals)]
        scores[0] += price
        return [model, *rivals][scores.index(max(scores))]

    def held_out(self, model: Exact) -> tuple[Tensor, Continuous | Counts]:
        """The targets, and the predictive distribution of each when it is left out."""
        return self.rows.y, predictive(model, self.rows, model.left_out(self.rows))

    def errors(self, model: Exact) -> tuple[Tensor, float]:
        """The (N,) held-out errors of these rows and the others, and their mean log-likelihood."""
        own, others = model.left_out(self.rows), model.marginals(self.rows, self.others.x)
        errors, fits = [], []
        for rows, marginals in (self.rows, own), (self.others, others):
            predicted = predictive(model, rows, marginals)
            error = (rows.y - predicted.mean)[:, 0]
            errors.append(error if rows.weight is None else error * rows.weight.sqrt())
            fits.append(predicted.log_prob(rows.y).clamp(min=-1e3))
        return torch.cat(errors), float(torch.cat(fits).mean())


def predictive(model: Exact, rows: Rows, marginals: tuple[Tensor, Tensor]) -> Continuous | Counts:
    """The distribution of the rows' targets, given the marginals of f."""
    return model.noise_model.predictive(rows.x, *marginals, rows.noise(model.noise.detach()))
