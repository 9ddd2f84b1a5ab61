"""What a training step does on GPUs, as far as the CPU can show it."""

import threading
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
from made_models import random_model
from torch import nn

from fewpatch.commands.load import load
from fewpatch.inference.devices import use_device
from fewpatch.model.pixels import to_unit
from fewpatch.training.finetune import batches, loop, ranks, step
from fewpatch.training.finetune.augment import draw
from fewpatch.training.fit import fit
from fewpatch.training.recipe import Augmentation, Loop

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def patches(tmp_path):
    return load(tiny.write_patches(tmp_path / "data")[1])


@pytest.fixture
def two_ranks(monkeypatch):
    monkeypatch.setattr(ranks, "world", lambda: 2)
    monkeypatch.setattr(nn.parallel, "DistributedDataParallel", lambda loss, static_graph: loss)


@torch.no_grad()
def test_synchronised_batch_norm_keeps_its_activations(two_ranks):
    encoder, images = random_model("test_efficientnet").encoder, torch.rand(2, 3, 32, 32)
    expected = encoder(images)
    shared = step._speed_up(encoder, GPU, 0)
    kinds = {type(module) for module in shared.modules() if hasattr(module, "running_mean")}
    assert kinds and all(issubclass(kind, nn.SyncBatchNorm) for kind in kinds)
    torch.testing.assert_close(shared(images), expected)


def test_a_loss_that_ranks_share_is_not_compiled(request, monkeypatch):
    monkeypatch.setattr(step, "_can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", Mock())
    step._speed_up(nn.Identity(), GPU, step.COMPILE_FROM_IMAGES)
    assert torch.compile.call_count == 1
    request.getfixturevalue("two_ranks")
    step._speed_up(nn.Identity(), GPU, step.COMPILE_FROM_IMAGES)
    assert torch.compile.call_count == 1


def test_every_step_runs_without_tf32(patches, monkeypatch):
    seen = []
    monkeypatch.setattr(loop, "use_device", lambda device, remedy: use_device(GPU, remedy))
    monkeypatch.setattr(step.Step, "_run", lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    fit(patches, tiny.recipe("paper-crc", loop={"steps": 2, "precision": "float32"}), device="cpu")
    assert seen == [False, False] and torch.backends.cudnn.allow_tf32


def test_only_the_training_thread_transfers_streamed_batches(patches, monkeypatch):
    senders = set()
    monkeypatch.setattr(batches, "HOST_BYTES", 0)
    monkeypatch.setattr(batches.BatchSource, "_send", lambda _, sent: senders.add(threading.current_thread()) or sent)
    assert len(list(batches.BatchSource(patches, 32, Loop(), Augmentation(), 0, CPU).batches(0, 4))) == 4
    assert senders == {threading.current_thread()}


@pytest.mark.parametrize("side", [20, 96, 150, 192])
@torch.no_grad()
def test_training_resizes_a_fine_checkerboard_as_prediction_does(side):
    model, still = random_model(side=side, input_px=(32, 64)), Augmentation(flip=False, rotation="none")
    board = (torch.arange(side)[:, None] + torch.arange(side)) % 2 * 255
    pixels = board.byte()[None, :, :, None].expand(2, side, side, 3)
    seen = []
    model.encoder.network.conv1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.encoder(to_unit(pixels))
    training = step.Step(step.Network(model.encoder, model.head, side), Loop(precision="float32"), still, CPU, 0)
    training.loss(pixels, torch.from_numpy(draw(still, np.random.default_rng(0), 2)), torch.tensor([0, 1]))
    torch.testing.assert_close(seen[1], seen[0], atol=1e-3, rtol=0)
