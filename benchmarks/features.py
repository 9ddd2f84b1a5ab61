"""The time and memory of training from feature files, with slide labels and with annotations.

    python benchmarks/features.py

The files are generated: noise in TRIDENT's layout, shifted in each slide and in a disc of "tumour" on every second one.
They take 6 GB in a temporary folder, and say nothing about accuracy on tissue.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import shapely
from peers import timed

from fewpatch.slides.annotations.qupath import format_area, write_features

TILE_PX, DIRECTIONS = 256, 64


def write_cohort(home, slides, side, width):
    """Feature files, a table of slide labels, and a folder with the outlines of tumour and normal tissue."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((DIRECTIONS, width), np.float32) / DIRECTIONS**0.5
    corners = TILE_PX * np.indices((side, side)).reshape(2, -1).T
    frame, labels = shapely.box(0, 0, side * TILE_PX, side * TILE_PX), ["normal", "tumour"] * (slides // 2)
    (home / "features").mkdir()
    for number, label in enumerate(labels):
        centre = shapely.Point(rng.uniform(0.3, 0.7, 2) * side * TILE_PX)
        lesion = centre.buffer(rng.uniform(0.1, 0.3) * side * TILE_PX if label == "tumour" else 0)
        causes = rng.standard_normal((len(corners), DIRECTIONS), np.float32) + rng.normal(0, 0.3, DIRECTIONS)
        causes[shapely.contains_xy(lesion, corners + TILE_PX / 2), :8] += 1.2
        features = causes.astype(np.float32) @ basis + 0.3 * rng.standard_normal((len(corners), width), np.float32)
        with h5py.File(home / "features" / f"slide-{number}.h5", "w") as file:
            file.create_dataset("features", data=features, chunks=(1, width))
            file["coords"] = corners
            file["coords"].attrs.update(
                patch_size=TILE_PX, patch_size_level0=TILE_PX, level0_magnification=20, target_magnification=20
            )
        areas = {"tumour": lesion, "normal": frame - lesion}
        outlines = [format_area(area, label=name, colour=(0, 0, 0)) for name, area in areas.items() if area.area]
        write_features(home / "outlines" / f"slide-{number}.geojson", outlines)
    table = pd.DataFrame({"slide": [f"slide-{number}" for number in range(len(labels))], "label": labels})
    (home / "table").mkdir()  # beside the outlines, it would take those too
    table.to_csv(home / "table" / "slides.csv", index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slides", type=int, default=100)
    parser.add_argument("--side", type=int, default=100, help="tiles along a slide's side")
    parser.add_argument("--width", type=int, default=1536)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        write_cohort(home, options.slides, options.side, options.width)
        for name, data in ("slide labels", "table/slides.csv"), ("annotations", "outlines"):
            command = [sys.executable, "-m", "fewpatch", "train", data, "--features", "features", "-o", "model"]
            before = os.times()
            seconds, peak_gb = timed(name, command, home)
            busy = os.times().children_user + os.times().children_system - before.children_user - before.children_system
            print(f"From {name}: {seconds:.0f} s, {busy:.0f} s of processor time, {peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
