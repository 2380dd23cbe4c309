"""A density that also says how odd each row is."""

import logging

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.data import Batch, Schema
from lit_pso.data.frames import by_name
from lit_pso.data.splitting import record_keys, row_hashes
from lit_pso.modules.pso.density import Density
from lit_pso.pso.starts.outliers import NeighbourDetector, Oddness
from lit_pso.pso.starts.released_outliers import ReleasedDetector

_NAMED, _LEAST_SHARE, _USUAL = 3, 0.3, 0.1

log = logging.getLogger(__name__)


class Anomaly(Density):
    """A `Density` whose predictions add `anomaly_score`, `p_value` and `odd_columns`.

    Those come from a `NeighbourDetector`, so the checkpoint holds training rows. Of fresh rows like
    the training ones, a share p has a `p_value` of p or less.
    """

    detector: NeighbourDetector | ReleasedDetector

    def build(self, schema: Schema) -> None:
        super().build(schema)
        self.detector = NeighbourDetector([len(c.categories or []) for c in schema.inputs])
        self.register_load_state_dict_pre_hook(_match_detector)

    def oddness(self, x: Tensor | ArrayLike) -> Oddness:
        """The scores and p-values of (N, d) rows, and each column's share in the score."""
        if isinstance(self.detector, NeighbourDetector):
            x = by_name(x, self.schema, unseen=-1)
        found: Oddness = self.detector(self.rows(x))
        return found

    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        return super().predict(x) | self._oddness_columns(x)

    def predict_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor | list[str]]:
        """A label that the fit never saw is an empty cell to the density, but not to the score."""
        if batch.unseen is None or not len(batch) or isinstance(self.detector, ReleasedDetector):
            return super().predict_step(batch, batch_idx, dataloader_idx)
        marked = batch.x.masked_fill(batch.unseen, -1)
        return super().predict(batch.x) | self._oddness_columns(marked)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._has_detected = False

    def start(self) -> None:
        """Every fit gives the detector its own rows, a second one too."""
        if not self._has_detected:
            self._set_up(
                self._fit_detector, self.data.noiseless("train"), self.data.noiseless("val")
            )
            self._has_detected = True
        super().start()

    def _oddness_columns(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        found, names = self.oddness(x), self.schema.feature_names
        shares, columns = found.shares.topk(min(_NAMED, len(names)))
        named = (shares > _LEAST_SHARE * shares[:, :1]) & (found.p_value[:, None] <= _USUAL)
        odd = [
            "; ".join(names[i] for i in row if i >= 0) for row in columns.where(named, -1).tolist()
        ]
        return {"anomaly_score": found.score, "p_value": found.p_value, "odd_columns": odd}

    def _fit_detector(self, *splits: Batch) -> None:
        x, groups = torch.cat([rows.x for rows in splits]), [_groups(rows) for rows in splits]
        self.detector = NeighbourDetector(self.detector.labels).to(self.device)
        self.detector.fit(x.to(self.device), torch.cat(groups).to(self.device))
        if self.global_rank == 0:
            log.info(
                f"An outlier model compares rows, so its checkpoint holds "
                f"{len(self.detector.rows):,} training rows. Guard it as you guard the data."
            )


def _groups(rows: Batch) -> Tensor:
    """Each row's subject or record. Copies are looked for where a loader or weights made them."""
    if rows.group is not None:
        return rows.group
    rows = Batch(rows.x.cpu())
    return torch.from_numpy(record_keys(rows, row_hashes(rows)).astype("int64"))


def _match_detector(model: Anomaly, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before loading a state dict, which gives a released checkpoint its own detector."""
    kind = ReleasedDetector if f"{prefix}detector.whitening" in state else NeighbourDetector
    model.detector = kind(model.detector.labels).to(model.detector.rows.device)
