"""What the models of a ratio between two samples share."""

import copy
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
from lit_pso.data.scaling import PixelScaling, Warp
from lit_pso.modules.optimizer import AdamW
from lit_pso.modules.surface import SurfaceModule
from lit_pso.nets import ShallowSurface
from lit_pso.pso import Logistic

_BRIDGES = 4


class LogRatioModule(SurfaceModule):
    """log P^U / P^D from samples of both. A subclass says where in a batch they are.

    Args:
        bridges: The steps from one sample to the other. By default 1, or 4 if they barely overlap.
        gaussian_start: Start a lone bridge from the log-ratio of Gaussians, where validation rows
            favour that. Several bridges always pass through Gaussians.

    Attributes:
        ratio: The log-ratio on scaled points, a `lit_pso.pso.TelescopedRatio`.
    """

    def __init__(
        self,
        surface: Callable[[int], nn.Module] = ShallowSurface,
        instance: pso.Instance = Logistic(),  # noqa: B008
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = AdamW,
        steps: int = 3000,
        epochs: int = 40,
        bridges: int | None = None,
        gaussian_start: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(surface, instance, optimizer, steps, epochs, **kwargs)
        require_positive(bridges=bridges)
        self.bridges, self.gaussian_start = bridges, gaussian_start
        self._held_out_loss = 0.0

    @abstractmethod
    def sides(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A batch's up and down samples, in the data's units. In training they are as many."""

    def build(self, schema: Schema) -> None:
        if schema.image_shape:
            if (self.bridges or 1) > 1:
                raise UserError("--model.bridges: images are not mixed, so they take one bridge.")
            self.scaling, bridges = PixelScaling(), 1
        else:
            self.require_columns(schema)
            self.scaling, bridges = Warp(schema.features), self.bridges or _BRIDGES
        surface = self._make_surface(schema.features or schema.image_shape[0])
        self.ratio = pso.TelescopedRatio(surface, schema.features, bridges)
        self.pushed = copy.deepcopy(self.ratio.surface)

    def initialise(self, train: Batch) -> None:
        self.scaling.fit(*self.sides(train))
        self.check_instance(train.x)
        try:
            self.ratio(self.scaled(train.x[:2]))
        except RuntimeError as error:
            raise UserError(
                f"--model.surface does not take points of shape {tuple(train.x.shape[1:])}. Images "
                "need configs/image_ratio.yaml, and tables configs/ratio.yaml."
            ) from error

    def log_ratio(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N,) log-ratios at N points in the data's units, differentiable in `x`."""
        if self.schema.image_shape:
            self.require_image_shape(points := as_tensor(x))
        else:
            points = torch.atleast_2d(self.rows(x, self.schema.feature_names))
        return self.ratio(self.scaled(points))

    def forward(self, x: Tensor) -> Tensor:
        return self.log_ratio(x)

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        log_ratio = self.log_ratio(x)
        return {"log_ratio": log_ratio, **self.surface_column(log_ratio, pso.Points(x))}

    def training_input(self, batch: Batch) -> tuple[Tensor, Tensor]:
        up, down = self.sides(batch)
        return self.scaled(up), self.scaled(down)

    def held_out(self) -> Batch:
        """The rows that choose the start, the round and the surface's strength."""
        return self.data.split("val")

    def phases(self) -> list[Phase]:
        ratio, val = self.ratio, self.training_input(self.held_out())

        def start(batch: object, index: int) -> None:
            train = self.training_input(self.data.split("train"))
            ratio.survey(*train)
            if self.bridges is None:
                ratio.bridge_if_apart(train, val)
            if self.gaussian_start or ratio.bridges > 1:
                ratio.choose_start(train, val)

        def loss(samples: tuple[Tensor, Tensor], index: int) -> Tensor:
            pairs = ratio.pairs(*samples)
            return self.force_loss(ratio.heights(self.pushed, pairs), pairs.x, len(samples[0]))

        def settle() -> None:
            with seeded(self.device, "temper"):  # The same waymarks in every round.
                self._held_out_loss = ratio.temper(val)

        surface = self.surface_phase(
            ratio.surface, self.pushed, loss, settle, score=lambda: -self._held_out_loss
        )
        return (
            [Phase("start", 1, start, shared_noise=True), surface] if ratio.features else [surface]
        )

    def probe_samples(self, count: int) -> tuple[Tensor, Tensor]:
        up, down = self.sides(self.data.split("train"))
        count = min(count, len(up), len(down))
        return self.scaled(up[:count]), self.scaled(down[:count])

    def probed(self, inputs: Tensor) -> tuple[nn.Module, Tensor | float, Tensor | None]:
        return _Total(self.pushed, int(self.ratio.bridges)), self.ratio.start(inputs), None


class _Total(nn.Module):
    """The sum of a surface's outputs over the bridges in use."""

    def __init__(self, surface: nn.Module, bridges: int) -> None:
        super().__init__()
        self.surface, self.bridges = surface, bridges

    def forward(self, x: Tensor) -> Tensor:
        return self.surface(x).reshape(len(x), -1)[:, : self.bridges].sum(1)
