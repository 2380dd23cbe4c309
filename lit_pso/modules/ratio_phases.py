"""The phases that fit a cross-fitted ratio's densities and trees, before its networks."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lit_pso.core.phase import Phase
from lit_pso.pso import CrossFittedRatio
from lit_pso.pso.folds import Samples

_TREES_IN_A_STEP = 25


def start_phases(
    ratio: CrossFittedRatio,
    samples: Callable[[], Samples],
    val: Sequence[Tensor],
    bridges: int | None,
    trees: int,
) -> list[Phase]:
    """Every device does the same work in these.

    Args:
        ratio: What they fit.
        samples: Gives the scaled training rows.
        val: Each side's scaled validation rows, which shrink the Gaussians of several bridges.
        bridges: The number that the user asked for, if any.
        trees: The most to grow.
    """
    sizes = ratio.mixtures.sizes
    mixture_state: dict[str, Any] = {}
    tree_state: dict[str, Any] = {}

    def start(batch: object, index: int) -> None:
        ratio.survey(*(side.x for side in samples()))
        ratio.fit_start(samples())

    def mixtures(batch: object, index: int) -> None:
        ratio.mixtures.grow(samples(), ratio.continuous, sizes[index], mixture_state)
        if index + 1 == len(sizes) and bridges != 1:
            ratio.choose_path(samples(), val, forced=bridges is not None)

    def grow(batch: object, index: int) -> None:
        if not ratio.is_bridged:
            count = min(_TREES_IN_A_STEP, trees - index * _TREES_IN_A_STEP)
            ratio.trees.grow(samples(), count, tree_state)

    def settle() -> None:
        if not ratio.is_bridged:
            ratio.set_factors(samples(), ratio.fixed_parts(samples()))

    shared: dict[str, Any] = {"shared_noise": True, "settle": settle}
    phases = [
        Phase("start", 1, start, **shared),
        Phase("mixtures", len(sizes), mixtures, state=mixture_state, **shared),
        Phase("trees", -(-trees // _TREES_IN_A_STEP), grow, state=tree_state, **shared),
    ]
    return [phase for phase in phases if phase.steps]
