"""The density that PSO fits: a down density, tilted by a surface and normalised."""

import math

import torch
from torch import Tensor, nn

from lit_pso.core.ranges import blunted
from lit_pso.core.solvers import cautious_choice
from lit_pso.core.tensors import chunks, thinned
from lit_pso.pso.down.base import DownDensity
from lit_pso.pso.down.pooling import Components, PooledSurface

_CHUNK = 8192
_RESAMPLED, _RESAMPLED_CELLS = 2**18, 2**23  # Candidates that are resampled at once.
_MAX_CANDIDATES = 256  # For each draw. Where that is too few, MALA does the rest.
_MALA_STEPS = 100


class Tilt(nn.Module):
    """The height d = f - log P^D that a surface adds to the down density.

    No sample constrains the surface far from the data, where it could hide any amount of mass.
    So the tilt is flat outside the data's bounding box, and never above a ceiling. A surface also
    grows overconfident on its training points, so held-out points choose a factor on it.

    Args:
        surface: A network from (N, d) to (N,).
        features: The dimension d.
    """

    low: Tensor
    high: Tensor
    ceiling: Tensor
    strength: Tensor

    def __init__(self, surface: nn.Module, features: int) -> None:
        super().__init__()
        self.surface = surface
        self.register_buffer("low", torch.full((features,), -math.inf))
        self.register_buffer("high", torch.full((features,), math.inf))
        self.register_buffer("ceiling", torch.tensor(math.inf))
        self.register_buffer("strength", torch.tensor(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.strength * self._heights(x).clamp_max(self.ceiling)

    @torch.no_grad()
    def fit_clamps(self, train: Tensor) -> None:
        """Set the box, and a ceiling one nat above the highest of the training points."""
        low, high = train.nan_to_num(math.inf).amin(0), train.nan_to_num(-math.inf).amax(0)
        # The box is rounded, or else the checkpoint would give away each column's extremes.
        margin = 0.1 * (high - low)
        self.low.copy_(blunted(low - margin, margin))
        self.high.copy_(blunted(high + margin, margin))
        self.ceiling.copy_(self._heights(thinned(train, _CHUNK)).max() + 1)

    @torch.no_grad()
    def fit_scale(self, val: Tensor, down: Tensor) -> float:
        """Set the factor that gives held-out points the highest likelihood, given down samples.

        Their mean height counts one standard error lower, so a few lucky points raise no tilt.

        Args:
            val: The (N, d) held-out points.
            down: (1, M, d) down samples for them all, or (N, M, d) for each one's own conditions.

        Returns:
            What the tilt then adds to their mean log-density.
        """
        self.strength.fill_(1)
        at_val, at_down = self(val), self(down.flatten(0, 1)).reshape(down.shape[:2])
        factors = torch.linspace(0, 1.25, 26, dtype=val.dtype, device=val.device)[:, None]
        log_z = (factors[..., None] * at_down).logsumexp(2).mean(1, keepdim=True)
        losses = log_z - math.log(down.shape[1]) - factors * at_val
        best = cautious_choice(losses, errors=1)[1]
        self.strength.copy_(factors[best, 0])
        return -float(losses[best].mean())

    def _heights(self, x: Tensor) -> Tensor:
        size = min(_CHUNK, 16 * _CHUNK // x.shape[1]) if x.is_cpu else _CHUNK
        heights = [self.surface(rows) for rows in chunks(x.clamp(self.low, self.high), size)]
        return torch.cat(heights).flatten().to(x.dtype)


class TiltedDensity(nn.Module):
    """The density p(x) = P^D(x) exp(d(x)) / Z, with Z the mean of exp(d) over down samples.

    Args:
        down: The down density P^D.
        surface: The network behind d.

    Attributes:
        tilt: The network's part of d, and all of it until `pool`.
        pooled: If it is in use, all of d, with the tilt among its features.

    Example:
        >>> from lit_pso.pso import Gaussian
        >>> density = TiltedDensity(Gaussian(1), nn.Linear(1, 1, bias=False))
        >>> density.log_prob(torch.zeros(1, 1)).item()
        -0.9189385...
    """

    log_z: Tensor
    efficiency: Tensor

    def __init__(self, down: DownDensity, surface: nn.Module) -> None:
        super().__init__()
        self.down = down
        self.tilt, self.pooled = Tilt(surface, down.features), PooledSurface()
        self.register_buffer("log_z", torch.tensor(0.0))
        # The effective sample size of the weights exp(d), as a share of the down samples.
        self.register_buffer("efficiency", torch.tensor(1.0))

    def log_prob(self, x: Tensor) -> Tensor:
        """The (N,) normalised log-densities, differentiable in `x`."""
        return torch.add(*self.parts(x))

    def log_tilt(self, x: Tensor) -> Tensor:
        """What the surface adds to the down density's logarithm: d - log Z."""
        return self.heights(x) - self.log_z

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The (N,) values of log P^D and of `log_tilt`, for less than the cost of both."""
        if not self.is_pooled:
            return self.down.log_prob(x), self.log_tilt(x)
        return (at := self._components(x)).log_down, self.pooled(at) - self.log_z

    def heights(self, x: Tensor) -> Tensor:
        """The (N,) values of d."""
        return self.pooled(self._components(x)) if self.is_pooled else self.tilt(x)

    @property
    def is_pooled(self) -> bool:
        """Whether d is more than the tilt."""
        return len(self.pooled.weights) > 0

    @torch.no_grad()
    def pool(self, train: Tensor, val: Tensor, down: Tensor) -> None:
        """Fit the pooled surface to held-out points and down samples. It may keep `train`."""
        self.pooled.fit(train, self._components(val), at_down := self._components(down))
        self.normalise(self.pooled(at_down) if self.is_pooled else at_down.tilt)

    def unpool(self) -> None:
        """Go back to the tilt alone, so that it can be trained further."""
        if self.is_pooled:
            self.pooled = PooledSurface().to(self.log_z.device)

    @torch.no_grad()
    def normalise(self, heights: Tensor) -> None:
        """Estimate Z and the efficiency, from the `heights` of down samples."""
        heights = heights.double()
        self.log_z.copy_(heights.logsumexp(0) - math.log(len(heights)))
        self.efficiency.copy_(1 / heights.softmax(0).square().sum() / len(heights))

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """Draw (count, d) points, by resampling down samples with weights exp(d)."""
        wanted = math.ceil(16 / float(self.efficiency))
        candidates = min(wanted, _MAX_CANDIDATES)
        size = max(1, min(_RESAMPLED, _RESAMPLED_CELLS // self.down.features) // candidates)
        draws = [self._resample(min(size, count - i), candidates) for i in range(0, count, size)]
        return torch.cat([self._mala(x) for x in draws] if wanted > candidates else draws)

    def _components(self, x: Tensor) -> Components:
        return Components(x, self.tilt(x), *self.down.with_experts(x))

    def _resample(self, count: int, candidates: int) -> Tensor:
        """Choose without replacement, as the highest weights after adding Gumbel noise."""
        draws = self.down.sample(count * candidates)
        heights = self.heights(draws)
        keys = heights - torch.empty_like(heights).exponential_().log()
        return draws[keys.topk(count).indices[torch.randperm(count, device=draws.device)]]

    def _mala(self, x: Tensor) -> Tensor:
        """Metropolis-adjusted Langevin moves, with the step size steered to accept 57%."""

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            log_prob, pull_back = torch.func.vjp(self.log_prob, x)[:2]
            return log_prob, pull_back(torch.ones_like(log_prob))[0]

        step = x.new_tensor(0.05)
        log_prob, score = evaluate(x)
        for _ in range(_MALA_STEPS):
            noise = torch.randn_like(x)
            proposal = x + step.square() / 2 * score + step * noise
            new_log_prob, new_score = evaluate(proposal)
            noise_back = noise + step / 2 * (score + new_score)
            log_odds = new_log_prob - log_prob + (noise.square() - noise_back.square()).sum(1) / 2
            accept = torch.rand_like(log_odds).log() < log_odds
            x = torch.where(accept[:, None], proposal, x)
            score = torch.where(accept[:, None], new_score, score)
            log_prob = torch.where(accept, new_log_prob, log_prob)
            step = step * ((accept.float().mean() - 0.57) / 2).exp()
        return x
