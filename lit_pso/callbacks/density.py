"""The figures of a density."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

from lit_pso.callbacks.samples import SampleFigures, labels_of
from lit_pso.modules import Density
from lit_pso.plots.density import forces_figure, marginals_figure, surface_figure
from lit_pso.plots.pairs import pairs_figure

_SAMPLES = 2000
_GRID = 160


class DensityFigures(SampleFigures):
    """Marginals and pairs beside the data's, the balance of forces and, in 2-D, the surface."""

    def figures(self, module: Density) -> Iterator[tuple[str, Figure]]:
        names, density = module.schema.feature_names, module.density
        data = module.data.split("train").x[: 10 * _SAMPLES]
        labels = labels_of(module.schema.inputs)
        # Down samples weighted by exp(d) stand for the model, at a fraction of sampling's cost.
        scaled = density.down.sample(int(5 * _SAMPLES / max(float(density.efficiency), 0.3)))
        down = module.with_gaps(module.scaling.inverse(scaled)).cpu()
        at_down = density.heights(scaled).cpu()
        weights = at_down.softmax(0)
        marginals = marginals_figure(data, down, {"model": weights}, names, labels=labels)
        yield "density/marginals", marginals
        if len(names) > 2 or (module.is_mixed and len(names) == 2):
            draws = down[weights.multinomial(min(len(data), _SAMPLES), True)]
            yield "density/pairs", pairs_figure(data[:_SAMPLES], draws, names, labels)

        up = module.scaled(module.data.split("val").x[: 5 * _SAMPLES])
        if (at_up := density.heights(up)).any():
            forces = module.magnitudes(at_up, up)[0], module.magnitudes(at_down.to(up), scaled)[1]
            yield "density/forces", forces_figure(at_up.cpu(), at_down, *(m.cpu() for m in forces))

        if len(names) == 2 and not module.is_mixed:
            low, high = data.quantile(data.new_tensor([0.001, 0.999]), dim=0)
            axes = low + (high - low) * torch.linspace(-0.1, 1.1, _GRID, dtype=data.dtype)[:, None]
            heights = module.log_prob(torch.cartesian_prod(*axes.T)).reshape(_GRID, _GRID).cpu()
            shown = min(len(data), _SAMPLES)
            yield (
                "density/surface",
                surface_figure(axes, heights, data[:shown], down[:shown], names),
            )
