"""Tiny transformers models with random weights, saved as the library saves them."""

import json
import sys

import numpy as np
import pytest
import tiny
import torch
from command_line import watch_sockets
from made_models import bare_model
from safetensors.torch import load_file, save_file

import fewpatch
from fewpatch.errors import InputError
from fewpatch.model.backbones import build_network
from fewpatch.model.encoder import Encoder, EncoderInfo, EncoderSettings, new_encoder
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.transformers_network import MODEL_TYPES

pytestmark = pytest.mark.slow

VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48, "patch_size": 16}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
CNN = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
SIZES = {"swin": SWIN, "swinv2": SWIN, "resnet": CNN, "convnext": CNN, "convnextv2": CNN}
WITH_CLASS_TOKEN = {"beit", "clip_vision_model", "deit", "dinov2", "dinov3_vit", "vit"}
PREPROCESSING = {"size": {"shortest_edge": 80}, "crop_size": 64, "image_mean": [0.6] * 3, "image_std": [0.2] * 3}


def publish(folder, model_type, kind="AutoModel", **changes):
    import transformers

    torch.manual_seed(0)
    arguments = {**SIZES.get(model_type, VIT), "image_size": 64, **changes}
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(model_type, **arguments)).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING), encoding="utf-8")
    return model


def open_encoder(backbone):
    return new_encoder(EncoderSettings(backbone=str(backbone)), 32)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_each_type_gives_the_librarys_features_and_is_rebuilt_from_its_description(model_type, tmp_path):
    theirs, images = publish(tmp_path, model_type), torch.rand(2, 3, 64, 64)
    last = theirs(pixel_values=(images - 0.6) / 0.2).last_hidden_state
    last = last.flatten(2).transpose(1, 2) if last.ndim == 4 else last
    expected = last[:, 0] if model_type in WITH_CLASS_TOKEN else last.mean(1)
    encoder = open_encoder(tmp_path)
    torch.testing.assert_close(encoder(images), expected)
    rebuilt = Encoder(EncoderInfo.model_validate_json(encoder.info.model_dump_json()))
    rebuilt.network.load_state_dict(encoder.network.list_published_weights())
    torch.testing.assert_close(rebuilt(images), expected)
    assert tmp_path.name not in encoder.info.model_dump_json()
    model = bare_model(encoder, Head(HeadInfo(), encoder.width, 2), "ab", 32, 0.5)
    assert fewpatch.export(model, tmp_path / "onnx", to="onnx").difference < 1e-4


@pytest.mark.parametrize(
    ("preset", "model_type", "changes"),
    [("phikon", "vit", {}), ("phikon-v2", "dinov2", {}), ("midnight", "dinov2", {"use_swiglu_ffn": True})],
)
@torch.no_grad()
def test_a_preset_gives_its_makers_embedding(preset, model_type, changes, tmp_path):
    theirs, images = publish(tmp_path, model_type, image_size=224, **changes), torch.rand(1, 3, 224, 224)
    (tmp_path / "preprocessor_config.json").unlink()
    encoder = open_encoder(f"{preset}={tmp_path}")
    last = theirs((images - encoder.mean) / encoder.std).last_hidden_state
    expected = torch.cat([last[:, 0], last[:, 1:].mean(1)], 1) if preset == "midnight" else last[:, 0]
    torch.testing.assert_close(encoder(images), expected)
    stored = {name.removeprefix("model.") for name in encoder.network.list_published_weights()}
    assert stored == {name for name in load_file(tmp_path / "model.safetensors") if not name.startswith("pooler")}


@torch.no_grad()
def test_a_classifier_and_a_text_tower_are_left_out(tmp_path):
    images = torch.rand(1, 3, 64, 64)
    text = {**VIT, "vocab_size": 8}
    classifier = publish(tmp_path / "vit", "vit", "AutoModelForImageClassification")
    clip = publish(tmp_path / "clip", "clip", text_config=text, vision_config={**VIT, "image_size": 64})
    for name, tower in ("vit", classifier.vit), ("clip", clip.vision_model):
        expected = tower(pixel_values=(images - 0.6) / 0.2).last_hidden_state[:, 0]
        torch.testing.assert_close(open_encoder(tmp_path / name)(images), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, "code, which is never run"),
        ({"model_type": "vit_mae"}, "a vit_mae model cannot be used"),
        ({"num_hidden_layers": 1}, "do not fit"),
        ({"num_hidden_layers": 3}, "do not fit"),
        ({"intermediate_size": 40}, "do not fit"),
    ],
)
def test_what_would_give_other_features_than_the_makers_is_refused(changes, message, tmp_path):
    publish(tmp_path, "vit")
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        open_encoder(tmp_path)


def test_a_left_over_weight_under_a_classifiers_prefix_is_refused(tmp_path):
    publish(tmp_path, "dinov2", "AutoModelForImageClassification")
    weights = load_file(tmp_path / "model.safetensors") | {"dinov2.embeddings.register_tokens": torch.ones(1, 4, 32)}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="register_tokens"):
        open_encoder(tmp_path)


def test_a_description_cannot_choose_the_librarys_kernels(tmp_path):
    publish(tmp_path, "vit")
    backbone = open_encoder(tmp_path).info.backbone
    changed = backbone.model_copy(update={"arguments": backbone.arguments | {"attn_implementation": "eager"}})
    assert build_network(changed).model.config._attn_implementation == "sdpa"


def test_a_missing_library_gives_the_remedy(tmp_path, monkeypatch):
    publish(tmp_path, "vit")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"fewpatch\[transformers\]"):
        open_encoder(tmp_path)


@pytest.mark.parametrize("model_type", ["vit", "dinov2"])
def test_it_is_fine_tuned_saved_and_exported_with_no_connection(model_type, tmp_path):
    publish(tmp_path / "weights", model_type)
    _, table = tiny.write_patches(tmp_path / "patches")
    options = {"recipe": "best", "steps": 2, "backbone": str(tmp_path / "weights"), "mpp": 0.5, "device": "cpu"}
    with watch_sockets() as hosts:
        trained = fewpatch.train(table, tmp_path / "model.safetensors", **options)
        assert trained.model.encoder.key() != open_encoder(tmp_path / "weights").key()
        (tmp_path / "weights").rename(tmp_path / "gone")
        found, expected = (fewpatch.classify(model, table).probabilities for model in (trained.path, trained.model))
        assert np.array_equal(found, expected)
        for to in "onnx", "wsinfer":
            assert fewpatch.export(trained.path, tmp_path / to, to=to).difference < 1e-4
    assert not hosts and tmp_path.name.encode() not in trained.path.read_bytes()
    stored = {name.removeprefix("encoder.network.model.") for name in load_file(trained.path)}
    assert {name for name in load_file(tmp_path / "gone/model.safetensors") if "pooler" not in name} < stored
    with pytest.raises(InputError, match="Use --to onnx"):
        fewpatch.export(trained.path, tmp_path / "timm", to="timm")
