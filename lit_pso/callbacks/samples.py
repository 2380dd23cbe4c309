"""The figures of a model that is best judged by its draws."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch.nn.functional import cosine_similarity

from lit_pso.callbacks.dashboard import Figures
from lit_pso.modules import ConditionalDensity, Generator
from lit_pso.plots.density import marginals_figure, scatter_figure

_ROWS = 3000


class SampleFigures(Figures):
    """A generator's or a conditional density's draws beside the data, by one column and by two."""

    def figures(self, module: Generator | ConditionalDensity) -> Iterator[tuple[str, Figure]]:
        data, names = module.data.split("train").x[:_ROWS], module.schema.feature_names
        given = module.schema.conditions.features
        if isinstance(module, Generator):
            draws = module.sample(_ROWS).cpu()
        else:
            conditions = data[:, :given]
            draws = torch.cat([conditions, module.sample(1, conditions)[:, 0].cpu()], 1)
        model = {"model": torch.ones(len(draws))}
        marginals = marginals_figure(data[:, given:], draws[:, given:], model, names[given:])
        yield "samples/marginals", marginals
        if len(names) > 1:
            # The first modelled column, against whichever other goes with it most.
            centred = (data - data.mean(0)) / data.std(0).clamp_min(1e-30)
            likeness = cosine_similarity(centred, centred[:, given, None], dim=0).abs()
            likeness[given] = -1
            pair = sorted([int(likeness[: given or None].argmax()), given])
            shown = data[:, pair], draws[: len(data), pair]
            yield "samples/pair", scatter_figure(*shown, [names[i] for i in pair])
