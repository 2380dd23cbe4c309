"""Writing predictions to a file."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_pso.data import Batch
from lit_pso.data.tables.writing import write_csv


class PredictionWriter(Callback):
    """Write one CSV row for each input row, in input order, however many devices ran.

    Args:
        path: The file to write.
        copied: Columns to put first, with a row for every input row. A row that no batch names in
            its `row` gets empty predictions.
    """

    def __init__(self, path: Path, copied: pd.DataFrame) -> None:
        self.path, self.copied = path, copied
        self._frames: list[pd.DataFrame] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: dict[str, Tensor | list[str]],
        batch: Batch,
        *args: Any,
    ) -> None:
        assert batch.row is not None
        columns = {
            k: v.numpy(force=True) if isinstance(v, Tensor) else v for k, v in outputs.items()
        }
        self._frames.append(pd.DataFrame(columns, index=batch.row.numpy(force=True)))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shares = [pd.concat(self._frames)] * trainer.world_size
        self._frames = []
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(shares, shares[0])
        if trainer.is_global_zero:
            predictions = pd.concat(shares).reindex(self.copied.index)
            write_csv(pd.concat([self.copied, predictions], axis=1), self.path)
