"""Models with random weights and generated pixels for them, to test arithmetic without training."""

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import Model
from fewpatch.model.out_of_distribution import OutOfDistribution
from fewpatch.model.pixels import to_unit
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.readers import MemoryReader
from fewpatch.slides.colours import STAINS, choose_colours


def random_pixels(count, side=32):
    """Blotches of stain at every scale and strength."""
    rng, total = np.random.default_rng(0), count + 7

    def noise(grain_px):
        coarse = rng.normal(size=(total, 3, side // grain_px + 2, side // grain_px + 2))
        return F.interpolate(torch.from_numpy(coarse * rng.random((total, 1, 1, 1))), size=side, mode="bicubic")

    field = torch.stack([noise(grain_px) for grain_px in (2, 4, 8, 16, 32)]).sum(0).permute(0, 2, 3, 1).numpy()
    contrast, level = rng.uniform(1, 4, (total, 1, 1, 3)), rng.uniform(-3, 1, (total, 1, 1, 3))
    cover = 1 / (1 + np.exp(-contrast * field / field.std((1, 2, 3), keepdims=True) - level))
    amounts = cover * np.linspace(0.2, 1, total).reshape(-1, 1, 1, 1) * (2.5, 1.5, 0.2)
    pixels = np.ascontiguousarray(245 * np.exp(-amounts @ STAINS), np.uint8)
    return pixels[np.random.default_rng(1).permutation(total)[:count]]


def patch_set(pixels):
    table = pd.DataFrame({"key": [f"{row:032x}" for row in range(len(pixels))], "label": ""})
    return PatchSet(table, (), pixels.shape[1], 0.5, MemoryReader(pixels))


def bare_model(encoder, head, classes, side, mpp):
    """A model that knows of no training data."""
    ood, colours = OutOfDistribution.without_anchors(encoder.width), choose_colours(classes, {})
    return Model(encoder, head, None, colours, (side, mpp), ood, LeakageRecord(), {})


@torch.no_grad()
def random_model(backbone="test_resnet", side=32, head=None, classes=("a", "b", "c"), mpp=0.5, **settings):
    """Its batch norms have seen generated patches, and its head is centred on them, so that every class is called."""
    torch.manual_seed(0)
    settings = EncoderSettings(**{"backbone": backbone, "input_px": (16, 64), "turns": 1, **settings})
    encoder, images = new_encoder(settings, side, pretrained=False), to_unit(torch.from_numpy(random_pixels(16, side)))
    for module in encoder.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.5, 1)
    encoder.train()(images)
    head = Head(head or HeadInfo(), encoder.width, len(classes))
    model = bare_model(encoder, head, classes, side, mpp)
    if classes:
        head.bias -= model(images).mean(0)
        head.temperature *= model(images).std()
    return model
