"""A Gaussian mixture as down density, fitted by expectation-maximisation (EM)."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.precision import without_autocast
from lit_pso.core.solvers import centred_moments, expected_moments
from lit_pso.core.tensors import resize_buffers, thinned
from lit_pso.pso.down import DownDensity
from lit_pso.pso.stacking import stacking_weights

_CHUNK = 2**19  # Elements of the (rows, components, d) tensor that exist at once on a CPU.
_WORK = 2e9  # A cap on rows x components x d (d + 16), which EM's iteration costs.
_WORTHWHILE = 1.4e9  # The default cap on rows x components x d^3.
_MAX_ROWS = 100_000
_LEAST_ROWS = 5  # The mean of a component with fewer would be nearly somebody's row.
_ITERATIONS = 10  # Of EM, in one step.
# The steps that fit one size, each with the share of the rows that its iterations draw.
_SHARES = (0.1, 0.1, 0.1, 0.1, 0.2, 0.4, 1.0)
_STEPS = len(_SHARES)


class _Components(NamedTuple):
    log_weight: Tensor  # (K,)
    mean: Tensor  # (K, d)
    whitening: Tensor  # (K, d, d), upper triangular: (x - mean) @ whitening is standard normal.

    def log_joint(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunks of `x`, each with its (rows, K) log of weight times density."""
        count, d = self.mean.shape
        matrix = self.whitening.permute(1, 2, 0).flatten(1)
        shift = -(self.mean[:, None] @ self.whitening).squeeze(1).T.flatten()
        log_scale = self.whitening.diagonal(dim1=1, dim2=2).log().sum(1)
        offset = self.log_weight + log_scale - d * math.log(2 * math.pi) / 2
        for rows in x.split(max(16, (_CHUNK if x.is_cpu else 128 * _CHUNK) // (max(count, d) * d))):
            white = torch.addmm(shift, rows, matrix).unflatten(1, (d, count))
            yield rows, offset - white.square().sum(1) / 2

    @without_autocast
    def log_prob(self, x: Tensor) -> Tensor:
        return torch.cat([joint.logsumexp(1) for _, joint in self.log_joint(x)])


def _seed_components(x: Tensor, count: int) -> _Components:
    """Round components on randomly chosen rows, narrow enough to split the rows among them."""
    d = x.shape[1]
    mean = x[torch.randperm(len(x), device=x.device)[:count]]
    whitening = count ** (1 / d) * torch.eye(d, dtype=x.dtype, device=x.device)
    return _Components(x.new_full((count,), -math.log(count)), mean, whitening.repeat(count, 1, 1))


@without_autocast
def _improve(components: _Components, x: Tensor) -> _Components:
    """One EM iteration. Covariances are shrunk towards their average, most where rows are few."""
    each = (expected_moments(joint, rows) for rows, joint in components.log_joint(x))
    mass, mean, scatter = centred_moments(functools.reduce(torch.add, each))
    d = x.shape[1]
    eye = torch.eye(d, device=x.device)
    prior_rows = d / 2
    prior = (scatter.sum(0) + eye) / len(x) / 2
    root = torch.linalg.cholesky((scatter + prior_rows * prior) / (mass + prior_rows / 2))
    whitening = torch.linalg.solve_triangular(root, eye.double(), upper=False).mT
    parts = (mass.flatten() / mass.sum()).log(), mean.squeeze(1), whitening
    return _Components(*(part.to(x.dtype) for part in parts))


def _without_small(components: _Components, share: float) -> _Components:
    """The largest component, and those with at least this share of the weight."""
    kept = components.log_weight >= components.log_weight.max().clamp(max=math.log(share))
    log_weight, mean, whitening = (part[kept] for part in components)
    return _Components(log_weight.log_softmax(0), mean, whitening)


class GaussianMixture(DownDensity):
    """Full-covariance mixtures of growing size, averaged with weights from the validation points.

    The sizes run 1, 2, 3, 4, 6, 8, 12, ... until larger ones stop helping. Their average is again
    a Gaussian mixture, and a better one than the best single size.

    Args:
        features: The dimension d.
        max_components: The largest size to try. By default from 256 down to 12 as the table grows
            long and wide, since a network then does better for the time.

    Example:
        >>> GaussianMixture(2).sample(5).shape
        torch.Size([5, 2])
    """

    log_weight: Tensor
    mean: Tensor
    whitening: Tensor

    def __init__(self, features: int, max_components: int | None = None) -> None:
        super().__init__(features)
        require_positive(max_components=max_components)
        self.max_components = max_components
        self.register_buffer("log_weight", torch.zeros(1))
        self.register_buffer("mean", torch.zeros(1, features))
        self.register_buffer("whitening", torch.eye(features)[None])
        self.register_load_state_dict_pre_hook(resize_buffers)

    def log_prob(self, x: Tensor) -> Tensor:
        return _Components(self.log_weight, self.mean, self.whitening).log_prob(x)

    @without_autocast
    def sample(self, count: int) -> Tensor:
        chosen = torch.multinomial(self.log_weight.exp(), count, replacement=True)
        noise = self.mean.new_empty(count, 1, self.features).normal_()
        roots = torch.linalg.inv(self.whitening)
        rows = max(1, 8 * _CHUNK // (self.features * min(self.features, len(roots))))

        def shaped(e: Tensor, k: Tensor) -> Tensor:
            if len(roots) >= self.features:
                return e @ roots[k]
            # A matrix for each draw would be far larger than each component's version of it.
            return (e[:, 0] @ roots).transpose(0, 1).take_along_dim(k[:, None, None], 1)

        pieces = map(shaped, noise.split(rows), chosen.split(rows))
        return self.mean[chosen] + torch.cat(list(pieces)).squeeze(1)

    def phases(self, train: Tensor, val: Tensor) -> list[Phase]:
        d = self.features
        train, val = thinned(train, _MAX_ROWS), thinned(val, _MAX_ROWS)
        largest = self.max_components or min(256, max(12, _WORTHWHILE / (len(train) * d**3)))
        supported = len(train) / max(d + 1, 2 * _LEAST_ROWS)
        most = min(largest, supported, _WORK / (len(train) * d * (d + 16)))
        ladder = {int(base * 2**power) for base in (1, 1.5) for power in range(16)}
        sizes = sorted(size for size in ladder if size <= max(1, most))
        state: dict[str, Any] = {"fits": []}

        def fits() -> list[_Components]:
            return [_Components(*(t.to(train.device) for t in fit)) for fit in state["fits"]]

        def step(batch: Tensor, index: int) -> None:
            rung, within = divmod(index, _STEPS)
            components = fits()[rung] if within else _seed_components(train, sizes[rung])
            rows = max(int(_SHARES[within] * len(train)), 20 * sizes[rung] * (d + 1))
            for _ in range(_ITERATIONS if sizes[rung] > 1 else 1):
                chosen = torch.randperm(len(train), device=train.device)[:rows]
                components = _improve(components, train[chosen])
            if within == _STEPS - 1:
                components = _without_small(components, _LEAST_ROWS / len(train))
            state["fits"][rung:] = [list(components)]

        def average() -> None:
            weights = stacking_weights(torch.stack([fit.log_prob(val) for fit in fits()], 1))
            weighted = zip(fits(), weights.log(), strict=True)
            parts = zip(
                *((w + f.log_weight, f.mean, f.whitening) for f, w in weighted), strict=True
            )
            self.log_weight, self.mean, self.whitening = map(torch.cat, parts)

        phase = Phase(
            "mixture",
            len(sizes) * _STEPS,
            step,
            shared_noise=True,
            round_steps=_STEPS,
            settle=average,
            keep_best=True,
            score=lambda: float(self.log_prob(val).mean()),
            patience=3,
            state=state,
        )
        return [phase]
