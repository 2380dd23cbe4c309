"""The Jacobian of a network by its parameters, held in the cheapest exact form for each layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor, nn

from lit_pso.core.errors import UserError, require_positive
from lit_pso.ntk.layers import Factors, factor_layers, widened
from lit_pso.ntk.outputs import Output, Outputs, undisturbed
from lit_pso.ntk.per_sample import coupled_rows, independent_rows, mixes_samples

__all__ = ["Jacobian", "affordable_rows", "jacobians"]

_CHUNK_ROWS = 256
_CHUNK_BYTES = 2**27
_KEPT_BYTES = 2**29


class _FullRows:
    """Per-sample gradients in chunks. The first ones are kept, and the others computed again."""

    def __init__(self, compute: Callable[[slice], Tensor], row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self._compute = compute
        self._kept: dict[int, Tensor] = {}

    def __getitem__(self, rows: slice) -> Tensor:
        if rows.start in self._kept:
            return self._kept[rows.start]
        chunk = self._compute(rows)
        if (rows.start + len(chunk)) * self.row_bytes <= _KEPT_BYTES:
            self._kept[rows.start] = chunk
        return chunk


@dataclass(frozen=True)
class Jacobian:
    """The matrix J with one row, grad f(x_n), for each of N points. It is never formed whole.

    Attributes:
        values: The network's chosen outputs f(x_n), with shape (N, C).
        chunks: The row ranges in which it is processed.
        layers: The columns of the layers that factor.
        rest: The columns of all other parameters, if there are any.
    """

    values: Tensor
    chunks: Sequence[slice]
    layers: Sequence[Factors]
    rest: _FullRows | None

    def __len__(self) -> int:
        return len(self.values)

    def gram(self, other: "Jacobian | None" = None) -> Tensor:
        """Return J J_other', or J J' from its upper half, in tiles that fit the cache."""
        right = self if other is None else other
        total = self.values.new_empty(len(self), len(right))
        for index, rows in enumerate(self.chunks):
            held = self.rest[rows] if self.rest else None
            for columns in right.chunks[index if other is None else 0 :]:
                diagonal = other is None and rows == columns
                tile = total.new_zeros(total[rows, columns].shape)
                for mine, theirs in zip(self.layers, right.layers, strict=True):
                    mine[rows].add_inner(theirs[columns], tile)
                if held is not None and right.rest:
                    tile.addmm_(held, (held if diagonal else right.rest[columns]).T)
                total[rows, columns] = (tile + tile.T) / 2 if diagonal else tile
                if other is None and not diagonal:
                    total[columns, rows] = tile.T
        return total

    def matmul(self, forces: Tensor, other: "Jacobian | None" = None) -> Tensor:
        """Return J (J_other' V), or J (J' V), for V with shape (N_other, b)."""
        right = self if other is None else other
        total = forces.new_zeros(len(self), forces.shape[1])
        for mine, theirs in zip(self.layers, right.layers, strict=True):
            for force, move in zip(forces.T, total.T, strict=True):
                step = reduce(torch.add, (theirs[r].pull(force[r]) for r in right.chunks))
                for rows in self.chunks:
                    move[rows] += mine[rows].push(step)
        if self.rest and right.rest:
            steps = reduce(torch.add, (forces[r].T @ right.rest[r] for r in right.chunks))
            for rows in self.chunks:
                total[rows] += self.rest[rows] @ steps.T
        return total


@contextmanager
def jacobians(
    net: nn.Module, *batches: Tensor, output: Output = None, chunk_size: int | None = None
) -> Iterator[list[Jacobian]]:
    """Lend a network's Jacobian at each batch, with the same layers factored in all of them.

    Example:
        >>> with jacobians(nn.Linear(1, 1), torch.tensor([[1.0], [2.0]])) as (jacobian,):
        ...     jacobian.gram()
        tensor([[2., 3.],
                [3., 5.]])
    """
    require_positive(chunk_size=chunk_size)
    if not all(isinstance(x, Tensor) and x.ndim and len(x) for x in batches):
        raise UserError("The kernel needs points. Pass a tensor with one or more rows.")
    with undisturbed(net, batches[0].device):
        yield _build(Outputs(net, output), [x.detach() for x in batches], chunk_size)


def affordable_rows(net: nn.Module, x: Tensor, output: Output = None) -> int:
    """Return how many rows of x have per-sample gradients that fit in 128 MiB."""
    with jacobians(net, x[:8], output=output) as (trial,):
        return min(len(x), _CHUNK_BYTES // trial.rest.row_bytes) if trial.rest else len(x)


def _build(net: Outputs, batches: list[Tensor], chunk_size: int | None) -> list[Jacobian]:
    """Factor the layers that allow it on every chunk, and leave the rest for when it is read."""
    coupled = mixes_samples(net, max(batches, key=len))
    passes = [
        [
            factor_layers(net, part)
            for part in ([x] if coupled else x.split(chunk_size or _CHUNK_ROWS))
        ]
        for x in batches
    ]
    found = [factors for parts in passes for _, factors in parts]
    layers = [layer for layer in found[0] if all(layer in factors for factors in found)]
    factored = {p for layer in layers for p in layer.parameters(recurse=False)}
    rest = {name: p for name, p in net.trainable().items() if p not in factored}
    full_rows = partial(coupled_rows if coupled else independent_rows, net, list(rest))

    result = []
    for x, parts in zip(batches, passes, strict=True):
        values = torch.cat([values for values, _ in parts])
        values = values.to(widened(values.dtype))
        row_bytes = values[0].nbytes * sum(p.numel() for p in rest.values())
        size = chunk_size or max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(1, row_bytes)))
        result.append(
            Jacobian(
                values,
                [slice(start, start + size) for start in range(0, len(x), size)],
                [Factors.cat([factors[layer] for _, factors in parts]) for layer in layers],
                _FullRows(partial(full_rows, x), row_bytes) if rest else None,
            )
        )
    return result
