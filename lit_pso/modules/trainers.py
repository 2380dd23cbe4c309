"""What a model asks of the Trainer that it is in: its settings, its callbacks and its loaders."""

from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    LearningRateFinder,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_pso.core.errors import UserError
from lit_pso.core.private import copy_buffers, data_source
from lit_pso.data import InMemoryDataModule
from lit_pso.data.collating import Keys
from lit_pso.data.datamodule import Split
from lit_pso.data.loaders import LoaderData

_BATCH_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
_AVERAGING = StochasticWeightAveraging, WeightAveraging


def callbacks_of(trainer: Trainer, kind: type | tuple[type, ...]) -> list[Any]:
    """A Trainer's callbacks of a class."""
    return [c for c in trainer.callbacks if isinstance(c, kind)]  # type: ignore[attr-defined]


def averages_weights(trainer: Trainer) -> bool:
    """Whether a callback will replace the weights by their average when the training ends."""
    return bool(callbacks_of(trainer, _AVERAGING))


def check_trainer(trainer: Trainer) -> None:
    """Raise for the first setting that no model can be fitted under."""
    refusals = {
        "precision": (trainer.precision in ("16-true", "bf16-true"), "Use bf16-mixed."),
        "accelerator": (trainer.strategy.root_device.type == "mps", "MPS lacks float64: use cpu."),
        "strategy": (
            not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy),
            "Use ddp.",
        ),
    }
    for name, (refused, remedy) in refusals.items():
        if refused:
            raise UserError(f"This value of --trainer.{name} is not supported. {remedy}")


class StartEarly(Callback):
    """Makes the model's layers and runs its warm start, before the next callback's `setup`."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            pl_module.setup(stage)
            pl_module.start()
            for averaging in callbacks_of(trainer, WeightAveraging):
                copy_buffers(averaging)  # Ours hold flags and infinite limits, which have no mean.


def start_before_its_users(trainer: Trainer) -> list[Callback]:
    """The callbacks that copy, freeze or try out the weights, behind one that makes the weights.

    Lightning sets callbacks up before the model, and moves those that a model names to the end.
    """
    users = callbacks_of(trainer, (*_AVERAGING, BaseFinetuning, LearningRateFinder))
    return [StartEarly(), *users] if users and trainer.state.fn == "fit" else []


def loader_data(trainer: Trainer, stage: str, keys: Keys, hold_out: bool) -> LoaderData | None:
    """A sample of a stage's loaders, unless they are those of one of our datamodules."""
    fit = trainer.fit_loop
    loops: dict[str, dict[Split, object]] = {
        "fit": {"train": fit, "val": fit.epoch_loop.val_loop},
        "validate": {"val": trainer.validate_loop},
        "test": {"test": trainer.test_loop},
    }
    sources = {name: data_source(loop) for name, loop in loops.get(stage, {}).items()}
    owners = [source.instance for source in sources.values()]
    if not owners or isinstance(owners[0], InMemoryDataModule):
        return None
    for hook in _BATCH_HOOKS:
        if isinstance(owners[0], LightningDataModule) and is_overridden(hook, owners[0]):
            raise UserError(f"The model samples your loaders, so move {hook} into a collate_fn.")
    model = trainer.lightning_module
    loaders = {
        name: source.dataloader()
        for name, source in sources.items()
        if source.is_defined() and (source.instance is not model or _has_own(model, source.name))
    }
    if (first := next(iter(sources))) not in loaders:
        raise UserError(f"There is no {first} data. Pass a DataLoader or a datamodule.")
    data = LoaderData(keys, loaders, hold_out)
    data.trainer = trainer
    return data


def _has_own(model: Any, hook: str) -> bool:
    """Whether a user's subclass has this loader hook, rather than our base class."""
    return not getattr(model, hook).__module__.startswith("lit_pso.")
