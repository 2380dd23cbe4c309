"""A conditional density fitted by PSO."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.spec import as_factory
from lit_pso.core.tensors import as_tensor
from lit_pso.data import Batch, Schema
from lit_pso.data.scaling import DensityScaling
from lit_pso.loop.verdict import Verdict
from lit_pso.metrics import LogLikelihood
from lit_pso.modules.judging import judge_density
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.surface import SurfaceModule
from lit_pso.nets import DenseSurface
from lit_pso.pso import LDE

_TEMPERING_ROWS = 2048


class ConditionalDensity(SurfaceModule):
    """The density P^D(x | y) exp(d(x, y)) / Z(y) of some columns x given the others, y.

    Up samples are the rows. Down samples keep a row's y, and draw x from P^D(x | y).

    Args:
        down: Makes the down density, given the dimension. Its `given` is set from the data.
        draws: The down samples that normalise each row's density.
    """

    adjustable = SurfaceModule.adjustable | {"draws"}
    charts: ClassVar = {
        "Fit": {"log-likelihood": ["val/(down_)?log_likelihood"]},
        **SurfaceModule.charts,
    }
    knows_down_density = needs_given = True
    batch_keys = "x", "given"

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = DenseSurface,
        down: Callable[[int], pso.Autoregressive] = pso.Autoregressive,
        instance: pso.Instance = LDE(alpha=1.0),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 1000,
        epochs: int = 20,
        draws: int = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(draws=draws)
        self._make_down, self.draws = as_factory(down), draws

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        d, self._given = schema.features, schema.conditions.features
        self.scaling = DensityScaling(d, self._given)
        down = self._make_down(d, given=self._given)
        self.density = pso.TiltedConditional(down, self._make_surface(d), self.draws)
        self.pushed = copy.deepcopy(self.density.tilt.surface)
        self.density.tilt.strength.zero_()  # Until there is a surface, nothing needs normalising.

    def initialise(self, train: Batch) -> None:
        self.require_spread(train.x, skip=self._given)
        self.scaling.fit(train.x)
        self.check_instance(train.x)

    def log_prob(self, x: Tensor | ArrayLike, given: Tensor | ArrayLike) -> Tensor:
        """The log-densities of (..., d) points, given (..., c) conditions that broadcast with them.

        Both are in the data's units, with text conditions one-hot. It is differentiable in `x`.
        """
        names = self.schema.feature_names
        parts = self._conditions(given), self.rows(x, names[self._given :])
        shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        points = torch.cat([part.expand(*shape, -1) for part in parts], -1)
        return self(points.reshape(-1, len(names))).reshape(shape)

    def forward(self, points: Tensor) -> Tensor:
        """The log-densities of (N, c + d) whole rows, the conditions first."""
        return self.density.log_prob(self.scaled(points)) + self.scaling.log_det(points)

    def sample(self, count: int, given: Tensor | ArrayLike) -> Tensor:
        """Draw (N, count, d) points for (N, c) conditions, in the data's units."""
        require_positive(count=count)
        known = torch.atleast_2d(self._conditions(given))
        rows = nn.functional.pad(known, (0, self.schema.features - self._given))
        scaled = self.scaled(rows)[:, : self._given].repeat_interleave(count, 0)
        draws = self.scaling.inverse(self.density.sample(scaled))[:, self._given :]
        return draws.unflatten(0, (len(known), count))

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_down, added = self._parts(x)
        own = self.surface_column(added, pso.Points(x, log_down))
        return {"log_density": log_down + added, **own}

    def log_down(self, scaled: Tensor) -> Tensor:
        return self.density.down.log_prob(scaled)

    def training_input(self, batch: Batch) -> Tensor:
        return self.scaled(batch.x)

    def phases(self) -> list[Phase]:
        train, val = self.scaled(self.data.split("train").x), self.scaled(self.data.split("val").x)
        density, tilt, some = self.density, self.density.tilt, val[:_TEMPERING_ROWS]

        def loss(up: Tensor, index: int) -> Tensor:
            points = torch.cat([up, density.down.sample_given(up[:, : self._given])])
            return self.force_loss(self.pushed(points).flatten(), points, len(up))

        def settle() -> None:
            tilt.confine(train)
            tilt.temper(some, density.quadrature(some[:, : self._given]))

        surface = self.surface_phase(tilt.surface, self.pushed, loss, settle, rounds=4)
        return [*density.down.phases(train, val), surface]

    def make_metrics(self) -> dict[str, Metric]:
        return {"log_likelihood": LogLikelihood(), "down_log_likelihood": LogLikelihood()}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        log_down, added = self._parts(batch.x)
        metrics["log_likelihood"].update(log_down + added)
        metrics["down_log_likelihood"].update(log_down)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        judge_density(verdict, train.x, val.x, self._given, strict=True)

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up = self.scaled(self.data.split("train").x[:count])
        return up, self.density.down.sample_given(up[:, : self._given])

    def _conditions(self, given: Tensor | ArrayLike) -> Tensor:
        """A caller's conditions. Those of shape (N, 3, 3), say, are flattened as in the fit."""
        shape = np.shape(given)
        if len(shape) > 1 and shape[-1] != self._given and not hasattr(given, "columns"):
            ends = (i for i in range(len(shape)) if math.prod(shape[i:]) == self._given)
            given = as_tensor(given).flatten(next(ends, -1))
        return self.rows(given, self.schema.conditions.feature_names)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Log P^D at whole rows in the data's units, and what the surface adds."""
        scaled = self.scaled(x)
        return self.log_down(scaled) + self.scaling.log_det(x), self.density.log_tilt(scaled)
