import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from made_models import patch_set, random_model, random_pixels

from fewpatch.errors import FewpatchError, InputError
from fewpatch.inference import runtime
from fewpatch.inference.devices import pick_device
from fewpatch.inference.runtime import Runtime, run_encoder
from fewpatch.threads import map_in_threads

CPU = torch.device("cpu")


def test_features_come_in_order_over_many_chunks():
    pixels, run = random_pixels(2 * runtime.CPU_CHUNK + 5), Runtime(random_model().encoder, CPU)
    assert torch.equal(torch.cat([features for _, features, _ in run_encoder(run, patch_set(pixels))]), run(pixels))
    assert not list(run_encoder(run, patch_set(pixels[:0])))


def gpu_with_room_for(patches):
    """A runtime that takes the GPU's path, on a CPU whose memory is said to be full past this many patches."""

    def check(_, inputs):
        if len(inputs[0]) > patches:
            raise torch.OutOfMemoryError

    class Gpu(str):
        type = "gpu"

    encoder = random_model().encoder
    encoder.network.conv1.register_forward_pre_hook(check)
    return Runtime(encoder, Gpu("cpu"))


def test_a_full_gpu_halves_the_batch_until_it_fits():
    pixels, run = random_pixels(300), gpu_with_room_for(50)
    found = torch.cat([features for _, features, _ in run_encoder(run, patch_set(pixels))])
    torch.testing.assert_close(found, Runtime(random_model().encoder, CPU)(pixels), atol=1e-4, rtol=1e-4)
    assert run.batch == 32
    with pytest.raises(FewpatchError, match="ran out of memory"):
        gpu_with_room_for(0)(pixels)


def test_streams_leave_the_thread_count_as_it_was():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        run, seen = Runtime(random_model().encoder, CPU), set()
        run.encoder.network.conv1.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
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
