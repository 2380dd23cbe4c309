"""Watch the model kernel of any LightningModule while it trains."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn

from lit_pso.callbacks.dashboard import log_figures, writers
from lit_pso.callbacks.kernel_figures import draw_snapshot
from lit_pso.callbacks.kernel_schedule import Schedule
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.tensors import even_steps
from lit_pso.io.files import replacing
from lit_pso.ntk import KernelProbe
from lit_pso.ntk.jacobian import affordable_rows
from lit_pso.ntk.outputs import Output
from lit_pso.ntk.snapshot import Snapshot, take_snapshot

__all__ = ["KernelAlignment"]

log = logging.getLogger(__name__)

_PROBE_POINTS = 256
_FEWEST_INPUTS, _MOST_INPUTS = 32, 512


class KernelAlignment(Callback):
    """Log which functions a network learns easily, and how well they match what it has to learn.

    A snapshot holds the model kernel's spectrum, top eigenfunctions, shape and bandwidth, the
    relative energy of target, output and residual in the top k, and kernel-target alignment. One
    is taken before the first step, others along the way, and one after the last. They leave
    training exactly as it would have been. With several processes, rank zero takes them.

    Args:
        inputs: The points at which to watch the module's `forward`. A module that has a
            `kernel_probe` method (see `lit_pso.ntk.KernelProbe`) supplies its own.
        targets: What the network should give at `inputs`: values, or integer class labels.
        every_n_steps: Optimiser steps between snapshots. By default the gaps grow, and keep the
            snapshots' cost to a few percent of the run.
        k: How many eigenpairs to track.
        points: How many points to use. By default 256 of a module's own, or a random 512 of
            `inputs`; fewer, down to 32, where their per-sample gradients would pass 128 MiB.
        output: For a network with several outputs, the index of one, or "trace" for all.
        anchors: Points x, as the network takes them, around which to draw g(x, .). By default
            four of the probes.
        net: The attribute path of the submodule that takes `inputs`, if not the module itself.
        save: Whether to write each snapshot to `kernel/step_N.npz` in the run's folder, or
            another folder to write them to.

    Example:
        >>> x = torch.linspace(-1, 1, 200)[:, None]
        >>> callbacks = [KernelAlignment(inputs=x, targets=x.sin(), every_n_steps=500)]
    """

    def __init__(
        self,
        inputs: Any = None,
        targets: Any = None,
        every_n_steps: int | None = None,
        *,
        k: int = 16,
        points: int | None = None,
        output: Output = "trace",
        anchors: Any = None,
        net: str | None = None,
        save: bool | str | Path = False,
    ) -> None:
        require_positive(every_n_steps=every_n_steps, k=k, points=points)
        self.inputs, self.targets = _rows("inputs", inputs), _rows("targets", targets)
        self.anchors = _rows("anchors", anchors)
        if self.inputs is None and not (targets is None and net is None):
            raise UserError("KernelAlignment takes `targets` and `net` only with `inputs`. Add it.")
        if self.inputs is not None:
            if self.targets is not None and len(self.targets) != len(self.inputs):
                raise UserError(
                    f"KernelAlignment has {len(self.inputs)} inputs but {len(self.targets)} "
                    "targets. Pass one target for each input."
                )
            shuffled = np.random.default_rng(0).permutation(len(self.inputs))
            kept = np.sort(shuffled[: points or _MOST_INPUTS])
            self.inputs = self.inputs[kept]
            self.targets = None if self.targets is None else self.targets[kept]
        self.every_n_steps, self.k, self.points = every_n_steps, k, points
        self.output, self.net, self.save = output, net, save

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self.inputs is None and not hasattr(pl_module, "kernel_probe"):
            raise UserError(
                f"KernelAlignment does not know where to probe {type(pl_module).__name__}. "
                "Pass `inputs`, a batch of a few hundred points."
            )
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise UserError(
                f"KernelAlignment needs the whole network on rank zero, and "
                f"{type(trainer.strategy).__name__} shards it. Use DDP, or drop the callback."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._schedule = Schedule(self.every_n_steps)
        self._first: Snapshot | None = None
        self._latest: Snapshot | None = None
        self._folder: Path | None = None
        if self.save is True:
            # log_dir is a broadcast, so every rank has to ask for it.
            self._folder = Path(trainer.log_dir or trainer.default_root_dir, "kernel")
        elif self.save:
            self._folder = Path(self.save)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._schedule.due(trainer.global_step):
            self._watch(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step not in self._schedule.steps:
            self._watch(trainer, pl_module)

    def _watch(self, trainer: Trainer, module: LightningModule) -> None:
        """Take a snapshot and report it, if there is anything to probe."""
        if not trainer.is_global_zero or (probe := self._probe(module)) is None:
            return
        with self._schedule.taking(trainer.global_step):
            anchors = self.anchors
            if anchors is not None and anchors.shape[1:] != probe.inputs.shape[1:]:
                raise UserError(
                    f"The anchors have shape {tuple(anchors.shape)}. Pass a list of points, each "
                    f"of shape {tuple(probe.inputs.shape[1:])} like an input."
                )
            snapshot = take_snapshot(
                probe,
                self.k,
                output=self.output,
                anchors=None if anchors is None else anchors.to(probe.inputs),
                previous=self._latest,
            )
            if snapshot is None:
                log.info("The model kernel is not finite at step %d.", trainer.global_step)
                return
            self._log(trainer, snapshot, probe)
            self._write(trainer.global_step, snapshot, probe)
            self._first, self._latest = self._first or snapshot, snapshot

    @torch.no_grad()
    def _probe(self, module: LightningModule) -> KernelProbe | None:
        """Return the probe on the network's device, or None while there is nothing to probe."""
        if self.inputs is None:
            probe = module.kernel_probe(self.points or _PROBE_POINTS)  # type: ignore[operator]
        else:
            probe = KernelProbe(_network(module, self.net), self.inputs, self.targets)
        # Running a lazy layer here would initialise it from other random numbers.
        if probe is None or any(map(nn.parameter.is_lazy, probe.net.parameters())):
            return None
        dtype = next(probe.net.parameters(), probe.inputs).dtype
        x = probe.inputs.to(module.device, dtype if probe.inputs.is_floating_point() else None)
        target = None if probe.target is None else probe.target.to(module.device)
        if self.inputs is not None and self.points is None and len(x) > _FEWEST_INPUTS:
            count = max(_FEWEST_INPUTS, affordable_rows(probe.net, x, self.output))
            rows = even_steps(len(x), count, x.device)
            x, target = x[rows], None if target is None else target[rows]
        return replace(probe, inputs=x, target=target)

    def _log(self, trainer: Trainer, snapshot: Snapshot, probe: KernelProbe) -> None:
        """Send the numbers to every logger, and the figures to those that take them."""
        values = snapshot.pairs.values
        scalars = {
            **snapshot.scalars,
            **{f"energy_{name}": energy[-1] for name, energy in snapshot.energies.items()},
            **{f"eigenvalue_{rank}": values[rank - 1] for rank in (1, len(values))},
        }
        metrics = {f"kernel/{name}": value.item() for name, value in scalars.items()}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        if writers(trainer):
            figures = draw_snapshot(snapshot, probe, self._first or snapshot)
            log_figures(trainer, ((f"kernel/{name}", figure) for name, figure in figures.items()))
        elif self._first is None:
            warnings.warn(
                "No logger takes figures, so KernelAlignment draws none. Add a TensorBoardLogger, "
                "or pass save=True and draw from the .npz files.",
                stacklevel=1,
            )

    def _write(self, step: int, snapshot: Snapshot, probe: KernelProbe) -> None:
        """Save the snapshot as plain arrays, if asked to."""
        if self._folder is None:
            return
        tensors = {"inputs": probe.inputs, **snapshot.tensors()}
        tensors = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in tensors.items()}
        arrays: dict[str, Any] = {name: t.numpy(force=True) for name, t in tensors.items()}
        with replacing(self._folder / f"step_{step:07d}.npz") as scratch:
            np.savez(scratch, step=step, **arrays)


def _rows(name: str, value: Any) -> Tensor | None:
    """Return a tensor, array or nested list as a tensor with one or more finite rows."""
    if value is None:
        return None
    try:
        rows = value.detach() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    except (TypeError, ValueError) as error:
        raise UserError(f"KernelAlignment's `{name}` must be one tensor or array.") from error
    if not rows.ndim or not len(rows) or not rows.isfinite().all():
        raise UserError(f"KernelAlignment's `{name}` needs one or more rows, all of them finite.")
    return rows


def _network(module: LightningModule, path: str | None) -> nn.Module:
    """Find the network to probe: the named one, the module itself, or its one trainable child."""
    names = dict(module.named_modules(remove_duplicate=False))
    if path is None and type(module).forward is not LightningModule.forward:
        return module
    children = [
        n for n, m in module.named_children() if any(p.requires_grad for p in m.parameters())
    ]
    if path is None and len(children) == 1:
        path = children[0]
    if path not in names:
        problem = "has no forward" if path is None else f"has no submodule {path!r}"
        raise UserError(
            f"{type(module).__name__} {problem}. Set KernelAlignment's `net` to the one that takes "
            f"`inputs`, such as one of {children}."
        )
    return names[path]
