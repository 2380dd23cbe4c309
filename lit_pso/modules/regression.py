"""A function fitted by least squares."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchmetrics import Metric

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.spec import as_factory
from lit_pso.core.tensors import even_steps
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.scaling import InputScaling
from lit_pso.gp.balance import Balance
from lit_pso.metrics import RMSE
from lit_pso.modules.base import BaseModule
from lit_pso.modules.judging import judge_regression
from lit_pso.modules.optimizer import new_optimizer
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import DenseSurface
from lit_pso.ntk import KernelProbe


class Regression(BaseModule):
    """A surface f that minimises mean((y - f(x))^2) / 2, on standardised inputs and target.

    The net force at a point is its residual, so this is the plainest case in which to watch the
    model kernel.

    Args:
        surface: The network f, or what makes it given the dimension.
        optimizer: Makes its optimiser.
        steps: The number of gradient steps.
        cooldown: The last share of the steps, over which the learning rate falls to zero.
        lr: A learning rate in place of the optimiser's own.

    Example:
        >>> from functools import partial
        >>> model = Regression(partial(DenseSurface, depth=6), partial(torch.optim.SGD, lr=0.1))
    """

    adjustable = frozenset({"optimizer", "steps", "cooldown", "lr", "lr_scheduler"})
    batch_keys = "x", "target"
    monitor = "val/rmse"
    mode = "min"
    charts: ClassVar = {
        "Fit": {"root mean square error": ["(train|val)/rmse"]},
        "Model kernel": {"relative energy": ["kernel/energy_"], "alignment": ["kernel/alignment"]},
    }

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = DenseSurface,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = torch.optim.Adam,
        steps: int = 5000,
        cooldown: float = 0.5,
        lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(steps=steps, cooldown=cooldown, lr=lr)
        self._make_surface, self._make_optimizer = as_factory(surface), optimizer
        self.steps, self.cooldown, self.lr = steps, cooldown, lr

    def build(self, schema: Schema) -> None:
        if len(schema.targets) != 1 or schema.targets[0].categories:
            raise UserError(
                "Regression needs one numeric target. Use datamodules.RegressionTable with "
                "--data.target, or load batches of (x, y)."
            )
        self.input_scaling, self.target_scaling = InputScaling(schema.features), Standardiser(1)
        self.surface, self.balance = self._make_surface(schema.features), Balance()

    def initialise(self, train: Batch) -> None:
        assert train.y is not None
        self.input_scaling.fit(train.x)
        self.target_scaling.fit(train.y)
        self.balance.start(train.y)

    def forward(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N,) predictions for (N, d) points, in the data's units and in float64."""
        x = torch.atleast_2d(self.rows(x))
        heights = self.surface(self.input_scaling(x).to(self.dtype))
        return self.balance(self.target_scaling.inverse(heights.flatten()))

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        return {"mean": self(x)}

    def scaled(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A batch's standardised inputs and targets."""
        x, y = self.input_scaling(batch.x), self.target_scaling(batch.y)
        return x.to(self.dtype), y.flatten().to(self.dtype)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        x, y = self.scaled(batch)
        error = (y - self.surface(x).flatten()).square().mean()
        if self.reporting:
            self.report({"rmse": error.detach().sqrt() * self.target_scaling.std})
        return error / 2

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return new_optimizer(self._make_optimizer, parameters, self.lr)

    def lr_factor(self, done: float) -> float:
        return min(1.0, (1 - done) / self.cooldown)

    def calibrate(self, val: Batch) -> None:
        y = self.data.split("train").y
        assert y is not None
        self.balance.start(y)  # A later fit may have negative targets.

    def make_metrics(self) -> dict[str, Metric]:
        return {"rmse": RMSE()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        assert batch.y is not None
        metrics["rmse"].update(self(batch.x) - batch.y.flatten())

    def tolerance(self, best: float) -> float:
        return 0.05 * abs(best)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        judge_regression(verdict, train, val, self.schema, self)

    def kernel_probe(self, count: int) -> KernelProbe:
        """Training rows from all over the split, with their standardised targets."""
        train = self.data.split("train")
        rows = even_steps(len(train), count, train.x.device)
        x, y = self.scaled(train[rows].to(self.device))
        names, to_units = self.schema.feature_names, self.input_scaling.inverse
        return KernelProbe(self.surface, x, y, names=names, to_units=to_units)
