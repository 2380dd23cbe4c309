"""A surface with second derivatives."""

from lit_pso.nets.surfaces import Activation, DenseSurface


class SmoothSurface(DenseSurface):
    """A `DenseSurface` with the defaults that suit score matching.

    Args:
        in_features: The dimension d of a point.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        activation: The nonlinearity after each hidden layer.
    """

    def __init__(
        self, in_features: int, width: int = 96, depth: int = 3, activation: Activation = "gelu"
    ) -> None:
        super().__init__(in_features, width, depth, activation)
