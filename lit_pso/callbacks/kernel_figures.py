"""The pictures of a kernel snapshot, chosen by what the inputs are."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.ntk import KernelProbe
from lit_pso.ntk.snapshot import Snapshot
from lit_pso.plots import kernel as plots

__all__ = ["draw_snapshot"]

_MOST_EIGENFUNCTIONS = 12


def draw_snapshot(snapshot: Snapshot, probe: KernelProbe, first: Snapshot) -> dict[str, Figure]:
    """Draw the spectrum, the top eigenfunctions and the kernel's shape around its anchors."""
    order = snapshot.order[:_MOST_EIGENFUNCTIONS]
    resolved = snapshot.pairs.resolved.tolist()
    ranks = [f"no. {rank + 1}" + ("" if resolved[rank] else ": zero") for rank in order.tolist()]
    # A young network's kernel is nearly flat, so each shape gets the whole range of colours.
    low, high = snapshot.shapes.aminmax(dim=0)
    shapes = snapshot.shapes - (low + high) / 2
    spans = [f"{a:.4g} to {b:.4g}" for a, b in zip(low.tolist(), high.tolist(), strict=True)]
    energies = {name: energy.cpu() for name, energy in snapshot.energies.items()}
    now, start = (s.pairs.values.where(s.pairs.resolved, 0).cpu() for s in (snapshot, first))
    return {
        "spectrum": plots.spectrum_figure(now, energies, start),
        "eigenfunctions": _family(probe, snapshot.grid, snapshot.eigenfunctions[:, order], ranks),
        "shape": _family(probe, snapshot.grid, shapes, spans, snapshot.anchors),
    }


def _family(
    probe: KernelProbe,
    grid: Tensor | None,
    values: Tensor,
    labels: Sequence[str],
    marks: Tensor | None = None,
) -> Figure:
    """Draw functions as curves or maps on a grid, by their extreme images, or on a projection."""
    x, values = probe.inputs, values.cpu()
    marks = None if marks is None else _table(marks)
    if grid is not None:
        grid = _table(grid)
        names = probe.names or ["first input", "second input"]
        if grid.shape[1] == 1:
            return plots.curves_figure(grid, values, labels, names[0], marks)
        return plots.maps_figure(grid, values, labels, names, marks)
    if x.ndim == 4 and x.shape[1] in (1, 3):
        return plots.examples_figure(x.cpu().float(), values, labels)
    return plots.projection_figure(_table(x), values, labels, marks)


def _table(points: Tensor) -> Tensor:
    """Return points as the rows of a matrix on the CPU."""
    return points.reshape(len(points), -1).cpu().double()
