"""A fitted regression as a plain module, which `torch.export` can serve without this package."""

import copy
from dataclasses import replace

import torch
from gpytorch import settings
from torch import Tensor, nn

from lit_pso.core.waits import without_waits
from lit_pso.gp.balance import Balance
from lit_pso.gp.model import SparseGP
from lit_pso.gp.noise import Noise
from lit_pso.gp.predictive import Prediction


class FrozenRegression(nn.Module):
    """From (N, features) rows to the (N, targets) predictive means and variances, noise included.

    The factorisations are done once, so a call only evaluates the kernel and multiplies matrices.

    Args:
        scaling: From rows to the GP's inputs.
        model: The GP.
        noise_model: How the targets scatter.
        noise: The noise variances.
        widening: The calibration's factor on all variances.
        balance: The correction to the means.
    """

    centre: Tensor
    scale: Tensor
    spread: Tensor
    noise: Tensor
    widening: Tensor

    @torch.no_grad()
    def __init__(
        self,
        scaling: nn.Module,
        model: SparseGP,
        noise_model: Noise,
        noise: Tensor,
        widening: Tensor,
        balance: Balance,
    ) -> None:
        super().__init__()
        strategy, parts = model.variational_strategy, (scaling, model.covar_module, balance)
        self.scaling, self.kernel, self.balance = copy.deepcopy(parts)
        pairs = list(zip(strategy.q.blocks, whitening := strategy.whitening(), strict=True))
        roots = [b.function_root(w).expand(len(noise), -1, -1) for b, w in pairs]
        self._noise_model = noise_model
        for name, value in {
            "points": strategy.inducing_points,
            "constant": model.mean_module.constant,
            "whitening": torch.cat(whitening),
            "weights": sum(block.function_mean(w) for block, w in pairs),
            "root": torch.cat(roots, 1),
            "noise": noise,
            "widening": widening,
            "centre": noise_model.centre,
            "scale": noise_model.scale,
            "spread": noise_model.spread,
        }.items():
            self.register_buffer(name, copy.deepcopy(value if value is None else value.detach()))
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.scaling(x).to(self.points)
        with without_waits(), settings.lazily_evaluate_kernels(False):
            cross, prior = self.kernel(self.points, x).to_dense(), self.kernel(x, diag=True)
        residual = (prior - (self.whitening @ cross).square().sum(0)).clamp(min=0)
        variance = residual + (self.root @ cross).square().sum(1)
        marginals = self.constant + (self.weights @ cross).T, variance.T
        own = replace(self._noise_model, centre=self.centre, scale=self.scale, spread=self.spread)
        predicted = Prediction(
            own.predictive(x, *marginals, self.noise, self.widening), self.balance
        )
        return predicted.mean, predicted.stddev.square()
