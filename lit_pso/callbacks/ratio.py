"""The figures of a ratio or of a mutual information."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

from lit_pso.callbacks.dashboard import Figures
from lit_pso.core.tensors import thinned
from lit_pso.modules import MutualInformation, Ratio
from lit_pso.plots.density import marginals_figure
from lit_pso.plots.images import captioned_figure
from lit_pso.plots.ratio import log_ratios_figure

_ROWS, _EXTREMES = 5000, 8


class RatioFigures(Figures):
    """The held-out log-ratios and their calibration, and what a ratio's weights do to columns."""

    def figures(self, module: Ratio | MutualInformation) -> Iterator[tuple[str, Figure]]:
        up, down = (thinned(side, _ROWS) for side in module.sides(module.data.split("val")))
        at_up, at_down = (module.log_ratio(side).float().cpu() for side in (up, down))
        if isinstance(module, MutualInformation):
            yield "ratio/log_ratios", log_ratios_figure(at_up, at_down, ("joint", "independent"))
            return
        yield "ratio/log_ratios", log_ratios_figure(at_up, at_down, ("numerator", "denominator"))
        if module.schema.image_shape:
            images, heights = torch.cat([up, down]), torch.cat([at_up, at_down])
            order = heights.argsort(descending=True)
            ends = torch.cat([order[:_EXTREMES], order[-_EXTREMES:]])
            captions = [f"log-ratio {height:+.1f}" for height in heights[ends]]
            yield "ratio/extremes", captioned_figure(images[ends], captions)
            return
        up, down = (thinned(side, 4 * _ROWS) for side in module.sides(module.data.split("train")))
        weights = module.weights(down).cpu()
        models = {"denominator": torch.ones_like(weights), "weighted denominator": weights}
        names = module.schema.feature_names
        yield "ratio/marginals", marginals_figure(up, down, models, names, "numerator")
