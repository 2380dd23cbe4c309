"""Writing predictions to a file, with one piece of the input in memory at a time."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_pso.core.collectives import all_gather_object
from lit_pso.core.errors import UserError
from lit_pso.data import Batch
from lit_pso.data.sampling import InputChunk
from lit_pso.io.tables.reading import TEXT
from lit_pso.io.tables.writing import Write, side_by_side, table_writer


def write_predictions(
    trainer: Trainer,
    model: LightningModule,
    pieces: Iterator[InputChunk],
    path: Path,
    batch_size: int,
) -> int:
    """Write one row for each input row, in input order, and return their number.

    The batches are the same however many devices share them out, and so is the file. A row that
    is not usable gets empty predictions.
    """
    if not isinstance(share := trainer.limit_predict_batches, float) or share < 1:
        raise UserError(
            "predict writes every row. Leave out --trainer.limit_predict_batches and "
            "--trainer.fast_dev_run."
        )
    pieces = itertools.chain([next(pieces)], pieces)  # Most mistakes show before devices start.
    with table_writer(path) if trainer.is_global_zero else nullcontext() as write:
        writer = _Writer(write)
        trainer.callbacks.append(writer)  # type: ignore[attr-defined]
        trainer.predict(
            model, writer.batches(trainer, pieces, batch_size), return_predictions=False
        )
    return writer.rows


class _Writer(Callback):
    """Deals each piece out in batches, and writes it once the last of them is back."""

    def __init__(self, write: Write | None) -> None:
        self.write, self.rows = write, 0
        self._waiting: deque[tuple[pd.DataFrame, int]] = deque()
        self._frames: list[pd.DataFrame] = []

    def batches(self, trainer: Trainer, pieces: Iterator[InputChunk], size: int) -> Iterator[Batch]:
        """This device's batches. All devices get as many, so the last of a piece may be empty."""
        together = size * trainer.world_size
        for rows, copied in pieces:
            steps = max(1, math.ceil(len(rows) / together))
            self._waiting.append((copied, steps))
            for step in range(steps):
                yield rows[step * together + trainer.global_rank * size :][:size]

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
            k: v.numpy(force=True) if isinstance(v, Tensor) else pd.array(v, TEXT)
            for k, v in outputs.items()
        }
        self._frames.append(pd.DataFrame(columns, index=batch.row.numpy(force=True)))
        if len(self._frames) == self._waiting[0][1]:
            self._write(self._waiting.popleft()[0])

    def _write(self, copied: pd.DataFrame) -> None:
        shares, self._frames = all_gather_object(pd.concat(self._frames)), []
        if self.write:
            self.write(side_by_side(copied, pd.concat(shares).reindex(copied.index)))
        self.rows += len(copied)
