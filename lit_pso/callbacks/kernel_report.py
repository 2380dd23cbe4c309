"""Where a snapshot of the kernel goes: to the loggers, and to a file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_pso.callbacks.dashboard import log_figures, writers
from lit_pso.callbacks.kernel_figures import draw_snapshot
from lit_pso.io.files import replacing
from lit_pso.ntk import KernelProbe, balancing_weights
from lit_pso.ntk.snapshot import Snapshot, main_tensor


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
