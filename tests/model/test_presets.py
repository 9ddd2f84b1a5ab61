"""The published weights are not used here: networks get random ones, and the hub is a mock."""

import json
from dataclasses import replace
from fractions import Fraction
from unittest.mock import Mock

import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

from fewpatch.errors import InputError
from fewpatch.model import published
from fewpatch.model.backbones import build_network, plan_backbone
from fewpatch.model.encoder import EncoderSettings, adapt_encoder, new_encoder
from fewpatch.model.presets import PRESETS
from fewpatch.model.published import find_preset

SWIGLU = {"img_size": 224, "init_values": 1e-5, "num_classes": 0, "mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
WIDE = {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334, "no_embed_class": True, **SWIGLU}
AS_PUBLISHED = {
    "uni2-h": ("vit_giant_patch14_224", {**WIDE, "reg_tokens": 8}),
    "h-optimus-0": ("vit_giant_patch14_224", {**WIDE, "reg_tokens": 4}),
    "virchow": ("vit_huge_patch14_224", {**SWIGLU, "mlp_ratio": 5.3375, "global_pool": ""}),
    "virchow2": ("vit_huge_patch14_224", {**SWIGLU, "mlp_ratio": 5.3375, "global_pool": "", "reg_tokens": 4}),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", {**SWIGLU, "mlp_ratio": 5.33334}),
    "gigapath": ("vit_giant_patch14_dinov2", {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334}),
    "gigapath-flash": ("vit_small_patch16_224", {**SWIGLU, "mlp_ratio": 2048 / 384}),
    "uni": ("vit_large_patch16_224", {"init_values": 1e-5, "num_classes": 0}),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every repository holds the files of `tmp_path`. Call it to publish weights there, and get their encoder."""

    def download(repository, file):
        if not (tmp_path / file).exists():
            raise RemoteEntryNotFoundError("404", response=Mock(headers={}))
        return tmp_path / file

    def publish(weights, **config):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
        save_file(weights, tmp_path / "model.safetensors")
        return new_encoder(EncoderSettings(backbone="hf-hub:lab/encoder"), 150)

    monkeypatch.setattr(published, "try_to_load_from_cache", lambda repository, file: None)
    monkeypatch.setattr(published, "hf_hub_download", download)
    return publish


@pytest.mark.parametrize(
    ("name", "millions", "width", "depth", "tokens"),
    [
        ("uni", 303, 1024, 24, 196),
        ("h0-mini", 85.7, 768, 12, 256),
        ("virchow2", 632, 1280, 32, 256),
        ("uni2-h", 681, 1536, 24, 256),
        ("virchow", 632, 1280, 32, 256),
        ("h-optimus-0", 1135, 1536, 40, 256),
        ("gigapath", 1135, 1536, 40, 196),
        ("gigapath-flash", 21.7, 384, 12, 196),
        ("kaiko-small-16", 21.7, 384, 12, 196),
        ("kaiko-small-8", 21.7, 384, 12, 784),
        ("lunit-small-16", 21.7, 384, 12, 196),
        ("lunit-small-8", 21.7, 384, 12, 784),
    ],
)
def test_preset_has_its_published_size(name, millions, width, depth, tokens):
    preset = PRESETS[name]
    assert find_preset(f"hf-hub:{preset.repository}") == find_preset(f"hf_hub:{preset.repository.lower()}") == preset
    assert json.loads(json.dumps(preset.arguments)) == preset.arguments
    with torch.device("meta"):
        network = build_network(plan_backbone(preset, 160, True))
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.002)
    assert (network.embed_dim, len(network.blocks), network.patch_embed.num_patches) == (width, depth, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", AS_PUBLISHED)
@torch.no_grad()
def test_a_preset_reads_a_checkpoint_of_its_makers_network(name, hub, tmp_path, monkeypatch):
    architecture, arguments = AS_PUBLISHED[name]
    theirs = timm.create_model(architecture, depth=1, weight_init="skip", **arguments).eval()
    for key, weight in theirs.named_parameters():
        if "gamma" in key or "token" in key or "pos_embed" in key:
            weight.normal_()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], arguments={**PRESETS[name].arguments, "depth": 1}))
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))

    encoder = new_encoder(EncoderSettings(backbone=name), 150)

    assert [call.kwargs["weights_only"] for call in load.call_args_list] == [True]
    images = torch.rand(1, 3, 224, 224)
    tokens = theirs.forward_features((images - encoder.mean) / encoder.std)
    expected = tokens[:, 0]
    if name.startswith("virchow"):
        expected = torch.cat([expected, tokens[:, theirs.num_prefix_tokens :].mean(1)], 1)
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GatedRepoError("403", response=Mock(headers={})), r"gated.*huggingface\.co/MahmoodLab/UNI2-h.*hf auth login"),
        (LocalEntryNotFoundError("offline"), r"cannot be downloaded.*hf download MahmoodLab/UNI2-h"),
    ],
)
def test_missing_weights_give_the_remedy(error, message, monkeypatch):
    monkeypatch.setattr(published, "try_to_load_from_cache", lambda repository, file: None)
    monkeypatch.setattr(published, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=message):
        new_encoder(EncoderSettings(backbone="uni2-h"), 224)


def test_a_repository_with_only_a_bin_file_gives_tensors_and_nothing_else(hub, tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "test_resnet"}', encoding="utf-8")
    settings, theirs = EncoderSettings(backbone="hf-hub:lab/encoder"), timm.create_model("test_resnet")
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    assert new_encoder(settings, 160).network.layer1[0].conv1.weight.equal(theirs.layer1[0].conv1.weight)
    torch.save({**theirs.state_dict(), "object": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        new_encoder(settings, 160)


SMALL = {"depth": 2, "embed_dim": 24}


@pytest.mark.parametrize(
    ("unstated", "message"),
    [
        ({"init_values": 1e-5}, r"0 are missing and 4 have no place, such as blocks\.0\.ls1\.gamma"),
        ({"depth": 1}, r"12 are missing and 0 have no place, such as blocks\.1\."),
        ({"mlp_layer": SwiGLUPacked}, "size mismatch for blocks.0.mlp.fc2"),
    ],
)
def test_weights_of_another_network_are_refused(hub, unstated, message):
    theirs = timm.create_model("vit_tiny_patch16_224", **SMALL | unstated)
    with pytest.raises(InputError, match=f"model.safetensors: these weights do not fit.*{message}.*Choose another"):
        hub(theirs.state_dict(), architecture="vit_tiny_patch16_224", model_args=SMALL)


@pytest.mark.parametrize("classes", [0, 7])
@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_dinov2"])
def test_a_classifier_is_left_out_whether_or_not_timm_expects_one(hub, architecture, classes):
    arguments = {**SMALL, "img_size": 112}
    theirs = timm.create_model(architecture, num_classes=classes, **arguments)
    network = hub(theirs.state_dict(), architecture=architecture, model_args=arguments).network
    assert network.pos_embed.equal(theirs.pos_embed)
    assert not any(module._load_state_dict_post_hooks for module in network.modules())


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [("test_resnet", {}), ("test_vit", {"img_size": 96}), ("vit_tiny_patch16_224", SMALL)],
)
def test_a_hub_encoder_runs_at_its_own_size(hub, architecture, arguments):
    weights = timm.create_model(architecture, **arguments).state_dict()
    card = {"input_size": [3, 96, 96]}
    encoder = hub(weights, architecture=architecture, model_args=arguments, pretrained_cfg=card)
    assert encoder.input_px == adapt_encoder(encoder, EncoderSettings(), 150).input_px == 96


def test_several_depths_are_for_everyday_encoders_or_on_request(hub):
    weights = timm.create_model("test_vit").state_dict()
    own = hub(weights, architecture="test_vit", model_args={"global_pool": ""})
    assert (own.width, own.indices, adapt_encoder(own, EncoderSettings(), 160).width) == (64, [], 64)
    assert new_encoder(EncoderSettings(backbone="hf-hub:lab/encoder", blocks=(2, 6)), 160).width == 4 * 64
    assert new_encoder(EncoderSettings(backbone="hf-hub:timm/test_vit"), 160).width == 8 * 64


@pytest.mark.parametrize("backbone", ["{}", "{}/model.safetensors", "test_vit={}", "test_vit={}/teacher.pth"])
def test_local_weights_need_no_hub_and_leave_no_path(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "hub_file", Mock(side_effect=AssertionError))
    theirs = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(theirs, tmp_path, safe_serialization=True)
    wrapped = {f"module.backbone.{name}": weight for name, weight in theirs.state_dict().items()}
    torch.save({"teacher": wrapped, "epoch": 3}, tmp_path / "teacher.pth")
    encoder = new_encoder(EncoderSettings(backbone=backbone.format(tmp_path)), 160)
    assert encoder.network.blocks[5].mlp.fc1.weight.equal(theirs.blocks[5].mlp.fc1.weight)
    assert tmp_path.name not in encoder.info.model_dump_json()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("{}/weights.pth", "config.json: no such file.*uni=PATH"),
        ("{}/absent", "no such file or folder"),
        ("test_vit={}", "holds no model.safetensors"),
        ("test_vit={}/weights.pth", "do not fit a test_vit"),
        ("test_vit={}/empty.pth", "damaged"),
        ("test_vit={}/notes.txt", "damaged"),
    ],
)
def test_local_weights_that_cannot_be_used_give_the_remedy(backbone, message, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pth")
    torch.save({}, tmp_path / "empty.pth")
    (tmp_path / "notes.txt").write_text("the weights are elsewhere", encoding="utf-8")
    with pytest.raises(InputError, match=message):
        new_encoder(EncoderSettings(backbone=backbone.format(tmp_path)), 160)


def test_a_preset_from_a_folder_is_the_same_encoder(tmp_path):
    named, local = (EncoderSettings(backbone=name) for name in ("dino-small", f"dino-small={tmp_path}"))
    assert new_encoder(named, 96, False, 1.0).info == new_encoder(local, 96, False, 1.0).info
