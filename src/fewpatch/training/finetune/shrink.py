"""Making a trained CNN easy to fine-tune, without changing what it computes.

Batch norm undoes the size of the convolution before it, while Adam's steps are the same at any size. So weights that
grew under a high learning rate barely move under a low one, until they are made small again.
"""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fewpatch.model.encoder import Encoder

Norm = nn.BatchNorm2d | nn.SyncBatchNorm  # training on several GPUs leaves the second

MAX_CHANGE = 1e-3  # in the features, as a share of their length


@torch.no_grad()
def shrink_weights(encoder: Encoder, root_mean_square: float) -> None:
    """Scale each convolution that feeds only a batch norm down to this size. The encoder must not be in training."""
    images = torch.rand(1, 3, encoder.input_px, encoder.input_px, generator=torch.Generator().manual_seed(0))
    expected = encoder(images)
    for convolution, norm in _find_pairs(encoder, images):
        assert norm.running_mean is not None and norm.running_var is not None
        factor = (root_mean_square / convolution.weight.square().mean().sqrt()).clamp(max=1)
        # The norm adds `eps` to each variance. A channel that varies too little to make up for that shrinks less.
        factors = factor.maximum((norm.eps / (norm.running_var + norm.eps)).sqrt())
        tensors = [*convolution.parameters(), norm.running_mean, norm.running_var]
        before = [tensor.clone() for tensor in tensors]
        for tensor in tensors[:-1]:
            tensor.movedim(0, -1).mul_(factors)
        norm.running_var.add_(norm.eps).mul_(factors**2).sub_(norm.eps).clamp_(min=0)
        if (encoder(images) - expected).norm() > MAX_CHANGE * expected.norm():  # its output also goes elsewhere
            for tensor, old in zip(tensors, before, strict=True):
                tensor.copy_(old)


def _find_pairs(encoder: Encoder, images: Tensor) -> list[tuple[nn.Conv2d, Norm]]:
    """Each convolution whose output a batch norm takes, with that norm."""
    makers: dict[Tensor, nn.Conv2d] = {}
    taken: dict[Norm, Tensor] = {}
    with ExitStack() as hooks:
        for layer in encoder.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(lambda one, _, output: makers.update({output: one})))
            elif isinstance(layer, Norm):
                hooks.enter_context(layer.register_forward_pre_hook(lambda one, inputs: taken.update({one: inputs[0]})))
        encoder(images)
    return [(makers[tensor], norm) for norm, tensor in taken.items() if tensor in makers]
