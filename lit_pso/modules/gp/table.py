"""What the GPs on tables share: their parts, their warm start and their training step."""

import copy
import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel, RQKernel
from lightning.pytorch import Callback
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.optim import JointOptimizer
from lit_pso.core.progress import tracked
from lit_pso.core.spec import as_factory, is_default
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.data.scaling import InputScaling
from lit_pso.gp import KMeansPlacement
from lit_pso.gp.blocks import Covariance, covariance_kinds
from lit_pso.gp.closed_form import Statistics
from lit_pso.gp.exact import LEAST_NOISE, Exact, Rows
from lit_pso.gp.kernels import keep_within_priors, log_prior
from lit_pso.gp.natural import natural_and_adam
from lit_pso.gp.noise import Noise
from lit_pso.gp.noise_search import Likelihood
from lit_pso.gp.passes import Pass
from lit_pso.gp.replicates import count_distinct
from lit_pso.gp.search import fit_hyperparameters, hold_then_fall
from lit_pso.gp.structure import Structure, StructuredKernel
from lit_pso.modules.base import BaseModule
from lit_pso.modules.closed_form import total
from lit_pso.modules.gp.reporting import StepTimer, report_elbo
from lit_pso.modules.gp.start import START_ROWS, place_points, search_structure

HELD_OUT_ROWS = 8192  # The most that a calibration reads.
_CHUNK = 2048

log = logging.getLogger(__name__)


class GPModule(BaseModule):
    """A SOLVE-GP on standardised inputs. A subclass supplies the likelihood.

    Before training, exact GPs on subsets of the rows choose the kernel's structure and its
    hyperparameters, and the inducing points are placed. One pass then gives q in closed form. With
    no `steps` that pass is the fit's only epoch, and otherwise it is where the steps start from.

    Args:
        inducing: The points in each block: [M] is SVGP and [M, M] is SOLVE-GP. A table with fewer
            different rows fills the blocks in order, as far as they go.
        kernel: Any GPyTorch kernel. It gets a learnt scale, and a class gets a lengthscale for
            each input.
        covariance: The form of q's covariance, for all blocks or for each. [full, prior] is ODVGP.
        float64: Compute in double precision. Factorisations always do.
        placement: How the inducing points are chosen.
        hyper_steps: Steps on the hyperparameters, before there are inducing points. It may be 0.
        hyper_rows: Rows in each of those steps, however many devices there are.
        hyper_lr: Their learning rate.
        steps: Gradient steps on the ELBO, which move q, the points and the hyperparameters.
        lr: Their learning rate.
        natural_lr: The size of q's natural-gradient steps. None trains q with Adam too.
        calibrate: Correct the model's confidence on validation rows, and a regression's average.
        search: Try several starts and, for the default kernel, trends, seasons and further parts.
        closed_form: Whether the steps start from q in closed form, and a regression's end with it.
            Otherwise they start from the prior.

    Attributes:
        inputs: The columns that the GP sees.
        gp: The GPyTorch model, a `lit_pso.gp.SparseGP`, in standardised units.
    """

    adjustable = frozenset(
        {"hyper_steps", "hyper_rows", "hyper_lr", "steps", "lr", "natural_lr", "lr_scheduler"}
    )
    needs_full_precision = True
    structure: Tensor
    lr: float
    wanted_likelihood: Likelihood = "gaussian"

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
        search: bool = True,
        closed_form: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(hyper_steps=hyper_steps or None, hyper_rows=hyper_rows, hyper_lr=hyper_lr)
        require_positive(steps=steps or None, lr=lr, natural_lr=natural_lr)
        if not (steps or closed_form):
            raise UserError("Without the closed form, q needs gradient steps. Give --model.steps.")
        if search and not hyper_steps:
            raise UserError("The search needs hyper_steps. Raise them, or set search to false.")
        self.inducing, self.covariance = list(inducing), covariance_kinds(inducing, covariance)
        self._make_kernel, self._float64, self.placement = as_factory(kernel), float64, placement
        self.hyper_steps, self.hyper_rows, self.hyper_lr = hyper_steps, hyper_rows, hyper_lr
        self.steps, self.lr, self.natural_lr, self.calibrates = steps, lr, natural_lr, calibrate
        self.search, self._structured = search, search and is_default(kernel, RQKernel)
        self.closed_form = closed_form
        self._pass: Pass | None = None
        self._has_new_rows = False
        self._resting: set[str] = set()

    # Training.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self._pass:  # With no `steps`, a batch only adds to the sums that `calibrate` solves.
            self._pass.add(self.regressed(self.scaled_rows(batch)))
            return self.no_loss()
        with self.guard(self.device):
            rows, count = self.scaled_rows(batch), self.data.train_rows
            elbo = self.elbo(rows.x, rows.y, count)
            report_elbo(self, elbo, [self.gp.variational_strategy.q.block_divergences])
            return -elbo - log_prior(self.gp.covar_module) / count

    @abstractmethod
    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        """A batch's estimate of the ELBO per row, for scaled inputs and a table of `rows` rows."""

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        """Natural gradients for q, and Adam for the rest."""
        q, rows = self.gp.variational_strategy.q, self.data.train_rows
        return JointOptimizer(*natural_and_adam(parameters, q, rows, self.lr, self.natural_lr))

    def lr_factor(self, done: float) -> float:
        return hold_then_fall(done)

    def validation_interval(self, steps: int) -> int:
        return math.ceil(steps / 4)

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), *[StepTimer()] * bool(self.steps)]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._pass = None if self.steps else self.new_pass()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        keep_within_priors(self.gp.covar_module)
        super().on_train_batch_end(outputs, batch, batch_idx)

    def calibrate(self, val: Batch) -> float | None:
        if self._pass:
            sums = Statistics(*total(self._pass.sums, self.process_group))
            sums.solve(self.gp.variational_strategy.q, self.noise)
        score = self.calibrated_score(self.prepared(val[:HELD_OUT_ROWS]).once())
        return score if self.steps else None

    @abstractmethod
    def calibrated_score(self, held_out: Rows) -> float:
        """Correct the model's confidence if it `calibrates`, and give the mean log-likelihood."""

    def on_train_end(self) -> None:
        super().on_train_end()
        self._pass = None

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._rest()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        self._rest()

    def _rest(self) -> None:
        """Freeze the weights until the next fit, so that predictions share one factorisation."""
        self._resting |= {name for name, p in self.named_parameters() if p.requires_grad}
        self.requires_grad_(False)

    # Before training.

    def build_gp(self, schema: Schema, outputs: int | None, noises: int) -> None:
        """Make a GP with the given numbers of latent functions and of noise variances."""
        dtype = torch.float64 if self._float64 else torch.float32
        self.inputs, self.scaling, self.outputs = schema, InputScaling(schema.features), outputs
        register_optional(self, "structure")
        self.log_noise = nn.Parameter(torch.zeros(noises, dtype=dtype), bool(self.steps))
        if self._structured:
            kernel = StructuredKernel(schema.features, Structure())
        else:
            kernel = gp.scaled_kernel(schema.features, self._make_kernel)
        self._fixed = {name for name, raw in kernel.named_parameters() if not raw.requires_grad}
        point = torch.zeros(1, schema.features, dtype=dtype)
        self.gp = gp.SparseGP(kernel, [point], outputs, self.covariance[:1])
        self._freeze_if_closed_form()

    def setup(self, stage: str) -> None:
        while stage == "fit" and self._resting:
            self.get_parameter(self._resting.pop()).requires_grad_(True)
        before = self.progress.checksum
        super().setup(stage)
        self._has_new_rows |= before not in (None, self.progress.checksum)

    def initialise(self, train: Batch) -> None:
        """Scale the inputs, search for the model's structure, and make room for the points."""
        x = self.features(train).x
        self.scaling.fit(x)
        once = self.regressed(self._on_device(self.features(train[:START_ROWS]))).once()
        self.adopt(search_structure(self, x, once))
        self._make_room(train)

    def start(self) -> None:
        """A closed form keeps its prior for new rows, and places its points among them."""
        if self.started and self._has_new_rows and not self.steps:
            log.warning(
                "Warning: a GP in closed form keeps its kernel, but forgets its earlier rows, and "
                "has no learning rate. To add rows, give it the old and the new ones together."
            )
            self._set_up(self.start_posterior, self.data.split("train"), self.data.split("val"))
        self._has_new_rows = False
        super().start()

    def warm_start(self, train: Batch, val: Batch) -> None:
        model, table = self.exact, self.regressed(self.prepared(train[:START_ROWS])).once()
        settings = self.hyper_rows, self.hyper_steps, self.hyper_lr
        fit_hyperparameters(model, table, *settings, searched=self._structured)
        self.adopt(model)
        self.start_posterior(train, val)

    def start_posterior(self, train: Batch, val: Batch) -> None:
        """Place the inducing points, and set q as far as the training needs it to start from."""
        self._make_room(train)
        place_points(self, train)

    # The model.

    @property
    def noise(self) -> Tensor:
        """The noise variances of the regression, in standardised units."""
        return self.log_noise.exp() + LEAST_NOISE

    @property
    def noise_model(self) -> Noise:
        """How the closed form takes the `regressed` targets to scatter around f."""
        return Noise()

    @property
    def exact(self) -> Exact:
        """A trainable copy of the model's prior and noise, for exact inference on a few rows."""
        parts = copy.deepcopy((self.gp.covar_module, self.gp.mean_module, self.log_noise))
        model = Exact(*parts, self.noise_model).requires_grad_()
        for name in self._fixed:
            model.kernel.get_parameter(name).requires_grad_(False)
        return model

    def adopt(self, model: Exact) -> None:
        """Take the values of a model's prior and noise."""
        if isinstance(model.kernel, StructuredKernel):
            self.structure = self.structure.new_tensor(model.kernel.structure)
            self._grow(model.kernel.structure)
        self.gp.covar_module.load_state_dict(model.kernel.state_dict())
        self.gp.mean_module.load_state_dict(model.mean.state_dict())
        self.log_noise.copy_(model.log_noise)

    def use_points(self, points: Tensor) -> None:
        """Keep the prior, and start q afresh on these points, which fill the blocks in order."""
        ends = torch.tensor(self.inducing, device="cpu").cumsum(0)
        blocks = [block for block in points.tensor_split(ends) if len(block)]
        covariance = self.covariance[: len(blocks)]
        with points.device:
            model = gp.SparseGP(self.gp.covar_module, blocks, self.outputs, covariance)
        model.mean_module = self.gp.mean_module
        self.gp = model.train(self.gp.training)
        self._freeze_if_closed_form()

    def new_pass(self) -> Pass:
        """Empty sums for the closed form."""
        return Pass(self.gp, self.noise_model, self.noise)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of f at scaled inputs, with shape (N,) or (N, C)."""
        strategy = self.gp.variational_strategy
        projections = map(strategy.project, x.split(_CHUNK))
        parts = [
            (strategy.q.function_mean(p), strategy.q.function_variance(p)) for p in projections
        ]
        mean, variance = (torch.cat(part, -1).movedim(-1, 0) for part in zip(*parts, strict=True))
        return mean, variance

    # From a table's rows to the GP's.

    def scaled(self, x: Tensor | ArrayLike) -> Tensor:
        """(N, features) inputs in the coordinates that `gp` works in."""
        x = self.rows(x)
        if x.ndim != 2:
            raise UserError(f"Expected rows of shape (N, {x.shape[-1]}), not {tuple(x.shape)}.")
        return self.scaled_features(x)

    def scaled_features(self, x: Tensor) -> Tensor:
        """The same for the `x` of `features`."""
        return self.scaling(x.to(self.device)).to(self.log_noise.dtype)

    def scaled_rows(self, batch: Batch) -> Rows:
        """A training batch, with its inputs scaled."""
        assert batch.y is not None
        return Rows(self.scaled(batch.x), batch.y, batch.weight)

    def features(self, rows: Batch) -> Batch:
        """Rows of a split, with the GP's own inputs as `x`, unscaled."""
        return rows

    def prepared(self, rows: Batch) -> Rows:
        """Rows of a split on this device, with their inputs scaled."""
        unscaled = self._on_device(self.features(rows))
        return unscaled._replace(x=self.scaled_features(unscaled.x))

    def batches(self, rows: Batch) -> Iterator[Rows]:
        """The same in batches, for a pass in closed form."""
        features = self.features(rows)
        for start in tracked(range(0, len(rows), _CHUNK), "closed form"):
            part = self._on_device(features[start : start + _CHUNK])
            yield self.regressed(part._replace(x=self.scaled_features(part.x)))

    def regressed(self, rows: Rows) -> Rows:
        """The rows with the (N, C) targets that `noise_model` is about."""
        return rows

    def _on_device(self, features: Batch) -> Rows:
        rows = features.to(self.device)
        assert rows.y is not None
        return Rows(rows.x, rows.y, rows.weight, rows.group)

    # A state dict decides the kernel's structure and the number of points.

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(state_dict, *args, **kwargs)
        if not self.started and self._data and self.trainer.state.fn == "fit":
            self._make_room(self.data.split("train"))  # Format 2 began on a few points.
        return result

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state.pop(f"{prefix}placed", None)  # Formats 1 and 2 held the points twice.
        self._grow(Structure.of(state.get(f"{prefix}structure", self.structure[:0])))
        self._resize(len(state[f"{prefix}gp.variational_strategy.inducing_points"]))
        super()._load_from_state_dict(state, prefix, *args)

    def _grow(self, structure: Structure) -> None:
        kernel = self.gp.covar_module
        if isinstance(kernel, StructuredKernel) and structure != kernel.structure:
            self.gp.covar_module = kernel.grown(self.inputs.features, **structure._asdict())
            self._freeze_if_closed_form()

    def _make_room(self, train: Batch) -> None:
        self._resize(min(sum(self.inducing), count_distinct(self.features(train[:START_ROWS]).x)))

    def _resize(self, count: int) -> None:
        if count != len(points := self.gp.variational_strategy.inducing_points):
            self.use_points(points.new_zeros(count, points.shape[1]))

    def _freeze_if_closed_form(self) -> None:
        if not self.steps:
            self.gp.requires_grad_(False)
