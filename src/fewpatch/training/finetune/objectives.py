"""The losses. Each takes logits (batch, classes) and class indices (batch,), and gives a mean over the batch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fewpatch.training.recipe import Loop


def proxy_nca(logits: Tensor, targets: Tensor, own_proxy_in_denominator: bool) -> Tensor:
    """ProxyNCA (Movshovitz-Attias et al., 2017), from the logits of a head with proxies.

    Those logits are minus the squared distances to the proxies, plus a constant that cancels. With the own proxy in
    the denominator this is cross-entropy. Without, as in Teh and Taylor's Algorithm 1, it can fall below zero.
    """
    if own_proxy_in_denominator:
        return F.cross_entropy(logits, targets)
    others = logits.scatter(1, targets[:, None], -torch.inf)
    return (others.logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]).mean()


def self_perturbation(logits: Tensor, other_view: Tensor) -> Tensor:
    """Equation 1 of Teh and Taylor (2019): the mean squared difference between the logits of two augmented views."""
    return F.mse_loss(logits, other_view)


def contrastive(logits: Tensor, targets: Tensor, margin: float) -> Tensor:
    """Equation 2 of the same paper. Pairs are neighbours in the batch, which is shuffled."""
    distance = (logits - logits.roll(1, 0)).square().mean(1)
    return torch.where(targets == targets.roll(1, 0), distance, F.relu(margin - distance)).mean()


def views_needed(loop: Loop) -> int:
    """How many augmented views of each patch the objective compares."""
    return 2 if loop.objective in ("pi", "pi-plus") else 1


def compute_loss(loop: Loop, logits: Tensor, targets: Tensor) -> Tensor:
    """The recipe's objective. `logits` holds one view of the whole batch, then the other if there are two."""
    first, *second = logits.chunk(views_needed(loop))
    if loop.objective == "proxynca":
        return proxy_nca(first, targets, loop.own_proxy_in_denominator)
    loss = F.cross_entropy(first, targets)
    if second:
        loss = loss + loop.perturbation_weight * self_perturbation(first, second[0])
    if loop.objective == "pi-plus":
        loss = loss + loop.contrastive_weight * contrastive(first, targets, loop.margin)
    return loss
