"""The pictures of a kernel snapshot, chosen by what the inputs are."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.callbacks.kernel_alignment.conclusion import Suspects
from lit_pso.ntk import KernelProbe
from lit_pso.ntk.points import main_tensor
from lit_pso.ntk.snapshot import Snapshot
from lit_pso.plots import kernel as plots

_MOST_EIGENFUNCTIONS, _TEXT_EIGENFUNCTIONS = 12, 4


def draw_snapshot(snapshot: Snapshot, probe: KernelProbe, first: Snapshot) -> dict[str, Figure]:
    """Draw the spectrum, the top eigenfunctions, the kernel around its anchors, and its layers."""
    order = snapshot.order[:_MOST_EIGENFUNCTIONS]
    resolved = snapshot.pairs.resolved.tolist()
    ranks = [f"no. {rank + 1}" + ("" if resolved[rank] else ": zero") for rank in order.tolist()]
    # A young network's kernel is nearly flat, so each shape gets the whole range of colours.
    low, high = snapshot.shapes.aminmax(dim=0)
    shapes = snapshot.shapes - (low + high) / 2
    spans = [_span(a, b) for a, b in zip(low.tolist(), high.tolist(), strict=True)]
    energies = {name: energy.cpu() for name, energy in snapshot.energies.items()}
    now, start = (s.pairs.values.where(s.pairs.resolved, 0).cpu() for s in (snapshot, first))
    figures = {
        "spectrum": plots.spectrum_figure(now, energies, start, len(snapshot.gram)),
        "layers": plots.shares_figure(snapshot.layer_shares, first.layer_shares),
    }
    x, functions = main_tensor(probe.inputs).detach().cpu(), snapshot.eigenfunctions[:, order].cpu()
    if _is_text(x):
        return figures | _texts(snapshot, probe, functions, ranks)
    if _is_image(x):
        rows = snapshot.neighbours.cpu()
        figures["neighbours"] = plots.neighbours_figure(x.float(), rows, _classes(probe))
        spans = [f"anchor {number}" for number in range(1, len(spans) + 1)]
    elif snapshot.functions["output"].shape[1] == 1:
        figures["functions"] = _functions(snapshot, probe)
    return figures | {
        "eigenfunctions": _family(probe, snapshot.grid, functions, ranks),
        "shape": _family(probe, snapshot.grid, shapes, spans, snapshot.anchors),
    }


def draw_suspects(probe: KernelProbe, suspects: Suspects, names: Sequence[str]) -> Figure | None:
    """Show the suspect probes, if they are images or texts."""
    x = main_tensor(probe.inputs).detach().cpu()[suspects.rows]
    notes = [f"{name} {note}" for name, note in zip(names, suspects.notes, strict=True)]
    if len(x) and _is_text(x):
        texts = {note: [_text(probe, ids)] for note, ids in zip(notes, x, strict=True)}
        return plots.texts_figure(texts, ["C3"])
    return plots.captioned_figure(x.float(), notes) if len(x) and _is_image(x) else None


def _span(low: float, high: float) -> str:
    """A range that fits above a tile."""
    text = f"{low:.4g} to {high:.4g}"
    return text if len(text) < 18 else f"{low:.2g} to {high:.2g}".replace("e+0", "e")


def _functions(snapshot: Snapshot, probe: KernelProbe) -> Figure:
    """Draw the target, the output and the residual. A grid point shows its nearest probe's."""
    centred = [f if name == "residual" else f - f.mean() for name, f in snapshot.functions.items()]
    values = torch.cat(centred, 1).cpu()
    if snapshot.grid is not None:
        x, grid = main_tensor(probe.inputs).detach(), _table(snapshot.grid)
        x, unit = _table(probe.to_units(x) if probe.to_units else x), grid.std(0).clamp_min(1e-30)
        values = values[torch.cdist(grid / unit, x / unit).argmin(1)]
    return _family(probe, snapshot.grid, values, list(snapshot.functions))


def _texts(
    snapshot: Snapshot, probe: KernelProbe, functions: Tensor, ranks: Sequence[str]
) -> dict[str, Figure]:
    """List the texts at both ends of each eigenfunction, and some neighbours, with their labels."""
    x, classes = main_tensor(probe.inputs).cpu(), _classes(probe)

    def lines(rows: Tensor) -> list[str]:
        return [(f"[{classes[r]}] " if classes else "") + _text(probe, x[r]) for r in rows]

    ends = functions.argsort(0).T[:_TEXT_EIGENFUNCTIONS, [0, 1 % len(x), -2 % len(x), -1]]
    by_rank = {
        f"{rank}: lowest in blue, highest in red": lines(rows)
        for rank, rows in zip(ranks, ends, strict=False)
    }
    near = {f"probe {r[0]}, then its nearest": lines(r[:4]) for r in snapshot.neighbours.cpu()}
    return {
        "eigenfunctions": plots.texts_figure(by_rank, ["C0", "C0", "C3", "C3"]),
        "neighbours": plots.texts_figure(near, ["C3", "k", "k", "k"]),
    }


def _classes(probe: KernelProbe) -> list[str] | None:
    """Each probe's label, or its target if that is one number."""
    if probe.target is None or probe.target.numel() != len(main_tensor(probe.inputs)):
        return None
    values = probe.target.flatten().tolist()
    return [f"{value:.3g}" if isinstance(value, float) else str(int(value)) for value in values]


def _text(probe: KernelProbe, ids: Tensor) -> str:
    return probe.describe(ids) if probe.describe else " ".join(map(str, ids.tolist()))


def _is_text(x: Tensor) -> bool:
    return x.ndim == 2 and not x.is_floating_point()


def _is_image(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] in (1, 3)


def _family(
    probe: KernelProbe,
    grid: Tensor | None,
    values: Tensor,
    labels: Sequence[str],
    marks: Tensor | None = None,
) -> Figure:
    """Draw functions as curves or maps on a grid, by their extreme images, or on a projection."""
    x, values = main_tensor(probe.inputs).detach(), values.cpu()
    marks = None if marks is None else _table(marks)
    if grid is not None:
        grid = _table(grid)
        names = probe.names or ["first input", "second input"]
        if grid.shape[1] == 1:
            return plots.curves_figure(grid, values, labels, names[0], marks)
        probes = _table(probe.to_units(x) if probe.to_units else x)
        return plots.maps_figure(grid, values, labels, names, marks, probes)
    if _is_image(x):
        return plots.examples_figure(x.cpu().float(), values, labels, _classes(probe))
    return plots.projection_figure(_table(x), values, labels, marks)


def _table(points: Tensor) -> Tensor:
    """Return points as the rows of a matrix on the CPU."""
    return points.reshape(len(points), -1).cpu().double()
