"""A surface of steps: a sum of small trees, each pushed by the logistic instance's forces."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lit_pso.core.progress import tracked
from lit_pso.core.tensors import chunks, register_optional
from lit_pso.pso.starts.folds import Samples, balanced

_DEPTH, _BINS = 5, 256
_RATE = 0.25
_PRIOR = 2.0  # The curvature that holds a node's height at its parent's.
_SEARCH = 6.0  # What the best of many cuts gains by chance. Each new node adds one more.
_ROWS, _COLUMNS = 4096, 16  # The most that choose a tree's splits.
_PATIENCE = 30
_CHUNK = 2**22


class TreeSurface(nn.Module):
    """For each replica, boosted oblivious trees, whose nodes on one level share their split.

    Thresholds, categories and the few columns that matter among many are what a network learns
    slowly. Each tree is a Newton step on the net force, until the rows left out stop gaining.

    Attributes:
        column: The (replicas, trees, depth) columns that the levels ask about.
        threshold: The values above which a row goes right.
        leaves: The (replicas, trees, 2^depth) heights.
    """

    column: Tensor
    threshold: Tensor
    leaves: Tensor

    def __init__(self, folds: int) -> None:
        super().__init__()
        self.folds = folds
        for name in ("column", "threshold", "leaves"):
            register_optional(self, name)

    def forward(self, x: Tensor, replica: int) -> Tensor:
        """A replica's (N,) heights."""
        column, threshold = self.column[replica].long(), self.threshold[replica].to(x)
        heights = []
        for rows in chunks(x.detach(), _CHUNK // column.numel()):
            by_column, leaf = rows.T.contiguous(), rows.new_zeros((), dtype=torch.uint8)
            for level in range(column.shape[1]):
                leaf = 2 * leaf + (by_column[column[:, level]] > threshold[:, level, None])
            heights.append(self.leaves[replica].gather(1, leaf.long()).sum(0))
        return torch.cat(heights).double()

    @torch.no_grad()
    def fit(self, samples: Samples, most: int) -> None:
        """Add up to so many trees while they help, and keep those up to the best."""
        trees, losses = [], [math.inf]
        x, fold = (torch.cat([side[part] for side in samples]) for part in (0, 2))
        (sign, weight), edges = (t.float() for t in balanced(samples)), _edges(x)
        bins = torch.searchsorted(edges, x.T.contiguous())
        kept = weight * (fold != torch.arange(self.folds, device=x.device)[:, None])
        heights, importance = torch.zeros_like(kept), kept.new_ones(x.shape[1])
        for _ in tracked(range(most), "trees"):
            push = kept * (wrong := (-sign * heights).sigmoid())
            forces = torch.stack([sign * push, push * (1 - wrong)])
            column, cut = _choose_splits(bins, forces, importance)
            leaf = torch.zeros_like(kept, dtype=torch.long)
            for level in range(_DEPTH):
                leaf = 2 * leaf + (bins[column[:, level]] > cut[:, level, None])
            leaves, gains = _newton_step(leaf, forces)
            importance = (0.98 * importance).index_add(0, column.flatten(), gains.flatten())
            heights = heights + leaves.gather(1, leaf)
            trees.append([column, edges[column, cut], leaves])
            held_out = heights.gather(0, fold[None])[0]
            losses.append(float((weight * softplus(-sign * held_out)).sum()))
            if min(losses[:-_PATIENCE], default=math.inf) < min(losses) + 1:
                break  # The last trees have gained under a nat, on all held-out rows together.
        best = zip(*trees[: losses.index(min(losses))], strict=True)
        self.column, self.threshold, self.leaves = (
            torch.stack([part.to(self.leaves) for part in parts], 1) for parts in best
        )


def _edges(x: Tensor) -> Tensor:
    """The (d, bins - 1) thresholds: midway from each quantile to the next value above it."""
    ranked = x.T.sort().values.contiguous()
    below = ranked[:, torch.arange(1, _BINS, device=x.device) * len(x) // _BINS].contiguous()
    below[:, 0] = ranked[:, 0]
    above = torch.searchsorted(ranked, below, right=True).clamp_max(len(x) - 1)
    return (below + ranked.gather(1, above)) / 2


def _choose_splits(bins: Tensor, forces: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The (replicas, depth) columns and cuts, on some rows and columns drawn by importance."""
    rows = torch.randperm(bins.shape[1], device=bins.device)[: min(_ROWS, -(-bins.shape[1] // 2))]
    odds = (importance + importance.mean() + 1e-9) / -torch.rand_like(importance).log()
    columns = odds.topk(min(_COLUMNS, len(odds))).indices
    bins, forces = bins[columns][:, rows], forces[..., rows]
    node, chosen = torch.zeros_like(forces[0], dtype=torch.long), []
    for level in range(_DEPTH):
        places = (_BINS * node[:, None] + bins).expand(2, -1, -1, -1)
        sums = forces.new_zeros(*places.shape[:3], _BINS * 2**level)
        sums.scatter_add_(3, places, forces[:, :, None].expand_as(places))
        left = sums.unflatten(3, (-1, _BINS)).cumsum(4)
        right = left[..., -1:] - left
        gain = left[0].square() / (left[1] + _PRIOR) + right[0].square() / (right[1] + _PRIOR)
        best = gain.sum(2)[..., :-1].flatten(1).argmax(1)
        column, cut = best // (_BINS - 1), best % (_BINS - 1)
        node = 2 * node + (bins[column] > cut[:, None])
        chosen.append(torch.stack([columns[column], cut]))
    column, cut = torch.stack(chosen, 2)
    return column, cut


def _newton_step(leaf: Tensor, forces: Tensor) -> tuple[Tensor, Tensor]:
    """The leaves' heights, and each level's gain beyond chance, by which its step is shrunk."""
    sums = forces.new_zeros(2, len(leaf), 2**_DEPTH).scatter_add_(2, leaf.expand(2, -1, -1), forces)
    full = heights = sums.new_zeros(len(leaf), 1)
    gains = []
    for level in range(_DEPTH):
        force, curvature = sums.unflatten(2, (2 ** (level + 1), -1)).sum(3)
        full, heights = full.repeat_interleave(2, 1), heights.repeat_interleave(2, 1)
        step = (force - curvature * full) / (curvature + _PRIOR)
        gain = (step.square() * (curvature + _PRIOR)).sum(1, keepdim=True)
        beyond = (gain - _SEARCH - (curvature / (curvature + _PRIOR)).sum(1, True) / 2).clamp_min(0)
        full, heights = full + step, heights + step * beyond / (gain + 1e-9)
        gains.append(beyond)
    return _RATE * heights, torch.cat(gains, 1)
