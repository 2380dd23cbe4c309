"""Whether two samples have one distribution, and which columns say otherwise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_pso.core.seeding import generator
from lit_pso.pso.starts.folds import group_sums

_SHUFFLES, _AT_ONCE = 999, 111
_LEVEL = 0.05
_SHOWN, _MOVED_ROWS = 10, 1000


class Labelled(NamedTuple):
    """The rows of both samples, on the CPU.

    Attributes:
        x: The (N, ...) rows.
        up: The (N,) mask of the numerator's.
        weight: Their (N,) weights, if they differ.
        group: Their (N,) subjects, if some share one. A subject may be in both samples.
    """

    x: Tensor
    up: Tensor
    weight: Tensor | None = None
    group: Tensor | None = None

    @property
    def contrast(self) -> Tensor:
        """The (N,) factors whose product with a column is up's mean less down's."""
        weight = torch.ones_like(self.up).double() if self.weight is None else self.weight.double()
        return weight / torch.where(self.up, weight[self.up].sum(), -weight[~self.up].sum())


class ColumnDrift(NamedTuple):
    """One column's part in the difference between two samples.

    Attributes:
        gap: The largest gap between its two distribution functions, or a category's two shares.
        p_value: For "this column alone does not differ", corrected for the number of columns.
        share: Its share of the log-ratio's variation, which also shows a change in dependence.
    """

    gap: float
    p_value: float
    share: float


@dataclass(frozen=True)
class DriftReport:
    """What `test` says of the difference between two samples.

    Attributes:
        p_value: For "both samples have one distribution".
        columns: By name. Those that differ by themselves come first, by their gaps, and then the
            others, by their shares.
        effective_rows: The effective size of the reweighted denominator.
    """

    p_value: float
    columns: dict[str, ColumnDrift]
    effective_rows: float

    @property
    def figures(self) -> dict[str, float]:
        """All of it, under the names that `test` logs."""
        figures = {"p_value": self.p_value, "effective_rows": self.effective_rows}
        for name, column in self.columns.items():
            figures |= {f"column_{key}/{name}": value for key, value in column._asdict().items()}
        return figures

    def __str__(self) -> str:
        finding = "differ" if self.p_value < _LEVEL else "show no difference beyond chance"
        lines = [f"Drift: the samples {finding} (p = {self.p_value:.2g})."]
        if shown := list(self.columns.items())[:_SHOWN]:
            width = max(len("column"), *(len(name) for name, _ in shown))
            lines.append(f"  {'column':<{width}}    gap  p-value  share of the log-ratio")
            for name, (gap, p_value, share) in shown:
                lines.append(f"  {name:<{width}}  {gap:5.3f}  {p_value:7.3f}  {share:5.0%}")
        if (rest := len(self.columns) - len(shown)) > 0:
            lines.append(f"  and {rest} more, which --output holds.")
        lines.append(f"The reweighted denominator is worth {self.effective_rows:,.0f} rows.")
        return "\n".join(lines)


def drift_report(
    log_ratio: Callable[[Tensor], Tensor],
    test: Labelled,
    train: Labelled | None,
    columns: dict[str, int],
    effective_rows: float,
) -> DriftReport:
    """Test two samples for one distribution, by shuffling the labels of their rows.

    If they have one, the test rows' labels are exchangeable whatever was fitted, so the rank
    of their statistic is uniform. It is the largest z-score of the log-ratio and the columns. The
    columns need no fit, so the training rows give a second p-value. That is independent of the
    first, and Fisher's method joins them.

    Args:
        log_ratio: The fitted log-ratio.
        test: Rows that the fit never saw.
        train: Other rows of the same two samples, if there are any.
        columns: Each column's name, and the number of places that it fills. Images have none.
        effective_rows: The effective size of the reweighted denominator.
    """
    widths = list(columns.values())
    scores = _scores(test.x) if columns else test.x.new_zeros(len(test.x), 0)
    z = _z_scores(torch.column_stack([_ranks(log_ratio(test.x)[:, None]), scores]), test)
    # The log-ratio is one score among many, and the likeliest to differ, so it gets a head start.
    lead = z[:, :1] + math.sqrt(2 * math.log(1 + scores.shape[1])) / 2
    p_value = float(_rank(largest := torch.cat([lead, z[:, 1:].abs()], 1).amax(1), largest[:1]))
    if not columns:
        return DriftReport(p_value, {}, effective_rows)
    rows, z = (train, _z_scores(_scores(train.x), train)) if train else (test, z[:, 1:])
    each = z.abs().unflatten(1, (2, -1)).amax(1)
    own = _rank(each.amax(1), torch.stack([part.max() for part in each[0].split(widths)]))
    if train:
        product = p_value * float(own.min())
        p_value = product * (1 - math.log(product))
    gaps = [float(part.max()) for part in _gaps(rows).split(widths)]
    figures = map(ColumnDrift, gaps, own.tolist(), _shares(log_ratio, test.x, widths))
    ranked = sorted(zip(columns, figures, strict=True), key=lambda item: _order(item[1]))
    return DriftReport(p_value, dict(ranked), effective_rows)


def _order(column: ColumnDrift) -> tuple[float, ...]:
    differs = column.p_value < _LEVEL
    return -differs * column.gap, -column.share, column.p_value, -column.gap


def _ranks(x: Tensor) -> Tensor:
    """Each column's ranks, from -1/2 to 1/2. Ties share theirs."""
    columns = x.T.contiguous()
    ranked = columns.sort().values
    below, through = (torch.searchsorted(ranked, columns, right=right) for right in (False, True))
    return (below + through - len(x)).T.double() / (2 * len(x))


def _scores(x: Tensor) -> Tensor:
    """For the columns' places, and then for their spreads."""
    return torch.cat([ranks := _ranks(x), ranks.square()], 1)


def _z_scores(scores: Tensor, rows: Labelled) -> Tensor:
    """Each score's gap between the samples, in standard errors, and below it the gaps by chance.

    Weighted rows are not exchangeable, since only their weights make the distributions equal. A
    random sign for each row, or each subject, then stands in for the shuffle (the wild bootstrap),
    which holds as they get many.
    """
    contrast, noise = rows.contrast, generator("drift", len(scores))
    if rows.weight is None and rows.group is not None:
        return _subjects_z_scores(scores, rows.up, rows.group, noise)
    scores = scores - contrast.abs() @ scores / 2
    if rows.weight is None:
        errors = scores.square().mean(0).sqrt() * contrast.norm()
    else:
        scores = contrast[:, None] * scores
        scores = scores if rows.group is None else group_sums(scores, rows.group)
        contrast, errors = scores.new_ones(len(scores)), scores.norm(dim=0)

    def by_chance() -> Tensor:
        if rows.weight is None:
            return contrast[torch.randperm(len(contrast), generator=noise)]
        return contrast * (2 * torch.randint(2, contrast.shape, generator=noise) - 1)

    gaps = [contrast[None] @ scores]
    for _ in range(_SHUFFLES // _AT_ONCE):
        gaps.append(torch.stack([by_chance() for _ in range(_AT_ONCE)]) @ scores)
    return torch.cat(gaps) / errors.where(errors > 1e-12, math.inf)


def _subjects_z_scores(scores: Tensor, up: Tensor, group: Tensor, noise: torch.Generator) -> Tensor:
    """The same by shuffling whole subjects. One that is in both samples swaps its two parts.

    Each shuffle has its own standard errors, so that the test holds even if one sample's subjects
    have more rows than the other's.
    """
    keys = 2 * group.unique(return_inverse=True)[1] + up
    parts, sizes = keys.unique(return_counts=True)
    sums, is_up = group_sums(scores - scores.mean(0), keys), (parts % 2).double()
    first = (parts[1:] // 2 == parts[:-1] // 2).nonzero()[:, 0]  # Of the subjects in both.
    squares, cross = sums.square(), (sums[first] * sums[first + 1]).sum(0)

    def by_chance() -> Tensor:
        labels = is_up[torch.randperm(len(is_up), generator=noise)]
        labels[first] = torch.randint(2, first.shape, generator=noise).double()
        labels[first + 1] = 1 - labels[first]
        return labels

    def z_scores(labels: Tensor) -> Tensor:
        ups = (labels @ sizes.double())[:, None]
        contrast = labels / ups - (1 - labels) / (downs := len(scores) - ups)
        errors = (contrast.square() @ squares - 2 * cross / (ups * downs)).clamp(min=0).sqrt()
        return contrast @ sums / errors.where(errors > 1e-9, math.inf)

    blocks = (
        torch.stack([by_chance() for _ in range(_AT_ONCE)]) for _ in range(_SHUFFLES // _AT_ONCE)
    )
    return torch.cat([z_scores(is_up[None]), *map(z_scores, blocks)])


def _rank(statistics: Tensor, observed: Tensor) -> Tensor:
    """For each observed value, the share of the statistics that are as large."""
    return (statistics >= observed[:, None] - 1e-9).double().mean(1)


def _gaps(rows: Labelled) -> Tensor:
    """Each column's Kolmogorov-Smirnov distance between the samples."""
    values, order = rows.x.sort(0)
    gaps = rows.contrast[order].cumsum(0)[:-1].abs()
    return (gaps * (values.diff(dim=0) > 0)).amax(0)


def _shares(log_ratio: Callable[[Tensor], Tensor], x: Tensor, widths: Sequence[int]) -> list[float]:
    """How much the numerator's probability moves when each column is taken from another row."""
    x = x[torch.randperm(len(x), generator=generator("shares"))[:_MOVED_ROWS]]
    owner = torch.arange(len(widths)).repeat_interleave(torch.tensor(widths))
    before, other = log_ratio(x).sigmoid(), x.roll(1, 0)
    moved = (log_ratio(other.where(owner == i, x)).sigmoid() for i in range(len(widths)))
    changes = torch.stack([(after - before).square().mean() for after in moved])
    return (changes / changes.sum().clamp_min(1e-12)).tolist()
