"""A density fitted by PSO."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import as_factory, is_default
from lit_pso.core.tensors import even_steps, thinned
from lit_pso.data import Batch, Schema
from lit_pso.data.bounding import modelled_bounds
from lit_pso.data.datamodule import Split
from lit_pso.data.frames import with_columns
from lit_pso.data.inputs import require_spread
from lit_pso.data.scaling import DensityScaling, Warp, typical_rows
from lit_pso.data.schema import Coding
from lit_pso.data.structure import Structure
from lit_pso.metrics import LSQR, EffectiveSampleSize, LogLikelihood, LogNormaliser, RowMean
from lit_pso.modules import mixed
from lit_pso.modules.drawing import DrawingModule
from lit_pso.modules.imputing import Imputed, imputed
from lit_pso.modules.judging import judge_density, judge_table
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.surface import SurfaceModule
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.pso import LDE
from lit_pso.pso.completing import Completer
from lit_pso.pso.tilted_table import TiltedTable

_BLOCK = 2**15  # Down samples are drawn this many at a time, which is far cheaper than by batch.
_CELLS = 2**21  # A wide table's blocks have fewer rows.
_NORMALISING_BLOCKS, _POOLED_BLOCKS = 8, 2  # A pooled surface costs more, and has a ceiling.
_POOLED_ROWS, _KEPT_CELLS = 10_000, 500_000
_BLURRED_ROWS = 20_000
_TABLE_CELLS, _TABLE_REUSES = 2**19, 4  # A mixed table's draws cost more, so blocks are used again.
_PROPOSAL_ROWS = 10_000


class Density(DrawingModule):
    """The density P^D(x) exp(d(x)) / Z, in the data's own units.

    A fit has three parts: the down density P^D; the surface d, which PSO trains on up samples from
    the data and down samples from P^D; and the normaliser Z.

    Args:
        down: Makes the down density, given the dimension.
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
        self._make_down, self.down_per_up, self.smoothing = as_factory(down), down_per_up, smoothing
        self.blur, self._make_table = blur, as_factory(table)
        self._smooth = (
            bool(blur) or isinstance(surface, nn.Module) or not is_default(down, pso.Blend)
        )
        self._proposing: Completer | None = None
        self.pooling, self.neighbours = pooling, neighbours
        self._blocks: dict[str, tuple[int, Tensor]] = {}

    def coding(self, schema: Schema) -> Coding:
        return "cells" if mixed.is_mixed(schema, self._smooth) else "numbers"

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self._proposing = None
        if self.is_mixed:
            down = self._make_table(mixed.axes_of(schema))
            surface = mixed.surface_on_cells(down, self._make_surface)
            self.scaling = mixed.KeptCells()
            self.density: pso.TiltedDensity = TiltedTable(down, surface)
            self.pushed = surface.copy()
        else:
            self.scaling = DensityScaling(d := schema.features, bounds=modelled_bounds(schema))
            self.density = pso.TiltedDensity(self._make_down(d), self._make_surface(d))
            self.pushed = copy.deepcopy(self.density.tilt.surface)

    def initialise(self, train: Batch) -> None:
        if isinstance(self.density, TiltedTable):
            self.density.down.fit_scores(train.x)
            self.density.tilt.strength.zero_()
        else:
            require_spread(train.x, self.schema)
            self.scaling.fit(train.x, gently=bool(self.blur))
        self.check_instance(train.x)

    def log_prob(self, x: Tensor | ArrayLike) -> Tensor:
        """The log-densities of (..., d) points in the data's units, differentiable in `x`.

        A discrete value counts by its mass, and a cell that is NaN is integrated out. They come in
        float64 for float64 points, and otherwise in the model's precision.
        """
        x = self.rows(x, self.schema.feature_names)
        log_prob = torch.add(*self._parts(x.reshape(-1, x.shape[-1]))).reshape(x.shape[:-1])
        return log_prob if x.dtype == torch.float64 else log_prob.to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.log_prob(x)

    def sample(self, count: int, given: Tensor | ArrayLike | None = None) -> Tensor:
        """Draw (count, d) points in the data's units, in float64.

        For (N, d) rows that are `given` with NaN in the cells to draw, it gives (N, count, d). A
        dataframe may leave out columns.
        """
        require_positive(count=count)
        if given is None:
            return self.valid_draws(lambda n: self.scaling.inverse(self.density.sample(n)), count)
        structure, complete = Structure(self.schema), self._completer().complete
        x = structure.decided(self._partial(given))
        return structure.draws(lambda rows, n: complete(x[rows], n), x, count)

    @torch.no_grad()
    def impute(self, x: Tensor | ArrayLike) -> Imputed:
        """Fill the cells of (N, d) rows that are NaN, and say how sure each value is."""
        structure, laws = Structure(self.schema), self._completer().laws
        x = structure.decided(self._partial(x))
        parts = [imputed(rows, laws(rows), structure) for rows in x.split(1024)]
        return Imputed(*map(torch.cat, zip(*parts, strict=True)))

    def score(self, x: Tensor | ArrayLike) -> Tensor:
        """The score, grad log p, at (..., d) points in the data's units."""
        x = self.rows(x, self.schema.feature_names)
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

    def training_input(self, batch: Batch) -> Tensor:
        x = self.scaled(batch.x)
        return x + self.blur * torch.randn_like(x) if self.blur and not self.is_mixed else x

    def phases(self) -> list[Phase]:
        train, val = self._fitted_rows("train"), self._fitted_rows("val")
        tilt = self.density.tilt
        jitter = self.smoothing * len(train) ** (-2 / (self.schema.features + 4))
        reuses = _TABLE_REUSES if self.is_mixed else 1

        def with_down(up: Tensor, index: int) -> tuple[Tensor, Tensor]:
            size = self.data.batch_size * self.down_per_up
            batch = index * self.trainer.accumulate_grad_batches + self.shard // self.team.size
            block, place = divmod(batch, max(1, self._block // size))
            down = self._down_samples("push", block // reuses, max(size, self._block))
            return self._whole(up), down[place * size :][:size]

        def loss(samples: tuple[Tensor, Tensor], index: int) -> Tensor:
            points = torch.cat(samples)
            noise = 0 if self.is_mixed else jitter * torch.randn_like(points)
            heights = self.pushed(points + noise).flatten()
            return self.force_loss(heights, points, len(samples[0]))

        def settle() -> None:
            tilt.confine(train)
            down = self._down_samples("temper", 0, self._block // 2, shared=True)
            tilt.temper(self._whole(val), down[None])
            self._normalise(blocks=1)

        def pool(batch: Tensor, index: int) -> None:
            most = min(self.neighbours, _KEPT_CELLS // train.shape[1])
            down = self._down_samples("pool", 0, min(self._block, 100 * len(val)), shared=True)
            kept = train[even_steps(len(train), most, train.device)] if most else train[:0]
            self.density.pool(kept, thinned(val, _POOLED_ROWS), down)

        def normalise(batch: Tensor, index: int) -> None:
            pooled = self.density.is_pooled
            self._normalise(_POOLED_BLOCKS if pooled else _NORMALISING_BLOCKS // reuses)

        surface = self.surface_phase(tilt.surface, self.pushed, loss, settle, prepare=with_down)
        pools = self.pooling and not self.blur and self.density.down.experts > 1
        return [
            *self.density.down.phases(train, val),
            surface,
            *[Phase("pooling", 1, pool, shared_noise=True)] * pools,
            Phase("normaliser", 1, normalise),
        ]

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
            return self.pushed, 0.0, None
        x = self.scaling.inverse(inputs)
        log_down = self.log_down(inputs) + self.scaling.log_det(x)
        return self.pushed, 0.0, (true_log_prob(x) - log_down).clamp(-10, 10).to(self.dtype)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._blocks, self._proposing = {}, None

    @property
    def _block(self) -> int:
        return min(_BLOCK, (_TABLE_CELLS if self.is_mixed else _CELLS) // self.schema.features)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Log P^D at rows in the data's units, and what the surface adds."""
        gaps = None if self.is_mixed or not (empty := x.isnan().any(1)).any() else empty
        scaled = self.scaled(whole := x if gaps is None else x.nan_to_num())
        log_down, added = self.density.parts(scaled)
        log_down = log_down + self.scaling.log_det(whole)
        if gaps is None:
            return log_down, added
        marginal = self._proposals().log_marginal(x[gaps].detach().double())
        return log_down.index_put((gaps,), marginal.to(log_down)), added.masked_fill(gaps, 0)

    def _partial(self, x: Tensor | ArrayLike) -> Tensor:
        names = self.schema.feature_names
        return torch.atleast_2d(self.rows(with_columns(x, names), names)).double()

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

    def _whole(self, x: Tensor) -> Tensor:
        """Up samples, with their empty cells drawn from the down density."""
        down = self.density.down
        return down.complete(x, only_gaps=True) if isinstance(down, pso.MaskedTable) else x

    def _fitted_rows(self, name: Split) -> Tensor:
        """A scaled split. If it is blurred, a small one is repeated, with other noise each time."""
        x = self.data.split(name).x
        with seeded(self.device, self.progress.seed, "blur", name):
            repeats = math.ceil(_BLURRED_ROWS / len(x)) if self.blur and not self.is_mixed else 1
            return self.training_input(Batch(x.repeat(repeats, 1)))

    def _down_samples(self, purpose: str, block: int, count: int, shared: bool = False) -> Tensor:
        """A block of down samples, this device's own unless `shared`. The latest one is kept."""
        if purpose not in self._blocks or self._blocks[purpose][0] != block:
            rank = 0 if shared else self.global_rank
            with seeded(self.device, self.progress.seed, purpose, block, rank):
                self._blocks[purpose] = block, self.density.down.sample(count)
        return self._blocks[purpose][1]

    @torch.no_grad()
    def _normalise(self, blocks: int) -> None:
        """Estimate Z and its effective sample size, each device drawing a share."""
        log_z, ess = LogNormaliser().to(self.device), EffectiveSampleSize().to(self.device)
        count = self._block // self.trainer.world_size
        for block in range(blocks):
            heights = self.density.heights(self._down_samples("normalise", block, count))
            log_z.update(heights)
            ess.update(heights)
        self.density.log_z.copy_(log_z.compute())
        self.density.efficiency.copy_(ess.compute())
