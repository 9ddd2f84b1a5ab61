import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from made_models import patch_set, random_model, random_pixels
from torch import nn

from fewpatch.errors import InputError
from fewpatch.inference import runtime
from fewpatch.inference.devices import has_bf16, has_int8, has_onednn, pick_device
from fewpatch.inference.int8_resnet import is_plain_resnet
from fewpatch.inference.kernels import Int8, can_rebuild, weight_levels
from fewpatch.inference.runtime import Runtime, cached_runtime, choose_runtime, run_encoder
from fewpatch.model.encoder import Encoder
from fewpatch.model.pixels import to_unit
from fewpatch.threads import map_in_threads

CPU = torch.device("cpu")
needs_bf16 = pytest.mark.skipif(not has_bf16(CPU), reason="this CPU has no bfloat16")
needs_int8 = pytest.mark.skipif(not (has_int8(CPU) and has_onednn(CPU)), reason="this CPU has no VNNI")
ARITHMETIC = [
    pytest.param(torch.float32, False, 1e-4, id="float32"),
    pytest.param(torch.bfloat16, False, 0.05, id="bfloat16", marks=needs_bf16),
    pytest.param(torch.float32, True, 0.15, id="int8-float32", marks=needs_int8),
    pytest.param(torch.bfloat16, True, 0.15, id="int8-bfloat16", marks=[needs_int8, needs_bf16]),
]


def small_encoder(family):
    if family != "vit":
        return random_model(family).encoder
    info = random_model().encoder.info
    arguments = {"img_size": 48, "depth": 3, "embed_dim": 64, "num_heads": 2, "init_values": 0.5, "reg_tokens": 2}
    backbone = {"architecture": "vit_giant_patch14_reg4_dinov2", "input_px": 48, "fixed_size": True}
    backbone["arguments"] = {**arguments, "patch_size": 16, "mlp_ratio": 4}
    return Encoder(info.model_copy(update={"backbone": info.backbone.model_copy(update=backbone)}))


@pytest.mark.parametrize(("dtype", "int8", "tolerance"), ARITHMETIC)
@pytest.mark.parametrize("family", ["test_resnet", "vit", "test_convnext"])
@torch.no_grad()
def test_features_match_the_plain_network_in_any_company(family, dtype, int8, tolerance):
    encoder, pixels = small_encoder(family), random_pixels(37)
    assert can_rebuild(encoder) == (family != "test_convnext")
    run = Runtime(encoder, CPU, dtype, pixels if int8 else None)
    expected, found = encoder(to_unit(torch.from_numpy(pixels))), run(pixels)
    assert (found - expected).norm() < tolerance * (expected - expected.mean(0)).norm()
    assert torch.equal(run(pixels[21:22]), found[21:22])
    assert torch.equal(run(pixels[::-1].copy()), found.flip(0))


@needs_int8
@torch.no_grad()
def test_int8_layer_follows_channels_of_unlike_range():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(16, 8), (torch.randn(4, 50, 16) + 3) * torch.logspace(-1, 1, 16)
    expected = layer(inputs)
    assert (Int8(layer, torch.float32)(inputs) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
@needs_int8
@pytest.mark.parametrize(
    ("backbone", "side", "settings"),
    [
        ("resnet18", 64, {}),
        ("resnet18", 45, {"turns": 3, "blocks": (1, 2, 3)}),
        ("resnet18", 32, {"max_pool": False, "pools": ()}),
        ("resnet18", 50, {"input_px": (64, 64), "blocks": (1, 3)}),
        ("resnet26", 64, {"blocks": (2, 3)}),
        ("resnext50_32x4d", 64, {"blocks": (2,)}),
    ],
)
@torch.no_grad()
def test_a_resnet_in_bytes_matches_the_plain_network_in_any_company(backbone, side, settings):
    encoder, pixels = random_model(backbone, side, **settings).encoder, random_pixels(16, side)
    assert is_plain_resnet(encoder) and not is_plain_resnet(random_model().encoder)
    run = Runtime(encoder, CPU, torch.float32, pixels)
    expected, found = encoder(to_unit(torch.from_numpy(pixels))), run(pixels)
    assert (found - expected).norm() < 0.15 * (expected - expected.mean(0)).norm()
    assert torch.equal(run(pixels[5:6]), found[5:6])


def test_rounding_errors_cancel_over_a_kernel():
    weight = torch.randn(4, 3, 49, generator=torch.Generator().manual_seed(0))
    levels, scales = weight_levels(weight)
    errors = levels - weight / scales[:, None, None]
    assert levels.abs().max() <= 127 and errors.abs().max() <= 1 and errors.sum(2).abs().max() <= 0.501


def test_features_come_in_order_over_many_chunks():
    pixels = random_pixels(2 * runtime.CPU_CHUNK + 5)
    run = cached_runtime(random_model().encoder, CPU, torch.float32)
    assert torch.equal(torch.cat([features for _, features, _ in run_encoder(run, patch_set(pixels))]), run(pixels))
    assert not list(run_encoder(run, patch_set(pixels[:0])))


@needs_bf16
@needs_int8
@pytest.mark.parametrize(("answers", "name"), [([1], "int8"), ([0, 1], "bfloat16"), ([0, 0], "float32")])
def test_each_disagreement_falls_back_one_step(answers, name, monkeypatch):
    monkeypatch.setattr(runtime, "INT8_PATCHES", 40)
    encoder, patches, answer = small_encoder("vit"), patch_set(random_pixels(40)), iter(answers)
    assert choose_runtime(encoder, patches, CPU, "auto", lambda *_: next(answer), 8, allow_int8=True).name == name
    assert choose_runtime(encoder, patches, CPU, "auto", lambda *_: True, 8).name == "bfloat16"
    assert choose_runtime(encoder, patches.take(range(39)), CPU, "auto", lambda *_: True, 8, True).name == "bfloat16"


def test_a_cpu_limited_to_avx2_stays_in_float32(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setattr(runtime, "INT8_PATCHES", 1)
    patches = patch_set(random_pixels(8))
    assert choose_runtime(small_encoder("vit"), patches, CPU, "auto", lambda *_: True, 4, True).name == "float32"


def test_a_runtime_is_kept_until_the_weights_change():
    encoder, pixels = random_model().encoder, random_pixels(2)
    first = cached_runtime(encoder, CPU, torch.float32)
    before = first(pixels)
    assert cached_runtime(copy.deepcopy(encoder), CPU, torch.float32) is first
    next(encoder.parameters()).data[0] += 0.1
    assert not torch.equal(cached_runtime(encoder, CPU, torch.float32)(pixels), before)
    assert torch.equal(first(pixels), before)


def test_streams_leave_the_thread_count_as_it_was():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        run, seen = Runtime(random_model().encoder, CPU, torch.float32), set()
        run.encoder.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
        run(random_pixels(64))
        with ThreadPoolExecutor(1) as later:
            assert (seen, torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == ({1}, 3, 3)
    finally:
        torch.set_num_threads(before)


def test_ahead_keeps_order_and_works_only_a_little_ahead():
    made, lock = [], threading.Lock()

    def make(number):
        with lock:
            made.append(number)
        return -number

    results = map_in_threads(make, range(100), 2)
    assert next(results) == 0
    assert len(made) <= 4
    assert list(results) == [-number for number in range(1, 100)]


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "cpu:x"])
def test_a_missing_device_is_refused(name):
    with pytest.raises(InputError, match="no such device"):
        pick_device(name)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_gives_the_features_of_the_cpu():
    encoder, pixels = random_model().encoder, random_pixels(600)
    found = torch.cat(
        [
            features
            for _, features, _ in run_encoder(Runtime(encoder, torch.device("cuda"), torch.float32), patch_set(pixels))
        ]
    )
    torch.testing.assert_close(found, Runtime(encoder, CPU, torch.float32)(pixels), atol=0.02, rtol=0.02)
