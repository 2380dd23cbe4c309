"""Watch the model kernel of any LightningModule while it trains."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn

from lit_pso.callbacks.kernel_plan import Plan, plan
from lit_pso.callbacks.kernel_probing import BatchProbes, own_force
from lit_pso.callbacks.kernel_replay import stand_in
from lit_pso.callbacks.kernel_report import log_snapshot, save_snapshot
from lit_pso.callbacks.kernel_schedule import Schedule
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.tensors import even_steps
from lit_pso.ntk import KernelProbe, points, term_traces
from lit_pso.ntk.outputs import Output
from lit_pso.ntk.snapshot import Snapshot, main_tensor, take_snapshot

__all__ = ["KernelAlignment"]

log = logging.getLogger(__name__)

_PROBE_POINTS, _MOST_INPUTS = 256, 512


class KernelAlignment(Callback):
    """Log which functions a network learns easily, and how well they match what it has to learn.

    A snapshot holds the model kernel's spectrum, top eigenfunctions, shape and bandwidth, the
    relative energy of target, output and residual in the top k, and kernel-target alignment. One
    is of the weights before the first step, others are taken along the way, and one after the last.
    They leave training exactly as it would have been. With several processes, rank zero takes them.

    With no arguments it takes its points from the first training batches and the residual from
    `training_step`, chooses what it can afford, and prints that.

    Args:
        inputs: The points at which to watch the module's `forward`: a tensor, or a tuple or dict of
            them. A module with a `kernel_probe` method (see `lit_pso.ntk.KernelProbe`) has its own.
        targets: What the network should give at `inputs`: values, or integer class labels.
        every_n_steps: Optimiser steps between snapshots. By default the gaps grow, and keep the
            snapshots' cost to a few percent of the run.
        k: How many eigenpairs to track.
        points: How many points to use. By default 256, or a random 512 of `inputs`; fewer, down to
            64, where they would cost too much.
        output: For a network with several outputs, the index of one, "trace" for all, or "mix" for
            an estimate of that. By default the trace, if it is affordable.
        anchors: Points x, as the network takes them, around which to draw g(x, .). By default
            four of the probes.
        net: The attribute path of the submodule to watch, if not the module itself.
        save: Whether to write each snapshot to `kernel/step_N.npz` in the run's folder, or
            another folder to write them to.
        sketch: The directions of a sketch, as for `lit_pso.ntk.gram`, or 0 for the exact kernel. By
            default it is exact if that is affordable.

    Example:
        >>> x = torch.linspace(-1, 1, 200)[:, None]
        >>> callbacks = [KernelAlignment(), KernelAlignment(x, x.sin(), every_n_steps=500)]
    """

    def __init__(
        self,
        inputs: Any = None,
        targets: Any = None,
        every_n_steps: int | None = None,
        *,
        k: int = 16,
        points: int | None = None,
        output: Output = None,
        anchors: Any = None,
        net: str | None = None,
        save: bool | str | Path = False,
        sketch: int | None = None,
    ) -> None:
        require_positive(every_n_steps=every_n_steps, k=k, points=points, sketch=sketch or None)
        self.inputs, self.targets = _chosen(inputs, _rows("targets", targets), points)
        self.anchors = _rows("anchors", anchors)
        self.every_n_steps, self.k, self.points = every_n_steps, k, points
        self.output, self.net, self.save, self.sketch = output, net, save, sketch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        sharded = DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy
        if stage == "fit" and isinstance(trainer.strategy, sharded):
            raise UserError(
                f"KernelAlignment needs the whole network on rank zero, and "
                f"{type(trainer.strategy).__name__} shards it. Use DDP, or drop the callback."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._schedule = Schedule(self.every_n_steps)
        self._first: Snapshot | None = None
        self._latest: Snapshot | None = None
        self._plan: Plan | None = None
        self._batches: BatchProbes | None = None
        self._example: Any = None
        self._active, self._start_step = trainer.is_global_zero, trainer.global_step
        self._automatic = self.inputs is None and not hasattr(pl_module, "kernel_probe")
        self._folder: Path | None = None
        if self.save is True:
            # log_dir is a broadcast, so every rank has to ask for it.
            self._folder = Path(trainer.log_dir or trainer.default_root_dir, "kernel")
        elif self.save:
            self._folder = Path(self.save)
        if self.net is not None:
            _network_path(pl_module, self.net)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any
    ) -> None:
        if not self._active or not self._schedule.due(trainer.global_step) or _is_lazy(pl_module):
            return
        with self._stopping_on_surprises():
            self._example = batch
            if self._automatic and not self._schedule.steps:
                self._collect(trainer, pl_module, batch)
            else:
                self._watch(trainer, pl_module, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active and (self._batches or not self._automatic):
            with self._stopping_on_surprises():
                if self._automatic and not self._schedule.steps:
                    self._watch_the_start(trainer)
                if trainer.global_step not in self._schedule.steps:
                    self._watch(trainer, pl_module, trainer.global_step)
        self._batches = self._example = None

    @contextmanager
    def _stopping_on_surprises(self) -> Iterator[None]:
        """A step that cannot be followed must not end the training that it was only to watch."""
        try:
            yield
        except Exception as error:
            if not self._automatic:
                raise
            self._active = False
            warnings.warn(
                "KernelAlignment cannot follow this training_step, and logs nothing more. Tell it "
                f"the `net` to watch, or pass `inputs`. {type(error).__name__}: {error}",
                stacklevel=1,
            )

    def _collect(self, trainer: Trainer, module: LightningModule, batch: Any) -> None:
        """Keep a batch, and once there are enough, probe the weights from before the first."""
        if self._batches is None:
            self._batches, self._start_step = BatchProbes(module, self.net), trainer.global_step
        self._batches.add(batch)
        if self._plan is None:
            first, wanted = (
                self._batches.probe(self._batches.start, 16),
                self.points or _PROBE_POINTS,
            )
            self._plan = self._make_plan(trainer, first, wanted, self._batches.rows)
        if self._batches.holds(self._plan.points):
            self._watch_the_start(trainer)

    def _make_plan(self, trainer: Trainer, probe: KernelProbe, most: int, batch_rows: int) -> Plan:
        wanted = Plan(most, self.output, self.sketch)
        return plan(trainer, probe, wanted, batch_rows, keep_points=self.points is not None)

    def _watch_the_start(self, trainer: Trainer) -> None:
        assert self._batches
        self._watch(trainer, self._batches.start, self._start_step, is_stand_in=True)
        del self._batches.start

    def _watch(
        self, trainer: Trainer, module: LightningModule, step: int, is_stand_in: bool = False
    ) -> None:
        """Take a snapshot and report it, if there is anything to probe."""
        own = None
        if self.inputs is None and not self._automatic:
            with torch.no_grad():
                own = module.kernel_probe(self.points or _PROBE_POINTS)  # type: ignore[operator]
            if own is None:
                return
        with self._schedule.taking(step):
            module = stand_in(module) if self._automatic and not is_stand_in else module
            probe, settings = self._planned(trainer, module, own)
            main, anchors = main_tensor(probe.inputs), self.anchors
            if anchors is not None and anchors.shape[1:] != main.shape[1:]:
                raise UserError(
                    f"The anchors have shape {tuple(anchors.shape)}. Pass a list of points, each "
                    f"of shape {tuple(main.shape[1:])} like an input."
                )
            snapshot = take_snapshot(
                probe,
                self.k,
                output=settings.output,
                anchors=None if anchors is None else anchors.to(main),
                previous=self._latest,
                first=self._first,
                sketch=settings.sketch,
            )
            if snapshot is None:
                log.info("The model kernel is not finite at step %d.", step)
                return
            if self._first is None and own is None:
                self._announce(settings, snapshot)
            terms = self._batches.terms(module) if self._batches else {}
            traces = (
                term_traces(terms, module.parameters(), settings.entries) if len(terms) > 1 else {}
            )
            log_snapshot(trainer, step, snapshot, probe, self._first, traces)
            if self._folder:
                save_snapshot(self._folder, step, snapshot, probe)
            self._first, self._latest = self._first or snapshot, snapshot

    def _planned(
        self, trainer: Trainer, module: LightningModule, own: KernelProbe | None
    ) -> tuple[KernelProbe, Plan]:
        """The probe on the network's device, with as many points as the run can afford."""
        if own:
            output = "trace" if self.output is None else self.output
            return _placed(own, module), Plan(points.count(own.inputs), output, self.sketch or None)
        if self._batches and self._plan:
            return self._batches.probe(module, self._plan.points), self._plan
        path, rows = _network_path(module, self.net), points.count(self._example) or 1
        probe = _placed(KernelProbe(module.get_submodule(path), self.inputs, self.targets), module)
        self._plan = self._plan or self._make_plan(trainer, probe, points.count(probe.inputs), rows)
        kept = even_steps(points.count(probe.inputs), self._plan.points, module.device)
        probe = replace(
            probe, inputs=points.take(probe.inputs, kept), target=points.take(probe.target, kept)
        )
        force = own_force(module, self._example, probe, path)
        return probe if force is None else replace(probe, force=lambda _: force), self._plan

    def _announce(self, settings: Plan, snapshot: Snapshot) -> None:
        k, slow = len(snapshot.pairs.values), snapshot.slow_layers
        settings = settings._replace(points=len(snapshot.gram))
        when = (
            f"every {self.every_n_steps} steps"
            if self.every_n_steps
            else "within 6% of the run's time"
        )
        lines = [
            f"KernelAlignment: {settings}. Snapshots: the first, the last, and others {when}.",
            f"By chance alone, the top {k} hold {k / settings.points:.2f} of a function's energy.",
        ]
        if slow:
            lines.append(f"Layers without a quick route: {len(slow)}, such as {slow[0]!r}.")
        if self._automatic and "residual" not in snapshot.functions:
            lines.append(
                "The loss is no function of the network's outputs alone, so no residual is logged."
            )
        print(" ".join(lines))


def _is_lazy(module: nn.Module) -> bool:
    """Running a lazy layer here would initialise it from other random numbers."""
    return any(map(nn.parameter.is_lazy, module.parameters()))


def _placed(probe: KernelProbe, module: LightningModule) -> KernelProbe:
    dtype = next(probe.net.parameters(), main_tensor(probe.inputs)).dtype
    x = points.mapped(
        probe.inputs, lambda t: t.to(module.device, dtype if t.is_floating_point() else None)
    )
    return replace(
        probe, inputs=x, target=points.mapped(probe.target, lambda t: t.to(module.device))
    )


def _chosen(inputs: Any, targets: Tensor | None, most: int | None) -> tuple[Any, Tensor | None]:
    """A random few of the points that the user gave, in their order."""
    if inputs is None:
        if targets is not None:
            raise UserError("KernelAlignment takes `targets` only with `inputs`. Add it.")
        return None, None
    several = isinstance(inputs, Mapping | tuple) and points.count(inputs)
    inputs = points.detached(inputs) if several else _rows("inputs", inputs)
    if targets is not None and len(targets) != points.count(inputs):
        raise UserError(
            f"KernelAlignment has {points.count(inputs)} inputs but {len(targets)} targets. Pass "
            "one target for each input."
        )
    shuffled = np.random.default_rng(0).permutation(points.count(inputs))
    kept = torch.from_numpy(np.sort(shuffled[: most or _MOST_INPUTS]))
    return points.detached(points.take(inputs, kept)), points.take(targets, kept)


def _rows(name: str, value: Any) -> Tensor | None:
    """Return a tensor, array or nested list as a tensor with one or more finite rows."""
    if value is None:
        return None
    try:
        rows = (
            points.detached(value) if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"KernelAlignment's `{name}` must be one tensor or array.") from error
    if not rows.ndim or not len(rows) or not rows.isfinite().all():
        raise UserError(f"KernelAlignment's `{name}` needs one or more rows, all of them finite.")
    return rows


def _network_path(module: LightningModule, path: str | None) -> str:
    """Find the network to probe: the named one, the module itself, or its one trainable child."""
    names = dict(module.named_modules(remove_duplicate=False))
    if path is None and type(module).forward is not LightningModule.forward:
        return ""
    children = [
        n for n, m in module.named_children() if any(p.requires_grad for p in m.parameters())
    ]
    if path is None and len(children) == 1:
        path = children[0]
    if path is None or path not in names:
        problem = "has no forward" if path is None else f"has no submodule {path!r}"
        raise UserError(
            f"{type(module).__name__} {problem}. Set KernelAlignment's `net` to the one that takes "
            f"`inputs`, such as one of {children}."
        )
    return path
