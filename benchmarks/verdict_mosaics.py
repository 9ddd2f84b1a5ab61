"""How well `verdict` calls mosaics: small slides made of real patches, half of them with planted tumour.

    python benchmarks/verdict_mosaics.py crc.csv --mpp 0.495

The table's slides are dealt into three sets. One trains the patch model, one gives the patches of the mosaics that
train the verdict, and one gives those that test it. Mosaics are not patients' slides: their lesions are pure and
square-edged, and several share a source slide, so this checks the pipeline and says little of clinical accuracy.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from mosaic import GLASS, disc, write_mosaic

from fewpatch.commands.load import load
from fewpatch.commands.predict import predict
from fewpatch.commands.train import train
from fewpatch.commands.verdict import verdict_predict, verdict_train
from fewpatch.evaluation.intervals import wilson
from fewpatch.maps.verdict.labels import choose_lesion
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.splits import draw_labels
from fewpatch.storage.files import write_csv

NOTICE = "Mosaics of real patches with planted lesions, not patients' slides."
SMALLEST_LESION, LARGEST_LESION_SHARE = 3, 0.25
LEAST_PATCHES = 20


def deal_slides(patches: PatchSet, lesion: str, per_class: int, rng: np.random.Generator) -> list[list[str]]:
    """The first random deal that gives the patch model every class, and both other sets tumour and other tissue."""
    counts = pd.crosstab(patches.table["slide"], patches.table["label"])
    for _ in range(1000):
        order = rng.permutation(counts.index.to_numpy())
        sets = [list(order[start::3]) for start in range(3)]
        taught, *others = (counts.loc[slides].sum() for slides in sets)
        if taught.min() >= per_class and all(min(o[lesion], o.drop(lesion).sum()) >= LEAST_PATCHES for o in others):
            return sets
    raise SystemExit(f"{patches.name}: its slides cannot be dealt into three sets that hold the classes needed.")


def write_cohort(
    folder: Path, patches: PatchSet, lesion: str, count: int, tiles: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Write `count` mosaics, every second with a lesion, and return their `slide`, `label` and `planted` tiles."""
    is_lesion, rows = (patches.table["label"] == lesion).to_numpy(), []
    shape = (round(1.13 * tiles**0.5) + 3,) * 2  # a disc of tissue, with glass around it
    tissue = disc(shape, tiles)
    for number in range(count):
        planted = np.zeros(shape, bool)
        if number % 2:
            size = rng.integers(SMALLEST_LESION, max(LARGEST_LESION_SHARE * tiles, SMALLEST_LESION), endpoint=True)
            planted = tissue & disc(shape, size, tuple(rng.choice(np.argwhere(disc(shape, tiles // 3)))))
        chosen = np.full(shape, GLASS)
        for places, pool in (planted, is_lesion), (tissue & ~planted, ~is_lesion):
            chosen[places] = rng.choice(np.flatnonzero(pool), places.sum(), replace=places.sum() > pool.sum())
        layout = np.full(shape, GLASS)
        layout[tissue] = np.arange(tiles)
        name = f"{folder.name}-{number:02}"
        write_mosaic(folder / f"{name}.svs", patches.read(chosen[tissue]), layout, patches.mpp)
        rows.append({"slide": name, "label": "tumour" if number % 2 else "clear", "planted": planted.sum()})
    return pd.DataFrame(rows)


def run(options: argparse.Namespace, out: Path) -> None:
    rng = np.random.default_rng(options.seed)
    patches = load(options.table, mpp=options.mpp).labelled()
    lesion = choose_lesion(patches.classes, options.lesion, options.table)
    sets = deal_slides(patches, lesion, options.labels_per_class, rng)
    taught, *sources = (patches.take(patches.table["slide"].isin(slides).to_numpy()) for slides in sets)
    taught = taught.take(draw_labels(taught, options.labels_per_class, options.seed))
    model = train(taught, out / "model.safetensors", seed=options.seed, device=options.device).path
    cohorts = {}
    for name, source in zip(("learn", "test"), sources, strict=True):
        cohorts[name] = write_cohort(out / name, source, lesion, options.mosaics, options.tiles, rng)
        scanned = predict(model, out / name, out / f"{name}-heatmaps", device=options.device, notice=NOTICE)
        if scanned.failed:
            raise SystemExit(scanned.summary())
    write_csv(out / "learn.csv", cohorts["learn"])
    verdict = verdict_train(out / "learn-heatmaps", out / "learn.csv", out / "verdict.json", lesion=lesion)
    called = verdict_predict(verdict.path, out / "test-heatmaps", out / "verdicts").table
    results = cohorts["test"].merge(called.rename(columns={"label": "call"}), on="slide")
    right, positive = results["call"] == results["label"], results["label"] == "tumour"
    low, high = wilson(right.mean(), len(right))

    print(
        results[["slide", "label", "planted", "call", "probability", "lesion_count", "largest_area_mm2"]].to_string(
            index=False
        )
    )
    print(f"\n{NOTICE} Seed {options.seed}; {options.tiles} tiles each.")
    for role, slides in zip(("the patch model", "the verdict's mosaics", "the test mosaics"), sets, strict=True):
        print(f"Source slides of {role}: {', '.join(sorted(slides))}")
    print(f"Patch model: quick, {options.labels_per_class} labels a class. Lesion class: {lesion}.")
    print(f"Cross-validated on the {options.mosaics} training mosaics: {verdict.model.estimate.accuracy:.1%}")
    print(
        f"Accuracy on {len(right)} test mosaics: {right.mean():.1%} (95% interval {low:.0%} to {high:.0%}); "
        f"{right[positive].sum()} of {positive.sum()} with tumour, "
        f"{right[~positive].sum()} of {(~positive).sum()} without."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a label table of patches with a slide column")
    parser.add_argument("--mpp", type=float, default=0.495, help="the patches' µm/px (default: CRC's 0.495)")
    parser.add_argument("--lesion", help="the class to plant (default: the one named tumour)")
    parser.add_argument("--labels-per-class", type=int, default=50)
    parser.add_argument("--mosaics", type=int, default=30, help="in each of the two sets")
    parser.add_argument("--tiles", type=int, default=45, help="in each mosaic")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("-o", "--out", type=Path, help="a new folder in which to keep the mosaics and reports")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists. Give a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        run(options, options.out or Path(scratch))


if __name__ == "__main__":
    main()
