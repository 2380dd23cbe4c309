"""Where a snapshot of the kernel goes: to the loggers, and to a file."""

import textwrap
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_pso.callbacks.dashboard import log_figures, writers
from lit_pso.callbacks.kernel_alignment.conclusion import conclusion, suspects_of, suspects_sentence
from lit_pso.callbacks.kernel_alignment.figures import draw_snapshot, draw_suspects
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


def announcement(
    subject: Subject, snapshot: Snapshot, every_n_steps: int | None, adam: bool
) -> str:
    """What was chosen for the run, and what to know when reading its dashboard."""
    k, count, slow = len(snapshot.pairs.values), len(snapshot.gram), snapshot.slow_layers
    when = f"every {every_n_steps} steps" if every_n_steps else "within 6% of the run's time"
    lines = [
        f"KernelAlignment: {subject.plan._replace(points=count)}.",
        f"Snapshots: the first, the last, and others {when}.",
        f"By chance alone, the top {k} hold {k / count:.2f} of a function's energy.",
    ]
    if adam:
        lines.insert(1, "The kernel is Adam's.")
    if slow:
        example = repr(slow[0]) if slow[0] else "the module's own parameters"
        lines.append(f"Layers without a quick route: {len(slow)}, such as {example}.")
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


def log_conclusion(
    trainer: Trainer, first: Snapshot, last: Snapshot, subject: Subject
) -> list[str]:
    """Write what the run comes to in the terminal and in TensorBoard, and return the sentences."""
    probe, step = subject.probe, trainer.global_step
    sentences = conclusion(first, last, probe.is_sampled)
    if subject.observed and (suspects := suspects_of(last, probe.target)):
        names = [_name(subject, row) for row in suspects.rows]
        sentences.append(suspects_sentence(suspects, names))
        if writers(trainer) and (figure := draw_suspects(probe, suspects, names)):
            log_figures(trainer, [("kernel/suspects", figure)])
    wrapped = (textwrap.fill(s, 96, initial_indent="- ", subsequent_indent="  ") for s in sentences)
    print(f"\nKernelAlignment, after {step:,} steps:", *wrapped, sep="\n")
    for writer in writers(trainer):
        listed = "\n".join("- " + sentence.replace("_", r"\_") for sentence in sentences)
        writer.add_text("kernel/conclusion", listed, step)
    return sentences


def _name(subject: Subject, row: int) -> str:
    """What lets the user find a probe: its row of their `inputs`, or its values if they are few."""
    if subject.rows:
        return f"row {subject.rows[row]}"
    x, to_units = main_tensor(subject.probe.inputs), subject.probe.to_units
    if x[0].numel() > 3:
        return f"probe {row}"
    values = (to_units(x) if to_units else x)[row].flatten().tolist()
    return f"the probe at ({', '.join(f'{value:.4g}' for value in values)})"


def save_snapshot(folder: Path, step: int, snapshot: Snapshot, probe: KernelProbe) -> None:
    """Save a snapshot as plain arrays."""
    tensors = {"inputs": main_tensor(probe.inputs), **snapshot.tensors()}
    tensors = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in tensors.items()}
    arrays: dict[str, Any] = {name: t.numpy(force=True) for name, t in tensors.items()}
    with replacing(folder / f"step_{step:07d}.npz") as scratch:
        np.savez(scratch, step=step, **arrays)
