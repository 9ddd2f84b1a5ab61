"""What can be checked of GPUs without one: torch's answers about the hardware are mocks."""

import threading

import pytest
import torch
from made_models import random_model, random_pixels

from fewpatch.errors import FewpatchError, InputError
from fewpatch.gpus import usable_gpus
from fewpatch.inference.devices import pick_device, use_device
from fewpatch.inference.runtime import Runtime
from fewpatch.model.pixels import choose_layout

GPU = torch.device("cuda")
PYPI = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CAPABILITIES = {"GTX 1080": (6, 1), "V100": (7, 0), "T4": (7, 5), "L4": (8, 9), "later": (13, 0)}


@pytest.fixture
def install(monkeypatch):
    def install(*names, builds=PYPI):
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: names[index])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: CAPABILITIES[names[index]])

    return install


@pytest.mark.parametrize(
    ("builds", "usable"),
    [(PYPI, [2, 3]), (["sm_60", "sm_70"], [0, 1, 2]), (["sm_90a", "compute_90"], [4]), (["gfx942"], [0, 1, 2, 3, 4])],
)
def test_a_gpu_is_usable_if_torch_has_kernels_for_it(install, builds, usable):
    install(*CAPABILITIES, builds=builds)
    assert usable_gpus() == [f"cuda:{index}" for index in usable]


@pytest.mark.parametrize(("gpus", "chosen"), [(["V100"], "cpu"), (["V100", "T4"], "cuda:1"), (["T4", "L4"], "cuda")])
def test_auto_passes_over_an_old_gpu(install, gpus, chosen):
    install(*gpus)
    assert pick_device() == torch.device(chosen)


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_an_old_gpu_is_refused_by_name(install, name):
    install("GTX 1080")
    with pytest.raises(InputError, match=r"no kernels for the GTX 1080\. Use auto, cpu"):
        pick_device(name)


def uses_tf32():
    return [part.fp32_precision == "tf32" for part in (torch.backends.cudnn.conv, torch.backends.cuda.matmul)]


def test_tf32_is_off_within_and_as_the_caller_had_it_after(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert uses_tf32() == [True, True]
    with use_device(GPU, ""):
        assert uses_tf32() == [False, False]
        assert not torch.backends.cudnn.allow_tf32  # torch.compile reads this, and it raises if the flags are mixed
    assert uses_tf32() == [True, True]


def test_a_runtime_on_a_gpu_computes_without_tf32():
    encoder, seen = random_model().encoder, []
    encoder.network.conv1.register_forward_hook(lambda *_: seen.append(uses_tf32()))
    runtime = Runtime(encoder, torch.device("meta"), torch.float32)
    with pytest.raises(NotImplementedError, match="meta"):  # this device has no values to send back
        runtime(random_pixels(1))
    assert seen == [[False, False]]


def test_threads_take_turns_at_a_gpu():
    def work():
        with use_device(torch.device("mps"), ""):
            pass

    other = threading.Thread(target=work)
    with use_device(torch.device("mps"), ""):
        other.start()
        other.join(0.05)
        assert other.is_alive()
    other.join()


def test_a_full_gpu_gives_the_remedy():
    with pytest.raises(FewpatchError, match="Lower the batch, or use"), use_device(GPU, "Lower the batch"):
        raise torch.OutOfMemoryError


def test_batch_norm_on_mps_never_meets_channels_last(monkeypatch):
    encoder, seen = random_model().encoder, []
    encoder.network.bn1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    images = torch.rand(2, 32, 32, 3).permute(0, 3, 1, 2)
    encoder(images)
    monkeypatch.setattr("fewpatch.model.encoder.choose_layout", lambda _: choose_layout(torch.device("mps")))
    encoder(images)
    assert seen == [False, True]
