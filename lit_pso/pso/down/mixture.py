"""A Gaussian mixture as down density, fitted by expectation-maximisation (EM)."""

import math

import torch
from torch import Tensor

from lit_pso.core.errors import require_positive
from lit_pso.core.precision import without_autocast
from lit_pso.core.progress import tracked
from lit_pso.core.tensors import chunks, resize_buffers, thinned
from lit_pso.pso.down.base import DownDensity
from lit_pso.pso.down.em import Mixtures
from lit_pso.pso.down.stacking import stacking_weights

_CHUNK = 2**19  # Elements of the (rows, components, d) tensor that exist at once on a CPU.
_WORK = 2e9  # A cap on rows x components x d (d + 16), which EM's iteration costs.
_WORTHWHILE = 1.4e9  # The default cap on rows x components x d^3.
_MAX_ROWS = 100_000
_LEAST_ROWS = 5  # The mean of a component with fewer would be nearly somebody's row.
# The share of the rows that each of EM's iterations draws. Too few would miss a rare group.
_LEAST_DRAWN = 2000
_SHARES = [share for share in (0.1, 0.1, 0.1, 0.1, 0.2, 0.4, 1.0) for _ in range(10)]
_PATIENCE = 3  # Sizes in a row that may pass without a gain.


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
        return _log_prob(x, self.log_weight, self.mean, self.whitening)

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

    @without_autocast
    def fit(self, train: Tensor, val: Tensor) -> None:
        d = self.features
        train, val = thinned(train, _MAX_ROWS), thinned(val, _MAX_ROWS)
        largest = self.max_components or min(256, max(12, _WORTHWHILE / (len(train) * d**3)))
        supported = len(train) / max(d + 1, 2 * _LEAST_ROWS)
        most = min(largest, supported, _WORK / (len(train) * d * (d + 16)))
        ladder = {int(base * 2**power) for base in (1, 1.5) for power in range(16)}
        sizes = sorted(size for size in ladder if size <= max(1, most))
        fits, log_probs, best, best_count = [], [], -math.inf, 0
        for size in tracked(sizes, "mixture"):
            fits.append(_fitted(train, size))
            log_probs.append(_log_prob(val, *fits[-1]))
            each = torch.stack(log_probs, 1)
            shares = stacking_weights(each).log()
            if (score := float((each + shares).logsumexp(1).mean())) > best or not best_count:
                best, best_count = score, len(fits)
                log_weights, means, whitenings = zip(*fits, strict=True)
                self.log_weight = torch.cat(list(map(torch.add, shares, log_weights)))
                self.mean, self.whitening = torch.cat(means), torch.cat(whitenings)
            if len(fits) - best_count == _PATIENCE:
                break


@without_autocast
def _log_prob(x: Tensor, log_weight: Tensor, mean: Tensor, whitening: Tensor) -> Tensor:
    """With (K, d, d) upper triangular matrices that make (x - mean) @ whitening standard normal."""
    count, d = mean.shape
    matrix = whitening.permute(1, 2, 0).flatten(1)
    shift = -(mean[:, None] @ whitening).squeeze(1).T.flatten()
    log_scale = whitening.diagonal(dim1=1, dim2=2).log().sum(1)
    offset = log_weight + log_scale - d * math.log(2 * math.pi) / 2
    size = max(16, (_CHUNK if x.is_cpu else 128 * _CHUNK) // (max(count, d) * d))
    whites = (torch.addmm(shift, rows, matrix).unflatten(1, (d, count)) for rows in chunks(x, size))
    return torch.cat([(offset - white.square().sum(1) / 2).logsumexp(1) for white in whites])


def _fitted(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """The parameters of `_log_prob` for one size, without the components that have too few rows."""
    rows, d = x.shape
    eye = torch.eye(d, dtype=torch.float64, device=x.device)

    def some(count: int) -> Tensor:
        return x[None, torch.randperm(rows, device=x.device)[:count]].double()

    def covariances(scatter: Tensor, mass: Tensor) -> Tensor:
        """They are shrunk towards their average, most where rows are few."""
        average = (scatter.sum(-3, keepdim=True) + eye) / mass.sum()
        return (scatter + d / 4 * average) / (mass + d / 4)

    # It starts from round components on random rows, narrow enough to split the rows among them.
    # One starts on the farthest row, since chance would seldom put one in a small, far group.
    roots, means = eye.expand(1, 1, size, d, d) / size ** (1 / d), some(size)
    means[0, 0] = x[x.norm(dim=1).argmax()]
    mixture, least = Mixtures(eye.new_zeros(1, 1, size), means[None], roots), 20 * size * (d + 1)
    for share in _SHARES if size > 1 else [1]:
        mixture = mixture.improved(some(max(int(share * rows), least, _LEAST_DRAWN)), covariances)
    log_weight, mean, root = mixture.select(0).select(0)
    kept = log_weight >= log_weight.max().clamp(max=math.log((_LEAST_ROWS - 0.5) / rows))
    whitening = torch.linalg.solve_triangular(root[kept], eye, upper=False).mT
    return tuple(part.to(x) for part in (log_weight[kept].log_softmax(0), mean[kept], whitening))
