"""A conditional density fitted by PSO."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.spec import as_factory, is_default
from lit_pso.core.tensors import as_tensor, thinned
from lit_pso.data import Batch, Schema
from lit_pso.data.bounding import modelled_bounds
from lit_pso.data.coding import to_cells
from lit_pso.data.inputs import require_spread
from lit_pso.data.scaling import DensityScaling, WideScaling
from lit_pso.data.schema import Coding
from lit_pso.data.structure import Structure
from lit_pso.metrics import LogLikelihood, RankGap, RowMean
from lit_pso.metrics.calibration import weighted_ranks
from lit_pso.modules.judging import judge_density, judge_table
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.pso import mixed
from lit_pso.modules.pso.surface import MAX_COLUMNS, SurfaceModule
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import DenseSurface
from lit_pso.pso import LDE
from lit_pso.pso.distribution import FittedDistribution, LogDensity
from lit_pso.pso.down.embedded import Embed

_SCALING_ROWS = 2048
_CLAMPING_ROWS = 20_000
_COVERAGES = {"coverage_50": 0.5, "coverage_95": 0.95}


class ConditionalDensity(SurfaceModule):
    """The density P^D(x | y) exp(d(x, y)) / Z(y) of some columns x given the others, y.

    Up samples are the rows. Down samples keep a row's y, and draw x from P^D(x | y).

    Args:
        down: Makes the down density, given the dimension. Its `given` is set from the data.
        draws: The down samples that normalise each row's density.
        embedding: Makes a network that sums up the conditions, given their number. It is trained
            with the down density. Conditions that are a long series or an image need one.
        table: Makes the down density where the modelled columns are mixed, as for a `Density`.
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
        embedding: Callable[[int], nn.Module] | None = None,
        table: Callable[[Sequence], pso.MaskedTable] = pso.MaskedTable,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(draws=draws)
        self._make_down, self.draws = as_factory(down), draws
        self._make_embedding, self._make_table = as_factory(embedding), as_factory(table)
        self._smooth = isinstance(surface, nn.Module) or not is_default(down, pso.Autoregressive)

    def coding(self, schema: Schema) -> Coding:
        is_mixed = self._make_embedding is None and mixed.is_mixed(schema, self._smooth)
        return "cells" if is_mixed else "features"

    def build(self, schema: Schema) -> None:
        d, given = schema.features, schema.conditions.features
        self._given, self.embed, bounds = given, None, modelled_bounds(schema)
        if self._make_embedding is None and d - given <= MAX_COLUMNS < d:
            raise UserError(
                f"{given} given columns need a network that sums them up. Add --model.embedding "
                "lit_pso.nets.SeriesEmbedding, or ImageEmbedding or DenseEmbedding."
            )
        self.require_columns(schema, embedded=given)
        if self.is_mixed:
            self.scaling = mixed.KeptCells()
            down = self._make_table(mixed.axes_of(schema), given=given)
        elif self._make_embedding is None:
            self.scaling, down = DensityScaling(d, given, bounds), self._make_down(d, given=given)
        else:
            self.scaling = WideScaling(d, given, bounds)
            self.embed = Embed(self._make_embedding(given), given).requires_grad_(False)
            down = self._make_down(d - given + self.embed.summary, given=self.embed.summary)
        self.online, average = self.new_surfaces(down)
        self.density = pso.TiltedConditional(down, average, self.draws).requires_grad_(False)
        self.density.tilt.strength.zero_()  # Until there is a surface, nothing needs normalising.

    def initialise(self, train: Batch) -> None:
        train = train.to(self.device)
        if isinstance(self.density.down, pso.MaskedTable):
            self.density.down.fit_scores(train.x)
        else:
            require_spread(train.x, self.schema, skip=self._given)
            self.scaling.fit(train.x)
        self.check_instance(train.x)

    def warm_start(self, train: Batch, val: Batch) -> None:
        rows = super().scaled(train.x), super().scaled(val.x)
        embedding: dict[str, Any] = {"embed": self.embed} if self.embed else {}
        self.density.down.fit(*rows, **embedding)

    def averaged(self) -> tuple[nn.Module, nn.Module]:
        return self.density.tilt.surface, self.online

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        up = self._up_samples(batch.x)
        points = torch.cat([up, self.density.down.sample_given(self._known(up))])
        return self.force_loss(self.online(points).flatten(), points, len(up))

    def validation_interval(self, steps: int) -> int:
        return max(20, math.ceil(steps / 4))  # Normalising each row makes a validation costly.

    def calibrate(self, val: Batch) -> float:
        """Clamp the averaged surface, and fit its scale to the validation rows."""
        super().calibrate(val)
        train, tilt = self.data.split("train").x, self.density.tilt
        tilt.fit_clamps(self.scaled(thinned(train, _CLAMPING_ROWS) if self.embed else train))
        up = self._up_samples(thinned(val.x, _SCALING_ROWS))
        return tilt.fit_scale(up, self.density.quadrature(self._known(up)))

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

    def distribution(self, given: Tensor | ArrayLike) -> Distribution:
        """A torch distribution of the modelled columns, for each of (..., c) conditions."""
        self._require_layers()
        given = self._conditions(given)
        batch, rows = given.shape[:-1], given.reshape(-1, self._given)
        return FittedDistribution(
            lambda x: self.log_prob(x, given),
            lambda count: self.sample(count, rows).transpose(0, 1),
            self.schema.features - self._given,
            batch,
        )

    def exportable(self) -> nn.Module:
        """A plain copy of `forward` for `torch.export`. An empty modelled cell gives NaN."""
        self._require_layers()
        dtype = torch.float64 if self.is_mixed else self.dtype
        return LogDensity(self.scaling, self.density, dtype, self.embed, self._given)

    def sample(self, count: int, given: Tensor | ArrayLike) -> Tensor:
        """Draw (N, count, d) points for (N, c) conditions, in the data's units."""
        require_positive(count=count)
        known = torch.atleast_2d(self._conditions(given))
        rows = nn.functional.pad(known, (0, self.schema.features - self._given))
        with torch.no_grad():
            scaled = self._known(self.scaled(rows))

        def draw(indices: Tensor, count: int) -> Tensor:
            points = self.density.sample(scaled[indices].repeat_interleave(count, 0))
            return self.scaling.inverse(points)[:, scaled.shape[1] :].unflatten(0, (-1, count))

        cells = known if self.is_mixed else to_cells(known, self.schema.conditions.inputs)
        x = nn.functional.pad(cells.double(), (0, len(self.schema.modelled)), value=math.nan)
        return Structure(self.schema).draws(draw, x, count)

    @torch.no_grad()
    def ranks(self, points: Tensor) -> Tensor:
        """The (N, d + 1) ranks of (N, c + d) whole rows among draws for their conditions.

        There is one for each modelled column, and a last by falling density in the model's own
        scaling. All are uniform on [0, 1] if the model is calibrated.
        """
        ranks = []
        for draws, log_weights, log_density in self.density.beside_draws(self.scaled(points)):
            x = self.scaling.inverse(draws.flatten(0, 1)).reshape(draws.shape)
            values = torch.cat([x[..., self.density.down.given :], -log_density[..., None]], 2)
            ranks.append(weighted_ranks(values, log_weights))
        return torch.cat(ranks)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_down, added = self._parts(x)
        own = self.surface_column(added, pso.Points(x, log_down))
        return {"log_density": log_down + added, **own}

    def log_down(self, scaled: Tensor) -> Tensor:
        return self.density.down.log_prob(scaled)

    def scaled(self, x: Tensor) -> Tensor:
        return self.embed(super().scaled(x)) if self.embed else super().scaled(x)

    def make_metrics(self) -> dict[str, Metric]:
        return {
            "log_likelihood": LogLikelihood(),
            "down_log_likelihood": LogLikelihood(),
            "rank_gap": RankGap(self.schema.features - self._given),
            **{name: RowMean() for name in _COVERAGES},
        }

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        log_down, added = self._parts(batch.x)
        metrics["log_likelihood"].update(log_down + added)
        metrics["down_log_likelihood"].update(log_down)
        if self.trainer.state.fn != "fit":  # In a fit, ranks would cost more than the training.
            ranks = self.ranks(batch.x[~batch.x[:, self._given :].isnan().any(1)])
            metrics["rank_gap"].update(ranks[:, :-1])
            for name, level in _COVERAGES.items():
                metrics[name].update(ranks[:, -1] <= level)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        if isinstance(down := self.density.down, pso.MaskedTable):
            judge_table(verdict, down.log_marginals(self.scaled(val.x)))
        else:
            judge_density(verdict, train.x, val.x, self._given, strict=True)

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up = self._up_samples(self.data.split("train").x[:count])
        return up, self.density.down.sample_given(self._known(up))

    @torch.compiler.disable
    @torch.no_grad()
    def _up_samples(self, x: Tensor) -> Tensor:
        """Scaled rows, with their empty cells drawn from the down density."""
        x, down = self.scaled(x), self.density.down
        return down.complete(x, only_gaps=True) if isinstance(down, pso.MaskedTable) else x

    def _known(self, scaled: Tensor) -> Tensor:
        """The conditions of scaled points, or their summary."""
        return scaled[:, : self.density.down.given]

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
