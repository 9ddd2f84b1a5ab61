"""Dice and error in share of fine maps against pixel masks, beside a random forest that learns from the same labels.

    python benchmarks/maps.py lung DATA             # lung/val to lung/test, seeds 0 to 9
    python benchmarks/maps.py ebhi DATA             # epithelium, on other patients
    python benchmarks/maps.py lung DATA --tune      # halves of lung/val, seeds from 100

DATA holds lung/, lung-masks/, ebhi.csv and ebhi-masks/. Masks become QuPath annotations, `train` and `predict` run as
they do for a user, and the map that is scored is read back from probabilities.ome.tif.
"""

import argparse
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.ensemble import RandomForestClassifier

import fewpatch
from fewpatch.maps.outlines import outlines
from fewpatch.maps.scan_files import read_scan
from fewpatch.slides.annotations.qupath import write_features

TILE_PX, LABELS, FOREST_PIXELS = 160, 50, 20_000
KINDS = "clicks", "patches", "outlines"


@dataclass(eq=False)
class Field:
    """`mask` is 0 where nothing is scored, else 1 or 2."""

    name: str
    pixels: np.ndarray
    mask: np.ndarray

    def __post_init__(self):
        """Gaussians of each colour at four scales, on every second pixel, as in QuPath's default pixel classifier."""
        small = np.asarray(Image.fromarray(self.pixels).reduce(2), np.float32)
        self.filtered = np.concatenate([gaussian_filter(small, sigma, axes=(0, 1)) for sigma in (1, 2, 4, 8)], axis=2)


def read_field(image, mask, recode):
    return Field(image.stem, np.array(Image.open(image).convert("RGB")), recode(np.array(Image.open(mask))))


def read_lung(data, tune):
    """Normal tissue, which few regions have, is neither taught nor scored."""
    train, test = (
        [
            read_field(path, data / "lung-masks" / f"{path.stem}.png", lambda mask: np.where(mask == 3, 0, mask))
            for path in sorted((data / "lung" / split).iterdir())
        ]
        for split in ("val", "val" if tune else "test")
    )
    return ("tumour", "stroma"), *((train[::2], train[1::2]) if tune else (train, test))


def read_ebhi(data, tune):
    """One field of each patient. The 90 patients that served for tuning are never reported on."""
    table = pd.read_csv(data / "ebhi.csv").sample(frac=1, random_state=100).drop_duplicates("patient")
    paths = [data / path for path in (table["path"][:90] if tune else table["path"][90:])]
    fields = [read_field(path, data / "ebhi-masks" / f"{path.stem}.png", lambda mask: 2 - (mask > 0)) for path in paths]
    return ("epithelium", "other"), fields[:40], fields[40:]


def write_slides(folder, fields):
    folder.mkdir()
    for field in fields:
        tifffile.imwrite(folder / f"{field.name}.tif", field.pixels, tile=(64, 64))
    return folder


def write_annotations(folder, field, shapes):
    features = (
        f'{{"type":"Feature","geometry":{shapely.to_geojson(shape)},"properties":{{"classification":"{label}"}}}}'
        for label, shape in shapes
        if not shape.is_empty
    )
    write_features(folder / f"{field.name}.geojson", features)


def draw_labels(kind, folder, fields, classes, rng):
    """The DATA for `train`, and the same labels as a mask for each field."""
    if kind == "outlines":
        for field in fields:
            write_annotations(folder, field, zip(classes, outlines(field.mask.astype(np.int32) - 1), strict=False))
        return folder, [field.mask for field in fields]
    masks = [np.zeros_like(field.mask) for field in fields]
    if kind == "clicks":
        places = np.concatenate(
            [
                np.c_[np.argwhere(one.mask), one.mask[one.mask > 0], np.full((one.mask > 0).sum(), n)]
                for n, one in enumerate(fields)
            ]
        )
        for label in 1, 2:
            for y, x, _, number in rng.choice(places[places[:, 2] == label], LABELS, replace=False):
                masks[number][y, x] = label
        for field, mask in zip(fields, masks, strict=True):
            clicks = [(classes[mask[y, x] - 1], shapely.Point(x + 0.5, y + 0.5)) for y, x in np.argwhere(mask)]
            write_annotations(folder, field, clicks)
        return folder, masks
    rows, counts = [], np.zeros(3, int)
    while counts[1:].min() < LABELS:  # a patch anywhere, labelled by its commonest class if half of it is scored
        number = rng.integers(len(fields))
        y, x = (rng.integers(side - TILE_PX + 1) for side in fields[number].mask.shape)
        shares = np.bincount(fields[number].mask[y : y + TILE_PX, x : x + TILE_PX].ravel(), minlength=3) / TILE_PX**2
        label = 1 + shares[1:].argmax()
        if shares[0] < 0.5 and counts[label] < LABELS:
            counts[label] += 1
            masks[number][y : y + TILE_PX, x : x + TILE_PX] = label
            rows.append({"path": f"{fields[number].name}.tif", "x": x, "y": y, "label": classes[label - 1]})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv", masks


def enlarge(calls, step, field):
    """Each pixel takes the call of the square, `step` pixels wide, that its centre lies in."""
    rows, columns = (((np.arange(length) + 0.5) / step).astype(int) for length in field.mask.shape)
    return calls.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def run_fewpatch(model, slides, out, fields, classes):
    """Each field's calls for every pixel, with 0 off tissue, and its share of the first class from slides.csv."""
    table = fewpatch.predict(model, slides, out, mpp=1).table.set_index("slide")
    numbers, calls = np.array([1 + classes.index(name) for name in model.classes]), []
    for field in fields:
        if table["status"][field.name] != "done":  # all its tissue counts as missed
            print(table["error"][field.name])
            calls.append(np.zeros_like(field.mask))
            continue
        levels = tifffile.imread(out / field.name / "probabilities.ome.tif")[:-1]
        step = read_scan(out / field.name).map.step
        calls.append(enlarge(np.where(levels.any(0), numbers[levels.argmax(0)], 0), step, field))
    return calls, table[f"share_{classes[0]}"].astype(float)[[field.name for field in fields]].tolist()


def run_forest(train, masks, test, rng):
    inputs, targets = [], []
    for field, mask in zip(train, masks, strict=True):
        y, x = np.nonzero(mask)
        inputs.append(field.filtered[y // 2, x // 2])
        targets.append(mask[y, x])
    inputs, targets = np.concatenate(inputs), np.concatenate(targets)
    rows = np.concatenate([rng.permutation(np.flatnonzero(targets == k))[: FOREST_PIXELS // 2] for k in (1, 2)])
    forest = RandomForestClassifier(50, max_depth=20, n_jobs=-1, random_state=0).fit(inputs[rows], targets[rows])
    coarse = [field.filtered[::2, ::2] for field in test]
    calls = [forest.predict(one.reshape(-1, one.shape[2])).reshape(one.shape[:2]) for one in coarse]
    return [enlarge(one, 4, field) for one, field in zip(calls, test, strict=True)]


def score(fields, calls, shares=None):
    """Dice of each class over all scored pixels, and the mean error of a field's share of the first, in points.

    `error` takes the share among the scored pixels. `table error` is from slides.csv, where unscored tissue counts.
    """
    counts = np.array(
        [
            np.bincount((3 * f.mask + c).ravel(), minlength=9).reshape(3, 3)[1:]
            for f, c in zip(fields, calls, strict=True)
        ]
    )
    total, scored = counts.sum(0), counts.sum((1, 2)) > 0
    dice = [200 * total[k, k + 1] / (total[k].sum() + total[:, k + 1].sum()) for k in (0, 1)]
    true = counts[scored, 0].sum(1) / counts[scored].sum((1, 2))
    found = counts[scored, :, 1].sum(1) / counts[scored, :, 1:].sum((1, 2)).clip(min=1)
    figures = {"dice": np.mean(dice), "first class": dice[0], "error": 100 * np.abs(found - true).mean()}
    return figures | (
        {"table error": 100 * np.nanmean(np.abs(np.array(shares, float)[scored] - true))} if shares else {}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cohort", choices=["lung", "ebhi"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--recipe", default="quick")
    parser.add_argument("--no-forest", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    logging.getLogger("fewpatch").setLevel(logging.ERROR)
    classes, train, test = (read_lung if options.cohort == "lung" else read_ebhi)(options.data, options.tune)
    rows = []
    for kind in options.kinds:
        for seed in range(1 if kind == "outlines" else options.seeds):  # outlines are not drawn at random
            seed += 100 if options.tune else 0
            with tempfile.TemporaryDirectory() as temporary:
                home, rng = Path(temporary), np.random.default_rng(seed)
                data, masks = draw_labels(kind, write_slides(home / "train", train), train, classes, rng)
                model = fewpatch.train(data, home / "model", mpp=1, seed=seed, recipe=options.recipe).model
                slides = write_slides(home / "test", test)
                found = {"fewpatch": score(test, *run_fewpatch(model, slides, home / "maps", test, classes))}
                if not options.no_forest:
                    found["forest"] = score(test, run_forest(train, masks, test, rng))
                if seed % 100 == 0:
                    model.token_head = None
                    found["by tiles, first seed"] = score(
                        test, *run_fewpatch(model, slides, home / "tiles", test, classes)
                    )
            rows += [{"labels": kind, "method": method, **figures} for method, figures in found.items()]
    print(pd.DataFrame(rows).groupby(["labels", "method"], sort=False).agg(["mean", "std"]).round(1).to_string())


if __name__ == "__main__":
    main()
