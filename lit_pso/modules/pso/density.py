"""A density fitted by PSO."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.private import is_traced
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import as_factory, is_default
from lit_pso.core.tensors import even_steps, register_optional, thinned
from lit_pso.data import Batch, Schema
from lit_pso.data.bounding import modelled_bounds
from lit_pso.data.frames import by_name, with_columns
from lit_pso.data.inputs import require_spread
from lit_pso.data.scaling import DensityScaling, Warp, typical_rows
from lit_pso.data.schema import Coding
from lit_pso.data.structure import Structure
from lit_pso.metrics import LSQR, LogLikelihood, RowMean
from lit_pso.modules.judging import judge_density, judge_table
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.pso import drawing, mixed
from lit_pso.modules.pso.imputing import Imputed, imputed
from lit_pso.modules.pso.surface import SurfaceModule
from lit_pso.modules.trainers import averages_weights
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.pso import LDE
from lit_pso.pso.distribution import FittedDistribution, LogDensity
from lit_pso.pso.down.base import Standardised, require_support
from lit_pso.pso.down.completing import Completer
from lit_pso.pso.down.tilted_table import TiltedTable

_BLOCK = 2**15  # Down samples are drawn this many at a time, which is far cheaper than by batch.
_CELLS = 2**21  # A wide table's blocks have fewer rows.
_NORMALISING_BLOCKS, _FEWER_BLOCKS = 8, 2  # A pooled surface and a mixed table cost more.
_POOLED_ROWS, _KEPT_CELLS = 10_000, 500_000
_BLURRED_ROWS = 20_000
_TABLE_CELLS, _TABLE_REUSES = 2**19, 4  # A mixed table's draws cost more, so blocks are used again.
_PROPOSAL_ROWS = 10_000


class Density(SurfaceModule):
    """The density P^D(x) exp(d(x)) / Z, in the data's own units.

    A fit has three parts: the down density P^D; the surface d, which PSO trains on up samples from
    the data and down samples from P^D; and the normaliser Z.

    Args:
        down: Makes the down density, given the dimension. Or it is a torch distribution, in the
            data's units, which is used as it is.
        down_per_up: Down samples in a step for each up sample.
        smoothing: Up and down samples alike get Gaussian noise of this times N^(-2 / (d + 4))
            standard deviations, for N rows. It smooths the surface, and not the down density.
        blur: Learn the density of the rows plus Gaussian noise of so many standard deviations,
            added after an asinh of each column. It lowers the likelihood, and ranks outliers well.
        table: Makes the down density of a mixed table, in place of `down`. A table is mixed if it
            has categories or empty cells or, unless `down` is chosen, few values or a large spike.
        pooling: End with a surface over the network and the down density's parts, which validation
            rows fit.
        neighbours: Give that surface the distances to so many training rows too. Where they help,
            the checkpoint holds those rows, and draws lie near them.
    """

    adjustable = SurfaceModule.adjustable | {"down_per_up", "smoothing"}
    charts: ClassVar = {
        "Fit": {
            "log-likelihood": ["val/(down_)?log_likelihood"],
            "error of the log-density": ["val/lsqr"],
        },
        "Normaliser": {"log Z": ["val/log_z"], "effective sample size": ["val/ess"]},
        **SurfaceModule.charts,
    }
    knows_down_density = True
    _held_out_down: Tensor | None

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = BlockDiagonalSurface,
        down: Callable[[int], pso.DownDensity] = pso.Blend,
        instance: pso.Instance = LDE(alpha=1.0),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 1500,
        epochs: int = 40,
        down_per_up: int = 1,
        smoothing: float = 0.16,
        blur: float = 0.0,
        table: Callable[[Sequence], pso.MaskedTable] = pso.MaskedTable,
        pooling: bool = True,
        neighbours: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(down_per_up=down_per_up, blur=blur or None, neighbours=neighbours or None)
        self._make_down, self._fixed_down = pso.down_factory(down), isinstance(down, Distribution)
        self.down_per_up, self.smoothing = down_per_up, smoothing
        self.blur, self._make_table = blur, as_factory(table)
        self._smooth = (
            bool(blur) or isinstance(surface, nn.Module) or not is_default(down, pso.Blend)
        )
        self.pooling, self.neighbours = pooling, neighbours
        self._forget_draws()

    def coding(self, schema: Schema) -> Coding:
        return "cells" if mixed.is_mixed(schema, self._smooth) else "numbers"

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        register_optional(self, "gap_patterns")
        self._forget_draws()
        if self._fixed_down and (self.is_mixed or any(modelled_bounds(schema))):
            raise UserError(
                "A torch distribution as `down` takes no categories, empty cells or bounds. Leave "
                "those out, or use one of our down densities."
            )
        if self.is_mixed:
            self.scaling, down = mixed.KeptCells(), self._make_table(mixed.axes_of(schema))
        else:
            self.scaling = DensityScaling(d := schema.features, bounds=modelled_bounds(schema))
            down = self._make_down(d)
            down = Standardised(down, self.scaling.before) if self._fixed_down else down
        self.online, average = self.new_surfaces(down)
        kind = TiltedTable if self.is_mixed else pso.TiltedDensity
        self.density: pso.TiltedDensity = kind(down, average).requires_grad_(False)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and averages_weights(self.trainer):  # Its copy needs steady shapes.
            self.density.unpool()

    def initialise(self, train: Batch) -> None:
        train = train.to(self.device)
        self.check_instance(train.x)
        if isinstance(down := self.density.down, pso.MaskedTable):
            down.fit_scores(train.x)
            self.density.tilt.strength.zero_()
            return
        require_spread(train.x, self.schema)
        if not isinstance(down, Standardised):
            self.scaling.fit(train.x, gently=bool(self.blur))
            return
        down.standardiser.fit(train.x)
        rows = self.data.noiseless("train").x.to(self.device, self.dtype)
        require_support(down.original.log_prob(rows))

    def warm_start(self, train: Batch, val: Batch) -> None:
        self.density.down.fit(self._fitted_rows(train), self._fitted_rows(val))

    def averaged(self) -> tuple[nn.Module, nn.Module]:
        return self.density.tilt.surface, self.online

    def on_train_start(self) -> None:
        super().on_train_start()
        train = self.data.split("train")
        rows, power = self._repeats(train) * len(train), -2 / (self.schema.features + 4)
        self._noise = 0 if self.is_mixed else self.smoothing * rows**power
        self._down_count = self.down_per_up * self.data.batch_size
        self._reservoir = drawing.Reservoir(self._block, _TABLE_REUSES if self.is_mixed else 1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        up = self._whole(self._blurred(batch.x))
        down = self._reservoir.take(self._down_count, self.density.down.sample)
        points = torch.cat([up, down])
        smoothed = points + self._noise * torch.randn_like(points) if self._noise else points
        return self.force_loss(self.online(smoothed).flatten(), points, len(up))

    def calibrate(self, val: Batch) -> float:
        """Clamp the averaged surface, fit its scale to the validation rows, and normalise."""
        super().calibrate(val)
        density = self.density
        if self._held_out_down is None:
            with seeded(self.device, self.progress.seed, "down samples"):
                self._held_out_down = density.down.sample(self._block)
        density.unpool()
        density.tilt.fit_clamps(self._fitted_rows(self.data.split("train")))
        up, down = self._whole(self._fitted_rows(val)), self._held_out_down
        gain = density.tilt.fit_scale(up, down[None, : len(down) // 2])
        density.normalise(density.heights(down))
        return gain

    def finish(self, train: Batch, val: Batch) -> None:
        """Pool the surface with the down density's parts, and normalise with many more draws."""
        density = self.density
        if self.pooling and not self.blur and density.down.experts > 1:
            most = min(self.neighbours, _KEPT_CELLS // self.schema.features)
            kept = train.x[even_steps(len(train), most, train.x.device)] if most else train.x[:0]
            down = density.down.sample(min(self._block, 100 * len(val)))
            density.pool(self.scaled(kept), self.scaled(thinned(val.x, _POOLED_ROWS)), down)
        blocks = _FEWER_BLOCKS if density.is_pooled or self.is_mixed else _NORMALISING_BLOCKS
        heights = [density.heights(density.down.sample(self._block)) for _ in range(blocks)]
        density.normalise(torch.cat(heights))

    def log_prob(self, x: Tensor | ArrayLike) -> Tensor:
        """The log-densities of (..., d) points in the data's units, differentiable in `x`.

        A discrete value counts by its mass, and a cell that is NaN is integrated out. They come in
        float64 for float64 points, and otherwise in the model's precision. Under `torch.func.vmap`,
        a row with such a cell gives NaN.
        """
        x = self.rows(x)
        log_prob = torch.add(*self._parts(x.reshape(-1, x.shape[-1]))).reshape(x.shape[:-1])
        return log_prob if x.dtype == torch.float64 else log_prob.to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.log_prob(x)

    def distribution(self) -> Distribution:
        """This model as a torch distribution, with its `log_prob` and its `sample`."""
        self._require_layers()
        return FittedDistribution(self.log_prob, self.sample, self.schema.features)

    def exportable(self) -> nn.Module:
        """A plain copy of `log_prob` for `torch.export`. A row with an empty cell gives NaN."""
        self._require_layers()
        return LogDensity(
            self.scaling, self.density, torch.float64 if self.is_mixed else self.dtype
        )

    def sample(self, count: int, given: Tensor | ArrayLike | None = None) -> Tensor:
        """Draw (count, d) points in the data's units, in float64.

        For (N, d) rows that are `given` with NaN in the cells to draw, it gives (N, count, d). A
        dataframe may leave out columns.
        """
        require_positive(count=count)
        if given is None:
            return drawing.valid_draws(
                self, lambda n: self.scaling.inverse(self.density.sample(n)), count
            )
        structure, complete = Structure(self.schema), self._completer().complete
        x = structure.decided(self._partial(given))
        return structure.draws(lambda rows, n: complete(x[rows], n), x, count)

    def with_gaps(self, draws: Tensor) -> Tensor:
        """Empty the cells of draws as often as the table does, given their other cells."""
        return drawing.with_gaps(self, draws)

    @torch.no_grad()
    def impute(self, x: Tensor | ArrayLike) -> Imputed:
        """Fill the cells of (N, d) rows that are NaN, and say how sure each value is."""
        structure, conditionals = Structure(self.schema), self._completer().conditionals
        x = structure.decided(self._partial(x))
        parts = [imputed(rows, conditionals(rows), structure) for rows in x.split(1024)]
        return Imputed(*map(torch.cat, zip(*parts, strict=True)))

    def score(self, x: Tensor | ArrayLike) -> Tensor:
        """The score, grad log p, at (..., d) points in the data's units."""
        x = self.rows(x)
        x = x if x.is_floating_point() else x.double()
        gradient: Tensor = torch.func.grad(lambda x: self.log_prob(x).sum())(x)
        return gradient

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_prob = self.log_prob(x)
        if isinstance(self.instance, pso.LogInstance):
            return {"log_density": log_prob}
        log_down = self.log_down(self.scaled(x)) + self.scaling.log_det(x)
        own = self.surface_column(log_prob - log_down, pso.Points(x, log_down))
        return {"log_density": log_prob, **own}

    def log_down(self, scaled: Tensor) -> Tensor:
        return self.density.down.log_prob(scaled)

    def make_metrics(self) -> dict[str, Metric]:
        return {
            "log_likelihood": LogLikelihood(),
            "down_log_likelihood": LogLikelihood(),
            "lsqr": LSQR(),
            "log_z": RowMean(),
            "ess": RowMean(),
        }

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        density, (log_down, added) = self.density, self._parts(batch.x)
        log_prob = log_down + added
        metrics["log_likelihood"].update(log_prob)
        metrics["down_log_likelihood"].update(log_down)
        metrics["log_z"].update(density.log_z)
        metrics["ess"].update(density.efficiency)
        if batch.truth is not None:
            metrics["lsqr"].update(log_prob, batch.truth)

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        drawing.log_test_report(self)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        if isinstance(self.density, TiltedTable):
            judge_table(verdict, self.density.down.log_marginals(self.scaled(val.x)))
        else:  # Blur lowers the likelihood on purpose.
            judge_density(verdict, train.x, val.x, given=0, strict=not self.blur)

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up = self._whole(self.scaled(self.data.split("train").x[:count]))
        return up, self.density.down.sample(len(up))

    def probed(self, inputs: Tensor) -> tuple[nn.Module, float, Tensor | None]:
        if (true_log_prob := getattr(self.data, "log_prob", None)) is None:
            return self.online, 0.0, None
        x = self.scaling.inverse(inputs)
        log_down = self.log_down(inputs) + self.scaling.log_det(x)
        return self.online, 0.0, (true_log_prob(x) - log_down).clamp(-10, 10).to(self.dtype)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._forget_draws()

    def _forget_draws(self) -> None:
        self._reservoir = drawing.Reservoir(0)
        self._held_out_down = None
        self._proposing: Completer | None = None

    @property
    def _block(self) -> int:
        return min(_BLOCK, (_TABLE_CELLS if self.is_mixed else _CELLS) // self.schema.features)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Log P^D at rows in the data's units, and what the surface adds."""
        empty, traced = x.isnan().any(1), is_traced()
        gaps = None if traced or self.is_mixed or not empty.any() else empty
        scaled = self.scaled(whole := x if gaps is None else x.nan_to_num())
        log_down, added = self.density.parts(scaled)
        log_down = log_down + self.scaling.log_det(whole)
        if isinstance(down := self.density.down, Standardised):  # Exact at its support's edge.
            log_down = down.original.log_prob(whole.to(scaled)).to(log_down)
        if gaps is None:
            return log_down, added.masked_fill(empty, math.nan) if traced else added
        marginal = self._proposals().log_marginal(x[gaps].detach().double())
        return log_down.index_put((gaps,), marginal.to(log_down)), added.masked_fill(gaps, 0)

    def _partial(self, x: Tensor | ArrayLike) -> Tensor:
        names = self.schema.feature_names
        cells = by_name(with_columns(x, names), self.schema, unseen=None)
        return torch.atleast_2d(self.rows(cells, names)).double()

    def _completer(self) -> TiltedTable | Completer:
        return self.density if isinstance(self.density, TiltedTable) else self._proposals()

    def _proposals(self) -> Completer:
        """What completes rows under a smooth density. It is made on first use."""
        if self._proposing is None or self._proposing.means.device != self.device:
            with seeded(self.device, "proposal"), torch.no_grad():
                draws = self.scaling.inverse(self.density.down.sample(_PROPOSAL_ROWS))
            draws, warp = typical_rows(draws), Warp(self.schema.features).to(self.device)
            # A warp would bend an exact linear relation, which the proposal must follow.
            (warp.after if self.scaling.unmixing.triu(1).any() else warp).fit(draws)
            self._proposing = Completer(self.log_prob, draws, warp)
        return self._proposing

    @torch.compiler.disable
    def _whole(self, x: Tensor) -> Tensor:
        """Up samples, with their empty cells drawn from the down density."""
        down = self.density.down
        return down.complete(x, only_gaps=True) if isinstance(down, pso.MaskedTable) else x

    def _blurred(self, x: Tensor) -> Tensor:
        """Scaled rows, with the noise of `blur`."""
        x = self.scaled(x)
        return x + self.blur * torch.randn_like(x) if self.blur and not self.is_mixed else x

    def _repeats(self, rows: Batch) -> int:
        return math.ceil(_BLURRED_ROWS / len(rows)) if self.blur and not self.is_mixed else 1

    def _fitted_rows(self, rows: Batch) -> Tensor:
        """A scaled split. If it is blurred, a small one is repeated, with other noise each time."""
        return self._blurred(rows.x.repeat(self._repeats(rows), 1))
