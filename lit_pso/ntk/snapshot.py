"""Everything that is measured about the model kernel at one moment of training."""

import math
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import one_hot

from lit_pso.core.errors import UserError
from lit_pso.core.spectral import Eigenpairs, nystrom, top_eigenpairs
from lit_pso.ntk.jacobian import jacobians
from lit_pso.ntk.measures import alignment, bandwidth, relative_energy
from lit_pso.ntk.outputs import Output, Outputs
from lit_pso.ntk.probe import KernelProbe

__all__ = ["Snapshot", "take_snapshot"]

# Two eigenfunctions may trade places in the pictures if their eigenvalues are within this factor.
_CLOSE = 1.25


@dataclass(frozen=True)
class Snapshot:
    """The model kernel on N probe points, and its functions on M points to draw.

    Attributes:
        pairs: The top k eigenpairs, with signs that follow the previous snapshot.
        order: The eigenpair that continues each place of the previous snapshot's pictures.
        functions: The output, and the target and residual where known, each with shape (N, C).
        energies: The relative energy of each of those in the top 1 to k, with shape (k,).
        scalars: The measures that are one number each.
        grid: The M points, in the user's units, for inputs of one or two columns. For wider
            inputs it is None, and the M points are the probes themselves.
        eigenfunctions: Their values at the M points, with shape (M, k).
        anchors: The A points x around which the kernel's shape is taken, in the grid's units.
        shapes: g(x, .) at the M points, with shape (M, A).
    """

    pairs: Eigenpairs
    order: Tensor
    functions: dict[str, Tensor]
    energies: dict[str, Tensor]
    scalars: dict[str, Tensor]
    grid: Tensor | None
    eigenfunctions: Tensor
    anchors: Tensor
    shapes: Tensor

    def tensors(self) -> dict[str, Tensor]:
        """Return all of it under flat names."""
        return {
            "eigenvalues": self.pairs.values,
            "eigenvectors": self.pairs.vectors,
            "eigenfunctions": self.eigenfunctions,
            "anchors": self.anchors,
            "shapes": self.shapes,
            **({} if self.grid is None else {"grid": self.grid}),
            **self.functions,
            **self.scalars,
            **{f"energy_{name}": energy for name, energy in self.energies.items()},
        }


def take_snapshot(
    probe: KernelProbe,
    k: int = 16,
    *,
    output: Output = "trace",
    anchors: Tensor | None = None,
    previous: Snapshot | None = None,
) -> Snapshot | None:
    """Measure a probe's kernel. Return None if it is not finite, as in a run that has diverged.

    Example:
        >>> x = torch.linspace(-1, 1, 9)[:, None]
        >>> snapshot = take_snapshot(KernelProbe(torch.nn.Linear(1, 1), x, target=x), k=2)
        >>> snapshot.energies["target"].round(decimals=3)  # 1 is on top, and x comes second.
        tensor([0., 1.])
    """
    x = probe.inputs
    anchors = _spread(x) if anchors is None else anchors
    grid = _grid(x)
    batches = (x, anchors) if grid is None else (x, anchors, grid)
    with jacobians(probe.net, *batches, output=output) as (at_x, at_anchors, *at_grid):
        gram = at_x.gram()
        if not gram.isfinite().all():
            return None
        pairs, order = _follow(top_eigenpairs(gram, k), previous)
        functions = _functions(probe, Outputs(probe.net, output), gram.dtype)
        # The residual keeps its mean: that is a force like any other.
        centred = {n: y if n == "residual" else y - y.mean(0) for n, y in functions.items()}
        scalars = {
            "bandwidth": bandwidth(gram, x),
            "effective_rank": (gram.trace() / gram.norm()).square(),
        }
        if "target" in centred:
            scalars["alignment"] = alignment(gram, centred["target"])
        directions = pairs.vectors * pairs.resolved
        to_units = probe.to_units or (lambda points: points)
        return Snapshot(
            pairs=pairs,
            order=order,
            functions=functions,
            energies={name: relative_energy(directions, y) for name, y in centred.items()},
            scalars=scalars,
            grid=None if grid is None else to_units(grid),
            eigenfunctions=nystrom(at_grid[0].gram(at_x) if at_grid else gram, pairs),
            anchors=anchors if grid is None else to_units(anchors),
            shapes=(at_grid[0] if at_grid else at_x).gram(at_anchors),
        )


@torch.no_grad()
def _functions(probe: KernelProbe, net: Outputs, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the output, target and residual on the probes, for the chosen outputs."""
    raw = probe.net(probe.inputs.clone())
    found = {"output": raw.reshape(len(probe.inputs), -1).to(dtype)}
    output, target = found["output"], probe.target
    if target is not None:
        count, width = output.shape
        labels = width > 1 and not target.is_floating_point() and target.numel() == count
        if labels and 0 <= target.min() <= target.max() < width:
            target, output = one_hot(target.flatten().long(), width), output.softmax(1)
        if target.numel() != output.numel():
            raise UserError(
                f"The targets have shape {tuple(target.shape)}, but the network's output has "
                f"{tuple(raw.shape)}. Pass targets of that shape, or labels from 0 to {width - 1}."
            )
        found["target"] = target.reshape(output.shape).to(dtype)
        found["residual"] = found["target"] - output
    if probe.force is not None:
        found["residual"] = probe.force(raw).reshape(output.shape).to(dtype)
    return {name: net.select(values) for name, values in found.items()}


def _follow(pairs: Eigenpairs, previous: Snapshot | None) -> tuple[Eigenpairs, Tensor]:
    """Choose the signs, and an order among close eigenvalues, that best continue the pictures."""
    values, vectors = pairs
    order = torch.arange(len(values), device=values.device)
    if previous is None or previous.pairs.vectors.shape != vectors.shape:
        overlap = vectors.pow(3).sum(0).diag()
    else:
        overlap = previous.pairs.vectors[:, previous.order].T @ vectors
        close = (values <= _CLOSE * values[:, None]) & (values[:, None] <= _CLOSE * values)
        score = overlap.abs().where(close, -math.inf)
        _, best = linear_sum_assignment(score.cpu().numpy(), maximize=True)
        order = order.new_tensor(best)
    flipped = overlap.gather(0, order.argsort()[None]) < 0
    return Eigenpairs(values, torch.where(flipped, -vectors, vectors)), order


def _spread(x: Tensor) -> Tensor:
    """Pick four typical probes that lie apart."""
    rows = x.reshape(len(x), -1).float()
    quarters = rows.sum(1).argsort().tensor_split(min(4, len(x)))
    central = [q[(rows[q] - rows[q].mean(0)).norm(dim=1).argmin()] for q in quarters]
    return x[torch.stack(central)]


def _grid(x: Tensor) -> Tensor | None:
    """Cover probes of one or two columns with a regular grid, the first column running fastest."""
    if x.ndim > 2 or x[0].numel() > 2 or not x.is_floating_point():
        return None
    columns = x.reshape(len(x), -1).sort(0).values
    trim = len(x) // 100  # A few outliers would leave little of the picture to the rest.
    low, high = columns[trim], columns[-1 - trim]
    side = 200 if len(low) == 1 else min(max(32, 2 * math.isqrt(len(x))), 96)
    ticks = low + (high - low) * torch.linspace(0, 1, side, dtype=x.dtype, device=x.device)[:, None]
    grid = torch.stack(torch.meshgrid(*ticks.T, indexing="xy"), dim=-1)
    return grid.reshape(-1, *x.shape[1:])
