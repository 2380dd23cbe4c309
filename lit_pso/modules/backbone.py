"""GPs on the features of a user's own network."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from tqdm.auto import tqdm

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.phase import Phase
from lit_pso.core.spec import as_factory
from lit_pso.core.tensors import as_tensor
from lit_pso.data import Batch, InMemoryDataModule, Schema
from lit_pso.data.datamodule import Split
from lit_pso.data.inputs import require_image_shape
from lit_pso.gp.exact import Rows
from lit_pso.modules.gp import GPModule
from lit_pso.modules.gp_classification import GPClassification
from lit_pso.modules.gp_regression import GPRegression
from lit_pso.modules.modes import all_in_eval

_CHUNK, _TUNING_ROWS, _ROUNDS = 64, 32, 4


@dataclasses.dataclass
class _Embedded(Batch):
    """Rows whose `x` is the backbone's features."""

    def _map(self, function: Callable[[Tensor], Tensor]) -> "_Embedded":
        return _Embedded(**vars(super()._map(function)))


class _Features(InMemoryDataModule):
    """A datamodule's splits as features, each computed once."""

    def __init__(self, source: InMemoryDataModule, embed: Callable[[Tensor], Tensor]) -> None:
        super().__init__(max(source.batch_size, 512), source.eval_batch_size, source.seed)
        self.source, self._embed = source, embed
        self.trainer, self.gives_weights = source.trainer, True

    def make_schema(self) -> Schema:
        return self.source.schema

    def make_split(self, name: Split) -> Batch:
        rows, shown = self.source.split(name), self.trainer and self.trainer.progress_bar_callback
        parts = tqdm(
            rows.x.split(_CHUNK), f"{name} features", leave=False, disable=not shown or None
        )
        with torch.no_grad():
            return _Embedded(
                torch.cat([self._embed(x).cpu() for x in parts]), rows.y, weight=rows.weight
            )

    def training_batches(self, plan: Any) -> Iterator[Batch]:
        for batch in super().training_batches(plan):
            yield _Embedded(**vars(batch))


class OnBackbone(GPModule):
    """A GP whose inputs are a network's features. The rows pass through a frozen network once.

    Args:
        backbone: A network, or what makes one, from a batch to its features. It is given images as
            floats from 0 to 1, and a table's rows as they are. It always runs in eval mode.
        tuning_steps: Steps in which the backbone is trained with the GP, on the ELBO, once the GP
            has been fitted. The model from before them stays if it validates better.
        backbone_lr: The backbone's learning rate in them.
    """

    def __init__(
        self,
        backbone: Callable[[], nn.Module] = nn.Flatten,
        tuning_steps: int = 0,
        backbone_lr: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(tuning_steps=tuning_steps or None, backbone_lr=backbone_lr)
        self._make_backbone, self._features = as_factory(backbone), list[_Features]()
        self.tuning_steps, self.backbone_lr = tuning_steps, backbone_lr

    @property
    def data(self) -> InMemoryDataModule:
        source = super().data
        if not (self._features and self._features[0].source is source):
            self._features = [_Features(source, self.embed)]
        return self._features[0] if self.is_built else source

    def start_afresh(self) -> None:
        if vars(self).pop("schema", None):  # So that `data` is the source, until there are layers.
            super().data.own_schema()
        super().start_afresh()

    def build(self, schema: Schema) -> None:
        self.backbone, self._features = self._make_backbone(), []
        self._trained = [name for name, p in self.backbone.named_parameters() if p.requires_grad]
        with torch.no_grad():
            width = self.embed(torch.zeros(2, *schema.image_shape or [schema.features])).shape[1]
        features = dataclasses.replace(Schema.numbered(width), targets=schema.targets)
        super().build(features)  # type: ignore[safe-super]

    def embed(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N, features) outputs of the backbone. A feature map gives its channels' means."""
        if self.schema.image_shape:
            require_image_shape(x := as_tensor(x), self.schema)
        else:
            x = self.rows(x, self.schema.feature_names)
        like = next(self.backbone.parameters(), torch.zeros((), device=self.device))
        x = x.to(like) / (1 if x.is_floating_point() else 255)
        with all_in_eval(self.backbone) if self.backbone.training else nullcontext():
            features = self.backbone(x)
        if not isinstance(features, Tensor):
            raise UserError(
                f"The backbone must return one tensor, not a {type(features).__name__}."
            )
        return (features.flatten(2).mean(2) if features.ndim == 4 else features.flatten(1)).double()

    def scaled(self, x: Tensor | ArrayLike) -> Tensor:
        parts = x.split(_CHUNK) if isinstance(x, Tensor) else [x]
        return self.scaling(torch.cat([self.embed(part) for part in parts])).to(self.placed.dtype)

    def scaled_rows(self, batch: Batch) -> Rows:
        if not isinstance(batch, _Embedded):
            return super().scaled_rows(batch)
        assert batch.y is not None
        rows = batch.to(self.device)
        return Rows(
            self.scaling(rows.x).to(self.placed.dtype), batch.y.to(self.device), rows.weight
        )

    def phases(self) -> list[Phase]:
        if not self.tuning_steps:
            return super().phases()
        source = super().data
        train = source.split("train")

        def draw(rows: object, index: int) -> Batch:
            self.backbone.eval()
            return train[torch.randint(len(train), (_TUNING_ROWS,), device="cpu")].to(self.device)

        def step(batch: Batch, index: int) -> Tensor:
            self.report(
                {"elbo": (elbo := self.elbo(*self.scaled_rows(batch)[:2], len(train))).detach()}
            )
            return -elbo

        def optimizers() -> list[Optimizer]:
            weights = [self.backbone.get_parameter(name) for name in self._trained]
            groups = [{"params": weights, "lr": self.backbone_lr}, {"params": self.gp.parameters()}]
            return [Adam(groups, self.lr / 30, fused=True)]

        def settle() -> None:
            if self.calibrate:
                self.recalibrate(source.split("val")[:2000].to(self.device))

        rounds = -(-self.tuning_steps // _ROUNDS)
        options: dict[str, Any] = {"keep_best": True, "guarded": True, "round_steps": rounds}
        tuning = Phase(
            "backbone", self.tuning_steps, step, optimizers, settle=settle, prepare=draw, **options
        )
        return [*super().phases(), tuning]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._features = []  # They came from other weights.

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._features = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_features": []}


class BackboneGPClassification(OnBackbone, GPClassification):
    """`GPClassification` on a backbone's features of images or of a table's rows."""

    batch_keys = "image", "label"


class BackboneGPRegression(OnBackbone, GPRegression):
    """`GPRegression` on a backbone's features of images or of a table's rows."""

    batch_keys = "image", "target"
