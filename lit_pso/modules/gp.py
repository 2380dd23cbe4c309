"""What the GP models share: their parts, and the phases that fit them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.spec import as_factory
from lit_pso.data import Batch, Schema
from lit_pso.data.scaling import InputScaling
from lit_pso.gp import KMeansPlacement
from lit_pso.gp.blocks import Covariance, covariance_kinds
from lit_pso.gp.closed_form import Statistics
from lit_pso.gp.kernels import keep_within_priors
from lit_pso.gp.natural import natural_and_adam
from lit_pso.gp.replicates import first_copies, has_replicates
from lit_pso.loop.phased import PhasedModule
from lit_pso.loop.sums import ShardedSums

Rows = tuple[Tensor, Tensor]

# Until the inducing points are placed, the model is a sketch: this many rows serve as its points.
_SKETCH_POINTS = 256
_SAMPLE_ROWS = 8192  # The rows that starting values, the sketch and the calibration look at.
_ROUNDS = 4
_LEAST_NOISE = 1e-6


def _hold_then_fall(done: float) -> float:
    return min(1.0, 2 * (1 - done))


class GPModule(PhasedModule):
    """A SOLVE-GP on standardised inputs. A subclass supplies the likelihood.

    A fit learns the hyperparameters from the exact evidence of random subsets, places the inducing
    points, and sets q in closed form in one pass. Gradient steps on the ELBO may follow.

    Args:
        inducing: The points in each block: [M] is SVGP and [M, M] is SOLVE-GP. A table with fewer
            different rows fills the blocks in order, as far as they go.
        kernel: Any GPyTorch kernel. It gets a learnt scale, and a class gets a lengthscale for
            each input.
        covariance: The form of q's covariance, for all blocks or for each. [full, prior] is ODVGP.
        float64: Compute in double precision. Factorisations always do.
        placement: How the inducing points are chosen.
        hyper_steps: Steps on the hyperparameters, before there are inducing points.
        hyper_rows: Rows in each of those steps, however many devices there are.
        hyper_lr: Their learning rate.
        steps: Gradient steps on the ELBO, which move q, the points and the hyperparameters.
        lr: Their learning rate.
        natural_lr: The size of q's natural-gradient steps. None trains q with Adam too.
        calibrate: Correct the model's confidence on validation rows.

    Attributes:
        gp: The GPyTorch model, a `lit_pso.gp.SparseGP`, in standardised units.
    """

    adjustable = frozenset(
        {"hyper_steps", "hyper_rows", "hyper_lr", "steps", "lr", "natural_lr", "lr_scheduler"}
    )
    main_phase = "gradient steps"
    needs_full_precision = True
    placed: Tensor

    def __init__(
        self,
        inducing: Sequence[int],
        kernel: Callable[[], Kernel],
        covariance: Covariance | Sequence[Covariance],
        float64: bool,
        placement: gp.Placement = KMeansPlacement(),  # noqa: B008
        hyper_steps: int = 60,
        hyper_rows: int = 1024,
        hyper_lr: float = 0.15,
        steps: int = 0,
        lr: float = 0.03,
        natural_lr: float | None = 0.1,
        calibrate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(hyper_steps=hyper_steps, hyper_rows=hyper_rows, hyper_lr=hyper_lr)
        require_positive(steps=steps or None, lr=lr, natural_lr=natural_lr)
        self.inducing, self.covariance = list(inducing), covariance_kinds(inducing, covariance)
        self._make_kernel, self._float64, self.placement = as_factory(kernel), float64, placement
        self.hyper_steps, self.hyper_rows, self.hyper_lr = hyper_steps, hyper_rows, hyper_lr
        self.steps, self.lr, self.natural_lr, self.calibrate = steps, lr, natural_lr, calibrate

    @abstractmethod
    def regression_targets(self, y: Tensor) -> Tensor:
        """The values that the closed form regresses f on, for a batch's targets."""

    @abstractmethod
    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        """A batch's estimate of the ELBO per row, for scaled inputs and a table of `rows` rows."""

    @abstractmethod
    def recalibrate(self, held_out: Batch) -> None:
        """Fit the correction to the model's confidence."""

    def build_gp(self, schema: Schema, outputs: int | None, noises: int) -> None:
        """Make a GP with the given numbers of latent functions and of noise variances."""
        dtype = torch.float64 if self._float64 else torch.float32
        self.scaling, self.outputs = InputScaling(schema.features), outputs
        self.log_noise = nn.Parameter(torch.zeros(noises, dtype=dtype))
        points = torch.zeros(sum(self.inducing), schema.features, dtype=dtype)
        self.register_buffer("placed", points)
        kernel = gp.scaled_kernel(schema.features, self._make_kernel)
        self._frozen = [name for name, raw in kernel.named_parameters() if not raw.requires_grad]
        self.gp = gp.SparseGP(kernel, [points[:1]], outputs, self.covariance[:1])

    def initialise(self, train: Batch) -> None:
        self.scaling.fit(train.x)
        x, y = self.training_input(train[:_SAMPLE_ROWS])
        targets = self.regression_targets(y).to(x)
        gp.initialize_kernel(self.gp.covar_module, x, targets)
        self.log_noise.data.fill_((0.1 * self.gp.covar_module.outputscale.detach()).log())
        self._use_points(x[: min(_SKETCH_POINTS, self.inducing[0])])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.requires_grad_(stage == "fit")
        for name in self._frozen if self.is_built else ():
            self.gp.covar_module.get_parameter(name).requires_grad_(False)

    def on_train_batch_end(self, *args: Any) -> None:
        keep_within_priors(self.gp.covar_module)

    def teardown(self, stage: str) -> None:
        """Outside a fit the weights are frozen, so that predictions share one factorisation."""
        super().teardown(stage)
        self.requires_grad_(False)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        self.requires_grad_(False)

    @property
    def noise(self) -> Tensor:
        """The noise variances of the regression, in standardised units."""
        return self.log_noise.exp() + _LEAST_NOISE

    def scaled(self, x: Tensor | ArrayLike) -> Tensor:
        """(N, features) inputs in the coordinates that `gp` works in."""
        x = self.rows(x, self.schema.feature_names)
        if x.ndim != 2:
            raise UserError(f"Expected rows of shape (N, {x.shape[-1]}), not {tuple(x.shape)}.")
        return self.scaling(x).to(self.placed.dtype)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of f at scaled inputs, with shape (N,) or (N, C)."""
        strategy = self.gp.variational_strategy
        projections = map(strategy.project, x.split(2048))
        parts = [
            (strategy.q.function_mean(p), strategy.q.function_variance(p)) for p in projections
        ]
        mean, variance = (torch.cat(part, -1).movedim(-1, 0) for part in zip(*parts, strict=True))
        return mean, variance

    def training_input(self, batch: Batch) -> Rows:
        assert batch.y is not None
        return self.scaled(batch.x), batch.y.to(self.device)

    def phases(self) -> list[Phase]:
        train = self.data.split("train")
        wanted = sum(self.inducing)
        count = min(wanted, len(train.x[: max(_SAMPLE_ROWS, 4 * wanted)].unique(dim=0)))
        closed_form = self.closed_form_phase(start=lambda: self._use_points(self.placed[:count]))
        phases = [
            self._hyperparameter_phase(train),
            self._placement_phase(train, count),
            closed_form,
        ]
        return [*phases, self._gradient_phase(self.data.train_rows)] if self.steps else phases

    def closed_form_phase(self, start: Callable[[], None] = lambda: None) -> Phase:
        """One pass that sums what q depends on. Cut short, q is that of the rows seen so far."""
        sums = ShardedSums(
            lambda: Statistics.zeros(self.gp.variational_strategy.q), self.team, self.device
        )

        @torch.no_grad()
        def add(rows: Rows, index: int) -> None:
            projection = self.gp.variational_strategy.project(rows[0])
            Statistics(*sums.own()).add(projection, self.regression_targets(rows[1]))

        def settle() -> None:
            Statistics(*sums.total()).solve(self.gp.variational_strategy.q, self.noise)
            self._calibrate()

        batches = range(0, self.data.train_rows, self.data.batch_size * self.trainer.world_size)
        return Phase(
            "closed form",
            len(batches),
            add,
            ordered=True,
            start=start,
            settle=settle,
            state=sums.state,
            gather=sums.gather,
        )

    def _hyperparameter_phase(self, train: Batch) -> Phase:
        replicated = has_replicates(*self.training_input(train[:_SAMPLE_ROWS]))

        def step(rows: Rows, index: int) -> Tensor:
            x, targets = rows[0], self.regression_targets(rows[1])
            mask = None if replicated else first_copies(x, targets)
            evidence = gp.exact_evidence(self.gp, x, targets, self.noise, mask)
            self.report({"evidence": evidence.detach(), "noise": self.noise.detach().mean()})
            return -evidence - self._log_prior() / (len(x) if mask is None else mask.sum())

        def optimizers() -> list[Optimizer]:
            parts = *self.gp.covar_module.parameters(), *self.gp.mean_module.parameters()
            return [Adam([*parts, self.log_noise], self.hyper_lr, betas=(0.8, 0.95), fused=True)]

        def settle() -> None:
            x, y = self.training_input(train[:_SAMPLE_ROWS])
            gp.fit_closed_form(self.gp, x, self.regression_targets(y), self.noise)
            self._calibrate()

        return Phase(
            "hyperparameters",
            self.hyper_steps,
            step,
            optimizers,
            _hold_then_fall,
            batch_size=self.hyper_rows,
            shared_rows=True,
            settle=settle,
            guarded=True,
        )

    def _placement_phase(self, train: Batch, count: int) -> Phase:
        rounds = self.placement.rounds(count)

        def place(_: Rows, index: int) -> None:
            done, size = sum(rounds[:index]), rounds[index]
            rows = torch.randperm(len(train), device="cpu")[: self.placement.rows(count)]
            self.placed[done : done + size] = self.placement.extend(
                self.gp.covar_module, self.scaled(train.x[rows]), size, self.placed[:done]
            )

        return Phase("inducing points", len(rounds), place, shared_noise=True)

    def _gradient_phase(self, rows: int) -> Phase:
        def step(batch: Rows, index: int) -> Tensor:
            elbo = self.elbo(*batch, rows)
            self.report({"elbo": elbo.detach()})
            return -elbo - self._log_prior() / rows

        def optimizers() -> list[Optimizer]:
            q = self.gp.variational_strategy.q
            return natural_and_adam(list(self.parameters()), q, rows, self.lr, self.natural_lr)

        return Phase(
            "gradient steps",
            self.steps,
            step,
            optimizers,
            _hold_then_fall,
            round_steps=-(-self.steps // _ROUNDS),
            settle=self._calibrate,
            keep_best=True,
            guarded=True,
        )

    def _calibrate(self) -> None:
        if self.calibrate:
            self.recalibrate(self.data.split("val")[:_SAMPLE_ROWS].to(self.device))

    def _log_prior(self) -> Tensor | float:
        priors = self.gp.named_priors()
        return sum(prior.log_prob(value(part)).sum() for _, part, prior, value, _ in priors)

    def _use_points(self, points: Tensor) -> None:
        """Keep the prior, and start q afresh on these points, which fill the blocks in order."""
        ends = torch.tensor(self.inducing, device="cpu").cumsum(0)
        blocks = [block for block in points.tensor_split(ends) if len(block)]
        covariance = self.covariance[: len(blocks)]
        with points.device:
            model = gp.SparseGP(self.gp.covar_module, blocks, self.outputs, covariance)
        model.mean_module = self.gp.mean_module
        self.gp = model.train(self.training)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        count = len(state[f"{prefix}gp.variational_strategy.inducing_points"])
        if count != len(self.gp.variational_strategy.inducing_points):
            self._use_points(self.placed[:count])
        super()._load_from_state_dict(state, prefix, *args)
