"""Each loss and its gradient against a loop written from the paper's formula."""

import pytest
import torch

from fewpatch.model.head import Head, HeadInfo
from fewpatch.training.finetune.objectives import compute_loss
from fewpatch.training.recipe import Loop


def assert_same_loss_and_gradients(ours, naive, inputs):
    torch.testing.assert_close(ours, naive)
    for left, right in zip(torch.autograd.grad(ours, inputs), torch.autograd.grad(naive, inputs), strict=True):
        assert right.abs().max() > 1e-4
        torch.testing.assert_close(left, right)


@pytest.mark.parametrize("own_proxy", [True, False])
def test_proxy_nca(own_proxy):
    torch.manual_seed(0)
    head = Head(HeadInfo(embedding=5, proxies=True), 7, 4).double().train()
    features, targets = torch.randn(9, 7, dtype=torch.double, requires_grad=True), torch.arange(9) % 4
    naive = 0
    for feature, target in zip(features, targets, strict=True):
        alpha = head.projection(feature)
        near = [torch.exp(-((3 * alpha / alpha.norm() - 3 * p / p.norm()) ** 2).sum()) for p in head.weight]
        naive -= torch.log(near[target] / sum(n for i, n in enumerate(near) if own_proxy or i != target)) / 9
    ours = compute_loss(Loop(objective="proxynca", own_proxy_in_denominator=own_proxy), head(features), targets)
    assert_same_loss_and_gradients(ours, naive, [features, head.weight, head.projection.weight])


def test_only_algorithm_one_can_fall_below_zero():
    logits, targets = 18 * torch.eye(3), torch.arange(3)
    assert compute_loss(Loop(objective="proxynca", own_proxy_in_denominator=False), logits, targets) < -17
    assert compute_loss(Loop(objective="proxynca"), logits, targets) >= 0


@pytest.mark.parametrize("objective", ["classification", "pi", "pi-plus"])
def test_second_papers_losses(objective):
    torch.manual_seed(1)
    count, views = 12, 1 if objective == "classification" else 2
    logits = torch.randn(views * count, 3, dtype=torch.double, requires_grad=True)
    targets = torch.randint(3, (count,))
    naive, cases = 0, set()
    for i in range(count):
        z = logits[i]
        naive -= torch.log(z[targets[i]].exp() / z.exp().sum()) / count
        if views == 2:
            naive += 0.7 * sum((z[k] - logits[count + i, k]) ** 2 for k in range(3)) / 3 / count
        j = (i - 1) % count
        distance = sum((z[k] - logits[j, k]) ** 2 for k in range(3)) / 3
        cases.add("same" if targets[i] == targets[j] else "near" if distance < 1.5 else "far")
        if objective == "pi-plus":
            naive += 0.3 * (distance if targets[i] == targets[j] else max(0, 1.5 - distance)) / count
    assert cases == {"same", "near", "far"}
    loop = Loop(objective=objective, perturbation_weight=0.7, contrastive_weight=0.3, margin=1.5)
    assert_same_loss_and_gradients(compute_loss(loop, logits, targets), naive, [logits])
