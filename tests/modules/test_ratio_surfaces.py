"""A ratio names a surface that does not suit its data, and passes other errors on as they are."""

import pytest
import torch

from lit_pso import UserError
from lit_pso.data import TwoTensors
from lit_pso.modules import Ratio
from lit_pso.nets import ConvolutionalSurface, DenseSurface
from lit_pso.training import make_trainer


class Broken(DenseSurface):
    def forward(self, x):
        raise RuntimeError("out of memory")


def fit(surface, *shape):
    model = Ratio(surface=surface, folds=1, steps=2)
    make_trainer(enable_progress_bar=False).fit(model, TwoTensors(*torch.rand(2, 40, *shape)))


@pytest.mark.parametrize(
    ("surface", "shape"), [(ConvolutionalSurface, [2]), (DenseSurface, [1, 8, 8])]
)
def test_a_surface_for_the_other_kind_of_data_is_refused(surface, shape):
    with pytest.raises(UserError, match=r"configs/image_ratio\.yaml"):
        fit(surface, *shape)


def test_an_unknown_error_is_not_called_a_wrong_shape():
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(Broken, 2)
