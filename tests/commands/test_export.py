import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import tiny
import torch
from made_models import random_model, random_pixels
from PIL import Image

from fewpatch.commands.export import export
from fewpatch.errors import FewpatchError, InputError
from fewpatch.exporters import traced as export_traced
from fewpatch.exporters.standalone_script import ExportedModel
from fewpatch.model.head import HeadInfo
from fewpatch.model.model import load_model
from fewpatch.model.pixels import to_unit

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

KINDS = {
    "vit pooled and enlarged": {"backbone": "test_vit", "head": HeadInfo(embedding=12)},
    "vit class tokens, shrunk and turned": {"backbone": "test_vit", "side": 200, "pools": ("token",), "turns": 3},
    "vit last token and mean": {"backbone": "test_vit", "pools": ("token-mean",)},
    "resnet proxies": {"max_pool": False, "pools": (), "head": HeadInfo(embedding=8, proxies=True)},
    "resnet pooled and turned": {"turns": 8},
}


def run(folder, to, images):
    if to == "onnx":
        return onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": images.numpy()})[0]
    if to == "wsinfer":
        return torch.jit.load(folder / "torchscript_model.pt")(images).softmax(1).detach().numpy()
    return ExportedModel(folder)(images).numpy()


def contents(path):
    if path.suffix != ".pt":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return tiny.trained_model(tmp_path_factory.mktemp("private-study"))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["onnx", "wsinfer", "timm"])
@pytest.mark.parametrize("kind", KINDS)
def test_export_gives_the_same_probabilities(tmp_path, kind, to):
    model = random_model(**KINDS[kind])
    export(model, tmp_path, to=to)
    images = to_unit(torch.from_numpy(random_pixels(3, model.size_px))).contiguous()
    expected = model(images).softmax(1).detach().numpy()
    assert expected.std(0).max() > 1e-3
    np.testing.assert_allclose(run(tmp_path, to, images), expected, atol=2e-5)


@pytest.mark.parametrize("to", ["onnx", "wsinfer", "timm"])
def test_export_names_no_path_or_slide(trained, tmp_path, to):
    exported = export(trained, tmp_path, to=to)
    folders = Path(export.__code__.co_filename).parents[1], Path(__file__).parent, tmp_path
    private = ["private-study", "case-0-", "site-packages", *map(str, folders)]
    for name in exported.files:
        data = contents(tmp_path / name)
        assert not [word for word in private if word.encode() in data], name


def test_exports_describe_the_model(trained, tmp_path):
    classes = list(load_model(trained).classes)
    export(trained, tmp_path, to="onnx")
    described = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert described == {"classes": classes, "size_px": tiny.SIDE, "mpp": tiny.MPP}
    export(trained, tmp_path, to="wsinfer")
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert (config["class_names"], config["patch_size_pixels"], config["spacing_um_px"]) == tuple(described.values())
    with pytest.raises(InputError, match=r"config\.json exists"):
        export(trained, tmp_path, to="timm")


def test_torchscript_is_tied_to_no_device(tmp_path):
    export(random_model(backbone="test_vit"), tmp_path, to="wsinfer")
    assert "Device" not in str(torch.jit.load(tmp_path / "torchscript_model.pt").inlined_graph)


def test_large_onnx_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(export_traced, "MAX_ONNX_BYTES", 1000)
    assert export(random_model(), tmp_path, to="onnx").files == ("model.onnx", "model.onnx.data")
    assert run(tmp_path, "onnx", torch.rand(2, 3, 32, 32)).shape == (2, 3)


@pytest.mark.slow
def test_the_script_runs_without_fewpatch(trained, tmp_path):
    export(trained, tmp_path / "out", to="timm")
    pixels = tiny.patch("pink", np.random.default_rng(5))
    Image.fromarray(pixels).save(tmp_path / "patch.png")
    blocked = "import runpy, sys; sys.modules['fewpatch'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0], None, '__main__')"  # noqa: E501
    command = [sys.executable, "-c", blocked, tmp_path / "out" / "classify.py", tmp_path / "patch.png"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    model = load_model(trained)
    expected = model(to_unit(torch.from_numpy(pixels[None]))).softmax(1)[0].tolist()
    assert found == pytest.approx(dict(zip(model.classes, expected, strict=True)), abs=1e-4)


def test_an_encoder_goes_to_timm_only(tmp_path):
    encoder = random_model(classes=(), pools=())
    encoder.save(path := tmp_path / "encoder.safetensors")
    assert "head.safetensors" not in export(path, tmp_path / "out", to="timm").files
    network, images = (
        timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval(),
        torch.rand(2, 3, 32, 32),
    )
    torch.testing.assert_close(network(images), encoder.encoder.network(images))
    with pytest.raises(InputError, match="--to timm"):
        export(path, tmp_path / "other", to="onnx")


def test_refusals_write_nothing(tmp_path):
    with pytest.raises(InputError, match="--mpp"):
        export(random_model(mpp=None), tmp_path / "out", to="wsinfer")
    with pytest.raises(InputError, match="onnx, wsinfer, timm"):
        export(random_model(), tmp_path / "out", to="keras")
    assert not (tmp_path / "out").exists()


def test_an_export_that_differs_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(export_traced, "resampling_matrix", lambda old, new: np.eye(new, old, dtype=np.float32))
    with pytest.raises(FewpatchError, match="nothing was written"):
        export(random_model(backbone="test_vit"), tmp_path, to="onnx")
    assert not list(tmp_path.glob("[!.]*"))
