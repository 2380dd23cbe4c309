"""Fine-tuning a pretrained text model for five minutes: `python -m examples.text`.

It needs `pip install transformers`, and downloads a model of 90 MB. The task needs no data: it is
to tell which library a docstring's first sentence comes from.
"""

import importlib
import inspect
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lit_pso.callbacks import KernelAlignment

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARIES = "numpy", "pandas", "scipy.stats", "torch.nn"


def sentences(library: str) -> list[str]:
    """The first lines of the docstrings of a library's public names, and of their methods."""
    public = [v for k, v in vars(importlib.import_module(library)).items() if k[0] != "_"]
    methods = [method for kind in filter(inspect.isclass, public) for method in vars(kind).values()]
    lines = {(inspect.getdoc(each) or "").partition("\n")[0] for each in public + methods}
    return sorted(line for line in lines if len(line.split()) > 3 and "(" not in line)


class Model(LightningModule):
    """A sentence encoder with a new classifier on top."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=4).train()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch).loss
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-5)

    def train_dataloader(self) -> DataLoader:
        def collate(rows: list[tuple[str, int]]) -> dict[str, Tensor]:
            texts, labels = zip(*rows, strict=True)
            tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt")
            return {**tokens, "labels": torch.tensor(labels)}

        rows: Any = [
            (line, i) for i, library in enumerate(LIBRARIES) for line in sentences(library)
        ]
        return DataLoader(rows, 32, shuffle=True, collate_fn=collate)


if __name__ == "__main__":
    Trainer(max_time="00:00:05:00", callbacks=[KernelAlignment()]).fit(Model())
