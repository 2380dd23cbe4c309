"""A family's rows as a user's own loaders would give them."""

from dataclasses import replace

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from tests.families.runs import BATCH, make_data
from tests.families.table import FAMILIES


def columns(name, split):
    """A split's tensors, under the keys that the model looks for."""
    data, keys = make_data(name), FAMILIES[name].model().batch_keys
    data.schema = replace(data.schema, coding=FAMILIES[name].model().coding(data.schema))
    rows, given = data.split(split), data.schema.conditions.features
    if "given" in keys:
        return {"x": rows.x[:, given:], "given": rows.x[:, :given]}
    return {"x": rows.x} if rows.y is None else {"x": rows.x, "y": rows.y}


def loader(name, split, form=tuple, batch_size=BATCH, **options):
    named = columns(name, split)
    rows = [dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True)]
    return DataLoader(
        [r if form is dict else tuple(r.values()) for r in rows], batch_size, **options
    )


class Endless(IterableDataset):
    """Batches of random training rows, for ever."""

    def __init__(self, name):
        self.named = columns(name, "train")

    def __iter__(self):
        while True:
            rows = torch.randint(len(self.named["x"]), (BATCH,))
            yield {key: values[rows] for key, values in self.named.items()}


def stock_trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    usual = {"max_epochs": -1, "devices": 1, "enable_model_summary": False}
    return Trainer(**quiet | usual | options)


def new_model(name, **changes):
    torch.manual_seed(0)
    return FAMILIES[name].model(**changes)
