"""What a model is given by its caller, checked against the model's schema."""

import dataclasses

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_pso.core.errors import UserError
from lit_pso.data.batch import Batch
from lit_pso.data.coding import to_cells, to_features
from lit_pso.data.frames import by_name
from lit_pso.data.schema import Schema


def model_rows(x: Tensor | ArrayLike, schema: Schema, names: list[str]) -> Tensor:
    """A caller's (..., columns) points as a tensor with the named columns of a schema."""
    if not isinstance(x, Tensor) or x.shape[-1:] != (len(names),):
        x = _recoded(x, schema, set(names))
    if x.shape[-1:] != (len(names),):
        raise UserError(f"Expected rows with the columns {', '.join(names)}, not {tuple(x.shape)}.")
    return x.double() if x.dtype == torch.bool else x


def require_image_shape(images: Tensor, schema: Schema) -> None:
    """Refuse a caller's images unless they have the shape of the fit's."""
    if list(images.shape[1:]) != (shape := schema.image_shape):
        raise UserError(f"Expected images of shape (N, *{shape}), not {tuple(images.shape)}.")


def require_width(rows: Batch, schema: Schema) -> None:
    """Refuse to go on with rows that are unlike those of the model's first fit."""
    if schema.image_shape:
        require_image_shape(rows.x, schema)
    elif rows.x.shape[1] != schema.features:
        raise UserError(
            f"The data has {rows.x.shape[1]} columns, and the model was fitted to "
            f"{schema.features}. A second fit goes on from the weights, so make a new model."
        )


def require_spread(x: Tensor, schema: Schema, skip: int = 0) -> None:
    """Refuse modelled columns, those after the first `skip`, that have no smooth density."""
    for column in schema.modelled:
        if column.categories or column.gaps:
            held = "text" if column.categories else "empty cells"
            raise UserError(
                f"Column {column.name!r} holds {held}, where this model needs numbers. Leave it "
                f"out with --data.exclude '[{column.name}]'."
            )
    names = schema.feature_names[skip:]
    for name, constant in zip(names, (x.amax(0) == x.amin(0))[skip:], strict=True):
        if constant:
            raise UserError(f"Column {name!r} is constant, so it has no density. Leave it out.")


def _recoded(x: Tensor | ArrayLike, schema: Schema, names: set[str]) -> Tensor:
    """A dataframe by its names, and an array from the other coding if its width says so."""
    own = Schema([c for c in schema.inputs if schema.names_of(c)[0] in names])
    x = by_name(x, dataclasses.replace(own, coding=schema.coding))
    if x.shape[-1:] == (len(names),) or not x.is_floating_point():
        return x
    if x.shape[-1:] == (own.features,):
        return to_cells(x, own.inputs)
    plain = x.shape[-1:] == (len(own.inputs),) and not any(c.categories for c in own.inputs)
    return to_features(x, own.inputs) if plain else x
