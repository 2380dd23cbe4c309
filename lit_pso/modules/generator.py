"""A generator trained against a PSO critic."""

import copy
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
from lit_pso.data.scaling import DensityScaling
from lit_pso.loop.verdict import Verdict
from lit_pso.metrics import MMD
from lit_pso.modules.judging import judge_draws
from lit_pso.modules.optimizer import AdversarialAdam
from lit_pso.modules.surface import SurfaceModule
from lit_pso.nets import DenseSurface
from lit_pso.nets.layers import zero_output
from lit_pso.pso import Logistic

_COMPARED = 16_384  # The draws that held-out rows are compared with.
_CHUNK, _JUDGED = 8192, 3000


class Generator(SurfaceModule):
    """A network that turns noise into rows like the data's. It samples, and has no density.

    The data pushes a critic up and the draws push it down, while the generator moves its draws
    uphill. It starts as the Gaussian with the data's moments. Both kinds of sample are blurred by
    noise that fades out, so the critic sees the far modes first and the detail last.

    Args:
        surface: Makes the critic, given the dimension.
        network: Makes the generator's network, given the noise's dimension. Its output layer is
            replaced by one as wide as a row.
        extra_noise: The noise's dimensions beyond those of a row.
        blur: The first standard deviation of the noise on both samples, in scaled units.
    """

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
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(extra_noise=extra_noise or None, blur=blur or None)
        self._make_network, self.extra_noise, self.blur = as_factory(network), extra_noise, blur

    def build(self, schema: Schema) -> None:
        self.require_columns(schema)
        d = schema.features
        self.scaling = DensityScaling(d, bounds=modelled_bounds(schema))
        self.gaussian = pso.Gaussian(d)
        self.pushed = zero_output(self._make_surface(d))
        self.climbing = zero_output(self._make_network(d + self.extra_noise), d)
        self.network = copy.deepcopy(self.climbing)  # Its running average, which draws the samples.

    def initialise(self, train: Batch) -> None:
        self.require_spread(train.x)
        self.scaling.fit(train.x)
        self.gaussian.fit(self.scaled(train.x))
        self.check_instance(train.x)

    def sample(self, count: int) -> Tensor:
        """Draw (count, d) points in the data's units, in float64."""
        require_positive(count=count)
        sizes = [min(_CHUNK, count - done) for done in range(0, count, _CHUNK)]
        return self.scaling.inverse(torch.cat([self._draw(self.network, n) for n in sizes]))

    def predict(self, x: Tensor) -> NoReturn:
        raise UserError("A generator does not predict. Use sample.")

    def training_input(self, batch: Batch) -> Tensor:
        return self.scaled(batch.x)

    def trained_parameters(self) -> Iterable[nn.Parameter]:
        return [*self.pushed.parameters(), *self.climbing.parameters()]

    def phases(self) -> list[Phase]:
        def with_blur(up: Tensor, index: int) -> tuple[Tensor, Tensor]:
            return up, up.new_full((), self.blur * max(0.0, 1 - 1.5 * index / phase.steps) ** 2)

        def loss(inputs: tuple[Tensor, Tensor], index: int) -> Tensor:
            up, blur = inputs
            points = torch.cat([up, self._draw(self.climbing, len(up))])
            points = points + blur * torch.randn_like(points)
            fixed = {name: weight.detach() for name, weight in self.pushed.named_parameters()}
            uphill = torch.func.functional_call(self.pushed, fixed, points[len(up) :])
            points = points.detach()
            critic = self.force_loss(self.pushed(points).flatten(), points, len(up))
            return critic + softplus(-uphill).mean()

        phase = self.surface_phase(
            self.network, self.climbing, loss, lambda: None, prepare=with_blur
        )
        return [phase]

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

    def _draw(self, network: nn.Module, count: int) -> Tensor:
        d, gaussian = self.schema.features, self.gaussian
        noise = gaussian.mean.new_empty(count, d + self.extra_noise).normal_()
        return gaussian.mean + noise[:, :d] @ gaussian.root.T + network(noise).reshape(count, d)
