"""What the models of a ratio between two samples share."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lit_pso import pso
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.seeding import seeded
from lit_pso.core.tensors import as_tensor
from lit_pso.data import Batch, Schema
from lit_pso.data.loaders import LoaderData
from lit_pso.data.scaling import PixelScaling, Warp
from lit_pso.data.weighting import resampled
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.ratio_phases import start_phases
from lit_pso.modules.surface import SurfaceModule
from lit_pso.nets import BlockDiagonalSurface, ConvolutionalSurface, DenseSurface, RatioSurface
from lit_pso.pso import Logistic
from lit_pso.pso.cross_fitted import Members
from lit_pso.pso.folds import Samples

_TABLE_SURFACES = BlockDiagonalSurface, DenseSurface
_BRIDGES = 4
_PATIENCE = 4  # Rounds of the cross-fitted networks that may pass without a gain.
SAMPLE_ROWS = 50_000  # The most of a side that densities, trees and factors are fitted to.


class LogRatioModule(SurfaceModule):
    """log P^U / P^D from samples of both. A subclass says where in a batch they are.

    Args:
        bridges: The steps from one sample to the other. By default 1, or 4 if they barely overlap.
        gaussian_start: If false, a single network learns the whole log-ratio, with no start and no
            trees. Several bridges still pass through Gaussians.
        folds: The replicas of a table's fit, each of which leaves out a fold of the rows. With 1,
            a single network adds to the Gaussians, and validation rows make all choices.
        trees: The most trees in each replica.

    Attributes:
        ratio: The log-ratio on scaled points, a `lit_pso.pso.TelescopedRatio`.
    """

    takes_weights = True

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = RatioSurface,
        instance: pso.Instance = Logistic(),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 3000,
        epochs: int = 30,
        bridges: int | None = None,
        gaussian_start: bool = True,
        folds: int = 5,
        trees: int = 400,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(bridges=bridges, folds=folds)
        if trees < 0:
            raise UserError(f"--model.trees is {trees}, and must be 0 or more.")
        self.bridges, self.gaussian_start = bridges, gaussian_start
        self.folds, self.trees = folds, trees
        self._held_out_loss = 0.0

    @abstractmethod
    def sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A batch's up and down samples, in the data's units. In training they are as many."""

    @abstractmethod
    def samples(self, train: Batch) -> Samples:
        """The scaled up and down samples of the training rows, with their weights and folds."""

    def build(self, schema: Schema) -> None:
        if schema.image_shape:
            if (self.bridges or 1) > 1:
                raise UserError("--model.bridges: images are not mixed, so they take one bridge.")
            self.scaling, bridges = PixelScaling(), 1
        else:
            self.require_columns(schema)
            self.scaling, bridges = Warp(schema.features), self.bridges or _BRIDGES
        if schema.image_shape or not self.gaussian_start:
            self.folds = 1
        size = schema.features or schema.image_shape[0]
        surfaces = [self._make_surface(size) for _ in range(self.folds)]
        if isinstance(surfaces[0], _TABLE_SURFACES if schema.image_shape else ConvolutionalSurface):
            raise UserError(
                f"--model.surface: a {type(surfaces[0]).__name__} does not suit this data. Images "
                "need configs/image_ratio.yaml, and tables configs/ratio.yaml."
            )
        self.ratio = (
            pso.CrossFittedRatio(surfaces, size, bridges, schema.conditions.features)
            if self.folds > 1
            else pso.TelescopedRatio(surfaces[0], schema.features, bridges)
        )
        self.pushed = copy.deepcopy(self.ratio.surface)

    def initialise(self, train: Batch) -> None:
        self.scaling.fit(*self.sides(resampled(train)))
        self.check_instance(train.x)

    def log_ratio(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N,) log-ratios at N points in the data's units, differentiable in `x`."""
        return self.replicas(x).mean(1)

    def replicas(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N, folds) log-ratios of the replicas, whose spread shows the fit's own variation."""
        if self.schema.image_shape:
            self.require_image_shape(points := as_tensor(x))
        else:
            points = torch.atleast_2d(self.rows(x, self.schema.feature_names))
        return self.ratio.replicas(self.scaled(points))

    def forward(self, x: Tensor) -> Tensor:
        return self.log_ratio(x)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_ratio = self.log_ratio(x)
        return {"log_ratio": log_ratio, **self.surface_column(log_ratio, pso.Points(x))}

    def training_input(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        up, down = self.scaled_sides(batch)
        return up, down, self.kept(batch, up, down) if self.folds > 1 else None

    def scaled_sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """`sides`, in the coordinates that the network works in."""
        up, down = self.sides(batch)
        return self.scaled(up), self.scaled(down)

    def unweighted(self, rows: Batch) -> Batch:
        """Rows that `sides` can take, each repeated as often as its weight says."""
        return resampled(rows)

    def held_out(self) -> Batch:
        """The validation rows, as `unweighted` gives them."""
        return self.unweighted(self.data.split("val"))

    @abstractmethod
    def kept(self, batch: Batch, up: Tensor, down: Tensor) -> Tensor:
        """The (2 N, folds) weights of a batch's scaled sides in each replica's loss."""

    @property
    def tests_own_rows(self) -> bool:
        """Whether the test rows are a share of the data that the fit was given."""
        data = self.data
        apart = any(path for name, path in data.arguments.items() if name.endswith("test_path"))
        return not (apart or isinstance(data, LoaderData)) and (
            self._checksum() == self.progress.checksum
        )

    def phases(self) -> list[Phase]:
        ratio, val = self.ratio, self.scaled_sides(self.held_out())
        if isinstance(ratio, pso.CrossFittedRatio):
            return self._cross_fitted_phases(ratio, val)

        def start(batch: object, index: int) -> None:
            train = self.scaled_sides(resampled(self.data.split("train")))
            ratio.survey(*train)
            if self.bridges is None:
                ratio.bridge_if_apart(train, val)
            if self.gaussian_start or ratio.is_bridged:
                ratio.choose_start(train, val)

        def loss(samples: tuple[Tensor, Tensor, None], index: int) -> Tensor:
            pairs = ratio.pairs(*samples[:2])
            return self.force_loss(ratio.heights(self.pushed, pairs), pairs.x, len(samples[0]))

        surface = self._surface_phase(loss, lambda: ratio.temper(val))
        return (
            [Phase("start", 1, start, shared_noise=True), surface] if ratio.features else [surface]
        )

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up, down = self.sides(resampled(self.data.split("train")))
        count = min(count, len(up), len(down))
        return self.scaled(up[:count]), self.scaled(down[:count])

    def probed(self, inputs: Tensor) -> tuple[nn.Module, Tensor | float, Tensor | None]:
        first = self.pushed[0] if isinstance(self.pushed, Members) else self.pushed
        return _Total(first, int(self.ratio.bridges)), self.ratio.start(inputs), None

    def _cross_fitted_phases(
        self, ratio: pso.CrossFittedRatio, val: tuple[Tensor, Tensor]
    ) -> list[Phase]:
        samples = functools.cache(lambda: self.samples(self.data.split("train")))
        fixed = functools.cache(lambda: ratio.fixed_parts(samples()))

        def loss(sides: tuple[Tensor, Tensor, Tensor], index: int) -> Tensor:
            pairs, count = ratio.pairs(*sides[:2]), self.folds
            heights = ratio.member_heights(self.pushed.children(), pairs)
            if not ratio.is_bridged:  # A point pushes only the networks that keep its fold.
                heights = heights.detach() + sides[2] * (heights - heights.detach())
            points = pairs.x.repeat_interleave(count, 0)
            return self.force_loss(heights.flatten(), points, count * len(sides[0]))

        def settle() -> float:
            return ratio.temper(val) if ratio.is_bridged else ratio.set_factors(samples(), fixed())

        starts = start_phases(ratio, samples, val, self.bridges, self.trees)
        return [*starts, self._surface_phase(loss, settle, patience=_PATIENCE)]

    def _surface_phase(
        self, loss: Callable[[Any, int], Tensor], weigh: Callable[[], float], **options: Any
    ) -> Phase:
        """`weigh` sets the factor on the surface, and gives the held-out loss that ranks rounds."""

        def settle() -> None:
            with seeded(self.device, "temper"):  # The same waymarks in every round.
                self._held_out_loss = weigh()

        return self.surface_phase(
            self.ratio.surface,
            self.pushed,
            loss,
            settle,
            score=lambda: -self._held_out_loss,
            **options,
        )


class _Total(nn.Module):
    """The sum of a surface's outputs over the bridges in use."""

    def __init__(self, surface: nn.Module, bridges: int) -> None:
        super().__init__()
        self.surface, self.bridges = surface, bridges

    def forward(self, x: Tensor) -> Tensor:
        return self.surface(x).reshape(len(x), -1)[:, : self.bridges].sum(1)
