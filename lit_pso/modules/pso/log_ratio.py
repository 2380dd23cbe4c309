"""The parts that `Ratio` and `MutualInformation` share."""

import torch
from torch import Tensor, nn

from lit_pso import pso
from lit_pso.core.errors import UserError
from lit_pso.data import Schema
from lit_pso.data.loaders import LoaderData
from lit_pso.data.scaling import PixelScaling, Warp
from lit_pso.modules.pso.surface import SurfaceModule, frozen_copy
from lit_pso.nets import BlockDiagonalSurface, ConvolutionalSurface, DenseSurface
from lit_pso.pso.ratio import RatioSettings
from lit_pso.pso.starts.cross_fitted import Members

SAMPLE_ROWS = 50_000  # The most of a side that densities, trees and factors are fitted to.
PATIENCE = 0.35  # The share of the steps that cross-fitted networks may take without a gain.
_BRIDGES = 4
_TABLE_SURFACES = BlockDiagonalSurface, DenseSurface


class LogRatio(nn.Module):
    """log P^U / P^D at points in the data's units, as a plain module.

    Args:
        scaling: Maps the points to those that `ratio` takes.
        ratio: The log-ratio on scaled points.
        symbols: If any, the values of one side that the ratio is normalised over. Each row has NaN
            on the other side, and then the logarithm of its share.
    """

    def __init__(
        self, scaling: nn.Module, ratio: pso.TelescopedRatio, symbols: Tensor | None = None
    ) -> None:
        super().__init__()
        self.scaling, self.ratio = scaling, ratio
        self.symbols: Tensor | None
        self.register_buffer("symbols", symbols)

    def forward(self, x: Tensor) -> Tensor:
        return self.replicas(x).mean(1)

    def replicas(self, x: Tensor) -> Tensor:
        """The (N, folds) log-ratios of the replicas."""
        if self.symbols is None or not len(self.symbols):
            return self._unnormalised(x)
        each = [self._unnormalised(x.where(s[:-1].isnan(), s[:-1])) + s[-1] for s in self.symbols]
        return self._unnormalised(x) - torch.stack(each).logsumexp(0)

    def _unnormalised(self, x: Tensor) -> Tensor:
        return self.ratio.replicas(self.scaling(x).to(self.ratio.strength.dtype))


def ratio_layers(
    model: SurfaceModule, schema: Schema, settings: RatioSettings
) -> tuple[nn.Module, nn.Module, pso.TelescopedRatio]:
    """A model's scaling, its online surface, and the log-ratio with that surface's average."""

    def network(size: int, outputs: int = 1) -> nn.Module:
        net = model.new_network("surface", size, outputs=outputs)
        if isinstance(net, _TABLE_SURFACES if schema.image_shape else ConvolutionalSurface):
            raise UserError(
                f"--model.surface: a {type(net).__name__} does not suit this data. Images need "
                "configs/image_ratio.yaml, and tables configs/ratio.yaml."
            )
        return net

    if schema.image_shape:
        if (settings.bridges or 1) > 1:
            raise UserError("--model.bridges: images are not mixed, so they take one bridge.")
        online = network(schema.image_shape[0])
        return PixelScaling(), online, pso.TelescopedRatio(frozen_copy(online), 0, 1)
    model.require_columns(schema)
    d, bridges = schema.features, settings.bridges or _BRIDGES
    if settings.folds == 1 or not settings.gaussian_start:
        online = network(d, bridges)
        return Warp(d), online, pso.TelescopedRatio(frozen_copy(online), d, bridges)
    nets = [network(d, bridges) for _ in range(settings.folds)]
    averages, given = list(map(frozen_copy, nets)), schema.conditions.features
    return Warp(d), Members(nets), pso.CrossFittedRatio(averages, d, bridges, given)


def fit_scaling(model: SurfaceModule, up: Tensor, down: Tensor) -> None:
    """Fit a model's scaling to both samples, and see that its instance takes them."""
    model.scaling.cpu().fit(up, down)  # Where the rows are.
    model.scaling.to(model.device)
    model.check_instance(up)


def tests_own_rows(model: SurfaceModule) -> bool:
    """Whether the test rows are a share of the data that the model's fit was given."""
    data = model.data
    apart = any(path for name, path in data.arguments.items() if name.endswith("test_path"))
    return not (apart or isinstance(data, LoaderData)) and model.has_training_rows
