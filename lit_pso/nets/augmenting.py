"""Random changes to training images that leave most photographs' class as it is."""

import torch
from torch import Tensor


def augmented(images: Tensor, mirror: bool, shift: int = 0) -> Tensor:
    """(N, C, H, W) images, half of them mirrored, and each moved by up to `shift` pixels each way.

    The edge's pixels fill the gap that a move leaves.

    Example:
        >>> row = torch.arange(3.0).expand(99, 1, 1, 3)
        >>> augmented(row, mirror=True).flatten(1).unique(dim=0)
        tensor([[0., 1., 2.],
                [2., 1., 0.]])
    """
    if mirror:
        images = images.where(
            images.new_empty(len(images), 1, 1, 1).uniform_() < 0.5, images.flip(-1)
        )
    for axis in (2, 3) if shift else ():
        side, device = images.shape[axis], images.device
        moves = torch.randint(-shift, shift + 1, (len(images), 1, 1, 1), device=device)
        places = (torch.arange(side, device=device) + moves).clamp(0, side - 1)
        images = images.take_along_dim(places.movedim(3, axis), axis)
    return images
