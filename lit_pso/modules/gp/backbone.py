"""GPs on the features of a user's own network."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from lit_pso.core.errors import UserError, require_positive
from lit_pso.core.optim import descend
from lit_pso.core.progress import tracked
from lit_pso.core.spec import as_factory
from lit_pso.core.tensors import as_tensor
from lit_pso.data import Batch, Schema
from lit_pso.data.inputs import require_image_shape
from lit_pso.data.weighting import resampled
from lit_pso.gp.kernels import keep_within_priors, log_prior
from lit_pso.gp.search import hold_then_fall
from lit_pso.modules import trainers
from lit_pso.modules.gp.classification import GPClassification
from lit_pso.modules.gp.regression import GPRegression
from lit_pso.modules.gp.table import HELD_OUT_ROWS, GPModule
from lit_pso.modules.modes import all_in_eval

_CHUNK, _FEATURE_ROWS = 64, 512


class OnBackbone(GPModule):
    """A GP whose inputs are a network's features.

    The warm start passes the rows through the network once, and fits the GP to their features,
    its `steps` included. The Trainer's steps are the `tuning_steps`.

    Args:
        backbone: A network, or what makes one, from a batch to its features. It is given images as
            floats from 0 to 1, and a table's rows as they are. It always runs in eval mode.
        tuning_steps: Steps in which the backbone is trained with the GP, on the ELBO. The model
            from before them stays if it validates better.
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
        self._make_backbone, self.backbone_lr = as_factory(backbone), backbone_lr
        self.feature_steps, self.steps = self.steps, tuning_steps
        self._features: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def build(self, schema: Schema) -> None:
        self.backbone = self._make_backbone()
        if not self.steps:
            self.backbone.requires_grad_(False)
        with torch.no_grad():
            width = self.embed(torch.zeros(2, *schema.image_shape or [schema.features])).shape[1]
        features = dataclasses.replace(Schema.numbered(width), targets=schema.targets)
        super().build(features)  # type: ignore[safe-super]

    def embed(self, x: Tensor | ArrayLike) -> Tensor:
        """The (N, features) outputs of the backbone. A feature map gives its channels' means."""
        if self.schema.image_shape:
            require_image_shape(x := as_tensor(x), self.schema)
        else:
            x = self.rows(x)
        like = next(self.backbone.parameters(), self.no_loss.weight)
        with all_in_eval(self.backbone):
            features = self.backbone(x.to(like) / (1 if x.is_floating_point() else 255))
        if not isinstance(features, Tensor):
            raise UserError(
                f"The backbone must return one tensor, not a {type(features).__name__}."
            )
        return (features.flatten(2).mean(2) if features.ndim == 4 else features.flatten(1)).double()

    def scaled(self, x: Tensor | ArrayLike) -> Tensor:
        parts = x.split(_CHUNK) if isinstance(x, Tensor) else [x]
        return self.scaled_features(torch.cat([self.embed(part) for part in parts]))

    @torch.no_grad()
    def features(self, rows: Batch) -> Batch:
        """The features of a split's first rows are kept until the backbone changes."""
        key = rows.x.data_ptr(), rows.x.stride(0)
        if key not in self._features or len(self._features[key][1]) < len(rows):
            chunks = rows.x.split(_CHUNK)
            parts = [self.embed(x).cpu() for x in tracked(chunks, "features")]
            parts += [self.embed(x).cpu() for x in chunks[len(parts) :]]  # Whatever the time limit.
            self._features[key] = rows.x, torch.cat(parts)  # Holding the rows keeps their key.
        return dataclasses.replace(rows, x=self._features[key][1][: len(rows)])

    def start_posterior(self, train: Batch, val: Batch) -> None:
        super().start_posterior(train, val)
        if not self.steps:
            self.new_pass().over(self.batches(train)).solve()
        count = self.data.train_rows
        table, held_out = resampled(self.features(train)), self.prepared(val[:HELD_OUT_ROWS]).once()

        def loss() -> Tensor:
            keep_within_priors(self.gp.covar_module)
            rows = table[torch.randperm(len(table), device="cpu")[:_FEATURE_ROWS]].to(self.device)
            assert rows.y is not None
            elbo = self.elbo(self.scaled_features(rows.x), rows.y, count)
            return -elbo - log_prior(self.gp.covar_module) / count

        def score(done: float) -> float:
            return self.calibrated_score(held_out)

        fixed = {self.gp.covar_module.get_parameter(name) for name in self._fixed}
        optimizer = super().make_optimizer([p for p in self.gp.parameters() if p not in fixed])
        steps = self.feature_steps
        descend("gradient steps", loss, optimizer, steps, hold_then_fall, score=score, scorings=4)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._pass = None
        if self.steps and self._fitting and not trainers.averages_weights(self.trainer):
            self._calibrate(last=False)

    def own_steps(self, per_epoch: int) -> int:
        return super().own_steps(per_epoch) if self.steps else 1

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return super().training_step(batch, batch_idx) if self.steps else self.no_loss()

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        own = set(self.backbone.parameters())
        network: dict[str, Any] = {
            "params": [p for p in parameters if p in own],
            "lr": self.backbone_lr,
        }
        rest = {"params": [p for p in parameters if p not in own]}
        return Adam([rest, network], self.lr / 30, fused=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if self.steps:
            self._features = {}

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._features = {}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._features = {}  # They came from other weights.
        super()._load_from_state_dict(state, prefix, *args)


class BackboneGPClassification(OnBackbone, GPClassification):
    """`GPClassification` on a backbone's features of images or of a table's rows."""

    batch_keys = "image", "label"


class BackboneGPRegression(OnBackbone, GPRegression):
    """`GPRegression` on a backbone's features of images or of a table's rows."""

    batch_keys = "image", "target"
