"""A density fitted by PSO."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import ClassVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.data import Batch, Schema
from lit_pso.data.batch import as_tensor
from lit_pso.data.scaling import DensityScaling
from lit_pso.errors import UserError, require_positive
from lit_pso.metrics import LSQR, EffectiveSampleSize, LogLikelihood, LogNormaliser, RowMean
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.phased import PhasedModule
from lit_pso.nets import BlockDiagonalSurface
from lit_pso.ntk import KernelProbe
from lit_pso.phase import Phase
from lit_pso.pso import LDE
from lit_pso.seeding import seeded

_MAX_COLUMNS = 500
_ROUNDS = 10
_AVERAGED = 0.05  # The share of the steps over which the weights are averaged.
_BLOCK = 2**15  # Down samples are drawn this many at a time, which is far cheaper than by batch.
_NORMALISING_BLOCKS = 8
_RUNAWAY = 100  # A surface whose typical height is this many nats has diverged.


class Density(PhasedModule):
    """The density P^D(x) exp(d(x)) / Z, in the data's own units.

    A fit has three parts: the down density P^D; the surface d, which PSO trains on up samples from
    the data and down samples from P^D; and the normaliser Z.

    Args:
        surface: Makes the network behind d, given the dimension.
        down: Makes the down density, given the dimension.
        instance: The PSO magnitudes.
        optimizer: Makes the surface's optimiser. Its rate follows a warm-up and a cosine decay.
        steps: The surface's gradient steps at most. Small tables take fewer: see `epochs`.
        epochs: The surface's passes over the training rows at most.
        down_per_up: Down samples in a step for each up sample.
        smoothing: Up and down samples alike get Gaussian noise of this times N^(-2 / (d + 4))
            standard deviations, for N rows. It smooths the surface, and not the down density.
    """

    adjustable = frozenset({"instance", "optimizer", "steps", "epochs", "down_per_up", "smoothing"})
    charts: ClassVar = {
        "Fit": {
            "log-likelihood": ["val/(down_)?log_likelihood"],
            "error of the log-density": ["val/lsqr"],
        },
        "Forces": {"up and down": ["train/force_"], "logistic loss": ["train/logistic_loss"]},
        "Normaliser": {"log Z": ["val/log_z"], "effective sample size": ["val/ess"]},
        "Model kernel": {"relative energy": ["kernel/energy_"], "alignment": ["kernel/alignment"]},
    }

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = BlockDiagonalSurface,
        down: Callable[[int], pso.DownDensity] = pso.Blend,
        instance: pso.LogDensityInstance = LDE(alpha=1.0),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 4000,
        epochs: int = 40,
        down_per_up: int = 1,
        smoothing: float = 0.16,
    ) -> None:
        super().__init__()
        require_positive(steps=steps, epochs=epochs, down_per_up=down_per_up)
        self._make_surface, self._make_down, self._make_optimizer = surface, down, optimizer
        self.instance = instance
        self.steps, self.epochs, self.down_per_up = steps, epochs, down_per_up
        self.smoothing = smoothing
        self._blocks: dict[str, tuple[int, Tensor]] = {}

    def build(self, schema: Schema) -> None:
        if not 0 < (d := schema.features) <= _MAX_COLUMNS:
            raise UserError(
                f"A density takes 1 to {_MAX_COLUMNS} columns, not {d}. Choose with --data.columns."
            )
        self.scaling = DensityScaling(d)
        self.density = pso.TiltedDensity(self._make_down(d), self._make_surface(d))
        # The forces push this copy. The density's own surface is its running average.
        self.pushed = copy.deepcopy(self.density.tilt.surface)

    def initialise(self, train: Batch) -> None:
        if (constant := train.x.amax(0) == train.x.amin(0)).any():
            name = self.schema.feature_names[int(constant.nonzero()[0])]
            raise UserError(f"Column {name!r} is constant, so it has no density. Leave it out.")
        self.scaling.fit(train.x)

    def log_prob(self, x: Tensor | ArrayLike) -> Tensor:
        """The log-densities of (..., d) points in the data's units, differentiable in `x`.

        They come in float64 for float64 points, and otherwise in the model's precision.
        """
        x = as_tensor(x).to(self.device)
        if x.shape[-1:] != (self.schema.features,):
            names = ", ".join(self.schema.feature_names)
            raise UserError(f"Expected points with the columns {names}, not {tuple(x.shape)}.")
        rows = x.reshape(-1, x.shape[-1])
        log_prob = self.density.log_prob(self.scaled(rows)) + self.scaling.log_det(rows)
        log_prob = log_prob.masked_fill(rows.isnan().any(1), math.nan).reshape(x.shape[:-1])
        return log_prob if x.dtype == torch.float64 else log_prob.to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.log_prob(x)

    def sample(self, count: int) -> Tensor:
        """Draw (count, d) points in the data's units, in float64."""
        require_positive(count=count)
        return self.scaling.inverse(self.density.sample(count))

    def scaled(self, x: Tensor) -> Tensor:
        """Points in the coordinates that `density` works in."""
        return self.scaling(x.to(self.device)).to(self.dtype)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        return {"log_density": self.log_prob(x)}

    def training_input(self, batch: Batch) -> Tensor:
        return self.scaled(batch.x)

    def phases(self) -> list[Phase]:
        train, val = self.scaled(self.data.split("train").x), self.scaled(self.data.split("val").x)
        together = min(len(train), self.data.batch_size * self.trainer.world_size)
        steps = min(self.steps, math.ceil(self.epochs * len(train) / together))
        tilt, optimizer = self.density.tilt, self._optimizer_of_surface()
        jitter = self.smoothing * len(train) ** (-2 / (self.schema.features + 4))
        averages, weights = (_floats(net) for net in (tilt.surface, self.pushed))
        average = get_ema_multi_avg_fn(max(0, 1 - 1 / (_AVERAGED * steps)))

        def step(up: Tensor, index: int) -> Tensor:
            average(averages, weights, index)
            return self._push(up, index, jitter)

        def settle() -> None:
            if not (reach := float(self.pushed(train[:1024]).abs().median())) < _RUNAWAY:
                raise self.divergence(f"the surface has moved by {reach:.3g} nats")
            tilt.confine(train)
            tilt.temper(val, self._down_samples("temper", 0, _BLOCK // 2, shared=True))
            self._normalise(blocks=1)

        surface = Phase(
            "surface",
            steps,
            step,
            lambda: [optimizer],
            round_steps=max(20, math.ceil(steps / _ROUNDS)),
            settle=settle,
            keep_best=True,
        )
        normaliser = Phase("normaliser", 1, lambda *_: self._normalise(_NORMALISING_BLOCKS))
        return [*self.density.down.phases(train, val), surface, normaliser]

    def make_metrics(self) -> dict[str, Metric]:
        return {
            "log_likelihood": LogLikelihood(),
            "down_log_likelihood": LogLikelihood(),
            "lsqr": LSQR(),
            "log_z": RowMean(),
            "ess": RowMean(),
        }

    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        density, x = self.density, self.scaled(batch.x)
        log_down = density.down.log_prob(x) + self.scaling.log_det(batch.x)
        log_prob = log_down + density.tilt(x) - density.log_z
        metrics["log_likelihood"].update(log_prob)
        metrics["down_log_likelihood"].update(log_down)
        metrics["log_z"].update(density.log_z)
        metrics["ess"].update(density.efficiency)
        if batch.truth is not None:
            metrics["lsqr"].update(log_prob, batch.truth)

    def kernel_probe(self, count: int) -> KernelProbe | None:
        """Up and down samples, on which the residual is the net force. None until the surface."""
        if self._phases and self.progress.phase < len(self._phases) - 2:
            return None
        up = self.scaled(self.data.split("train").x[: count // 2])
        with seeded(self.device, "probe"):
            inputs = torch.cat([up, self.density.down.sample(len(up))])
        target = None
        if true_log_prob := getattr(self.data, "log_prob", None):
            x = self.scaling.inverse(inputs)
            log_down = self.density.down.log_prob(inputs) + self.scaling.log_det(x)
            target = (true_log_prob(x) - log_down).clamp(-10, 10).to(self.dtype)

        def force(heights: Tensor) -> Tensor:
            push_up, push_down = self.instance.magnitudes(heights.flatten())
            return torch.cat([push_up[: len(up)], -push_down[len(up) :]])

        names = self.schema.feature_names
        return KernelProbe(self.pushed, inputs, target, force, names, self.scaling.inverse)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._blocks = {}

    def _optimizer_of_surface(self) -> torch.optim.Optimizer:
        try:
            optimizer = self._make_optimizer(self.pushed.parameters())
        except ValueError as error:
            raise UserError(f"--model.optimizer: {error}") from error
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UserError("--model.optimizer: LBFGS needs a loss's value, and PSO has none.")
        return optimizer

    def _push(self, up: Tensor, index: int, jitter: float) -> Tensor:
        size = self.data.batch_size * self.down_per_up
        block, place = divmod(index, max(1, _BLOCK // size))
        down = self._down_samples("push", block, max(size, _BLOCK))[place * size :][:size]
        points = torch.cat([up, down])
        heights = self.pushed(points + jitter * torch.randn_like(points)).flatten()
        at_up, at_down = heights.split([len(up), size])
        if self.reporting:
            ratio = self.instance.log_ratio(heights.detach())
            logistic = softplus(-ratio[: len(up)]).mean() + softplus(ratio[len(up) :]).mean()
            push_up, push_down = self.instance.magnitudes(heights)
            forces = {
                "force_up": push_up[: len(up)].mean(),
                "force_down": push_down[len(up) :].mean(),
            }
            self.report(forces | {"logistic_loss": logistic})
        return pso.force_loss(self.instance, at_up, at_down)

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
        tilt, count = self.density.tilt, _BLOCK // self.trainer.world_size
        for block in range(blocks):
            heights = tilt(self._down_samples("normalise", block, count))
            log_z.update(heights)
            ess.update(heights)
        self.density.log_z.copy_(log_z.compute())
        self.density.efficiency.copy_(ess.compute())


def _floats(net: nn.Module) -> list[Tensor]:
    return [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]
