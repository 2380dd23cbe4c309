"""Expectation-maximisation (EM) of many Gaussian mixtures at once, each on its own rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

_CHUNK = 2**20  # Numbers of a (mixtures, components, rows) tensor that exist at once.

# The M step's (..., C, d, d) covariances, from the components' scatters and (..., C, 1, 1) masses.
Covariances = Callable[[Tensor, Tensor], Tensor]


class Mixtures(NamedTuple):
    """A batch of mixtures of C Gaussians in d dimensions, in float64.

    Attributes:
        log_weight: (..., C).
        mean: (..., C, d).
        root: (..., C, d, d), the lower Cholesky factors of the covariances.
    """

    log_weight: Tensor
    mean: Tensor
    root: Tensor

    @classmethod
    def fit(cls, x: Tensor, weight: Tensor, size: int, iterations: int, floor: Tensor) -> Self:
        """Fit (B, G) mixtures by EM, from k-means++.

        Args:
            x: G sets of points, (G, N, d).
            weight: B weightings of each set, (B, G, N), in rows.
            size: The number of components.
            iterations: Those of EM.
            floor: The least variance in each set, (G,).
        """
        share, covariances = _seed(x, weight, size), partial(_shrunk, floor)
        first = cls(*_maximise(_moments(share, _products(x), weight), x.shape[-1], covariances))
        return first.improved(x, covariances, iterations - 1, weight) if size > 1 else first

    def improved(
        self, x: Tensor, covariances: Covariances, iterations: int = 1, weight: Tensor | None = None
    ) -> Self:
        """These (B, G) mixtures after iterations of EM on (G, N, d) points of (B, G, N) weights."""
        x, mixtures, d = x.double(), self, x.shape[-1]
        weight = torch.ones_like(x[None, ..., 0]) if weight is None else weight
        width = max(self.log_weight.numel(), len(x) * d * d // 2)
        size = max(16, (_CHUNK if x.is_cpu else 64 * _CHUNK) // width)
        chunks: Iterable[tuple[Tensor, Tensor]] = zip(
            map(_products, x.split(size, 1)), weight.split(size, 2), strict=True
        )
        chunks = list(chunks) if iterations > 1 else chunks
        for _ in range(iterations):
            forms = mixtures._forms()
            moments = torch.zeros_like(forms)
            for products, own in chunks:
                moments += _moments(_responsibilities(forms, products), products, own)
            mixtures = type(self)(*_maximise(moments, d, covariances))
        return mixtures

    @classmethod
    def average(cls, parts: Sequence["Mixtures"], shares: Tensor) -> Self:
        """The mixtures of P mixtures, with (P, ...) shares."""
        weights = [p.log_weight + s.log()[..., None] for p, s in zip(parts, shares, strict=True)]
        means, roots = [p.mean for p in parts], [p.root for p in parts]
        return cls(torch.cat(weights, -1), torch.cat(means, -2), torch.cat(roots, -3))

    def select(self, index: int | slice) -> "Mixtures":
        """Those at an index of the first dimension."""
        return Mixtures(*(part[index] for part in self))

    def marginal(self, columns: slice) -> "Mixtures":
        """The mixtures of some columns alone."""
        rows = self.root[..., columns, :]
        root = torch.linalg.cholesky(rows @ rows.mT)
        return Mixtures(self.log_weight, self.mean[..., columns], root)

    def log_prob(self, x: Tensor) -> Tensor:
        """The (G, N) log-densities of (G, N, d) points, under a batch of G."""
        forms = self._forms()
        size = max(64, _CHUNK // (len(forms) * max(forms.shape[1:])))
        parts = (x,) if torch.compiler.is_exporting() else x.split(size, 1)
        return torch.cat([(forms @ _products(rows).mT).logsumexp(1) for rows in parts], 1)

    def draw(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """Turn (G, N) uniform and (G, N, d) normal noise into draws from a batch of G."""
        edges = self.log_weight.softmax(-1).cumsum(-1)[:, None, :-1]
        own = torch.arange(len(edges), device=edges.device)[:, None]
        chosen = own, (uniform[..., None] > edges).sum(-1)
        return self.mean[chosen] + (self.root[chosen] * normal[..., None, :]).sum(-1)

    def _forms(self) -> Tensor:
        """What `_products` is multiplied by to give each log of weight times density."""
        d = self.mean.shape[-1]
        eye = torch.ones_like(self.mean).diag_embed()
        centring = torch.cat([eye, -self.mean[..., None]], -1)
        white = torch.linalg.solve_triangular(self.root, centring, upper=False)
        i, j = torch.triu_indices(d + 1, d + 1, device=eye.device)
        forms = -(white.mT @ white)[..., i, j] / (1 + (i == j))
        log_scale = self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        forms[..., -1] += self.log_weight - log_scale - d * math.log(2 * math.pi) / 2
        return forms


def _products(x: Tensor) -> Tensor:
    """The upper triangle of [x, 1] [x, 1]' for each point."""
    padded = pad(x, (0, 1), value=1.0).mT.contiguous()
    i, j = torch.triu_indices(padded.shape[-2], padded.shape[-2], device=x.device)
    return (padded.index_select(-2, i) * padded.index_select(-2, j)).mT


def _responsibilities(forms: Tensor, products: Tensor) -> Tensor:
    """The E step: each component's (B, G, C, N) share of each point."""
    joint = torch.einsum("bgcf,gnf->bgcn", forms, products)
    # Without the floor, denormal numbers would slow a CPU's product down many times.
    share = joint.sub_(joint.amax(2, keepdim=True)).clamp_min_(-40).exp_()
    return share.div_(share.sum(2, keepdim=True))


def _moments(share: Tensor, products: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("bgcn,gnf->bgcf", share.mul_(weight[:, :, None]), products)


def _seed(x: Tensor, weight: Tensor, size: int) -> Tensor:
    """A (B, G, C, N) mask of the centres' nearest rows. Each centre is drawn far from the rest."""
    squares, sets = x.square().sum(-1), torch.arange(len(x), device=x.device)
    least, nearest = torch.full_like(weight, 1e6), torch.zeros_like(weight, dtype=torch.long)
    for index in range(size):
        odds = (weight * least).cumsum(-1)
        level = odds[..., -1:] * torch.rand_like(odds[..., -1:])
        row = (odds[..., :-1] < level).sum(-1)
        inner = torch.einsum("bgd,gnd->bgn", x[sets, row], x)
        distance = (squares - 2 * inner + squares[sets, row][..., None]).clamp_min(0)
        nearest, least = nearest.masked_fill(distance < least, index), least.minimum(distance)
    return one_hot(nearest, size).mT.double()


def _maximise(moments: Tensor, d: int, covariances: Covariances) -> tuple[Tensor, Tensor, Tensor]:
    """The M step: the fields of `Mixtures`, from each component's sum of `_products`."""
    i, j = torch.triu_indices(d + 1, d + 1, device=moments.device)
    sums = moments.new_zeros(*moments.shape[:-1], d + 1, d + 1)
    sums[..., i, j] = sums[..., j, i] = moments
    mass = sums[..., -1:, -1:] + 1e-6
    mean = sums[..., :-1, -1:] / mass
    root = torch.linalg.cholesky(covariances(sums[..., :-1, :-1] - mass * mean * mean.mT, mass))
    return mass[..., 0, 0].log().log_softmax(-1), mean[..., 0], root


def _shrunk(floor: Tensor, scatter: Tensor, mass: Tensor) -> Tensor:
    """Covariances that are shrunk towards the components' mean shape, each at its own size."""
    d = scatter.shape[-1]
    least = floor[:, None, None, None] * torch.eye(d, device=mass.device)
    shape = scatter.sum(-3, keepdim=True) / mass.sum(-3, keepdim=True) + least
    size = ((torch.linalg.inv(shape) * scatter).sum((-2, -1), keepdim=True) / d + 1) / (mass + 1)
    prior_rows = d * d / 4 + 0.5
    return (scatter + prior_rows * size * shape) / (mass + prior_rows) + least
