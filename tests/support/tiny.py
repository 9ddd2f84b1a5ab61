"""Generated patches and a tiny untrained network, so that tests need no download. They prove plumbing, not accuracy."""

import numpy as np
from PIL import Image

from fewpatch.commands.train import train
from fewpatch.training.recipe import load_recipe

SIDE, MPP = 32, 0.5
COLOURS = {"dark": (110, 60, 140), "pink": (230, 150, 190), "pale": (225, 205, 225)}
NETWORK = {"init": "random", "encoder.backbone": "test_resnet", "encoder.input_px": (16, 64)}


def patch(label, rng, side=SIDE):
    return (np.array(COLOURS[label]) + rng.normal(0, 12, (side, side, 3))).clip(0, 255).astype(np.uint8)


def write_patches(folder, per_class=8, side=SIDE, seed=0, classes=tuple(COLOURS), slides=4):
    """Write class folders, and beside them a sheet that also gives each patch a slide. Returns both paths."""
    rng, rows = np.random.default_rng(seed), ["path,label,slide"]
    for label in classes:
        (folder / label).mkdir(parents=True)
        for index in range(per_class):
            Image.fromarray(patch(label, rng, side)).save(folder / label / f"{index}.png")
            rows.append(f"{folder.name}/{label}/{index}.png,{label},case-{seed}-{index % slides}")
    sheet = folder.with_suffix(".csv")
    sheet.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return folder, sheet


def recipe(name="quick", **changes):
    """A built-in recipe on the tiny network. Tables merge: recipe("pi", loop={"steps": 3})."""
    return load_recipe(name, {**NETWORK, **changes})


def trained_model(folder, side=SIDE, mpp=MPP):
    """Train a frozen model on generated patches of the COLOURS, and return its file."""
    _, sheet = write_patches(folder / "training", side=side)
    return train(sheet, folder / "model.safetensors", recipe=recipe(), mpp=mpp, device="cpu").path
