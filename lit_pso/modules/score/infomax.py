"""Two ways to the gradient of the information between a code and a sketch."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lit_pso import pso
from lit_pso.data import Schema
from lit_pso.modules.score.representation import Representation
from lit_pso.score import ScoreEstimator, mutual_information_surrogate
from lit_pso.score.surrogates import FewSamplesWarning


class MIGE(Representation):
    """Mutual information gradient estimation (Wen et al., 2020): scores in place of a critic.

    Args:
        estimator: Makes the score estimator that each step fits twice, so give it fixed settings.
            None takes the default of `lit_pso.score.mutual_information_surrogate`.
    """

    def __init__(
        self, estimator: Callable[[], ScoreEstimator] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._make_estimator = estimator

    def information_loss(self, codes: Tensor, sketches: Tensor) -> Tensor:
        estimator = self._make_estimator() if self._make_estimator else None
        # The optimiser rescales the gradient, and the probe shows whether it is good enough.
        with warnings.catch_warnings(action="ignore", category=FewSamplesWarning):
            return -mutual_information_surrogate(codes, sketches, estimator)


class CriticInfoMax(Representation):
    """A PSO critic pushes true pairs of code and sketch up, and the batch's other pairs down.

    The same forces move the encoder. With the logistic instance this is Deep InfoMax's JSD loss
    (Hjelm et al., 2019). The critic is the inner product of a small network on each side.

    Args:
        instance: The PSO magnitudes.
    """

    def __init__(self, instance: pso.Instance = pso.Logistic(), **kwargs: Any) -> None:  # noqa: B008
        super().__init__(**kwargs)
        self.instance = instance

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.of_code, self.of_sketch = (
            nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 128))
            for width in (self.encoder.widths["code"], self.sketch.size)
        )

    def information_loss(self, codes: Tensor, sketches: Tensor) -> Tensor:
        heights = self.of_code(codes) @ self.of_sketch(sketches).T
        others = heights.flatten()[1:].reshape(-1, len(codes) + 1)[:, :-1]  # Off the diagonal.
        return pso.force_loss(self.instance, heights.diagonal(), others.flatten())
