"""A density that also says how odd each row is."""

import dataclasses
import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.phase import Phase
from lit_pso.data import Schema
from lit_pso.data.coding import to_features
from lit_pso.modules.density import Density
from lit_pso.pso.outliers import NeighbourDetector, Oddness

_NAMED, _LEAST_SHARE, _USUAL = 3, 0.3, 0.1


class Anomaly(Density):
    """A `Density` whose predictions add `anomaly_score`, `p_value` and `odd_columns`.

    Those come from a `NeighbourDetector`, so the checkpoint holds training rows. Of fresh rows like
    the training ones, a share p has a `p_value` of p or less.
    """

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.detector = NeighbourDetector()

    def oddness(self, x: Tensor | ArrayLike) -> Oddness:
        """The scores and p-values of (N, d) rows, and each column's share in the score."""
        found = self.detector(self._features(self.rows(x, self.schema.feature_names)))
        shares = found.shares.new_zeros(len(found.score), len(self.schema.inputs))
        return found._replace(shares=shares.index_add(1, self._owners(), found.shares))

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        found, names = self.oddness(x), self.schema.feature_names
        shares, columns = found.shares.topk(min(_NAMED, len(names)))
        named = (shares > _LEAST_SHARE * shares[:, :1]) & (found.p_value[:, None] <= _USUAL)
        odd = [
            "; ".join(names[i] for i in row if i >= 0) for row in columns.where(named, -1).tolist()
        ]
        own = {"anomaly_score": found.score, "p_value": found.p_value}
        return {**super().predict(x), **own, "odd_columns": odd}

    def phases(self) -> list[Phase]:
        def fit(batch: object, index: int) -> None:
            x = torch.cat([self.data.noiseless("train").x, self.data.noiseless("val").x])
            owners = self._owners()
            self.detector.fit(self._features(x.to(self.device)), owners.bincount()[owners])

        return [Phase("neighbours", 1, fit), *super().phases()]

    def _owners(self) -> Tensor:
        """The column of each feature."""
        widths = [len(column.categories or [0]) for column in self.schema.inputs]
        return torch.repeat_interleave(torch.tensor(widths, device=self.device))

    def _features(self, cells: Tensor) -> Tensor:
        """With the categories one-hot, and NaN for an empty cell."""
        columns = [dataclasses.replace(column, gaps=False) for column in self.schema.inputs]
        return to_features(cells.double(), columns).masked_fill(
            cells.isnan()[:, self._owners()], math.nan
        )
