"""The phase that Lightning's `Tuner.lr_find` tries its rates on."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from lit_pso.core.errors import UserError
from lit_pso.core.phase import Phase

_QUICK_STEPS = 8


def search_phase(phases: Sequence[Phase], main: Phase | None, batch: Any) -> Phase:
    """The main phase without an end. Of those before it, only the quick set-up steps are taken."""
    if main is None:
        raise UserError("lr_find needs gradient steps at the rate `lr`, and this fit takes none.")

    def start() -> None:
        for phase in phases[: [p is main for p in phases].index(True)]:
            if not (phase.descends or phase.ordered) and phase.steps <= _QUICK_STEPS:
                phase.start()
                for index in range(phase.steps):
                    phase.step(phase.prepare(batch, index), index)
                phase.settle()
        main.start()

    return dataclasses.replace(main, steps=sys.maxsize, round_steps=None, start=start)
