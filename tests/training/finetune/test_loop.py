import itertools

import numpy as np
import pytest
import tiny
import torch

from fewpatch.commands.load import load
from fewpatch.errors import FewpatchError
from fewpatch.inference.classify import classify
from fewpatch.inference.devices import use_device
from fewpatch.training.finetune import batches as feed
from fewpatch.training.finetune import loop
from fewpatch.training.finetune.step import Network, Step
from fewpatch.training.fit import fit
from fewpatch.training.recipe import Augmentation, Loop, load_recipe
from fewpatch.training.start import prepare_start

CPU = torch.device("cpu")
PLAIN = {"hue": 0, "saturation": 0, "brightness": 0, "contrast": 0}


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    return load(tiny.write_patches(tmp_path_factory.mktemp("loop") / "data")[1])


def rates(name, steps, per_epoch):
    return [loop.learning_rate(load_recipe(name).loop, step, steps, per_epoch) for step in range(steps)]


def test_the_papers_schedules():
    assert rates("paper-crc", 600, 3) == pytest.approx([1e-4 * 0.94**epoch for epoch in range(200) for _ in range(3)])
    assert rates("pi", 20, 2) == pytest.approx([1e-4] * 10 + [1e-5] * 10)


@pytest.mark.slow
def test_a_shorter_run_cuts_the_decay_and_a_longer_one_stretches_it():
    assert rates("paper-crc", 30, 3) == rates("paper-crc", 600, 3)[:30]
    assert rates("paper-crc", 6000, 3)[::10] == rates("paper-crc", 600, 3)


def test_an_epoch_shows_every_patch_and_epochs_differ(patches):
    source = feed.BatchSource(patches, tiny.SIDE, Loop(batch=10), Augmentation(), 0, CPU)
    epochs = [np.concatenate([source.rows(3 * epoch + step) for step in range(3)]) for epoch in range(2)]
    assert all(set(epoch) == set(range(24)) for epoch in epochs)
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize("crop_px", [tiny.SIDE, 16])
def test_streamed_batches_equal_resident_ones(patches, monkeypatch, crop_px):
    arguments = patches, crop_px, Loop(batch=5, objective="pi"), Augmentation(pad=0.1), 0, CPU
    resident = feed.BatchSource(*arguments)
    monkeypatch.setattr(feed, "HOST_BYTES", 0)
    streamed = feed.BatchSource(*arguments)
    assert resident.resident is not None and streamed.resident is None
    for left, right in zip(resident.batches(0, 7), streamed.batches(0, 7), strict=True):
        torch.testing.assert_close(left, right)
        assert (left.parameters[:5] != left.parameters[5:]).any()


def test_balance_draws_a_rare_class_as_often(patches):
    skewed = patches.take(np.r_[0:8, 8:9])
    source = feed.BatchSource(skewed, tiny.SIDE, Loop(balance=True), Augmentation(), 0, CPU)
    assert np.mean([source.rows(step) == 8 for step in range(200)]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["classification", "proxynca", "pi", "pi-plus"])
def test_every_objective_learns(patches, objective):
    settings = {"objective": objective, "steps": 40, "learning_rate": 3e-3, "decay": 1}
    model = fit(patches, tiny.recipe("paper-crc", loop=settings, augment=PLAIN)).model
    assert (classify(model, patches).probabilities.argmax(1) == patches.targets).mean() > 0.9


def test_proxies_move(patches):
    recipe = tiny.recipe("paper-crc", loop={"objective": "proxynca", "steps": 3})
    start = prepare_start(recipe, patches, tiny.SIDE, 0)
    model = Network(start.encoder, start.new_head(len(patches.classes)), tiny.SIDE)
    before = model.head.weight.detach().clone()
    loop.optimise(model, patches, recipe.loop, recipe.augment, 0, CPU)
    assert (model.head.weight - before).norm(dim=1).min() > 1e-4
    assert not model.head.bias.any()


def test_a_seed_decides_the_model(patches):
    keys = [fit(patches, tiny.recipe("paper-crc", loop={"steps": 4}), seed=seed).model.key() for seed in (0, 0, 1)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper-crc", "pi-plus", "best"])
def test_a_stopped_run_resumes_to_the_same_bits(patches, tmp_path, monkeypatch, name):
    recipe, path = tiny.recipe(name, loop={"steps": 25, "batch": 6}), tmp_path / "checkpoint"
    whole = fit(patches, recipe)
    unbroken = whole.model.key()
    calls, real = itertools.count(), Step.__call__

    def stopping(*arguments):
        if next(calls) == 13:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(Step, "__call__", stopping)
    with pytest.raises(KeyboardInterrupt):
        fit(patches, recipe, checkpoint=path)
    resumed = fit(patches, recipe, checkpoint=path)
    assert (resumed.model.key(), resumed.log) == (unbroken, whole.log)
    assert resumed.log.curve.index.tolist() == [10, 20, 25]
    assert next(calls) == 14 + 15

    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert fit(patches, recipe, checkpoint=path).model.key() == unbroken
    assert fit(patches, recipe, seed=1, checkpoint=path).model.key() == fit(patches, recipe, seed=1).model.key()


def test_the_best_epoch_is_kept(patches, monkeypatch):
    scores, weights = iter([3, 9, 9, 4]), []

    def scripted(model, *_):
        weights.append(model.head.weight.detach().clone())
        return next(scores)

    monkeypatch.setattr(loop, "_count_correct", scripted)
    fitted = fit(patches, tiny.recipe("pi-baseline", loop={"epochs": 4}), validation=patches)
    assert [torch.equal(fitted.model.head.weight, some) for some in weights] == [False, True, False, False]
    assert "optimistic" in fitted.estimate.caveat


def test_a_full_gpu_gives_a_remedy(patches, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Step, "__call__", full)
    monkeypatch.setattr(loop, "use_device", lambda device, remedy: use_device(torch.device("cuda"), remedy))
    with pytest.raises(FewpatchError, match=r"--set loop\.batch=16"):
        fit(patches, tiny.recipe("paper-crc"))


def test_crops_too_small_for_bfloat16_train_as_in_float32(tmp_path):
    small = load(tiny.write_patches(tmp_path / "small", side=16)[1])
    recipes = (tiny.recipe("weak", loop={"steps": 2, "precision": precision}) for precision in ("auto", "float32"))
    assert len({fit(small, recipe).model.key() for recipe in recipes}) == 1
