"""The figures of a conditional density's calibration."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from lit_pso.callbacks.dashboard import Figures
from lit_pso.modules import ConditionalDensity
from lit_pso.plots.calibration import coverage_figure, ranks_figure

_ROWS = 1000


class CalibrationFigures(Figures):
    """The ranks of validation rows among a conditional density's draws, and its coverage."""

    def figures(self, module: ConditionalDensity) -> Iterator[tuple[str, Figure]]:
        ranks = module.ranks(module.data.split("val").x[:_ROWS]).cpu()
        names = module.schema.feature_names[module.schema.conditions.features :]
        yield "calibration/ranks", ranks_figure(ranks[:, :-1], names)
        yield "calibration/coverage", coverage_figure(ranks[:, -1], "highest-density region")
