import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_models import bare_model
from PIL import Image

from fewpatch.errors import InputError
from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.model import MODEL_FORMAT, load_model
from fewpatch.patches.patchset import PatchSet


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tiny.trained_model(tmp_path_factory.mktemp("model"))


def encoder(backbone, size_px, **options):
    return new_encoder(EncoderSettings(backbone=backbone, **{"input_px": (16, 64), **options}), size_px, False)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    classes=st.lists(st.text(min_size=1), min_size=2, max_size=5, unique=True),
    size_px=st.integers(16, 70),
    mpp=st.none() | st.floats(0.1, 10),
    head=st.sampled_from([HeadInfo(), HeadInfo(embedding=6), HeadInfo(embedding=6, proxies=True)]),
)
def test_a_model_survives_its_file(tmp_path_factory, classes, size_px, mpp, head):
    path, made = tmp_path_factory.mktemp("file") / "m", encoder("test_resnet", size_px)
    model = bare_model(made, Head(head, made.width, len(classes)), tuple(classes), size_px, mpp)
    model.save(path)
    again, images = load_model(path), torch.rand(2, 3, size_px, size_px)
    assert (again.classes, again.size_px, again.mpp, again.key()) == (tuple(classes), size_px, mpp, model.key())
    torch.testing.assert_close(again(images), model(images))


def rewritten(source, path, change):
    header = MODEL_FORMAT.read_header(source)
    change(header)
    safetensors.torch.save_file(safetensors.torch.load_file(source), path, {"fewpatch": json.dumps(header)})
    return path


def test_a_newer_format_is_refused_by_name(stored, tmp_path):
    with pytest.raises(InputError, match="model format 99 is newer"):
        load_model(rewritten(stored, tmp_path / "m", lambda header: header.update(version=99, novel=1)))


def test_a_file_cannot_ask_for_another_file(stored, tmp_path):
    def change(header):
        header["encoder"]["backbone"]["arguments"]["checkpoint_path"] = str(stored)

    header, arrays = MODEL_FORMAT.read(stored)
    change(header)
    MODEL_FORMAT.write(tmp_path / "m", header, arrays)
    with pytest.raises(InputError, match="not a network"):
        load_model(tmp_path / "m")


@pytest.mark.parametrize("change", [{"classes": ["pink", "pale", "dark"]}, {"mpp": 0.25}, {"version": 1}])
def test_the_checksum_covers_the_header(stored, tmp_path, change):
    with pytest.raises(InputError, match="damaged"):
        load_model(rewritten(stored, tmp_path / "m", lambda header: header.update(change)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-2000] + bytes([data[-2000] ^ 1]) + data[-1999:], "damaged"),
        (lambda data: b"path,label\n", "not a fewpatch model"),
        (lambda data: safetensors.torch.save({"x": torch.ones(1)}), "not a fewpatch model"),
    ],
)
def test_a_damaged_file_is_refused(stored, tmp_path, damage, message):
    (tmp_path / "m").write_bytes(damage(stored.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m")


def test_a_vit_sees_every_pixel():
    made = encoder("vit_tiny_patch16_224", 38, blocks=(1,))
    images = torch.rand(1, 3, 38, 38, requires_grad=True)
    made(images).square().sum().backward()
    assert (made.input_px, made.width) == (48, 2 * 192)
    assert images.grad.abs().sum((0, 1)).min() > 0


@pytest.mark.parametrize("side", [20, 100])
def test_resizing_is_pillows(side):
    made, images = encoder("test_resnet", 32), torch.rand(1, 3, side, side)
    planes = [Image.fromarray(plane.numpy()).resize((32, 32), Image.Resampling.BILINEAR) for plane in images[0]]
    torch.testing.assert_close(made(images), made(torch.from_numpy(np.stack(planes))[None]), atol=1e-4, rtol=1e-4)


def test_the_papers_network_keeps_twice_the_resolution():
    made = encoder("resnet34", 64, max_pool=False, pools=())
    assert made.network.forward_features(torch.zeros(1, 3, 64, 64)).shape == (1, 512, 4, 4)
    assert made.network.layer1[0].bn2.weight.all()


def test_eight_turns_make_features_independent_of_orientation():
    made, images = encoder("test_resnet", 32, turns=8), torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(made(images), made(images.rot90(1, (2, 3)).flip(3)))


def test_overlap_compares_slide_files_by_content_and_loose_patches_by_id():
    def table(*rows):
        return pd.DataFrame(rows, columns=["key", "slide", "slide_key", "patient"])

    training = table(("k1", "a", "file-a", "p"), ("k2", "b", "", ""))
    seen = LeakageRecord().including(PatchSet(training, (), 1, None, None), "labelled")
    asked = table(
        ("k1", "", "", ""),
        ("x", "renamed", "file-a", ""),
        ("x", "a", "namesake", "P"),
        ("x", "a", "", "q"),
        ("x", "b", "file-b", ""),
    )
    assert seen.overlap(asked).astype(int).to_numpy().tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [0, 0, 1],
        [0, 1, 0],
        [0, 1, 0],
    ]
    assert not seen.overlap(asked, "unlabelled").any(axis=None)


def test_a_model_of_format_1_still_opens():
    folder = Path(__file__).parents[1] / "stored"
    model, expected = load_model(folder / "model-v1.safetensors"), json.loads((folder / "model-v1.json").read_bytes())
    images = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    assert [list(model.classes), model.size_px, model.mpp] == [expected[key] for key in ("classes", "size_px", "mpp")]
    assert model(images)[0].tolist() == pytest.approx(expected["logits"], abs=1e-2)


def test_backbones_with_no_usable_inner_layers_give_their_own_output():
    made = encoder("xcit_nano_12_p16_224", 32)
    assert made(torch.rand(1, 3, 32, 32)).shape == (1, 128)
