"""A generator trained against a PSO critic."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import as_factory
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.data.bounding import modelled_bounds
from lit_pso.data.inputs import require_spread
from lit_pso.data.scaling import DensityScaling
from lit_pso.data.schema import Coding
from lit_pso.data.structure import Structure
from lit_pso.metrics import MMD
from lit_pso.modules.judging import judge_draws
from lit_pso.modules.optimizer import AdversarialAdam
from lit_pso.modules.pso import drawing, mixed
from lit_pso.modules.pso.surface import SurfaceModule, frozen_copy
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import DenseSurface
from lit_pso.nets.layers import with_outputs
from lit_pso.pso import Logistic

_COMPARED = 16_384  # The draws that held-out rows are compared with.
_DRAWS_PER_ROW = 16  # With more, the rows' own noise would still rank the weights.
_CHUNK, _JUDGED, _ENOUGH = 8192, 3000, 200


class Generator(SurfaceModule):
    """A network that turns noise into rows like the data's. It samples, and has no density.

    The data pushes a critic up and the draws push it down, while the generator moves its draws
    uphill. It starts from a fitted density's draws, which it learns to shift. Both kinds of sample
    are blurred by noise that fades out, so the critic sees the far modes first and the detail last.
    A mixed table is learnt as its columns' normal scores, so that every draw is a valid row.

    Args:
        surface: Makes the critic, given the dimension.
        network: Makes the generator's network, given the noise's dimension. Its output layer is
            made as wide as a row.
        extra_noise: The noise's dimensions beyond those of a row.
        blur: The first standard deviation of the noise on both samples, in scaled units.
        start: Makes the density to start from, given the dimension. A mixture holds on to rare
            groups. None is the Gaussian with the data's moments.
    """

    at_random: Tensor

    monitor, mode = "val/mmd", "min"
    predicts = False
    adjustable = SurfaceModule.adjustable | {"blur"}
    charts: ClassVar = {"Fit": {"distance from the data": ["val/mmd"]}, **SurfaceModule.charts}

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = DenseSurface,
        network: Callable[[int], nn.Module] = DenseSurface,
        instance: pso.Instance = Logistic(),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdversarialAdam,
        steps: int = 4000,
        epochs: int = 1000,
        extra_noise: int = 4,
        blur: float = 0.3,
        start: Callable[[int], pso.DownDensity] | None = pso.GaussianMixture,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(extra_noise=extra_noise or None, blur=blur or None)
        self._make_network, self.extra_noise, self.blur = as_factory(network), extra_noise, blur
        self._make_start = as_factory(start)

    def coding(self, schema: Schema) -> Coding:
        return "cells" if mixed.is_mixed(schema) else "numbers"

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        register_optional(self, "gap_patterns")
        d, caused = schema.features, Structure(schema).caused_gaps
        at_random = torch.tensor([j not in caused for j in range(d)])
        self.register_buffer("at_random", at_random, persistent=False)
        if self.is_mixed:
            self.scaling = mixed.NormalScores(mixed.axes_of(schema))
        else:
            self.scaling = DensityScaling(d, bounds=modelled_bounds(schema))
        self.gaussian = pso.Gaussian(d)
        self.source = self._make_start and self._make_start(d).requires_grad_(False)
        self.online = self.new_network("surface", d)
        self.climbing = self.new_network("network", d + self.extra_noise, outputs=d)
        self.network = frozen_copy(self.climbing)  # Its running average, which draws the samples.

    def initialise(self, train: Batch) -> None:
        train = train.to(self.device)
        if not self.is_mixed:
            require_spread(train.x, self.schema)
        self.scaling.fit(train.x)
        self.gaussian.fit(self._fitted_rows(train))
        self.check_instance(train.x)

    def warm_start(self, train: Batch, val: Batch) -> None:
        if self.source:
            self.source.fit(self._fitted_rows(train), self._fitted_rows(val))

    def averaged(self) -> tuple[nn.Module, nn.Module]:
        return self.network, self.climbing

    def on_train_start(self) -> None:
        super().on_train_start()
        self._reservoir = drawing.Reservoir(_CHUNK)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The critic's loss plus the generator's. Each reaches only its own network's weights."""
        up, sources = self.scaled(batch.x), self._reservoir.take(len(batch), self._sources)
        points = torch.cat([up, self._shifted(self.climbing, sources)])
        # The critic sees the same cells empty in both samples.
        points = points.masked_fill(self._hidden_cells(batch.x).repeat(2, 1), 0)
        points = points + self._fading_noise(points)
        fixed = {name: weight.detach() for name, weight in self.online.named_parameters()}
        uphill = torch.func.functional_call(self.online, fixed, points[len(up) :])
        points = points.detach()
        critic_loss = self.force_loss(self.online(points).flatten(), points, len(up))
        return critic_loss + softplus(-uphill).mean()

    def calibrate(self, val: Batch) -> float:
        super().calibrate(val)
        return -self._distance(self.network, val)

    def finish(self, train: Batch, val: Batch) -> None:
        """Draw from the start alone, if the network has brought its draws no nearer to the data."""
        unshifted = with_outputs(frozen_copy(self.network), self.schema.features, zero=True)
        if self._distance(unshifted, val) < self._distance(self.network, val):
            self.network.load_state_dict(unshifted.state_dict())

    def sample(self, count: int) -> Tensor:
        """Draw (count, d) points in the data's units, in float64."""
        require_positive(count=count)

        def draw(count: int) -> Tensor:
            sizes = [min(_CHUNK, count - done) for done in range(0, count, _CHUNK)]
            return self.scaling.inverse(torch.cat([self._draw(self.network, n) for n in sizes]))

        return drawing.valid_draws(self, draw, count)

    def with_gaps(self, draws: Tensor) -> Tensor:
        """Empty the cells of draws as often as the table does, given their other cells."""
        return drawing.with_gaps(self, draws)

    def predict(self, x: Tensor) -> NoReturn:
        raise UserError("A generator does not predict. Use sample.")

    def make_metrics(self) -> dict[str, Metric]:
        mmd = MMD(self.schema.features).to(self.device)
        with seeded(self.device, "compared"):
            draws = self._draw(self.network, _COMPARED)[self.global_rank :: self.trainer.world_size]
        mmd.update(draws[:0], draws)
        return {"mmd": mmd}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        x = self.scaled(batch.x)
        metrics["mmd"].update(x, x[:0])

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        drawing.log_test_report(self)

    def judge(self, verdict: Verdict, train: Batch, val: Batch) -> None:
        mmd = MMD(self.schema.features).to(self.device)
        blind = float(mmd(self.scaled(val.x), self.gaussian.sample(_COMPARED)))
        verdict.baselines["a Gaussian"] = {"mmd": blind}
        verdict.must_match("a Gaussian", blind - verdict.metrics["mmd"])
        rows, draws = self.scaled(train.x[:_JUDGED]), self._draw(self.network, 2 * _JUDGED)
        judge_draws(verdict, rows, draws.to(rows), self.schema)

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up = self.scaled(self.data.split("train").x[:count])
        return up, self._draw(self.climbing, len(up)).detach()

    def _distance(self, network: nn.Module, val: Batch) -> float:
        """The MMD between held-out rows and a network's draws, always from the same noise."""
        with seeded(self.device, "compared"):
            count = min(_COMPARED, _DRAWS_PER_ROW * len(val))
            draws, rows = self._draw(network, count), self.scaled(val.x)
        return float(MMD(self.schema.features).to(self.device)(rows, draws))

    @torch.compiler.disable
    def _fading_noise(self, like: Tensor) -> Tensor:
        left = max(0.0, 1 - 1.5 * self.steps_done / self.progress.steps)
        return self.blur * left**2 * torch.randn_like(like)

    def _hidden_cells(self, x: Tensor) -> Tensor:
        """Cells that are empty at random. Others count as noise, so that their rows are learnt."""
        return x.isnan() & self.at_random.to(x.device)

    def _fitted_rows(self, rows: Batch) -> Tensor:
        """A scaled split: its whole rows, if there are enough of them."""
        whole = ~self._hidden_cells(x := rows.x).any(1)
        return self.scaled(x[whole] if whole.sum() >= min(len(x) / 2, _ENOUGH) else x)

    def _sources(self, count: int) -> Tensor:
        """The start's draws, followed by the noise that the network takes for each."""
        d, gaussian = self.schema.features, self.gaussian
        noise = gaussian.mean.new_empty(count, d + self.extra_noise).normal_()
        if not self.source:
            return torch.cat([gaussian.mean + noise[:, :d] @ gaussian.root.T, noise], 1)
        return torch.cat([first := self.source.sample(count), first, noise[:, d:]], 1)

    def _shifted(self, network: nn.Module, sources: Tensor) -> Tensor:
        first, noise = sources.tensor_split([self.schema.features], 1)
        return first + network(noise).reshape(first.shape)

    def _draw(self, network: nn.Module, count: int) -> Tensor:
        return self._shifted(network, self._sources(count))
