"""Connecting a run to its data, whether that is one of our datamodules or a user's loaders."""

from collections.abc import Callable, Iterator

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_pso.core.errors import UserError
from lit_pso.core.private import data_source
from lit_pso.data import Batch, InMemoryDataModule
from lit_pso.data.collating import Keys
from lit_pso.data.datamodule import Split
from lit_pso.data.loaders import LoaderData
from lit_pso.data.sampling import Epochs

_BATCH_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


def adopt_loaders(trainer: Trainer, stage: str, keys: Keys) -> LoaderData | None:
    """Put a stage's own loaders behind a `LoaderData`. Our datamodules need none.

    Lightning then evaluates on that one's batches. `feed_rounds` does the same for training.
    """
    fit = trainer.fit_loop
    stages: dict[str, dict[Split, object]] = {
        "fit": {"train": fit, "val": fit.epoch_loop.val_loop},
        "validate": {"val": trainer.validate_loop},
        "test": {"test": trainer.test_loop},
    }
    sources = {name: data_source(loop) for name, loop in stages.get(stage, {}).items()}
    owners = [source.instance for source in sources.values()]
    if not owners or isinstance(owners[0], InMemoryDataModule):
        return None
    for hook in _BATCH_HOOKS if isinstance(owners[0], LightningDataModule) else ():
        if is_overridden(hook, owners[0]):
            raise UserError(f"The model makes its own batches, so move {hook} into a collate_fn.")
    loaders = {name: source.dataloader() for name, source in sources.items() if source.is_defined()}
    loaders = {name: given for name, given in loaders.items() if given not in ([], ())}
    if (first := next(iter(sources))) not in loaders:
        raise UserError(f"There is no {first} data. Pass a DataLoader or a datamodule.")
    data = LoaderData(keys, loaders)
    data.trainer = trainer
    if stage == "fit":
        sources["val"].instance = Epochs(lambda: iter(data.val_dataloader()))
    else:
        sources[first].instance = Epochs(lambda: data.evaluation_batches(first))
    return data


def feed_rounds(trainer: Trainer, batches: Callable[[], Iterator[Batch]]) -> None:
    """Have each of Lightning's epochs take these batches."""
    data_source(trainer.fit_loop).instance = Epochs(batches)
