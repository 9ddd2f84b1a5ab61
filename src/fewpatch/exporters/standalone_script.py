"""Run the model that `fewpatch export --to timm` wrote beside this file, without fewpatch. For research, not diagnosis.

    python classify.py PATCH.png ...

Patches must have the `size_px` and `mpp` (µm/px) that config.json gives under "fewpatch". One line of JSON is printed
for each: its class probabilities, or its features if the export is of an encoder with no classes.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load
from torch import Tensor
from torch.nn import functional as F


class ExportedModel:
    """Maps RGB in 0..1, (batch, 3, size_px, size_px), to probabilities (batch, classes), or to features."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.card, self.settings = config["pretrained_cfg"], config["fewpatch"]
        self.network: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        if not self.settings["max_pool"]:
            self.network.maxpool = torch.nn.Identity()
        self.head = load((folder / "head.safetensors").read_bytes()) if self.settings["classes"] else {}

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, self.card["input_size"][1:], mode="bilinear", antialias=True)
        mean, std = (torch.tensor(self.card[name]).view(3, 1, 1) for name in ("mean", "std"))
        images = (images - mean) / std
        views = [
            (images.flip(3) if mirror else images).rot90(count, (2, 3)) for mirror, count in self.settings["turns"]
        ]
        features = torch.stack([self.pooled(view) for view in views]).mean(0)
        if not self.head:
            return features
        if "projection.weight" in self.head:
            features = F.normalize(F.linear(features, self.head["projection.weight"], self.head["projection.bias"]))
        if "landmarks" in self.head:
            features = (features @ self.head["landmarks"].T - 1).exp()
        return F.linear(features, self.head["weight"], self.head["bias"]).softmax(1)

    def pooled(self, images: Tensor) -> Any:
        """The mean over positions and the class token at several depths, or else the network's own output."""
        pooling = self.settings["pooling"]
        if not pooling["indices"]:
            last = self.network.forward_features(images)
            own = self.network.forward_head(last)
            own = own[:, 0] if own.ndim == 3 else own
            if pooling["last_mean"] and last.ndim == 3:
                return torch.cat([own, last[:, getattr(self.network, "num_prefix_tokens", 0) :].mean(1)], 1)
            return own
        options = {"indices": pooling["indices"], "norm": True, "stop_early": True, "intermediates_only": True}
        if not pooling["token"]:
            return torch.cat([maps.mean((2, 3)) for maps in self.network.forward_intermediates(images, **options)], 1)
        parts = []
        for maps, tokens in self.network.forward_intermediates(images, return_prefix_tokens=True, **options):
            parts += [maps.mean((2, 3)), tokens[:, 0]] if pooling["mean"] else [tokens[:, 0]]
        return torch.cat(parts, 1)


if __name__ == "__main__":
    classifier = ExportedModel(Path(__file__).resolve().parent)
    classes, side = classifier.settings["classes"], classifier.settings["size_px"]
    for path in sys.argv[1:]:
        pixels = np.array(Image.open(path).convert("RGB"))
        if pixels.shape[:2] != (side, side):
            sys.exit(f"{path}: not {side} × {side} px. Cut patches of that size.")
        values = classifier(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0].tolist()
        print(json.dumps(dict(zip(classes, values, strict=True)) if classes else values))
