import pytest
import tiny
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from fewpatch.commands.load import load
from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.training.finetune.shrink import shrink_weights
from fewpatch.training.fit import fit_encoder


def measure_sizes(encoder):
    layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d)]
    return [layer.weight.detach().square().mean().sqrt().item() for layer in layers]


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    encoder = new_encoder(EncoderSettings(backbone="test_resnet", input_px=(32, 32), pools=()), 32, pretrained=False)
    for norm in encoder.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in norm.weight.data, norm.running_var:
                values.uniform_(0.5, 2)
            norm.running_mean.normal_(0, 0.2)
    return encoder


def shrink_unchanged(encoder, size):
    images = torch.rand(4, 3, 32, 32)
    expected = encoder(images)
    shrink_weights(encoder, size)
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-3)
    return measure_sizes(encoder)


@pytest.mark.parametrize("on_several_gpus", [False, True])
def test_weights_shrink_and_features_stay(encoder, on_several_gpus):
    if on_several_gpus:
        convert_sync_batchnorm(encoder).eval()
    assert min(measure_sizes(encoder)) > 0.02
    assert shrink_unchanged(encoder, 0.01) == pytest.approx([0.01] * 15, rel=1e-3)


def test_small_weights_never_grow(encoder):
    before = measure_sizes(encoder)
    assert shrink_unchanged(encoder, 10) == before


def test_a_bias_and_a_channel_that_barely_varies_are_allowed_for(encoder):
    first, norm = encoder.network.conv1[:2]
    first.bias = nn.Parameter(torch.randn(first.out_channels))
    norm.running_var[0], norm.weight.data[0] = 0, 0.01
    before = first.weight.detach().clone()
    shrink_unchanged(encoder, 0.01)
    assert torch.equal(first.weight[0], before[0]) and first.weight[1:].norm() < before[1:].norm() / 2


class AlsoSkips(nn.Sequential):
    def forward(self, images):
        maps = self[0](images)
        return self[1](maps) + maps


def test_a_convolution_that_also_feeds_another_layer_is_left(encoder):
    stem, before = encoder.network.conv1, measure_sizes(encoder)
    encoder.network.conv1 = nn.Sequential(AlsoSkips(*stem[:2]), *stem[2:]).eval()
    assert shrink_unchanged(encoder, 0.01)[:2] == pytest.approx([before[0], 0.01], rel=1e-3)


@pytest.mark.parametrize(("recipe", "shrinks"), [("weak", True), ("paper-weak-crc", False)])
def test_only_our_own_pre_training_shrinks(tmp_path, recipe, shrinks):
    patches = load(tiny.write_patches(tmp_path / "data")[1])
    encoder = fit_encoder(patches, tiny.recipe(recipe, patch_size=16, loop={"steps": 2})).model.encoder
    assert (max(measure_sizes(encoder)) < 0.011) == shrinks
