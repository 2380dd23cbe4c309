"""The base of datamodules whose splits fit in memory."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from lit_pso.core.collectives import placement
from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.seeding import generator
from lit_pso.core.spec import Recorded, Spec, describe, live_arguments
from lit_pso.data.batch import Batch
from lit_pso.data.encoding import read_image_input, read_input
from lit_pso.data.sampling import (
    EvaluationBatches,
    InputChunk,
    TrainingBatches,
    every_row,
    shuffled_rows,
)
from lit_pso.data.schema import Schema
from lit_pso.data.weighting import by_weight, resampled
from lit_pso.io.tables.reading import Format

Split = Literal["train", "val", "test"]

_DEVICE_SHARE = 0.25  # Rows stay on a GPU if they take no more than this share of its free memory.


def read_usual_input(path: Path, schema: Schema, keep: list[str | int]) -> Iterator[InputChunk]:
    """Images or a table to predict for, where no settings say how to read it."""
    if schema.image_shape:
        return iter([read_image_input(path, schema.image_shape, keep)])
    return read_input(path, Format(), schema, keep, "error")


class InMemoryDataModule(Recorded, LightningDataModule, ABC):
    """Holds each split as one `Batch`, made on first use. A subclass says how to make them.

    Args:
        batch_size: Training rows in a batch on each device.
        eval_batch_size: Rows in a batch on each device outside training.
        seed: Fixes the split, and any noise added to it.

    Attributes:
        gives_weights: Whether `split` gives weighted rows as they are, or resamples them by their
            weights. The model sets it. Random training batches are always drawn by weight.
        one_pass: Whether an epoch has each row once, in order, for a fit in closed form. The model
            sets this too.
    """

    # Arguments that flags cannot change once there is a checkpoint.
    frozen: ClassVar[frozenset[str]] = frozenset({"seed"})

    def __init__(self, batch_size: int = 256, eval_batch_size: int = 4096, seed: int = 0) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, eval_batch_size=eval_batch_size)
        self.batch_size, self.eval_batch_size, self.seed = batch_size, eval_batch_size, seed
        self._schema: Schema | None = None
        self._adopted = False
        self._fingerprint: int | None = None
        self._splits: dict[Split, Batch] = {}
        self._resampled: dict[Split, Batch] = {}
        self._totals: torch.Tensor | None = None
        self.gives_weights = self.one_pass = False
        self._resident: dict[int, tuple[Batch, Batch]] = {}

    def __str__(self) -> str:
        """Unlike Lightning's, it reads no data."""
        made = ", ".join(f"{len(rows):,} {name} rows" for name, rows in self._splits.items())
        return f"{type(self).__name__}({made or 'not split yet'})"

    @abstractmethod
    def make_schema(self) -> Schema:
        """Describe the columns. It is not called where a fitted model already knows them."""

    @abstractmethod
    def make_split(self, name: Split) -> Batch:
        """Read or generate a split."""

    def training_batch(self, rows: torch.Tensor, noise: torch.Generator) -> Batch:
        """The given training rows. A subclass may add fresh noise to them."""
        return self.resident(self._made("train"))[rows]

    def read_input(self, path: Path, keep: list[str | int]) -> Iterator[InputChunk]:
        """A file to predict for, piece by piece, with the `keep` columns to copy through."""
        return read_usual_input(path, self.schema, keep)

    def locate(self, argument: str, path: Path | str) -> Path:
        """The path that an argument gives. Checkpoints hold it whole, to work from any folder."""
        path = Path(path).expanduser()
        self.arguments[argument] = path.absolute()
        return path

    def require_same_rows(self, hashes: np.ndarray) -> None:
        """Refuse to split other rows than the fit did: training rows would turn up as held out."""
        self.load_state_dict({"fingerprint": int(hashes.sum() >> 1)})

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        known = {self._fingerprint, state_dict["fingerprint"]} - {None}
        if len(known) > 1:
            raise UserError(
                "The data has changed since the fit, so its split would mix up training and "
                "held-out rows. Restore it, or score other data with --data.test_path."
            )
        self._fingerprint = next(iter(known), None)

    def spec(self) -> Spec | None:
        """What a checkpoint holds to make this datamodule again."""
        spec: Spec = describe(self)
        return None if live_arguments(spec) else spec

    @property
    def schema(self) -> Schema:
        """The columns behind the batches."""
        if self._schema is None:
            self._schema = self.make_schema()
        return self._schema

    @schema.setter
    def schema(self, schema: Schema) -> None:
        if schema != self._schema:
            self._schema, self._adopted = schema, True
            self.forget_splits()

    def own_schema(self) -> Schema:
        """The columns as this data has them, even if a fitted model has set others since."""
        if self._adopted:
            self._schema, self._adopted = None, False
            self.forget_splits()
        return self.schema

    def forget_splits(self) -> None:
        """Drop whatever was made under an earlier schema."""
        self._splits, self._resampled, self._totals = {}, {}, None

    @property
    def legacy_split(self) -> bool:
        """Whether a fitted model needs the split of `Schema.legacy_split`."""
        return self._schema is not None and self._schema.legacy_split

    def split(self, name: Split) -> Batch:
        """All rows of a split, on the CPU, the same on every device."""
        if (rows := self._made(name)).weight is None or self.gives_weights:
            return rows
        if name not in self._resampled:
            self._resampled[name] = resampled(rows)
        return self._resampled[name]

    def noiseless(self, name: Split) -> Batch:
        """A split without any dequantising noise."""
        return self.split(name)

    def latest_rows(self) -> Batch | None:
        """The usable test rows, if they are the end of a series that the training rows begin."""
        return None

    def by_weight(self, rows: torch.Tensor, noise: torch.Generator | None) -> torch.Tensor:
        """Turn evenly drawn training rows into ones drawn by weight; without noise, as `split`."""
        if (weight := self._made("train").weight) is None:
            return rows
        self._totals = weight.cumsum(0) if self._totals is None else self._totals
        offset = torch.rand(rows.shape, generator=noise, device="cpu") if noise else 0.5
        return by_weight(self._totals, rows.double() + offset)

    def resident(self, rows: Batch) -> Batch:
        """Rows that a run takes many batches from: a lasting copy on its device, if they fit."""
        if self.trainer is None or (device := self.trainer.strategy.root_device).type == "cpu":
            return rows
        if id(rows) not in self._resident:
            size = sum(tensor.nbytes for tensor in vars(rows).values() if tensor is not None)
            free, _ = torch.accelerator.get_memory_info(device)
            placed = rows.to(device) if size <= _DEVICE_SHARE * free else rows
            self._resident[id(rows)] = rows, placed  # Holding the rows keeps their id theirs.
        return self._resident[id(rows)][1]

    def teardown(self, stage: str) -> None:
        self._resident = {}

    @property
    def train_rows(self) -> int:
        """The number of training rows."""
        return len(self.split("train"))

    def train_batches(self, devices: int) -> int:
        """The number of batches that each of so many devices gets in an epoch."""
        batches = self.train_rows / (self.batch_size * devices)
        return math.ceil(batches) if self.one_pass else max(1, int(batches))

    def train_dataloader(self) -> TrainingBatches:
        return TrainingBatches(self.train_batches(placement()[1]), self._epoch)

    def val_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self.resident(self.split("val")), self.eval_batch_size)

    def test_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self.split("test"), self.eval_batch_size)

    predict_dataloader = test_dataloader

    def _made(self, name: Split) -> Batch:
        if name not in self._splits:
            self._splits[name] = self.make_split(name)
        return self._splits[name]

    def _epoch(self) -> Iterator[Batch]:
        """This device's batches. Their order follows from the seed and the epoch."""
        trainer, rows = self.trainer, self.train_rows
        epoch = trainer.current_epoch if trainer and not trainer.overfit_batches else 0  # type: ignore[attr-defined]
        noise = generator(self.seed, "noise", epoch, placement()[0])
        if self.one_pass:
            chosen = every_row(rows, self.batch_size)
        else:
            chosen = shuffled_rows(rows, self.batch_size, generator(self.seed, "order", epoch))
        for indices in chosen:
            if self.one_pass and self.gives_weights:
                yield self.training_batch(indices, noise)
            else:
                drawn = self.by_weight(indices, None if self.one_pass else noise)
                yield dataclasses.replace(self.training_batch(drawn, noise), weight=None)
