"""Head: from an encoder's features to one logit for each class."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpatch.settings import Settings

# ProxyNCA scales both unit vectors by 3, and -|3a - 3b|² = 18 cos(a, b) - 18.
PROXY_SCALE = 18.0


def rbf_kernel(embeddings: Tensor, landmarks: Tensor) -> Tensor:
    """The RBF kernel exp(-|a - b|² / 2) between unit vectors: (embeddings, landmarks)."""
    return (embeddings @ landmarks.T - 1).exp()


class HeadInfo(Settings):
    """`embedding` is the width of a projection onto the unit sphere, if there is one before the class weights.
    With `proxies`, those weights are points on the same sphere, and the nearest one gives the class.
    With `landmarks`, they weigh the RBF kernel at that many Nyström landmarks.
    """

    embedding: int | None = None
    proxies: bool = False
    landmarks: int = 0


class Head(nn.Module):
    """Always computes in float32, since probabilities tie in bfloat16."""

    temperature: Tensor
    landmarks: Tensor

    def __init__(self, info: HeadInfo, features: int, classes: int) -> None:
        super().__init__()
        self.info = info
        self.projection = nn.Linear(features, info.embedding) if info.embedding else None
        self.register_buffer("landmarks", torch.zeros(info.landmarks, info.embedding or features))
        width = info.landmarks or info.embedding or features
        start = torch.randn(classes, width) / 8 if info.proxies else (2 * torch.rand(classes, width) - 1) / width**0.5
        self.weight = nn.Parameter(start)
        self.bias = nn.Parameter(torch.zeros(classes), requires_grad=not info.proxies)
        self.register_buffer("temperature", torch.ones(()))

    def embed(self, features: Tensor) -> Tensor:
        """Unit vectors, after the projection if there is one."""
        return F.normalize(features if self.projection is None else self.projection(features), dim=1)

    def forward(self, features: Tensor) -> Tensor:
        """Logits (batch, classes), divided by the calibrated temperature."""
        weight = PROXY_SCALE * F.normalize(self.weight, dim=1) if self.info.proxies else self.weight
        if self.projection is not None:
            features = self.embed(features)
        if self.info.landmarks:
            features = rbf_kernel(features, self.landmarks)
        return F.linear(features, weight, self.bias) / self.temperature
