"""Autoregressive mixtures: a down density, with or without conditions."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from lit_pso.core.errors import require_positive
from lit_pso.core.precision import without_autocast
from lit_pso.core.tensors import chunks
from lit_pso.pso.down.base import DownDensity
from lit_pso.pso.down.embedded import Embed
from lit_pso.pso.down.likelihood import Descent, held_out_score, maximise_likelihood

_CHUNK = 1024  # Rows at once on a CPU, whose caches they should fit.
_GAIN = 3.0  # On the first weights, so that units start out bent within the data.
_LOG_PRECISIONS = -5.0, 8.0


class _MaskedLayers(nn.Module):
    """A linear layer for each member, on (members, inputs, N), with some connections cut."""

    mask: Tensor

    def __init__(self, members: int, mask: Tensor, gain: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mask", mask.float(), persistent=False)
        bound = gain / mask.sum(1, keepdim=True).clamp_min(1).sqrt()
        self.weight = nn.Parameter(bound * torch.empty(members, *mask.shape).uniform_(-1, 1))
        self.bias = nn.Parameter(bound * torch.empty(members, len(mask), 1).uniform_(-1, 1))

    def forward(self, x: Tensor, units: slice = slice(None)) -> Tensor:
        """The chosen outputs, from as many of the first inputs as `x` holds."""
        weight, mask = self.weight[:, units, : x.shape[1]], self.mask[units, : x.shape[1]]
        return torch.baddbmm(self.bias[:, units], weight * mask, x)


class Autoregressive(DownDensity):
    """An average of networks that each give every column a Gaussian mixture, given those before it.

    A member is a masked residual network (Germain et al., 2015; Uria, Murray and Larochelle, 2013)
    with its own order of the columns. It sees each column both as it is and whitened against those
    before it, which lays near-linear relations open. Its units are sorted by the last column that
    they see, so a draw computes each unit once, and costs no more than a density does.

    Args:
        features: The dimension d of the points, conditions included.
        given: How many columns, from the first, are conditions. Densities are conditional on them.
        members: The number of networks.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        components: Gaussians in each column's mixture.
        steps: Gradient steps at most. Small tables take fewer: see `epochs`.
        epochs: Passes over the training points at most.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay.

    Example:
        >>> Autoregressive(2).sample(5).shape
        torch.Size([5, 2])
    """

    order: Tensor
    whitening: Tensor

    def __init__(
        self,
        features: int,
        given: int = 0,
        members: int = 4,
        width: int = 96,
        depth: int = 3,
        components: int = 6,
        steps: int = 2500,
        epochs: int = 35,
        learning_rate: float = 0.03,
        weight_decay: float = 0.02,
    ) -> None:
        super().__init__(features)
        require_positive(members=members, width=width, depth=depth, components=components)
        self.given, self.members, self.components = given, members, components
        self.experts = members
        self.descent = Descent(steps, epochs, learning_rate, weight_decay)
        d = features - given
        orders = [torch.randperm(d) for _ in range(members)]
        orders[1::2] = [order.flip(0) for order in orders[:-1:2]]
        order = torch.cat([torch.arange(given).expand(members, -1), given + torch.stack(orders)], 1)
        self.register_buffer("order", order)
        self.register_buffer("whitening", torch.eye(features).repeat(members, 1, 1))

        # A degree counts the modelled columns that a unit may see.
        least = 0 if given or d == 1 else 1
        inputs = (torch.arange(features) - given + 1).clamp_min(0).repeat_interleave(2)
        units = least + torch.arange(width) * (d - least) // width
        columns = torch.arange(d)
        self._ends = [int((units <= column).sum()) for column in columns]
        self.first = _MaskedLayers(members, units[:, None] >= inputs, gain=_GAIN)
        inner = units[:, None] >= units
        self.inner = nn.ModuleList(_MaskedLayers(members, inner) for _ in range(depth - 1))
        outputs = columns.repeat_interleave(3 * components)
        self.last = _MaskedLayers(members, outputs[:, None] >= units, gain=0.1)
        self.shift = _MaskedLayers(members, columns[:, None] >= inputs, gain=0.0)
        start = self.last.bias.data.view(members, d, 3, components)
        start[:, :, 1] = 3 * (torch.arange(components) + 0.5) / components - 1.5
        start[:, :, 2] = 0.7

    def log_prob(self, x: Tensor) -> Tensor:
        return self.with_experts(x)[0]

    def with_experts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        each = torch.cat([self._log_probs(rows) for rows in chunks(x, self._chunk)], 1)
        return each.logsumexp(0) - math.log(self.members), each.T

    def sample(self, count: int) -> Tensor:
        return self.sample_given(self.last.bias.new_empty(count, 0))

    def sample_given(self, given: Tensor) -> Tensor:
        """One draw for each row of (N, given) conditions, as whole (N, features) points."""
        if not len(given):
            return given.new_empty(0, self.features)
        # Each member takes an equal share of the rows, which are dealt out at random.
        share = math.ceil(len(given) / self.members)
        places = torch.randperm(share * self.members, device=given.device)
        dealt = given[places % len(given)].unflatten(0, (self.members, share))
        noise = given.new_empty(self.members, share, self.features - self.given, 2).uniform_()
        return self.transform(dealt, noise).flatten(0, 1)[places.argsort()[: len(given)]]

    @without_autocast
    @torch.no_grad()
    def transform(self, given: Tensor, noise: Tensor) -> Tensor:
        """Each member's (members, N, features) draws, from uniform noise.

        Args:
            given: The (members, N, given) conditions.
            noise: (members, N, modelled columns, 2) numbers in [0, 1). The first of a pair picks a
                component and the second a quantile of it.
        """
        pieces = zip(given.split(self._chunk, 1), noise.split(self._chunk, 1), strict=True)
        x = torch.cat([self._draw(c.mT, u.permute(2, 3, 0, 1)) for c, u in pieces], 2)
        return x.gather(1, self.order.argsort(1)[..., None].expand_as(x)).mT

    def fit(self, train: Tensor, val: Tensor, embed: Embed | None = None) -> None:
        """Fit it, together with any map of the points that embeds their conditions."""

        def score(done: float) -> float:
            return held_out_score(self, embed(val) if embed else val)

        self._whiten(train[:, self.given - self.features :] if embed else train)
        maximise_likelihood(
            "autoregressive", self, self._log_probs, train, score, self.descent, embed
        )

    def _whiten(self, last: Tensor) -> None:
        """From the last columns of the points. A summary before them is yet to be learnt."""
        eye = torch.eye(self.features, dtype=torch.float64, device=last.device)
        moments, first = eye.clone(), self.features - last.shape[1]
        moments[first:, first:] = last.T.double() @ last.double() / len(last)
        moments += max(1e-6, 1 / len(last) ** 2) * eye
        ordered = moments[self.order[:, :, None], self.order[:, None]]
        self.whitening.copy_(torch.linalg.cholesky(ordered).inverse().tril())

    @property
    def _chunk(self) -> int:
        return _CHUNK if self.order.is_cpu else 64 * _CHUNK

    @without_autocast
    def _log_probs(self, x: Tensor) -> Tensor:
        """The (members, N) log-densities."""
        x = x.T[self.order]
        white = self.whitening @ x
        inputs = torch.stack([x, white], 2).flatten(1, 2)
        hidden = self.first(inputs)
        for layer in self.inner:
            hidden = hidden + layer(silu(hidden))
        logits, mean, log_precision = self._mixtures(self.last(silu(hidden)))
        residual = (white[:, self.given :] - self.shift(inputs))[:, :, None]
        each = logits.log_softmax(2) + log_precision
        each = each - ((residual - mean) * log_precision.exp()).square() / 2
        # Without the floor, denormal numbers would slow a CPU down many times.
        each = torch.maximum(each, each.detach().amax(2, keepdim=True) - 30)
        slopes = self.whitening.diagonal(dim1=1, dim2=2)[:, self.given :, None]
        return (each.logsumexp(2) + (slopes / math.sqrt(2 * math.pi)).log()).sum(1)

    def _mixtures(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, means and log-precisions, each of shape (members, columns, components, N)."""
        logits, mean, log_precision = outputs.unflatten(1, (-1, 3, self.components)).unbind(2)
        return logits, mean, log_precision.clamp(*_LOG_PRECISIONS)

    def _draw(self, given: Tensor, noise: Tensor) -> Tensor:
        members, _, count = given.shape
        x = torch.cat([given, given.new_zeros(members, len(noise), count)], 1)
        inputs = torch.stack([x, self.whitening @ x], 2)
        active = x.new_empty(1 + len(self.inner), members, self._ends[-1], count)
        size, done = 3 * self.components, 0
        for column, (end, (pick, level)) in enumerate(zip(self._ends, noise, strict=True)):
            at = self.given + column
            known, new = inputs[:, :at].flatten(1, 2), slice(done, end)
            hidden = self.first(known, new)
            for depth, layer in enumerate(self.inner):
                active[depth, :, new] = silu(hidden)
                hidden = hidden + layer(active[depth, :, :end], new)
            active[-1, :, new], done = silu(hidden), end
            outputs = self.last(active[-1, :, :end], slice(column * size, (column + 1) * size))
            logits, mean, log_precision = (part[:, 0] for part in self._mixtures(outputs))
            chosen = (logits.softmax(1).cumsum(1)[:, :-1] < pick[:, None]).sum(1, keepdim=True)
            normal = torch.special.ndtri(level.clamp(1e-7, 1 - 1e-7))[:, None]
            value = mean.gather(1, chosen) + normal / log_precision.gather(1, chosen).exp()
            white = value + self.shift(known, slice(column, column + 1))
            row = self.whitening[:, at, None]
            x[:, at, None] = (white - row[..., :at] @ x[:, :at]) / row[..., at, None]
            inputs[:, at] = torch.cat([x[:, at, None], white], 1)
        return x
