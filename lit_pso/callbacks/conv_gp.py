"""The figures of a GP on images."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from torch import Tensor

from lit_pso.callbacks.dashboard import Figures
from lit_pso.gp.conv import ConvolutionalKernel, Patches
from lit_pso.modules.gp.image import ImageGP
from lit_pso.plots import images
from lit_pso.plots.calibration import reliability_figure

_IMAGES = 1000
_PATCHES = 100
_UNCERTAIN = 16


class ConvGPFigures(Figures):
    """Inducing patches, patch weights, confusion, calibration and the least certain images."""

    def prepare(self, module: ImageGP) -> None:
        self._held_out = module.data.split("val")[:_IMAGES]
        self._probs = module.process_group.map(
            lambda x: module(x).probs, self._held_out.x, 250
        ).cpu()

    def figures(self, module: ImageGP) -> Iterator[tuple[str, Figure]]:
        kernel = module.gp.covar_module
        if stack := getattr(module, "stack", None):
            sets = [stack.layers[0].filters[:_PATCHES].detach().cpu()]
        elif hidden := getattr(module, "hidden", None):
            sets = _first_blocks(hidden[0].gp.variational_strategy.point_blocks, hidden[0].patches)
        else:
            sets = _first_blocks(module.gp.variational_strategy.point_blocks, kernel.patches)
        yield "gp/inducing_patches", images.patches_figure(sets)
        if isinstance(kernel, ConvolutionalKernel) and kernel.patches.count > 1:
            weights = kernel.weights.detach().reshape(kernel.patches.grid).cpu()
            yield "gp/patch_weights", images.weights_figure(weights)

        held_out, probs = self._held_out, self._probs
        assert held_out.y is not None
        yield "gp/calibration", reliability_figure(probs, held_out.y)
        yield "gp/confusion", images.confusion_figure(held_out.y, probs.argmax(1), module.classes)
        confidence, predicted = probs.max(1)
        least, names = confidence.argsort()[:_UNCERTAIN], module.classes
        captions = [
            f"{names[predicted[i]][:12]} {confidence[i]:.0%}\nis {names[held_out.y[i]][:12]}"
            for i in least
        ]
        yield "gp/least_certain", images.captioned_figure(held_out.x[least], captions)


def _first_blocks(blocks: list[Tensor], cut: Patches) -> list[Tensor]:
    """Patches of Z and of O as (n, C, size, size) images; different ones, as a grid repeats Z."""
    shown = [
        block.roll(-index * _PATCHES, 0)[:_PATCHES, : cut.features]
        for index, block in enumerate(blocks[:2])
    ]
    return [part.detach().reshape(len(part), -1, cut.size, cut.size).cpu() for part in shown]
