"""Probabilistic Surface Optimization, as the talk gives it and with nothing added."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer
from torchmetrics import Metric

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import as_factory
from lit_pso.data import Batch, Schema, Standardiser
from lit_pso.data.collating import TWO_SAMPLES
from lit_pso.metrics import LSQR, RowMean
from lit_pso.modules.base import BaseModule
from lit_pso.modules.optimizer import new_optimizer
from lit_pso.nets import DenseSurface
from lit_pso.nets.splines import fit_splines, splines_in
from lit_pso.ntk import KernelProbe
from lit_pso.pso import NCE
from lit_pso.pso.down.base import require_support

_HELD_OUT_DRAWS = 4096
_CACHED_ROWS = 16_384  # A CPU screens this many at once, so that they stay in its cache.
_MOST_LOSS = 30.0
_REACH = 10.0  # In nats: the true log-ratio is cut off here, since it may be infinite.


class PSO(BaseModule):
    """A surface f between two forces (Kopitkov and Indelman, 2020).

    Up samples push f up with the magnitude M^U(x, f), and down samples push it down with M^D(x, f).
    It comes to rest where P^U M^U = P^D M^D, so the instance decides what f becomes. The network is
    used exactly as it is given. If the instance needs f to stay in a range, end it in a link.

    Args:
        surface: The network f from (N, d) points to N heights, or what makes it given d.
        instance: The pair of magnitudes.
        down: P^D: a torch distribution, or one of our down densities, which is then fitted to the
            up samples. With None, each batch is a pair of (up, down) samples.
        optimizer: Makes the optimiser. Its rate follows a warm-up and a cosine decay.
        steps: The gradient steps, where the Trainer has no limit.
        down_per_up: Draws of P^D in a step for each up sample.
        standardise: Give the network, and one of our down densities, standardised points. The
            surface and log P^D are still functions of the points in the data's own units.
        lr: A peak learning rate in place of the optimiser's own.
        linked: Take the network's output as log P^U / P^D, and make f from it by the instance's
            target. For a log-density that adds log P^D, so a network near zero starts f at P^D.
        screened: Find the down samples' magnitudes without gradients, and push with only as many
            as there are up samples: see `pso.screen`. It makes a large `down_per_up` cheap.

    Example:
        >>> normal = torch.distributions.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2))
        >>> PSO(nn.Linear(2, 1), pso.NCE(), normal)(torch.zeros(5, 2)).shape
        torch.Size([5])
    """

    monitor, mode = "val/logistic_loss", "min"
    adjustable = frozenset({"optimizer", "steps", "down_per_up", "screened", "lr", "lr_scheduler"})
    needs_held_out = False
    charts: ClassVar = {
        "Fit": {"logistic loss": ["(train|val)/logistic_loss"], "squared error": ["val/lsqr"]},
        "Model kernel": {"relative energy": ["kernel/energy_"], "alignment": ["kernel/alignment"]},
    }

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = DenseSurface,
        instance: pso.Instance = NCE(),  # noqa: B008
        down: Callable[[int], pso.DownDensity] | None = None,
        optimizer: Callable[[Iterable], Optimizer] = torch.optim.Adam,
        steps: int = 5000,
        down_per_up: int = 1,
        standardise: bool = False,
        lr: float | None = None,
        linked: bool = False,
        screened: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(steps=steps, down_per_up=down_per_up, lr=lr)
        if down is None and instance.needs_down_density:
            raise UserError(f"{type(instance).__name__} needs P^D's value, so give it a `down`.")
        self.instance, self.steps, self.down_per_up, self.lr = instance, steps, down_per_up, lr
        self.standardise, self.batch_keys = standardise, TWO_SAMPLES if down is None else ("x",)
        self.linked, self.screened = linked, screened
        self._make_surface, self._make_optimizer = as_factory(surface), optimizer
        self._make_down = None if down is None else pso.down_factory(down)
        self.scaling: Standardiser | None = None
        if isinstance(surface, nn.Module):
            self.surface = surface

    def build(self, schema: Schema) -> None:
        if schema.targets or schema.given or (schema.image_shape and self._make_down):
            raise UserError("PSO takes a table of up samples, or two samples and no `down`.")
        d = schema.features or schema.image_shape[0]
        self.surface = self._modules.get("surface") or self._make_surface(d)
        self.down = self._make_down and self._make_down(d).requires_grad_(False)
        self.scaling = Standardiser(d) if self.standardise else None

    def warm_start(self, train: Batch, val: Batch) -> None:
        if (self.down is None) == (train.y is None):
            raise UserError("Give PSO either a `down` density, or data with two samples.")
        if self.scaling:
            self.scaling.fit(train.x.to(self.device))
        if splines_in(self.surface):
            fit_splines(self.surface, self._inputs(train.x.to(self.device)))
        if self.down is not None:
            self.down.fit(self._for_down(train.x), self._for_down(val.x if len(val) else train.x))
        if self.linked and self.down is not None:
            require_support(self.points(train.x.to(self.device)).log_down)

    def forward(self, x: Tensor) -> Tensor:
        """The (N,) heights of the surface."""
        return self.heights(self.points(x) if self.linked else pso.Points(x))

    def heights(self, at: pso.Points) -> Tensor:
        """The same, at points whose log P^D is known."""
        assert at.x is not None
        output = self.surface(self._inputs(at.x)).reshape(len(at.x))
        return self.instance.target(output.to(self.dtype), at) if self.linked else output

    def samples(self, batch: Batch) -> Sequence[Tensor]:
        """A training batch's up and down samples. Two samples come as its two halves."""
        if self.down is None:
            return batch.x.chunk(2)
        return batch.x, self._draw(self.down_per_up * len(batch))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        up, down = self.samples(batch)
        down, weights = self._screen(down, len(up)) if self.screened else (down, 1.0)
        at_up, at_down = self.points(up), self.points(down)
        at = pso.Points(torch.cat([up, down]))
        if self.linked and self.down is not None:
            log_downs = [torch.as_tensor(side.log_down) for side in (at_up, at_down)]
            at = _finite(at._replace(log_down=torch.cat(log_downs)))
        f_up, f_down = self.heights(at).tensor_split([len(up)])
        if self.reporting:
            losses = self._logistic_loss(f_up, at_up, 1), self._logistic_loss(f_down, at_down, -1)
            self.report({"logistic_loss": losses[0].mean() + (weights * losses[1]).mean()})
        return pso.force_loss(self.instance, f_up, f_down, at_up, at_down, weights)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return new_optimizer(self._make_optimizer, parameters, self.lr, splines_in(self.surface))

    def points(self, x: Tensor) -> pso.Points:
        """Points with their log P^D, which is taken as zero where there are only down samples."""
        if self.down is None:
            return pso.Points(x)
        log_down = self.down.log_prob(self._for_down(x))
        if self._scales_down:
            log_down = log_down - self.scaling.std.log().sum()  # type: ignore[union-attr]
        return pso.Points(x, log_down.to(self.dtype))

    def make_metrics(self) -> dict[str, Metric]:
        """The surrogate's value means nothing, so they score the log-ratio that f stands for."""
        return {"logistic_loss": RowMean() + RowMean(), "lsqr": LSQR()}

    def evaluate(self, batch: Batch, metrics: dict[str, Any]) -> None:
        f, at, loss = self(batch.x), self.points(batch.x), metrics["logistic_loss"]
        if self.down is not None and not loss.metric_b.update_called:
            with seeded(self.device, "held-out draws"):
                x = self._draw(_HELD_OUT_DRAWS)[self.global_rank :: self.trainer.world_size]
            loss.metric_b.update(self._logistic_loss(self(x), self.points(x), -1))
        is_up = torch.ones_like(f, dtype=torch.bool) if batch.y is None else batch.y == 1
        outside = torch.as_tensor(at.log_down, device=f.device).isinf()  # P^D never draws there.
        loss.metric_a.update(self._logistic_loss(f, at, 1).masked_fill(outside, 0)[is_up])
        loss.metric_b.update(self._logistic_loss(f, at, -1)[~is_up])
        if batch.truth is not None and self.down is not None:
            at = _finite(at)
            metrics["lsqr"].update(self.instance.log_ratio(f, at) + at.log_down, batch.truth)

    def tolerance(self, best: float) -> float:
        return 0.02  # In nats. Less may be the noise of the few down samples that count.

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        return {"surface": self(x)}

    def kernel_probe(self, count: int) -> KernelProbe:
        """Up and down samples, on which the residual is the net force."""
        rows = self.data.split("train")
        up = (rows.x if rows.y is None else rows.x[rows.y == 1])[: count // 2].to(self.device)
        with seeded(self.device, "probe"):
            down = self._draw(len(up)) if rows.y is None else rows.x[rows.y == 0][: len(up)]
        at, target = self.points(x := torch.cat([up, down.to(up)])), None
        if self.down is not None and hasattr(self.data, "log_prob"):
            target = (self.data.log_prob(x) - at.log_down).clamp(-_REACH, _REACH).to(self.dtype)
            target = target if self.linked else self.instance.target(target, at)

        def force(output: Tensor) -> Tensor:
            f = self.instance.target(output.flatten(), at) if self.linked else output.flatten()
            push_up, push_down = self.instance.magnitudes(f, at)
            return torch.cat([push_up[: len(up)], -push_down[len(up) :]])

        names, to_units = self.schema.feature_names, self.scaling.inverse if self.scaling else None
        return KernelProbe(
            self.surface, self._inputs(x), target, force, names, to_units, is_sampled=True
        )

    @torch.no_grad()
    def _screen(self, down: Tensor, count: int) -> tuple[Tensor, Tensor]:
        pieces = map(self.points, down.split(_CACHED_ROWS if down.is_cpu else len(down)))
        pushes = [self.instance.magnitudes(self.heights(at), at)[1] for at in pieces]
        chosen, weights = pso.screen(torch.cat(pushes), count)
        return down[chosen], weights

    def _inputs(self, x: Tensor) -> Tensor:
        return (self.scaling(x) if self.scaling else x).to(self.dtype)

    def _logistic_loss(self, f: Tensor, at: pso.Points, sign: int) -> Tensor:
        """It is capped, since a link such as tanh rounds to the very end of f's range."""
        return softplus(-sign * self.instance.log_ratio(f.detach(), at)).clamp_max(_MOST_LOSS)

    @property
    def _scales_down(self) -> bool:
        return self.standardise and not isinstance(self.down, pso.TorchDensity)

    def _for_down(self, x: Tensor) -> Tensor:
        x = x.to(self.device)
        return (self.scaling(x) if self.scaling and self._scales_down else x).to(self.dtype)

    @torch.no_grad()
    def _draw(self, count: int) -> Tensor:
        assert self.down is not None
        x = self.down.sample(count)
        return self.scaling.inverse(x) if self.scaling and self._scales_down else x


def _finite(at: pso.Points) -> pso.Points:
    """With log P^D as zero where P^D never draws, so that such a row cannot make a step NaN."""
    return at._replace(log_down=torch.as_tensor(at.log_down).nan_to_num(neginf=0))
