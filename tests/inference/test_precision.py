"""The engine: exporting, int8, the graphs' cache, and plain torch where those do not serve."""

import copy

import numpy as np
import pytest
import tiny
import torch
from made_models import random_model, random_pixels

from fewpatch.commands.load import load
from fewpatch.inference import precision, quantise
from fewpatch.inference.devices import has_bf16
from fewpatch.inference.precision import exact_runtime, fast_runtime
from fewpatch.model.encoder import Encoder
from fewpatch.model.pixels import to_unit
from fewpatch.training.fit import fit

CPU, SIDE = torch.device("cpu"), 64


def forget_runtimes():
    for function in exact_runtime, fast_runtime, precision._find_exact_graph:
        function.cache_clear()


@pytest.fixture(autouse=True)
def small_networks_export(monkeypatch, tmp_path):
    monkeypatch.setattr(precision, "MIN_EXPORTED_WEIGHTS", 0)
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path))
    forget_runtimes()
    yield
    forget_runtimes()


def gated_vit():
    info = random_model().encoder.info
    arguments = {"img_size": 48, "depth": 2, "embed_dim": 64, "num_heads": 2, "init_values": 0.5, "reg_tokens": 2}
    backbone = {"architecture": "vit_giant_patch14_reg4_dinov2", "input_px": 48, "fixed_size": True}
    backbone["arguments"] = {**arguments, "patch_size": 16, "mlp_ratio": 4}
    return Encoder(info.model_copy(update={"backbone": info.backbone.model_copy(update=backbone)}))


def resnet():
    return random_model("resnet18", SIDE, blocks=(1, 2, 3)).encoder


ENCODERS = {
    "vit": lambda: random_model("test_vit", SIDE, blocks=(1, 2), turns=3).encoder,
    "gated vit": gated_vit,
    "resnet": resnet,
    "resnet, odd side": lambda: random_model("resnet18", 45, blocks=(2, 3), max_pool=False).encoder,
    "grouped": lambda: random_model("resnext50_32x4d", SIDE, blocks=(2,)).encoder,
    "convnext": lambda: random_model("test_convnext", SIDE).encoder,
}


@pytest.mark.slow
@pytest.mark.parametrize("make", ENCODERS.values(), ids=ENCODERS)
@torch.no_grad()
def test_features_and_tokens_match_the_plain_network_in_any_company(make):
    encoder, pixels = make(), random_pixels(37, SIDE)
    readout = torch.randn(len(encoder.token_columns), 3)
    expected = encoder(to_unit(torch.from_numpy(pixels)), readout).split([encoder.width, 3 * encoder.token_side**2], 1)
    for choose, name, tolerance in (exact_runtime, "float32", 1e-4), (fast_runtime, "int8", 0.12):
        run = choose(encoder, CPU)
        found = run.start(pixels, readout)()
        assert run.name == name and run.uses_onnx
        for part, wanted in zip((found[:, : encoder.width], found[:, encoder.width :]), expected, strict=True):
            assert (part - wanted).norm() < tolerance * (wanted - wanted.mean(0)).norm()
        assert torch.equal(run.start(pixels[21:22], readout)(), found[21:22])
        assert torch.equal(run.start(pixels[::-1].copy(), readout)(), found.flip(0))


@pytest.mark.parametrize("shape", [(6, 64, 1), (6, 16, 9), (6, 9, 9)])
def test_without_vnni_no_pair_of_products_overflows(shape, monkeypatch):
    monkeypatch.setattr(quantise, "signed_weights_overflow", lambda: True)
    weight = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    levels, _ = quantise.weight_levels(weight)
    in_order_of_use = levels.transpose(0, 2, 1).reshape(len(levels), -1)
    sums = [abs(first + second) for row in in_order_of_use for first, second in zip(row[::2], row[1::2], strict=False)]
    assert 100 < max(sums) <= 32767 // 255 and np.abs(levels).max() <= 127


@pytest.mark.slow
def test_graphs_are_made_once_and_again_only_if_damaged(monkeypatch, tmp_path):
    encoder, pixels = resnet(), random_pixels(4, SIDE)
    first, files = fast_runtime(encoder, CPU)(pixels), sorted(tmp_path.rglob("*.safetensors"))
    monkeypatch.setattr(precision, "export_graph", None)
    with monkeypatch.context() as patch:
        patch.setattr(precision, "quantise_graph", None)
        forget_runtimes()
        assert torch.equal(fast_runtime(encoder, CPU)(pixels), first) and exact_runtime(encoder, CPU).uses_onnx
    whole = files[1].read_bytes()
    files[1].write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    forget_runtimes()
    assert torch.equal(fast_runtime(encoder, CPU)(pixels), first) and files[1].read_bytes() == whole


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEWPATCH_CACHE", str(tmp_path / "file"))
    assert fast_runtime(resnet(), CPU).name == "int8"


@pytest.mark.slow
def test_a_network_that_int8_would_change_stays_in_float32(monkeypatch):
    monkeypatch.setattr(precision, "MAX_ROUNDING_ERROR", 1e-4)
    encoder = resnet()
    for _ in range(2):
        assert fast_runtime(encoder, CPU) is exact_runtime(encoder, CPU)
        forget_runtimes()
        monkeypatch.setattr(precision, "quantise_graph", None)


def branch_on_values(module, inputs, output):
    return output + 1 if output.mean() > 0 else output - 1


def differ_when_traced(module, inputs, output):
    return output + float(torch.compiler.is_exporting())


@pytest.mark.slow
@pytest.mark.parametrize("hook", [branch_on_values, differ_when_traced])
@torch.no_grad()
def test_torch_runs_a_network_that_does_not_export(hook, monkeypatch, capfd):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    encoder, pixels = random_model().encoder, random_pixels(16)
    encoder.network.act1.register_forward_hook(hook)
    run = fast_runtime(encoder, CPU)
    assert (run.name, run.uses_onnx) == ("float32", False)
    torch.testing.assert_close(run(pixels), encoder(to_unit(torch.from_numpy(pixels))), atol=1e-4, rtol=1e-4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not has_bf16(CPU), reason="this CPU has no bfloat16")
def test_torch_uses_bfloat16_where_it_agrees(monkeypatch):
    monkeypatch.setattr(precision, "MIN_EXPORTED_WEIGHTS", 10**9)
    assert fast_runtime(random_model().encoder, CPU).name == "bfloat16"
    monkeypatch.setattr(precision, "MAX_ROUNDING_ERROR", 1e-4)
    forget_runtimes()
    assert fast_runtime(random_model().encoder, CPU).name == "float32"


def test_a_runtime_is_kept_until_the_weights_change(monkeypatch):
    monkeypatch.setattr(precision, "MIN_EXPORTED_WEIGHTS", 10**9)
    encoder, pixels = random_model().encoder, random_pixels(2)
    first = exact_runtime(encoder, CPU)
    before = first(pixels)
    assert exact_runtime(copy.deepcopy(encoder), CPU) is first
    next(encoder.parameters()).data[0] += 0.1
    assert not torch.equal(exact_runtime(encoder, CPU)(pixels), before)
    assert torch.equal(first(pixels), before)


def test_rounding_errors_cancel_over_a_kernel():
    weight = torch.randn(4, 3, 49, generator=torch.Generator().manual_seed(0)).numpy()
    levels, scales = quantise.weight_levels(weight)
    errors = levels - weight / scales[:, None, None]
    assert abs(levels).max() <= 127 and abs(errors).max() <= 1 and abs(errors.sum(2)).max() <= 0.501


def test_a_network_that_is_fine_tuned_only_to_be_scored_is_not_exported(tmp_path):
    patches = load(tiny.write_patches(tmp_path / "data")[1])
    model = fit(patches, tiny.recipe("paper-crc", loop={"steps": 1}), for_maps=False).model
    assert not exact_runtime(model.encoder, CPU).uses_onnx and not list(tmp_path.rglob("graphs/*"))
