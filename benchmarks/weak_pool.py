"""Build the pool that `plans/weak.toml` pre-trains on: a table of images and their slides.

    python benchmarks/weak_pool.py DATA BRCA pool.csv

DATA holds `weak`, `lung`, `ebhi.csv` and `gleason.csv`, and BRCA is the `images` folder of BRCA-M2C: docs/results.md
names their sources. No class label is kept, and nothing from CRC or PCam is in it.
"""

import argparse
from pathlib import Path

import pandas as pd
from PIL import Image

LEAST_UM = 204  # a smaller image would shrink the square that is cut from all others


def list_folder(folder: Path, mpp: float) -> pd.DataFrame:
    """Each image is from a slide of its own."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))
    return pd.DataFrame({"path": paths, "slide": [f"{path.parent.name} {path.stem}" for path in paths], "mpp": mpp})


def list_table(path: Path, mpp: float, per_slide: int) -> pd.DataFrame:
    """The first few images of each slide."""
    table = pd.read_csv(path, dtype=str).groupby("slide").head(per_slide)
    paths = [path.parent / name for name in table["path"]]
    return pd.DataFrame({"path": paths, "slide": f"{path.stem} " + table["slide"], "mpp": mpp})


def measure_side_px(path: Path) -> int:
    with Image.open(path) as image:
        return min(image.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("brca", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--per-slide", type=int, default=4, help="images from each EBHI and Gleason slide")
    options = parser.parse_args()
    data = options.data.resolve()
    pool = pd.concat(
        [
            list_folder(data / "weak", 0.5),
            list_folder(options.brca.resolve(), 0.5),
            list_folder(data / "lung", 1),
            list_table(data / "ebhi.csv", 1, options.per_slide),
            list_table(data / "gleason.csv", 0.95, options.per_slide),
        ]
    )
    pool = pool[pool["path"].map(measure_side_px) * pool["mpp"] >= LEAST_UM]
    pool.to_csv(options.out, index=False)
    print(f"{len(pool):,} images of {pool['slide'].nunique():,} slides")


if __name__ == "__main__":
    main()
