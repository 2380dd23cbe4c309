"""What the GP models share: their parts, and the phases that fit them."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel, RQKernel
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from lit_pso import gp
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.spec import as_factory, is_default
from lit_pso.core.tensors import register_optional
from lit_pso.data import Batch, Schema
from lit_pso.data.scaling import InputScaling
from lit_pso.gp import KMeansPlacement
from lit_pso.gp.blocks import Covariance, Projection, covariance_kinds
from lit_pso.gp.closed_form import Statistics
from lit_pso.gp.exact import LEAST_NOISE, Exact, Rows
from lit_pso.gp.kernels import keep_within_priors
from lit_pso.gp.natural import natural_and_adam
from lit_pso.gp.noise import Noise
from lit_pso.gp.replicates import first_copies, has_replicates, one_for_each_subject, rows_among
from lit_pso.gp.search import Likelihood, start
from lit_pso.gp.structure import Structure, StructuredKernel
from lit_pso.loop.phased import PhasedModule
from lit_pso.loop.sums import ShardedSums
from lit_pso.loop.verdict import Verdict
from lit_pso.modules.gp_search import POOL_ROWS, SEARCH_ROWS, neighbourly, search_phase

# Until the inducing points are placed, the model is a sketch: this many rows serve as its points.
_SKETCH_POINTS = 256
_SAMPLE_ROWS = 8192  # The rows that starting values, the sketch and the calibration look at.
_ROUNDS = 4


def _hold_then_fall(done: float) -> float:
    return min(1.0, 2 * (1 - done))


class GPModule(PhasedModule):
    """A SOLVE-GP on standardised inputs. A subclass supplies the likelihood.

    A fit finds the model's structure on one subset of the rows, learns its hyperparameters from
    the exact evidence of many, places the inducing points, and sets q in closed form in one pass.
    Gradient steps on the ELBO may follow.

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
        search: Try several starts and, for the default kernel, trends, seasons and further parts.

    Attributes:
        inputs: The columns that the GP sees.
        gp: The GPyTorch model, a `lit_pso.gp.SparseGP`, in standardised units.
    """

    adjustable = frozenset(
        {"hyper_steps", "hyper_rows", "hyper_lr", "steps", "lr", "natural_lr", "lr_scheduler"}
    )
    main_phase = "gradient steps"
    needs_full_precision = True
    placed: Tensor
    structure: Tensor
    wanted_law: Likelihood = "gaussian"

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(hyper_steps=hyper_steps, hyper_rows=hyper_rows, hyper_lr=hyper_lr)
        require_positive(steps=steps or None, lr=lr, natural_lr=natural_lr)
        self.inducing, self.covariance = list(inducing), covariance_kinds(inducing, covariance)
        self._make_kernel, self._float64, self.placement = as_factory(kernel), float64, placement
        self.hyper_steps, self.hyper_rows, self.hyper_lr = hyper_steps, hyper_rows, hyper_lr
        self.steps, self.lr, self.natural_lr, self.calibrate = steps, lr, natural_lr, calibrate
        self.search, self._structured = search, search and is_default(kernel, RQKernel)
        self._replicated = False

    @abstractmethod
    def elbo(self, x: Tensor, y: Tensor, rows: int) -> Tensor:
        """A batch's estimate of the ELBO per row, for scaled inputs and a table of `rows` rows."""

    @abstractmethod
    def recalibrate(self, held_out: Batch) -> None:
        """Fit the correction to the model's confidence."""

    def build_gp(self, schema: Schema, outputs: int | None, noises: int) -> None:
        """Make a GP with the given numbers of latent functions and of noise variances."""
        dtype = torch.float64 if self._float64 else torch.float32
        self.inputs, self.scaling, self.outputs = schema, InputScaling(schema.features), outputs
        register_optional(self, "structure")
        self.log_noise = nn.Parameter(torch.zeros(noises, dtype=dtype))
        points = torch.zeros(sum(self.inducing), schema.features, dtype=dtype)
        self.register_buffer("placed", points)
        if self._structured:
            kernel = StructuredKernel(schema.features, Structure())
        else:
            kernel = gp.scaled_kernel(schema.features, self._make_kernel)
        self._frozen = [name for name, raw in kernel.named_parameters() if not raw.requires_grad]
        self.gp = gp.SparseGP(kernel, [points[:1]], outputs, self.covariance[:1])

    def initialise(self, train: Batch) -> None:
        self.scaling.fit(train.x)
        self._start(self.exact, train)
        self._use_points(self._sketch_points(train))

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
        return self.log_noise.exp() + LEAST_NOISE

    @property
    def law(self) -> Noise:
        """How the closed form takes the targets of `training_input` to scatter around f."""
        return Noise()

    @property
    def exact(self) -> Exact:
        """The model's own prior and noise, for exact inference on a few rows."""
        return Exact(self.gp.covar_module, self.gp.mean_module, self.log_noise, self.law)

    def fresh_exact(self) -> Exact:
        """A copy of `exact`, at the hyperparameters' starting values."""
        return self._start(copy.deepcopy(self.exact), self.data.split("train"))

    def adopt(self, model: Exact) -> None:
        """Take a model's prior and noise. A user's own kernel stays the one that is trained."""
        self.gp.mean_module, self.log_noise = model.mean, model.log_noise
        if isinstance(model.kernel, StructuredKernel):
            self.gp.covar_module = model.kernel
            self.structure = self.structure.new_tensor(model.kernel.structure)
        else:
            self.gp.covar_module.load_state_dict(model.kernel.state_dict())
        self._use_points(self._sketch_points(self.data.split("train")))

    def counted(self, rows: Rows) -> Rows:
        """The rows for an exact GP. A copy counts once, or it would seem to rule out noise."""
        mask = None if self._replicated else first_copies(rows.x, rows.y)
        if rows.group is not None:
            first = one_for_each_subject(rows.x, rows.group)
            mask = first if mask is None else mask & first
        return rows._replace(mask=mask)

    @torch.no_grad()
    def fit_sketch(self) -> None:
        """Make the model usable before its points are placed, from a sample of the rows."""
        rows, strategy = (
            self.scaled_rows(self.data.split("train")[:_SAMPLE_ROWS]),
            self.gp.variational_strategy,
        )
        rows, projection, f = self.regressed(rows), strategy.project(rows.x), None
        for _ in range(self.law.iterations):
            self._add(statistics := Statistics.zeros(strategy.q), projection, rows, f)
            statistics.solve(strategy.q, self.noise)
            f = strategy.q.function_mean(projection).movedim(-1, 0)
        self._calibrate()

    def regressed(self, rows: Rows) -> Rows:
        """The rows with the (N, C) targets that `law` is about."""
        return rows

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

    def training_input(self, batch: Batch) -> tuple[Any, ...]:
        return self.scaled_rows(batch)[: 2 if batch.weight is None else 3]

    def scaled_rows(self, batch: Batch) -> Rows:
        """A batch on this device, with its inputs scaled."""
        assert batch.y is not None
        rows = batch.to(self.device)
        return Rows(self.scaled(rows.x), batch.y.to(self.device), rows.weight, group=rows.group)

    def note_rows(self, verdict: Verdict, train: Batch) -> None:
        """Say so if training rows are among the inducing points, which a checkpoint holds."""
        if held := rows_among(self.placed, self.scaled_rows(train).x):
            verdict.notes.append(
                f"The checkpoint holds the inputs of {held:,} training rows as inducing points, "
                "and reveals their targets. Share it only as you would share the data."
            )

    def phases(self) -> list[Phase]:
        train, wanted = self.data.split("train"), sum(self.inducing)
        count = min(wanted, len(train.x[: max(_SAMPLE_ROWS, 4 * wanted)].unique(dim=0)))
        self._replicated = has_replicates(*self.scaled_rows(train[:_SAMPLE_ROWS])[:2])
        return [
            *([search_phase(self, train)] if self.search or self.wanted_law != "gaussian" else []),
            self._hyperparameter_phase(train),
            self._placement_phase(train, count),
            self.closed_form_phase(start=lambda: self._move_to(self.placed[:count])),
            *self.refinements(),
            *([self._gradient_phase(self.data.train_rows)] if self.steps else []),
        ]

    def refinements(self) -> list[Phase]:
        """Phases between the closed form and the gradient steps."""
        return []

    def closed_form_phase(self, start: Callable[[], None] = lambda: None, **options: Any) -> Phase:
        """One pass that sums what q depends on. Cut short, q is that of the rows seen so far.

        Where the law's sites depend on f, they take the mean of f from before the pass.
        """
        sums = ShardedSums(
            lambda: Statistics.zeros(self.gp.variational_strategy.q), self.team, self.device
        )

        def start_and_remember() -> None:
            start()
            if self.law.iterations > 1:
                sums.state["mean"] = torch.cat(
                    [b.mean for b in self.gp.variational_strategy.q.blocks], -1
                )

        @torch.no_grad()
        def add(batch: tuple[Any, ...], index: int) -> None:
            rows = Rows(*batch)
            projection, f = self.gp.variational_strategy.project(rows.x), None
            if (mean := sums.state.get("mean")) is not None:
                f = (projection.prior_mean + mean.to(rows.x) @ torch.cat(projection.features)).T
            self._add(Statistics(*sums.own()), projection, self.regressed(rows), f)

        def settle() -> None:
            Statistics(*sums.total()).solve(self.gp.variational_strategy.q, self.noise)
            self._calibrate()

        batches = range(0, self.data.train_rows, self.data.batch_size * self.trainer.world_size)
        return Phase(
            "closed form",
            len(batches),
            add,
            ordered=True,
            start=start_and_remember,
            settle=settle,
            state=sums.state,
            gather=sums.gather,
            **options,
        )

    def _add(self, sums: Statistics, projection: Projection, rows: Rows, f: Tensor | None) -> None:
        (targets, variance), weight = self.law.sites(rows.x, rows.y, f, self.noise), rows.weight
        if self.law.iterations > 1:
            weight = self.noise / variance[:, 0] * (1 if weight is None else weight)
        sums.add(projection, targets if self.outputs else targets[:, 0], weight)

    def _hyperparameter_phase(self, train: Batch) -> Phase:
        pool: list[Rows] = []

        def subset(batch: tuple[Any, ...], index: int) -> Rows:
            """The batch, unless the kernel has parts that only near neighbours show."""
            rows = Rows(*batch)
            is_plain = train.weight is None and train.group is None
            if getattr(self.gp.covar_module, "extras", None) or not is_plain:
                pool[:] = pool or [self.scaled_rows(train[:POOL_ROWS])]
                rows = pool[0].take(neighbourly(self.exact, pool[0], self.hyper_rows))
            return self.counted(self.regressed(rows))

        def step(rows: Rows, index: int) -> Tensor:
            evidence = (exact := self.exact).evidence(rows)[0]
            self.report({"evidence": evidence.detach(), "noise": self.noise.detach().mean()})
            count = len(rows.x) if rows.mask is None else rows.mask.sum()
            return -evidence - exact.log_prior() / count

        def optimizers() -> list[Optimizer]:
            return [Adam(self.exact.parameters(), self.hyper_lr, betas=(0.8, 0.95), fused=True)]

        # On all the rows the steps have no noise to average out, and the search began them.
        share = 3 if self._structured and len(train) <= self.hyper_rows else 1
        searched_all = self._structured and len(train) <= min(SEARCH_ROWS, self.hyper_rows)
        return Phase(
            "hyperparameters",
            math.ceil(self.hyper_steps / share),
            step,
            optimizers,
            _hold_then_fall,
            batch_size=self.hyper_rows,
            shared_rows=True,
            shared_noise=True,
            settle=self.fit_sketch,
            prepare=subset,
            guarded=True,
            wanted=lambda: not searched_all or self.law.iterations > 1,
        )

    def _placement_phase(self, train: Batch, count: int) -> Phase:
        rounds = self.placement.rounds(count)

        def place(_: object, index: int) -> None:
            done, size = sum(rounds[:index]), rounds[index]
            rows = torch.randperm(len(train), device="cpu")[: self.placement.rows(count)]
            self.placed[done : done + size] = self.placement.extend(
                self.gp.covar_module, self.scaled_rows(train[rows]).x, size, self.placed[:done]
            )

        return Phase("inducing points", len(rounds), place, shared_noise=True)

    def _gradient_phase(self, rows: int) -> Phase:
        def step(batch: tuple[Tensor, ...], index: int) -> Tensor:
            elbo = self.elbo(batch[0], batch[1], rows)
            self.report({"elbo": elbo.detach()})
            return -elbo - self.exact.log_prior() / rows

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
            self.recalibrate(self.held_out())

    def held_out(self) -> Batch:
        """The validation rows that calibrate, with each copied row once."""
        rows = self.data.split("val")[:_SAMPLE_ROWS].to(self.device)
        assert rows.y is not None
        return rows if self._replicated else rows[first_copies(rows.x, rows.y)]

    def _start(self, model: Exact, train: Batch) -> Exact:
        start(model, self.regressed(self.scaled_rows(train[:_SAMPLE_ROWS])))
        return model

    def _sketch_points(self, train: Batch) -> Tensor:
        return self.scaled_rows(train[: min(_SKETCH_POINTS, self.inducing[0])]).x

    def _move_to(self, points: Tensor) -> None:
        """Use these points. If the law's sites depend on f, keep its mean as the sketch has it."""
        if self.law.iterations == 1:
            return self._use_points(points)
        self.fit_sketch()
        means = self.marginals(points)[0]
        self._use_points(points)
        return gp.fit_closed_form(self.gp, points, means, 1e-4)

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
        structure = Structure.of(state.get(f"{prefix}structure", self.structure[:0]))
        if structure != getattr(self.gp.covar_module, "structure", structure):
            self.gp.covar_module = self.gp.covar_module.grown(
                self.inputs.features, **structure._asdict()
            )
        count = len(state[f"{prefix}gp.variational_strategy.inducing_points"])
        if count != len(self.gp.variational_strategy.inducing_points):
            self._use_points(self.placed[:count])
        super()._load_from_state_dict(state, prefix, *args)
