"""Training throughput of the paper's network: fewpatch beside stock PyTorch, in turns within one run.

    python benchmarks/training.py CLASS_FOLDERS [--batch 32] [--device cuda]

Stock is torchvision's transforms in a DataLoader, in float32. On CUDA a tuned stock (bfloat16, channels-last,
torch.compile) runs too. "Bare" is fewpatch's network and optimiser on one ready batch: the limit for its pipeline.
"""

import argparse
import itertools
import os
import statistics
import time

import torch
import torchvision
from torchvision import transforms

from fewpatch.commands.load import load
from fewpatch.inference.devices import has_bf16, pick_device
from fewpatch.training.finetune.batches import BatchSource
from fewpatch.training.finetune.step import COMPILE_FROM_IMAGES, Network, Step
from fewpatch.training.recipe import load_recipe
from fewpatch.training.start import prepare_start


def stock(folder, side, batch, device, tuned=False):
    augment = transforms.Compose(
        [
            transforms.RandomCrop(side, padding=side // 8, padding_mode="reflect"),
            transforms.RandomHorizontalFlip(),
            transforms.RandomRotation((0, 360)),
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.4),
            transforms.ToTensor(),
            transforms.Normalize((0.7, 0.55, 0.7), (0.23, 0.27, 0.21)),
        ]
    )
    data = torchvision.datasets.ImageFolder(folder, augment)
    loader = torch.utils.data.DataLoader(
        data,
        batch,
        sampler=torch.utils.data.RandomSampler(data, num_samples=10**7),
        num_workers=max(1, os.cpu_count() - 2),
        pin_memory=device.type == "cuda",
    )
    network = torchvision.models.resnet34(num_classes=len(data.classes))
    network.maxpool = torch.nn.Identity()
    layout = torch.channels_last if tuned else torch.contiguous_format
    network.to(device, memory_format=layout)
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)
    forward = torch.compile(network) if tuned else network
    for images, targets in loader:
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned):
            logits = forward(images.to(device, non_blocking=True, memory_format=layout))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), targets.to(device, non_blocking=True)).backward()
        optimiser.step()
        yield


def ours(patches, batch, device, images=0, bare=False):
    recipe = load_recipe("paper-pcam", {"loop.batch": batch})
    start = prepare_start(recipe, patches, patches.size_px, 0)
    loop = start.loop
    model = Network(start.encoder, start.new_head(len(patches.classes)), patches.size_px).train()
    feed = BatchSource(patches, patches.size_px, loop, recipe.augment, 0, device)
    step, batches = Step(model, loop, feed.settings, device, images), feed.batches(0, 10**7)
    if bare:
        first = next(batches)
        ready = step.loss.augment(first.pixels, first.parameters)
        step.loss.augment.forward = lambda *_: ready
        batches = itertools.repeat(first)
    for one in batches:
        step(one, loop.learning_rate)
        yield


def rate(steps, count, batch, device):
    """Images a second over the next `count` steps."""
    wait = torch.accelerator.synchronize if device.type != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    wait()
    return count * batch / (time.perf_counter() - start)


def measure(folder, batch=32, device="auto", rounds=3):
    """The median images a second of each contender."""
    device, patches = pick_device(device), load(folder)
    cuda = device.type == "cuda"
    contenders = {
        "stock": stock(folder, patches.size_px, batch, device),
        "fewpatch": ours(patches, batch, device),
        "bare": ours(patches, batch, device, bare=True),
    }
    if cuda:
        contenders["stock, tuned"] = stock(folder, patches.size_px, batch, device, tuned=True)
        contenders["fewpatch, long run"] = ours(patches, batch, device, COMPILE_FROM_IMAGES)
    for steps in contenders.values():
        rate(steps, 10 if cuda else 1, batch, device)
    # On a GPU many steps are needed, so that batches which a DataLoader made while it waited count for little.
    turns = [
        {name: rate(steps, 400 if cuda else 3, batch, device) for name, steps in contenders.items()}
        for _ in range(rounds)
    ]
    print(f"{device}, {torch.get_num_threads()} threads, bf16: {has_bf16(device)}, {patches.size_px} px, batch {batch}")
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    rates = measure(**vars(parser.parse_args()))
    for name, images_per_s in rates.items():
        print(f"{name:20} {images_per_s:9.1f} images/s {images_per_s / rates['stock']:6.2f}× stock")
