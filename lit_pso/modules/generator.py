"""A generator trained against a PSO critic."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import as_factory
from lit_pso.data import Batch, Schema
from lit_pso.data.bounding import modelled_bounds
from lit_pso.data.datamodule import Split
from lit_pso.data.inputs import require_spread
from lit_pso.data.scaling import DensityScaling
from lit_pso.data.schema import Coding
from lit_pso.data.structure import Structure
from lit_pso.metrics import MMD
from lit_pso.modules import mixed
from lit_pso.modules.drawing import DrawingModule
from lit_pso.modules.judging import judge_draws
from lit_pso.modules.optimizer import AdversarialAdam
from lit_pso.modules.surface import SurfaceModule
from lit_pso.modules.verdict import Verdict
from lit_pso.nets import DenseSurface
from lit_pso.nets.layers import zero_output
from lit_pso.pso import Logistic

_COMPARED = 16_384  # The draws that held-out rows are compared with.
_CHUNK, _JUDGED, _ENOUGH = 8192, 3000, 200


class Generator(DrawingModule):
    """A network that turns noise into rows like the data's. It samples, and has no density.

    The data pushes a critic up and the draws push it down, while the generator moves its draws
    uphill. It starts from a fitted density's draws, which it learns to shift. Both kinds of sample
    are blurred by noise that fades out, so the critic sees the far modes first and the detail last.
    A mixed table is learnt as its columns' normal scores, so that every draw is a valid row.

    Args:
        surface: Makes the critic, given the dimension.
        network: Makes the generator's network, given the noise's dimension. Its output layer is
            replaced by one as wide as a row.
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
        super().build(schema)
        d, caused = schema.features, Structure(schema).caused_gaps
        at_random = torch.tensor([j not in caused for j in range(d)])
        self.register_buffer("at_random", at_random, persistent=False)
        if self.is_mixed:
            self.scaling = mixed.NormalScores(mixed.axes_of(schema))
        else:
            self.scaling = DensityScaling(d, bounds=modelled_bounds(schema))
        self.gaussian, self.start = pso.Gaussian(d), self._make_start and self._make_start(d)
        self.pushed = zero_output(self._make_surface(d))
        self.climbing = zero_output(self._make_network(d + self.extra_noise), d)
        self.network = copy.deepcopy(self.climbing)  # Its running average, which draws the samples.

    def initialise(self, train: Batch) -> None:
        if not self.is_mixed:
            require_spread(train.x, self.schema)
        self.scaling.fit(train.x)
        self.gaussian.fit(self._fitted_rows("train"))
        self.check_instance(train.x)

    def sample(self, count: int) -> Tensor:
        """Draw (count, d) points in the data's units, in float64."""
        require_positive(count=count)

        def draw(count: int) -> Tensor:
            sizes = [min(_CHUNK, count - done) for done in range(0, count, _CHUNK)]
            return self.scaling.inverse(torch.cat([self._draw(self.network, n) for n in sizes]))

        return self.valid_draws(draw, count)

    def predict(self, x: Tensor) -> NoReturn:
        raise UserError("A generator does not predict. Use sample.")

    def training_input(self, batch: Batch) -> Tensor:
        return self.scaled(batch.x).masked_fill(self._hidden_cells(batch.x), math.nan)

    def trained_parameters(self) -> Iterable[nn.Parameter]:
        return [*self.pushed.parameters(), *self.climbing.parameters()]

    def phases(self) -> list[Phase]:
        block: dict[int, Tensor] = {}

        def prepare(up: Tensor, index: int) -> tuple[Tensor, Tensor, Tensor]:
            """The start's draws come in blocks, since making them may wait for the device."""
            batch = index * self.trainer.accumulate_grad_batches + self.shard // self.team.size
            number, place = divmod(batch, max(1, _CHUNK // self.data.batch_size))
            if number not in block:
                block.clear()
                with seeded(self.device, self.progress.seed, "start", number, self.global_rank):
                    block[number] = self._sources(max(_CHUNK, self.data.batch_size))
            blur = up.new_full((), self.blur * max(0.0, 1 - 1.5 * index / phase.steps) ** 2)
            return up, block[number][place * self.data.batch_size :][: len(up)], blur

        def loss(inputs: tuple[Tensor, Tensor, Tensor], index: int) -> Tensor:
            up, sources, blur = inputs
            # The critic sees the same cells empty in both samples.
            points = torch.cat([up, self._shifted(self.climbing, sources)])
            points = points.masked_fill(up.isnan().repeat(2, 1), 0)
            points = points + blur * torch.randn_like(points)
            fixed = {name: weight.detach() for name, weight in self.pushed.named_parameters()}
            uphill = torch.func.functional_call(self.pushed, fixed, points[len(up) :])
            points = points.detach()
            critic = self.force_loss(self.pushed(points).flatten(), points, len(up))
            return critic + softplus(-uphill).mean()

        phase = self.surface_phase(self.network, self.climbing, loss, lambda: None, prepare=prepare)
        rows = self._fitted_rows("train"), self._fitted_rows("val")
        return [*(self.start.phases(*rows) if self.start else []), phase]

    def make_metrics(self) -> dict[str, Metric]:
        mmd = MMD(self.schema.features).to(self.device)
        with seeded(self.device, "compared"):
            draws = self._draw(self.network, _COMPARED)[self.global_rank :: self.trainer.world_size]
        mmd.update(draws[:0], draws)
        return {"mmd": mmd}

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        x = self.scaled(batch.x)
        metrics["mmd"].update(x, x[:0])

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

    def _hidden_cells(self, x: Tensor) -> Tensor:
        """Cells that are empty at random. Others count as noise, so that their rows are learnt."""
        return x.isnan() & self.at_random.to(x.device)

    def _fitted_rows(self, name: Split) -> Tensor:
        """A scaled split: its whole rows, if there are enough of them."""
        whole = ~self._hidden_cells(x := self.data.split(name).x).any(1)
        with seeded(self.device, self.progress.seed, "scores", name):
            return self.scaled(x[whole] if whole.sum() >= min(len(x) / 2, _ENOUGH) else x)

    def _sources(self, count: int) -> Tensor:
        """The start's draws, followed by the noise that the network takes for each."""
        d, gaussian = self.schema.features, self.gaussian
        noise = gaussian.mean.new_empty(count, d + self.extra_noise).normal_()
        if not self.start:
            return torch.cat([gaussian.mean + noise[:, :d] @ gaussian.root.T, noise], 1)
        return torch.cat([first := self.start.sample(count), first, noise[:, d:]], 1)

    def _shifted(self, network: nn.Module, sources: Tensor) -> Tensor:
        first, noise = sources.tensor_split([self.schema.features], 1)
        return first + network(noise).reshape(first.shape)

    def _draw(self, network: nn.Module, count: int) -> Tensor:
        return self._shifted(network, self._sources(count))
