"""A down density for tables of any columns, in which any of them can be given."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, logsigmoid, pad, silu

from lit_pso.core.errors import require_positive
from lit_pso.core.precision import without_autocast
from lit_pso.core.seeding import seeded
from lit_pso.core.tensors import chunks, thinned
from lit_pso.pso.down.base import DownDensity
from lit_pso.pso.down.cells import ALL, Axis, Cells, CellScores
from lit_pso.pso.down.likelihood import Descent, maximise_likelihood

_BUMPS, _REACH, _QUANTILES = 8, 2.4, 32
_NEXT, _MARGIN = 0.6, 2.0
_MOST_NOISE, _NOISY_ROWS = 0.2, 60  # Small tables need noise, and it harms large ones.
_RIPPLES = 5.0, 9.0, 16.0, 28.0  # Frequencies, for detail as fine as a coastline on a map.
_COARSE, _BASIS = 2 + _BUMPS, 2 + _BUMPS + 2 * len(_RIPPLES)
_NEVER, _CHUNK, _SCORED_ROWS, _SHOWN_ATOMS = -1e4, 4096, 8192, 24


class MaskedTable(DownDensity):
    """A network that sees any subset of a row's cells, and gives each other cell's distribution.

    It is an order-agnostic autoregressive model (Uria, Murray and Larochelle, 2014). A cell has a
    mixture of the column's atoms and of logistic distributions of its normal score, each taken over
    the stretch that a value owns. So masses and densities sum to one. Points are cells in float64,
    with NaN for those that are not known, and a density is that of the known ones.

    Args:
        axes: What is known of each column.
        given: How many columns, from the first, are conditions. Densities are conditional on them.
        members: The orders of the columns whose densities are averaged.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        components: Logistic distributions in each cell's mixture.
        steps: Gradient steps at most. Small tables take fewer: see `epochs`.
        epochs: Passes over the training rows at most.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.
    """

    owners: Tensor
    unordered: Tensor
    waiting: Tensor
    shown: Tensor
    ranks: Tensor
    ripples: Tensor

    def __init__(
        self,
        axes: Sequence[Axis],
        given: int = 0,
        members: int = 1,
        width: int = 256,
        depth: int = 3,
        components: int = 6,
        steps: int = 5000,
        epochs: int = 150,
        learning_rate: float = 0.004,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__(d := len(axes))
        require_positive(members=members, width=width, depth=depth, components=components)
        self.given, self.members, self.components = given, members, components
        self.descent = Descent(steps, epochs, learning_rate, weight_decay)
        self.scores, self.orders = CellScores(axes), _orders(axes, given, members)
        owners = torch.tensor([0, *(i for i, axis in enumerate(axes) for _ in axis.atoms)])
        firsts = zip(self.scores.first_atoms, axes, strict=False)
        shown = [
            at + i
            for at, a in firsts
            for i in thinned(torch.arange(len(a.atoms) + 1), _SHOWN_ATOMS + 1).tolist()
            if i < len(a.atoms)
        ]
        constants = {
            "owners": owners,
            "ripples": torch.tensor(_RIPPLES),
            "unordered": torch.tensor([not axis.ordered for axis in axes]),
            "waiting": torch.tensor([axis.wait > 0 for axis in axes]),
            "shown": torch.tensor(shown, dtype=torch.long),
            "ranks": torch.tensor([[*range(given), *order] for order in self.orders]).argsort(1),
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor, persistent=False)

        scale = 0.7 / math.sqrt(d)
        self.start = nn.Parameter(torch.zeros(width))
        self.from_scores = nn.Parameter(scale * torch.randn(d, _BASIS, width))
        self.from_scores.data[:, 2:] *= 0.1  # It starts out linear in the scores.
        self.from_atoms = nn.Parameter(scale * torch.randn(len(owners), width))
        self.from_atoms.data[~constants["unordered"][owners]] *= 0.1
        self.inner = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.to_mixtures = nn.Linear(width, d * 3 * components)
        self.to_atoms = nn.Linear(width, len(owners))
        for parameter in [*self.to_mixtures.parameters(), *self.to_atoms.parameters()]:
            nn.init.zeros_(parameter)
        # Each score starts as nearly normal, and so each column with its own marginal.
        levels = (torch.arange(components) + 0.5) / components
        start = self.to_mixtures.bias.data.view(d, 3, components)
        start[:, 1], start[:, 2] = 0.9 * torch.special.ndtri(levels), 1.1 if components > 2 else 0.6

    def fit_scores(self, train: Tensor) -> None:
        """Choose each column's map, and start each atom from its share of the rows."""
        self.scores.fit(train)
        atoms = self._cells(thinned(train, 200_000)).atom.flatten()
        shares = (atoms.bincount(minlength=len(self.owners)) + 0.5) / len(atoms) * self.features
        self.to_atoms.bias.data.copy_(shares.log())

    @without_autocast
    def log_prob(self, x: Tensor) -> Tensor:
        each = torch.cat([self._log_probs(self._cells(rows)) for rows in chunks(x, _CHUNK)], 1)
        return (each.logsumexp(0) - math.log(self.members)).double()

    def log_marginals(self, x: Tensor) -> Tensor:
        """The (N,) log-densities as if the columns were independent, for a baseline."""
        cells = self._cells(x)
        ends = (torch.special.ndtr(side * cells.width / 2 - cells.score.abs()) for side in (1, -1))
        log_factor = cells.log_factor.where(cells.log_factor != -100, 0)
        each = (next(ends) - next(ends)).clamp_min(1e-30).log() + log_factor
        return each.where(cells.known, 0)[:, self.given :].sum(1)

    def sample(self, count: int) -> Tensor:
        return self.sample_given(self.scores.lag.new_empty(count, 0))

    def sample_given(self, given: Tensor) -> Tensor:
        """One whole row for each row of conditions."""
        return self.complete(pad(given, (0, self.features - given.shape[1]), value=math.nan))

    def transform(self, given: Tensor, noise: Tensor) -> Tensor:
        """Each member's (members, N, features) draws, as `Autoregressive.transform` gives them."""
        rows = pad(given, (0, self.features - self.given), value=math.nan)
        each = zip(rows, pad(noise, (0, 0, self.given, 0)), self.orders, strict=True)
        return torch.stack([self.fill(*member) for member in each])

    def complete(self, x: Tensor, only_gaps: bool = False) -> Tensor:
        """Draw the modelled cells that are NaN, or only in columns that had gaps in the fit."""
        orders = [
            [j for j in order if self.scores.axes[j].gaps or not only_gaps] for order in self.orders
        ]
        if not orders[0] or not len(x):
            return x
        places, noise = torch.randperm(len(x), device=x.device), x.new_empty(*x.shape, 2).uniform_()
        shares = zip(
            *(t.tensor_split(self.members) for t in (x[places], noise)), orders, strict=True
        )
        return torch.cat([self.fill(*share) for share in shares if len(share[0])])[places.argsort()]

    @without_autocast
    @torch.no_grad()
    def fill(self, x: Tensor, noise: Tensor, order: Iterable[int]) -> Tensor:
        """The same in one order, from (N, columns, 2) noise that picks a part and a quantile."""
        if len(x) > _CHUNK and x.is_cpu:
            parts = zip(x.split(_CHUNK), noise.split(_CHUNK), strict=True)
            return torch.cat([self.fill(*part, order) for part in parts])
        relative = self.scores.relative(x)
        seen = self.start + self._embedded(self.scores.encode(relative))
        for j in order:
            column, empty = slice(j, j + 1), relative[:, j, None].isnan()
            shares, mean, log_precision = self._mixture(self._hidden(seen), j)
            chosen = (shares.cumsum(1)[:, :-1] < noise[:, j, :1]).sum(1, keepdim=True)
            part = chosen.clamp(max=self.components - 1)
            precision = log_precision.gather(1, part).exp()
            score = mean.gather(1, part) + noise[:, j, 1:].logit(1e-7) / precision
            atom = self.scores.atoms[j, (chosen - self.components + 1).clamp(min=0)]
            value = atom.where(chosen > part, self.scores.values(score, column))
            value = value.where(empty, math.nan)
            seen = seen + self._embedded(self.scores.encode(value, column), column)
            relative[:, column] = value.where(empty, relative[:, column])
        return x.where(~x.isnan(), self.scores.absolute(relative, x).clamp(*self.scores.extent[0]))

    @without_autocast
    @torch.no_grad()
    def conditionals(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The (N, M) values and probabilities of each column, given the known cells."""
        relative = self.scores.relative(x)
        hidden = self._hidden(self.start + self._embedded(self.scores.encode(relative)))
        steps = ((torch.arange(_QUANTILES, device=x.device) + 0.5) / _QUANTILES).logit()
        found = []
        for j, axis in enumerate(self.scores.axes):
            shares, mean, log_precision = self._mixture(hidden, j)
            scores = mean[..., None] + steps / log_precision[..., None].exp()
            values = self.scores.values(scores.reshape(-1, 1), slice(j, j + 1)).view(len(x), -1)
            atoms = self.scores.atoms[j, 1 : 1 + len(axis.atoms)].expand(len(x), -1)
            smooth = shares[:, : self.components].repeat_interleave(_QUANTILES, 1) / _QUANTILES
            chances = torch.cat([smooth, shares[:, self.components :]], 1)
            found.append((torch.cat([values, atoms], 1), chances))
        for j, i in enumerate(self.scores.leader.tolist()):
            # The lag is small beside the leader's spread, unless one of the two is known.
            if i != j:
                (lags, chances), (values, own) = found[j], found[i]
                leads, follows = ~x[:, i, None].isnan(), ~x[:, j, None].isnan()
                follower = (x[:, i, None] + lags).where(leads, values + self.scores.lag[j])
                leader = (x[:, j, None] - lags).where(follows, values)
                found[j] = follower, chances.where(leads, own)
                found[i] = leader, chances.where(follows, own)
        return found

    @property
    def surface_features(self) -> int:
        """The width of `surface_input`."""
        return self.features * _COARSE + len(self.shown)

    def surface_input(self, x: Tensor) -> Tensor:
        """Cells as numbers that a plain network can take: scores, bumps on them, and atoms."""
        cells = self._cells(x)
        atoms = cells.atom[:, self.owners[self.shown]] == self.shown
        return torch.cat([self._basis(cells, ALL)[..., :_COARSE].flatten(1), atoms], 1)

    def fit(self, train: Tensor, val: Tensor) -> None:
        noise = min(_MOST_NOISE, _NOISY_ROWS / len(train))
        scored = thinned(val, _SCORED_ROWS).repeat(math.ceil(_SCORED_ROWS / 2 / len(val)), 1)

        def log_likelihood(batch: Tensor) -> Tensor:
            return self._log_likelihood(self._cells(batch), noise)

        def score(done: float) -> float:
            """A few rows often prefer early weights by chance, so later ones get a margin."""
            with seeded(val.device, "masks"):
                fit = float(self._log_likelihood(self._cells(scored)).mean())
            return fit + _MARGIN * done / math.sqrt(len(val))

        maximise_likelihood("table", self, log_likelihood, train, score, self.descent)

    def _cells(self, x: Tensor) -> Cells:
        return self.scores.encode(self.scores.relative(x))

    @without_autocast
    def _log_likelihood(self, cells: Cells, noise: float = 0.0) -> Tensor:
        """That of the cells that a random mask hides, scaled to a whole row.

        Half of the masks are any subsets. The rest are the starts of the members' orders, and there
        the next column counts most, since it is the one that densities and draws ask for. `noise`
        is added to the scores that are seen, and is the rate of dropout.
        """
        rows, modelled = len(cells.known), self.features - self.given
        draws = self.start.new_empty(rows, self.features + 2).uniform_()
        draws[:, 2 : 2 + self.given].fill_(-1)
        member = (2 * self.members * draws[:, 0]).long()
        own = self.ranks[member.clamp(max=self.members - 1)]
        ranks = own.where(member[:, None] < self.members, draws[:, 2:].argsort(1).argsort(1))
        count = (modelled * draws[:, 1:2]).long().clamp(max=modelled - 1)
        shown = ranks < self.given + count
        score = cells.score + noise * torch.randn_like(cells.score)
        seen = self._embedded(cells._replace(known=cells.known & shown, score=score))
        hidden = self._hidden(self.start + seen, noise if noise > _MOST_NOISE / 10 else 0)
        finite = cells._replace(log_factor=cells.log_factor.clamp(min=-100))
        each = self._log_masses(hidden, finite, ALL).where(cells.known & ~shown, 0)
        even, following = (~shown).to(each) / (modelled - count), ranks == self.given + count
        weights = even.lerp(following.to(each), _NEXT * (member[:, None] < self.members).to(each))
        if any(axis.wait for axis in self.scores.axes):
            # Showing a cell that is empty for a cause must not pass for an earlier step of a draw.
            left = shown & (cells.known | ~self.waiting)
            alike = (left == (own < left.sum(1, keepdim=True))).all(1) & (left != shown).any(1)
            weights = weights * ~(alike & (member >= self.members))[:, None]
        return modelled * (weights * each).sum(1)

    def _log_probs(self, cells: Cells) -> Tensor:
        """The (members, N) log-densities. A cell that is not known is passed over."""
        conditions, totals = slice(self.given), []
        for order in self.orders:
            seen = self.start + self._embedded(cells.of(conditions), conditions)
            terms = []
            for column in (slice(j, j + 1) for j in order):
                own = cells.of(column)
                terms.append(self._log_masses(self._hidden(seen), own, column).where(own.known, 0))
                seen = seen + self._embedded(own, column)
            totals.append(torch.cat(terms, 1).sum(1))
        return torch.stack(totals)

    def _basis(self, cells: Cells, columns: slice) -> Tensor:
        z = cells.score.clamp(-6, 6).to(self.start)[..., None]
        centres = torch.linspace(-_REACH, _REACH, _BUMPS, dtype=z.dtype, device=z.device)
        bumps = (-((z - centres) * (_BUMPS - 1) / (2 * _REACH)).square().clamp(max=20)).exp()
        angles = z * self.ripples.to(z)
        smooth = torch.cat([z, bumps, angles.sin() / 2, angles.cos() / 2], 2)
        smooth = smooth * ~self.unordered[columns, None]
        return pad(smooth, (1, 0), value=1.0) * cells.known[..., None]

    def _embedded(self, cells: Cells, columns: slice = ALL) -> Tensor:
        """What the known ones of some columns add to the first layer."""
        smooth = self._basis(cells, columns).flatten(1) @ self.from_scores[columns].flatten(0, 1)
        atoms = nn.functional.embedding(cells.atom * cells.known, self.from_atoms)
        return smooth + (atoms * (cells.known & (cells.atom > 0))[..., None]).sum(1)

    def _hidden(self, hidden: Tensor, dropped: float = 0.0) -> Tensor:
        for layer in self.inner:
            hidden = hidden + layer(dropout(silu(hidden), dropped))
        return dropout(silu(hidden), dropped)

    def _heads(self, hidden: Tensor, columns: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The (N, columns, components) logits, means and log-precisions, and the atoms' logits."""
        first, last, _ = columns.indices(self.features)
        size, atoms = 3 * self.components, self.scores.first_atoms
        heads = (
            (self.to_mixtures, slice(first * size, last * size)),
            (self.to_atoms, slice(atoms[first], atoms[last])),
        )
        mixtures, own = (
            linear(hidden, layer.weight[units], layer.bias[units]) for layer, units in heads
        )
        logits, mean, log_precision = mixtures.unflatten(1, (-1, 3, self.components)).unbind(2)
        logits = logits.clamp(-30, 30).masked_fill(self.unordered[columns, None], _NEVER)
        return logits, mean, log_precision.clamp(-2, 7), own.clamp(-40, 40)

    def _mixture(self, hidden: Tensor, j: int) -> tuple[Tensor, Tensor, Tensor]:
        """One column's shares, of its components and then its atoms, and the components' shapes."""
        logits, mean, log_precision, own = self._heads(hidden, slice(j, j + 1))
        return torch.cat([logits[:, 0], own], 1).softmax(1), mean[:, 0], log_precision[:, 0]

    def _log_masses(self, hidden: Tensor, cells: Cells, columns: slice) -> Tensor:
        """The (N, columns) log-probabilities of the cells' values."""
        logits, mean, log_precision, own = self._heads(hidden, columns)
        first, precision = columns.indices(self.features)[0], log_precision.exp()
        before = self.scores.first_atoms[first]
        middle = (cells.score.to(mean)[..., None] - mean) * precision
        half = cells.width.to(mean)[..., None] * precision / 2
        each = logsigmoid(half + middle) + logsigmoid(half - middle) + (-(-2 * half).expm1()).log()
        smooth = _log_sum(logits + each) + cells.log_factor.to(mean)
        atom = pad(own, (1, 0), value=_NEVER).gather(1, (cells.atom - before + 1).clamp(min=0))
        owners = self.owners[before : before + own.shape[1]] - first
        total = logits.exp().sum(2).index_add(1, owners, own.exp())
        log_mass = torch.where(cells.atom > 0, smooth.clamp(min=_NEVER).logaddexp(atom), smooth)
        return log_mass - total.log()


def _log_sum(terms: Tensor) -> Tensor:
    """Without the floor, denormal numbers would slow a CPU down many times."""
    return torch.maximum(terms, terms.detach().amax(2, keepdim=True) - 30).logsumexp(2)


def _orders(axes: Sequence[Axis], given: int, members: int) -> list[list[int]]:
    """The columns with the most values first, then the reverse, then rotations of those.

    A cell that only one kind of row has comes last, or it would make every draw that kind of row.
    """
    order = sorted(range(given, len(axes)), key=lambda j: (axes[j].closed, -len(axes[j].atoms)))
    turns = (m // 2 * 2 * len(order) // members for m in range(members))
    orders = ((order[turn:] + order[:turn])[:: (-1) ** m] for m, turn in enumerate(turns))
    return [sorted(order, key=lambda j: axes[j].wait) for order in orders]
