"""The figures of a model's draws."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cosine_similarity

from lit_pso.callbacks.dashboard import Figures, writers
from lit_pso.data import Column
from lit_pso.modules import ConditionalDensity, Density, Generator
from lit_pso.modules.pso.drawing import draws_report
from lit_pso.plots.density import Labels, marginals_figure
from lit_pso.plots.pairs import pairs_figure

_ROWS = 3000


def labels_of(columns: list[Column]) -> Labels:
    """What to write along the axes of these columns."""
    each = (column.categories or (column.date_format and "date") for column in columns)
    return {index: labels for index, labels in enumerate(each) if labels}


class SampleFigures(Figures):
    """A model's draws beside the data, by one column and by two, and at the end a report."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, Density | Generator) and (boards := writers(trainer)):
            for name, value in draws_report(pl_module, "val").items():
                for board in boards:
                    board.add_scalar(
                        f"draws/{name.removeprefix('draws_')}", value, trainer.global_step
                    )

    def figures(self, module: Any) -> Iterator[tuple[str, Figure]]:
        data = module.data.split("train").x[:_ROWS]
        if isinstance(module, ConditionalDensity):
            yield from _conditional_figures(module, data)
            return
        draws = module.with_gaps(module.sample(_ROWS)).cpu()
        names, labels = module.schema.feature_names, labels_of(module.schema.inputs)
        model = {"model": torch.ones(len(draws))}
        yield "samples/marginals", marginals_figure(data, draws, model, names, labels=labels)
        if len(names) > 1:
            yield "samples/pair", pairs_figure(data, draws[: len(data)], names, labels)


def _conditional_figures(module: ConditionalDensity, data: Tensor) -> Iterator[tuple[str, Figure]]:
    names, given = module.schema.feature_names, module.schema.conditions.features
    draws = torch.cat([data[:, :given], module.sample(1, data[:, :given])[:, 0].cpu()], 1)
    model, labels = {"model": torch.ones(len(draws))}, labels_of(module.schema.modelled)
    shown = data[:, given:], draws[:, given:], model, names[given:]
    yield "samples/marginals", marginals_figure(*shown, labels=labels)
    # The first modelled column, against whichever condition goes with it most.
    centred = (data - data.nanmean(0)).nan_to_num()
    likeness = cosine_similarity(centred[:, :given], centred[:, given, None], dim=0).abs()
    pair = [int(likeness.argmax()), given]
    yield "samples/pair", pairs_figure(data[:, pair], draws[:, pair], [names[i] for i in pair], {})
