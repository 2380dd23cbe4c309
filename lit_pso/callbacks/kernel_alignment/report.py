"""Where a snapshot of the kernel goes: to the loggers, and to a file."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_pso.callbacks.dashboard import log_figures, writers
from lit_pso.callbacks.kernel_alignment.figures import draw_snapshot
from lit_pso.callbacks.kernel_alignment.sources import Subject
from lit_pso.io.files import replacing
from lit_pso.ntk import KernelProbe, balancing_weights
from lit_pso.ntk.points import main_tensor
from lit_pso.ntk.snapshot import Snapshot


def with_owners_names(snapshot: Snapshot, subject: Subject) -> Snapshot:
    """Name the layers as the user's module does, in its order, and not as our wrappers do."""
    paths = {layer: path for path, layer in subject.owner.named_modules()}
    names = {name: paths.get(layer, name) for name, layer in subject.probe.net.named_modules()}
    shares = snapshot.layer_shares
    return replace(
        snapshot,
        layer_shares={path: shares[name] for name, path in names.items() if name in shares},
        slow_layers=[names[name] for name in snapshot.slow_layers],
    )


def announcement(subject: Subject, snapshot: Snapshot, every_n_steps: int | None) -> str:
    """What was chosen for the run, and what to know when reading its dashboard."""
    k, count, slow = len(snapshot.pairs.values), len(snapshot.gram), snapshot.slow_layers
    when = f"every {every_n_steps} steps" if every_n_steps else "within 6% of the run's time"
    lines = [
        f"KernelAlignment: {subject.plan._replace(points=count)}.",
        f"Snapshots: the first, the last, and others {when}.",
        f"By chance alone, the top {k} hold {k / count:.2f} of a function's energy.",
    ]
    if slow:
        lines.append(f"Layers without a quick route: {len(slow)}, such as {slow[0]!r}.")
    if not subject.probe.has_residual:
        lines.append(
            "The loss is no function of the network's outputs alone, so no residual is logged."
        )
    return " ".join(lines)


def log_snapshot(
    trainer: Trainer,
    step: int,
    snapshot: Snapshot,
    probe: KernelProbe,
    first: Snapshot | None,
    traces: dict[str, Tensor],
) -> None:
    """Send the numbers to every logger, and the figures to those that take them."""
    values = snapshot.pairs.values
    scalars: dict[str, Any] = {
        **snapshot.scalars,
        **{f"energy_{name}": energy[-1] for name, energy in snapshot.energies.items()},
        "energy_chance": len(values) / len(snapshot.gram),
        **{f"eigenvalue_{rank}": values[rank - 1] for rank in (1, len(values))},
        **{f"trace_{name}": trace for name, trace in traces.items()},
        **{f"weight_{name}": weight for name, weight in balancing_weights(traces).items()},
    }
    for logger in trainer.loggers:
        logger.log_metrics({f"kernel/{name}": float(v) for name, v in scalars.items()}, step=step)
    if writers(trainer):
        figures = draw_snapshot(snapshot, probe, first or snapshot)
        log_figures(trainer, ((f"kernel/{name}", figure) for name, figure in figures.items()), step)
    elif first is None:
        warnings.warn(
            "No logger takes figures, so KernelAlignment draws none. Add a TensorBoardLogger, "
            "or pass save=True and draw from the .npz files.",
            stacklevel=1,
        )


def save_snapshot(folder: Path, step: int, snapshot: Snapshot, probe: KernelProbe) -> None:
    """Save a snapshot as plain arrays."""
    tensors = {"inputs": main_tensor(probe.inputs), **snapshot.tensors()}
    tensors = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in tensors.items()}
    arrays: dict[str, Any] = {name: t.numpy(force=True) for name, t in tensors.items()}
    with replacing(folder / f"step_{step:07d}.npz") as scratch:
        np.savez(scratch, step=step, **arrays)
