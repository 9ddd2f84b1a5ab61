"""The published weights are not used here: networks get random ones, and the hub is a mock."""

import json
from dataclasses import replace
from fractions import Fraction
from unittest.mock import Mock

import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from timm.layers import SwiGLUPacked

from fewpatch.errors import InputError
from fewpatch.model import backbones
from fewpatch.model.backbones import build_network, find_preset, plan_backbone
from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.model.presets import PRESETS

SWIGLU = {"img_size": 224, "init_values": 1e-5, "num_classes": 0, "mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
WIDE = {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334, "no_embed_class": True, **SWIGLU}
AS_PUBLISHED = {
    "uni2-h": ("vit_giant_patch14_224", {**WIDE, "reg_tokens": 8}),
    "h-optimus-0": ("vit_giant_patch14_224", {**WIDE, "reg_tokens": 4}),
    "virchow": ("vit_huge_patch14_224", {**SWIGLU, "mlp_ratio": 5.3375, "global_pool": ""}),
}


@pytest.mark.parametrize(
    ("name", "millions", "width", "depth", "tokens"),
    [
        ("uni2-h", 681, 1536, 24, 256),
        ("virchow", 632, 1280, 32, 256),
        ("h-optimus-0", 1135, 1536, 40, 256),
        ("kaiko-small-16", 21.7, 384, 12, 196),
        ("kaiko-small-8", 21.7, 384, 12, 784),
        ("lunit-small-16", 21.7, 384, 12, 196),
        ("lunit-small-8", 21.7, 384, 12, 784),
    ],
)
def test_preset_has_its_published_size(name, millions, width, depth, tokens):
    preset = PRESETS[name]
    assert find_preset(f"hf-hub:{preset.repository}") is preset
    assert json.loads(json.dumps(preset.arguments)) == preset.arguments
    with torch.device("meta"):
        network = build_network(plan_backbone(preset, 160, True))
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.002)
    assert (network.embed_dim, len(network.blocks), network.patch_embed.num_patches) == (width, depth, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", AS_PUBLISHED)
@torch.no_grad()
def test_giant_reads_a_checkpoint_of_its_makers_network(name, tmp_path, monkeypatch):
    architecture, arguments = AS_PUBLISHED[name]
    theirs = timm.create_model(architecture, depth=1, weight_init="skip", **arguments).eval()
    for key, weight in theirs.named_parameters():
        if "gamma" in key or "token" in key or "pos_embed" in key:
            weight.normal_()
    torch.save(theirs.state_dict(), tmp_path / PRESETS[name].weights_file)
    monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], arguments={**PRESETS[name].arguments, "depth": 1}))
    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda repository, file: str(tmp_path / file))
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))

    encoder = new_encoder(EncoderSettings(backbone=name, pools=("mean", "token"), turns=1), 150)

    assert [call.kwargs["weights_only"] for call in load.call_args_list] == [True]
    images = torch.rand(1, 3, 224, 224)
    tokens = theirs.forward_features((images - encoder.mean) / encoder.std)
    expected = torch.cat([tokens[:, -256:].mean(1), tokens[:, 0]], 1)
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GatedRepoError("403", response=Mock(headers={})), r"gated.*huggingface\.co/MahmoodLab/UNI2-h.*hf auth login"),
        (LocalEntryNotFoundError("offline"), r"cannot be downloaded.*hf download MahmoodLab/UNI2-h"),
    ],
)
def test_missing_weights_give_the_remedy(error, message, monkeypatch):
    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda repository, file: None)
    monkeypatch.setattr(backbones, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=message):
        new_encoder(EncoderSettings(backbone="uni2-h"), 224)


def test_a_repository_with_only_a_bin_file_gives_tensors_and_nothing_else(tmp_path, monkeypatch):
    def download(repository, file):
        if not (tmp_path / file).exists():
            raise RemoteEntryNotFoundError("404", response=Mock(headers={}))
        return tmp_path / file

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda repository, file: None)
    monkeypatch.setattr(backbones, "hf_hub_download", download)
    (tmp_path / "config.json").write_text('{"architecture": "test_resnet"}', encoding="utf-8")
    settings, theirs = EncoderSettings(backbone="hf-hub:lab/encoder"), timm.create_model("test_resnet")
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    assert new_encoder(settings, 160).network.layer1[0].conv1.weight.equal(theirs.layer1[0].conv1.weight)
    torch.save({**theirs.state_dict(), "object": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        new_encoder(settings, 160)
