"""A fitted `GPRegression` as a BoTorch model. It needs the `botorch` extra."""

from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from linear_operator import to_linear_operator
from torch import Tensor

from lit_pso import training
from lit_pso.core.errors import UserError
from lit_pso.data import TensorData
from lit_pso.gp.linalg import add_diagonal, cholesky, solve_lower
from lit_pso.modules import GPRegression

__all__ = ["SolveGP", "fit"]

_ROWS = "further_inputs", "further_targets", "further_noise"


class SolveGP(Model, FantasizeMixin):
    """The posterior of a regression's f, jointly at any points, and given any further rows.

    Further rows are conditioned on exactly, with the hyperparameters as they are. That costs the
    cube of their number, so fit again after a few thousand.

    Args:
        regression: A fitted model of one target, which is not warped and is no count.
        rows: The (..., n, d) inputs, (..., n, 1) targets and noise variances of the further rows.
    """

    def __init__(
        self, regression: GPRegression, rows: tuple[Tensor, Tensor, Tensor] | None = None
    ) -> None:
        super().__init__()
        if (
            len(regression.schema.targets) != 1
            or regression.noise_model.counts
            or regression.noise_model.knee
        ):
            raise UserError(
                "BoTorch needs a Gaussian posterior of one target. Fit with likelihood='gaussian', "
                "and put several targets' models in a ModelList."
            )
        self.regression = regression.eval().requires_grad_(False)
        for name, tensor in zip(_ROWS, rows or (None, None, None), strict=True):
            self.register_buffer(name, tensor, persistent=False)
        self.likelihood = GaussianLikelihood()  # Only its type tells `fantasize` anything.

    @property
    def rows(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The further rows, on the model's device."""
        inputs, targets, noise = (getattr(self, name) for name in _ROWS)
        return None if inputs is None else (inputs, targets, noise)

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size() if self.rows is None else self.rows[1].shape[:-2]

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Any:
        """The joint Gaussian at each batch of (..., q, d) points, in the data's units."""
        mean, parts = self._project(X)
        covariance = self._covariance(parts, parts)
        if self.rows is not None:
            inputs, targets, noise = self.rows
            known_mean, known = self._project(inputs)
            factor = cholesky(self._covariance(known, known) + noise[..., 0].diag_embed())
            cross = solve_lower(factor, self._covariance(known, parts))
            mean = mean + (cross.mT @ solve_lower(factor, targets - known_mean[..., None]))[..., 0]
            covariance = covariance - cross.mT @ cross
        if isinstance(observation_noise, Tensor) or observation_noise:
            given = observation_noise if isinstance(observation_noise, Tensor) else self._noise(X)
            covariance = covariance + given[..., 0].expand_as(mean).diag_embed()
        jitter = 1e-9 * self.regression.target_scaling.std.square()
        covariance = add_diagonal(covariance.expand(*mean.shape, -1), jitter)
        posterior = GPyTorchPosterior(
            MultivariateNormal(mean.to(X), to_linear_operator(covariance.to(X)))
        )
        return posterior_transform(posterior=posterior, X=X) if posterior_transform else posterior

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> "SolveGP":
        """The model that has also seen (..., n, d) inputs and their (..., n, 1) targets."""
        rows = [X.double(), Y.double(), (self._noise(X) if noise is None else noise).double()]
        for index, old in enumerate(self.rows or ()):
            batch = torch.broadcast_shapes(old.shape[:-2], rows[index].shape[:-2])
            rows[index] = torch.cat(
                [part.expand(*batch, -1, -1) for part in (old, rows[index])], -2
            )
        return SolveGP(self.regression, (rows[0], rows[1], rows[2]))

    def _project(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The (..., q) means; and the scaled points, their features F, and R'F."""
        model, strategy = self.regression, self.regression.gp.variational_strategy
        projection = strategy.project(scaled := model.scaled(x.flatten(0, -2)))
        pairs = zip(strategy.q.blocks, projection.features, strict=True)
        roots = [block.function_root(features).flatten(0, -2) for block, features in pairs]
        parts = scaled, torch.cat(projection.features).T, torch.cat(roots).T
        mean = model.noise_model.in_units(strategy.q.function_mean(projection).T)
        return mean.reshape(x.shape[:-1]), [part.unflatten(0, x.shape[:-1]) for part in parts]

    def _covariance(self, left: list[Tensor], right: list[Tensor]) -> Tensor:
        model, batch = (
            self.regression,
            torch.broadcast_shapes(left[0].shape[:-2], right[0].shape[:-2]),
        )
        prior = model.gp.covar_module(
            *(side[0].expand(*batch, -1, -1) for side in (left, right))
        ).to_dense()
        own = prior - left[1] @ right[1].mT + left[2] @ right[2].mT
        return own * model.variance_scale * model.target_scaling.std.square()

    def _noise(self, x: Tensor) -> Tensor:
        noise = self.regression.predictive(x.detach().flatten(0, -2)).raw.noise
        return noise.reshape(*x.shape[:-1], 1)


def fit(X: Tensor, Y: Tensor, **options: Any) -> SolveGP:
    """A model of (n, d) inputs and (n, 1) targets, n >= 4, in which every row counts.

    Nothing is held out, since a search's best rows are too precious, and too unlike the others, to
    calibrate on. `options` are arguments of `GPRegression`.
    """
    defaults: dict[str, Any] = {"likelihood": "gaussian", "calibrate": False}
    model = GPRegression(**defaults | options)
    with torch.enable_grad():
        training.fit(model, _AllRows(X, Y.double()), enable_progress_bar=False)
    model.trainer = None
    return SolveGP(model.to(X.device))


class _AllRows(TensorData):
    """Every row trains, and some stand in for validation rows as well."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y, 0.0, 0.0, wild="keep", batch_size=1024)

    def make_split(self, name: Any) -> Any:
        return super().make_split("train")[: None if name == "train" else 256]
