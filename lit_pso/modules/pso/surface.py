"""What the PSO models share: pushing a surface between up and down samples."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import as_factory, describe
from lit_pso.data import Batch, Schema
from lit_pso.modules.base import BaseModule
from lit_pso.modules.optimizer import new_optimizer
from lit_pso.modules.pso.mixed import KeptCells, surface_options
from lit_pso.nets.layers import with_outputs
from lit_pso.nets.splines import fit_splines, splines_in
from lit_pso.ntk import KernelProbe
from lit_pso.pso.down.tilted_table import OnCells

MAX_COLUMNS = 500
_AVERAGED = 0.05  # The share of the steps over which the weights are averaged.
_SPLINE_ROWS = 100_000
_RUNAWAY = 100  # A surface whose typical height is this many nats has diverged.


class SurfaceModule(BaseModule):
    """A model with a network whose output PSO pushes towards log P^U / P^D.

    The instance's target is the link from that output to the instance's own surface, so any
    instance serves any task. A subclass supplies the samples, in its `training_step`. The forces
    move the `online` network, and predictions use a running average of its weights.

    Args:
        surface: A network, or what makes one given the dimension. Ours start at zero, and yours
            keep the weights that they come with.
        instance: The PSO magnitudes.
        optimizer: Makes the surface's optimiser. Its rate follows a warm-up and a cosine decay.
        steps: The surface's gradient steps at most. Small tables take fewer: see `epochs`.
        epochs: The surface's passes over the training rows at most.
        lr: A peak learning rate in place of the optimiser's own.

    Attributes:
        scaling: Maps points from the data's units to those that the network takes.
        online: The network that the forces push.
    """

    adjustable = frozenset({"optimizer", "steps", "epochs", "lr", "lr_scheduler"})
    batch_keys: tuple[str, ...] = ("x",)
    charts: ClassVar = {
        "Forces": {"up and down": ["train/force_"], "logistic loss": ["train/logistic_loss"]},
        "Model kernel": {"relative energy": ["kernel/energy_"], "alignment": ["kernel/alignment"]},
    }
    # Whether P^D's density is known, as some instances need.
    knows_down_density: ClassVar[bool] = False
    # Whether some of the columns are conditions for the others.
    needs_given: ClassVar[bool] = False

    scaling: Any
    online: nn.Module

    def __init__(
        self,
        surface: Callable[[int], nn.Module],
        instance: pso.Instance,
        optimizer: Callable[[Iterable], Optimizer],
        steps: int,
        epochs: int,
        lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(steps=steps, epochs=epochs, lr=lr)
        if instance.needs_down_density and not self.knows_down_density:
            raise UserError(
                f"--model.instance: {type(instance).__name__} needs the down density, which a "
                f"{type(self).__name__} model lacks. Choose one that learns a ratio, such as KLIEP."
            )
        self._make_surface, self._make_optimizer = as_factory(surface), optimizer
        self.instance, self._linked = instance, instance.linked()
        self.steps, self.epochs, self.lr = steps, epochs, lr
        self._averaged_step = 0

    @abstractmethod
    def averaged(self) -> tuple[nn.Module, nn.Module]:
        """The frozen network that holds the running average, and the one that it follows."""

    @abstractmethod
    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        """As many scaled up as down samples, `count` at most, on which to watch the kernel."""

    @property
    def is_mixed(self) -> bool:
        """Whether it takes a table cell by cell, with masses for its discrete values."""
        return self.schema.coding == "cells"

    def log_down(self, scaled: Tensor) -> Tensor | float:
        """Log P^D at scaled points, where it is known."""
        return 0.0

    def require_columns(self, schema: Schema, embedded: int = 0) -> None:
        """Refuse images, tables that are too wide, and conditions that are missing or unwanted."""
        if self.needs_given and not schema.given:
            raise UserError(
                "Name the given columns, as in --data.given '[a,b]', or load batches of (x, given)."
            )
        if schema.given and not self.needs_given:
            raise UserError("--data.given needs configs/conditional_density.yaml.")
        if not 0 < (d := schema.features - embedded) <= MAX_COLUMNS:
            raise UserError(
                f"A {type(self).__name__} model takes a table of 1 to {MAX_COLUMNS} columns, not "
                f"{d}. Choose with --data.columns."
            )

    def new_network(self, argument: str, *args: Any, outputs: int = 1, **kwargs: Any) -> nn.Module:
        """Make the network that a constructor's argument stands for. One of ours starts at zero."""
        make = getattr(self, f"_make_{argument}")
        spec = self.spec["init_args"].get(argument) or describe(make)
        ours = isinstance(spec, dict) and spec.get("class_path", "").startswith("lit_pso.")
        return with_outputs(make(*args, **kwargs), outputs, zero=ours)

    def new_surfaces(self, down: pso.DownDensity) -> tuple[nn.Module, nn.Module]:
        """The online surface over a down density's points, and the one that holds its average."""
        if not isinstance(down, pso.MaskedTable):
            return (net := self.new_network("surface", down.features)), frozen_copy(net)
        options = surface_options(self._make_surface)
        net = self.new_network("surface", down.surface_features, **options)
        return OnCells(down.surface_input, net), OnCells(down.surface_input, frozen_copy(net))

    def scaled(self, x: Tensor) -> Tensor:
        """Points in the coordinates that the network works in."""
        scaled = self.scaling(x.to(self.device))
        return scaled if isinstance(self.scaling, KeptCells) else scaled.to(self.dtype)

    def surface_column(self, log_ratio: Tensor, at: pso.Points) -> dict[str, Tensor | list[str]]:
        """The instance's own surface, for predictions, unless it is a logarithm that they hold."""
        if isinstance(self.instance, pso.LogInstance):
            return {}
        return {"surface": self.instance.target(log_ratio.double(), at)}

    def force_loss(self, heights: Tensor, scaled: Tensor, ups: int) -> Tensor:
        """PSO's surrogate loss, from the log-ratios at some up samples followed by down samples."""
        up, down = heights[:ups], heights[ups:]
        up_at, down_at = self.points(scaled[:ups]), self.points(scaled[ups:])
        loss = pso.force_loss(self._linked, up, down, up_at, down_at)
        if self.reporting:
            logistic = softplus(-up.detach()).mean() + softplus(down.detach()).mean()
            push_up, _ = self._linked.magnitudes(up, up_at)
            _, push_down = self._linked.magnitudes(down, down_at)
            forces = {"force_up": push_up.mean(), "force_down": push_down.mean()}
            self.report(forces | {"logistic_loss": logistic})
            loss = loss + (logistic - loss.detach())  # A value that means something, for lr_find.
        return loss

    def magnitudes(self, heights: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """How hard an up and a down sample would push the log-ratios at scaled points."""
        return self._linked.magnitudes(heights, self.points(scaled))

    @torch.no_grad()
    def points(self, scaled: Tensor) -> pso.Points:
        """As much of the points as the instance's magnitudes depend on."""
        if self._linked.needs_x:
            return pso.Points(self.scaling.inverse(scaled))
        return pso.Points(None, self.log_down(scaled) if self._linked.needs_down_density else 0.0)

    def check_instance(self, x: Tensor) -> None:
        """Have an instance of the user's own refuse itself, on some rows, before any training."""
        self.instance.target(torch.zeros(len(x[:16]), device=x.device), pso.Points(x[:16]))

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return new_optimizer(self._make_optimizer, parameters, self.lr, splines_in(self.online))

    def start(self) -> None:
        is_new = not self.started
        super().start()
        if is_new and splines_in(self.online):
            self._set_up(self._fit_splines)

    def _fit_splines(self) -> None:
        """Where P^D's density is known, the splines need only span the data."""
        up, down = self.probe_samples(_SPLINE_ROWS)
        fit_splines(self.online, up if self.knows_down_density else torch.cat([up, down]))
        for average, online in zip(*map(splines_in, self.averaged()), strict=True):
            average.load_state_dict(online.state_dict())

    def on_train_start(self) -> None:
        super().on_train_start()
        self._averaged_step = self.steps_done
        self._averages, self._weights = map(_floats, self.averaged())

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.steps_done > self._averaged_step:  # Once, however many batches the step has.
            self._averaged_step = self.steps_done
            decay = max(0, 1 - 1 / (_AVERAGED * self.progress.steps))
            get_ema_multi_avg_fn(decay)(self._averages, self._weights, None)
        super().on_train_batch_end(outputs, batch, batch_idx)

    def calibrate(self, val: Batch) -> float | None:
        """Refuse a surface that has run away. A subclass calls this first."""
        if not (reach := float(self.online(self.probe_samples(256)[0]).abs().median())) < _RUNAWAY:
            raise self.divergence(f"the surface has moved by {reach:.3g} nats")
        return None

    def kernel_probe(self, count: int) -> KernelProbe:
        """Up and down samples, on which the residual is the net force."""
        with seeded(self.device, "probe"):
            up, down = self.probe_samples(count // 2)
        inputs = torch.cat([up, down])
        net, offset, target = self.probed(inputs)

        def force(heights: Tensor) -> Tensor:
            push_up, push_down = self.magnitudes(heights.flatten() + offset, inputs)
            return torch.cat([push_up[: len(up)], -push_down[len(up) :]])

        names = self.schema.feature_names
        shown = names if inputs.shape[1:] == (len(names),) else None
        return KernelProbe(net, inputs, target, force, shown, self.scaling.inverse, is_sampled=True)

    def probed(self, inputs: Tensor) -> tuple[nn.Module, Tensor | float, Tensor | None]:
        """The network to probe, what the log-ratios add to its outputs, and their goal if known."""
        return self.online, 0.0, None


def frozen_copy(net: nn.Module) -> nn.Module:
    """A network to hold another's running average."""
    return copy.deepcopy(net).requires_grad_(False)


def _floats(net: nn.Module) -> list[Tensor]:
    return [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]
