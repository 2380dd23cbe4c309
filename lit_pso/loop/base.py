"""What every model shares: being built from a schema, checkpoints, and evaluation."""

import copy
import dataclasses
import itertools
import pkgutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, Self, TypeVar

import torch
from lightning.pytorch import LightningModule
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from lit_pso.core.collectives import Team
from lit_pso.core.errors import UserError
from lit_pso.core.precision import full_precision
from lit_pso.core.private import cli_arguments, uncompiled
from lit_pso.core.seeding import seeded
from lit_pso.core.spec import Recorded, describe, import_path, live_arguments
from lit_pso.data import Batch, InMemoryDataModule, Schema
from lit_pso.data.coding import to_cells, to_features
from lit_pso.data.collating import Keys, as_batch
from lit_pso.data.dequantising import log_noise
from lit_pso.data.frames import by_name
from lit_pso.data.loaders import LoaderData
from lit_pso.data.schema import Coding
from lit_pso.io import checkpoint as checkpoints
from lit_pso.loop.sources import adopt_loaders

_T = TypeVar("_T")


class BaseModule(Recorded, LightningModule, ABC):
    """A model whose layers are made once the data's columns are known.

    The constructor only keeps its arguments. With the schema they are all that a checkpoint needs
    to rebuild the model without the data, and `hparams` has them as plain data.
    """

    # Arguments that flags may change once there is a checkpoint. Others are refused by name.
    adjustable: ClassVar[frozenset[str]] = frozenset()
    # Whether the `predict` command has anything to write.
    predicts: ClassVar[bool] = True
    # Whether to ignore mixed precision and TF32 throughout, backward passes included.
    needs_full_precision: ClassVar[bool] = False
    # The parts of a batch from a user's loader: see `lit_pso.data.collating.Keys`.
    batch_keys: ClassVar[Keys] = "x", "y"
    # Whether splits and ordered batches come with their row weights, rather than resampled by them.
    takes_weights: ClassVar[bool] = False

    schema: Schema

    def __init__(self) -> None:
        super().__init__()
        self._spec = describe(self)
        configured = cli_arguments()  # A stock LightningCLI turns a class into a nameless function.
        self._spec["init_args"] |= {
            k: describe(configured[k]) for k in live_arguments(self._spec) if k in configured
        }
        self.save_hyperparameters(copy.deepcopy(self._spec["init_args"]))
        self.data_spec: dict[str, Any] | None = None
        self._loader_data: LoaderData | None = None
        self._metrics: dict[str, Metric] = {}

    @abstractmethod
    def build(self, schema: Schema) -> None:
        """Make the layers. It must not need the data, since loading a checkpoint calls it too."""

    def coding(self, schema: Schema) -> Coding:
        """How a fresh fit wants these columns in `x`: see `Schema.coding`."""
        return "features"

    def initialise(self, train: Batch) -> None:
        """Fill in what depends on the data, such as scaling. Quick, and only on a fresh fit."""

    @abstractmethod
    def make_metrics(self) -> dict[str, Metric]:
        """Fresh metrics, by name. They are logged under `val/` or `test/`, unless never updated."""

    @abstractmethod
    def evaluate(self, batch: Batch, metrics: dict[str, Metric]) -> None:
        """Update the metrics with a batch of held-out rows."""

    @abstractmethod
    def predict(self, x: Tensor) -> dict[str, Tensor | list[str]]:
        """The columns that the `predict` command writes, for inputs in the file's units."""

    @property
    def data(self) -> InMemoryDataModule:
        """The data of the current run: one of our datamodules, or a user's loaders as one."""
        if (data := self._data) is None:
            raise UserError(f"This {type(self).__name__} is in no run that has data.")
        return data

    @property
    def _data(self) -> InMemoryDataModule | None:
        data = self._loader_data or self._datamodule
        return data if isinstance(data, InMemoryDataModule) else None

    @property
    def _datamodule(self) -> object:
        try:
            return self.trainer.datamodule  # type: ignore[attr-defined]
        except RuntimeError:  # There is no Trainer.
            return None

    @property
    def device(self) -> torch.device:
        """Where the weights are.

        Lightning's own record is wrong during `setup`, and once a plain parent module has moved.
        """
        first = next(itertools.chain(self.parameters(), self.buffers()), None)
        return super().device if first is None else first.device

    @property
    def team(self) -> Team:
        """The devices of the current run."""
        return Team(self.global_rank, self.trainer.world_size)

    @property
    def is_built(self) -> bool:
        """Whether the layers exist, from a fit or from a checkpoint."""
        return "schema" in vars(self)

    def require_spread(self, x: Tensor, skip: int = 0) -> None:
        """Refuse modelled columns, those after the first `skip`, that have no smooth density."""
        for column in self.schema.modelled:
            if column.categories or column.gaps:
                held = "text" if column.categories else "empty cells"
                raise UserError(
                    f"Column {column.name!r} holds {held}, "
                    f"where a {type(self).__name__} model needs numbers. Leave it out with "
                    f"--data.exclude '[{column.name}]'."
                )
        names = self.schema.feature_names[skip:]
        for name, constant in zip(names, (x.amax(0) == x.amin(0))[skip:], strict=True):
            if constant:
                raise UserError(f"Column {name!r} is constant, so it has no density. Leave it out.")

    def rows(self, x: Tensor | ArrayLike, names: list[str]) -> Tensor:
        """A caller's (..., columns) points as a tensor on the model's device.

        A dataframe's columns are matched by their names.
        """
        if not isinstance(x, Tensor) or x.shape[-1:] != (len(names),):
            x = self._recoded(x, set(names))
        if x.shape[-1:] != (len(names),):
            columns = ", ".join(names)
            raise UserError(f"Expected rows with the columns {columns}, not {tuple(x.shape)}.")
        return x.to(self.device, torch.float64 if x.dtype == torch.bool else None)

    def require_image_shape(self, images: Tensor) -> None:
        """Refuse a caller's images unless they have the shape of the fit's."""
        if list(images.shape[1:]) != (shape := self.schema.image_shape):
            raise UserError(f"Expected images of shape (N, *{shape}), not {tuple(images.shape)}.")

    def setup(self, stage: str) -> None:
        if stage != "fit" and not self.is_built and not self.trainer.ckpt_path:
            raise UserError(f"This {type(self).__name__} has no layers yet. Fit it, or load one.")
        self._loader_data = adopt_loaders(self.trainer, stage, self.batch_keys)
        if self._data:
            self._data.gives_weights = self.takes_weights
        if stage == "fit" and not self.goes_on():
            self.start_afresh()
        elif self.is_built and self._data:
            self._data.schema = self.schema

    def val_dataloader(self) -> list[Batch]:
        return []  # Rows are then held out, so Lightning need not warn of a missing loader.

    def goes_on(self) -> bool:
        """Whether a fit takes up the weights as they stand."""
        return self.is_built

    def start_afresh(self) -> None:
        """Make new layers for the data of the current run."""
        again = self.is_built
        schema = self.data.own_schema() if again else self.data.schema
        self.data.schema = schema = dataclasses.replace(schema, coding=self.coding(schema))
        self._build(schema)
        log_noise(schema)
        if again:
            self.data_spec = None
            self.cpu().to(torch.float64 if self.dtype == torch.float64 else "cpu")
        self._compute(self.initialise, self.data.split("train"))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Become the model that a checkpoint holds."""
        self.on_load_checkpoint(checkpoint)
        own = {uncompiled(key): key for key in self.state_dict()}
        state = {own.get(uncompiled(k), k): value for k, value in checkpoint["state_dict"].items()}
        self.load_state_dict(state, strict=checkpoint.get("strict", True))

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_built:
            raise UserError(
                "This model has no layers until it is fitted. Use load_from_checkpoint."
            )
        return super().load_state_dict(*args, **kwargs)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """As Lightning's, but in eval mode, and `weights_only` by default. See `lit_pso.load`."""
        if isinstance(map_location, bool):  # `trust` was released in this place.
            map_location, trust = None, map_location
        if hparams_file is not None:
            raise UserError("hparams_file is not supported. Pass its values as keywords.")
        checkpoint = checkpoints.read(checkpoint_path, weights_only is not False)
        checkpoint["strict"] = strict is not False
        path = checkpoint[checkpoints.KEY]["model"].get("class_path")
        if path and path != import_path(cls):
            checkpoints.require_trusted({"class_path": path}, lambda _: trust)
            if issubclass(stored := pkgutil.resolve_name(path), cls):
                cls = stored
            elif not issubclass(cls, stored):
                raise UserError(f"The checkpoint holds a {stored.__name__}, not a {cls.__name__}.")
        model: Self = checkpoints.rebuilt(checkpoint, cls, trust, kwargs)
        if isinstance(map_location, Mapping):
            map_location = map_location.get("cpu")
        return model if map_location is None or callable(map_location) else model.to(map_location)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        arguments, data = self._spec["init_args"], self._data
        if "lr" in arguments and isinstance(lr := getattr(self, "lr", None), float):
            arguments["lr"] = float(lr)  # The Tuner sets it.
        for key in {"hyper_parameters", "datamodule_hyper_parameters"} & checkpoint.keys():
            checkpoint[key] = describe(checkpoint[key])  # A user's may hold paths and classes.
        checkpoint[checkpoints.KEY] = {
            "format": checkpoints.FORMAT,
            "model": self._spec,
            "data": data.spec() if data and not self._loader_data else self.data_spec,
            "schema": dataclasses.asdict(self.schema),
            "dtype": self.dtype,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.migrated(checkpoint[checkpoints.KEY])
        self.data_spec, schema = stored["data"], Schema.from_dict(stored["schema"])
        if not self.is_built or schema != self.schema:
            self._build(schema)
            if self._data:
                self._data.schema = schema
        if stored["dtype"] == torch.float64:
            self.double()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loader_data": None}

    def on_validation_epoch_start(self) -> None:
        self._metrics = {name: m.to(self.device) for name, m in self.make_metrics().items()}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if len(batch):  # There may be fewer rows than devices.
            with seeded(self.device, "evaluation", self.global_rank, batch_idx):
                self._compute(self.evaluate, batch, self._metrics)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics(self._metric_values("val"))

    def on_test_epoch_start(self) -> None:
        BaseModule.on_validation_epoch_start(self)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        BaseModule.validation_step(self, batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._log_metrics(self._metric_values("test"))

    def predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor | list[str]]:
        if not isinstance(batch, Batch):
            batch = as_batch(batch, self.batch_keys[: 1 + ("given" in self.batch_keys)])
        if len(batch):
            return self._compute(self.predict, batch.x)
        # No usable rows, or fewer than devices. Not every layer takes an empty batch.
        columns = self.predict(batch.x.new_zeros(1, *batch.x.shape[1:]))
        return {name: column[:0] for name, column in columns.items()}

    def _recoded(self, x: Tensor | ArrayLike, names: set[str]) -> Tensor:
        """A dataframe by its names, and an array from the other coding if its width says so."""
        schema = self.schema
        own = Schema([c for c in schema.inputs if schema.names_of(c)[0] in names])
        x = by_name(x, dataclasses.replace(own, coding=schema.coding))
        if x.shape[-1:] == (len(names),) or not x.is_floating_point():
            return x
        if x.shape[-1:] == (own.features,):
            return to_cells(x, own.inputs)
        plain = x.shape[-1:] == (len(own.inputs),) and not any(c.categories for c in own.inputs)
        return to_features(x, own.inputs) if plain else x

    def _compute(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call a function in the precision that the model can stand."""
        return (full_precision(function) if self.needs_full_precision else function)(*args)

    def _build(self, schema: Schema) -> None:
        self.schema = schema
        try:
            self.build(schema)
        except TypeError as error:
            raise UserError(f"The model's arguments do not fit together: {error}") from error

    def _metric_values(self, stage: str) -> dict[str, float]:
        updated = [int(metric.update_called) for metric in self._metrics.values()]
        anywhere = self.team.all_reduce(torch.tensor(updated, device=self.device)).tolist()
        with warnings.catch_warnings():  # A device that had no rows still takes part.
            warnings.filterwarnings("ignore", ".*was called before the ``update``")
            used = itertools.compress(self._metrics.items(), anywhere)
            values = {f"{stage}/{name}": float(metric.compute()) for name, metric in used}
        self._metrics = {}
        return values

    def _log_metrics(self, values: dict[str, float]) -> None:
        self.log_dict(values, sync_dist=True, reduce_fx="max")  # They are equal on all devices.
