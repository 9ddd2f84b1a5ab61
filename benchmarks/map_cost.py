"""What fine maps cost: time beside a scan by tiles, and the memory and files of a huge slide, all on mosaics.

    python benchmarks/map_cost.py CLASS_FOLDERS --mpp 0.495

A mosaic's class changes at every patch, so its outlines are longer than those of real tissue.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from peers import timed
from speed import HUGE_SLIDE_PX, mosaic_of

import fewpatch

TIMED_TILES, ROUNDS, HUGE_MM2 = 4000, 3, 200


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patches", type=Path)
    parser.add_argument("--mpp", type=float, required=True)
    parser.add_argument("--only", choices=["time", "size"])
    options = parser.parse_args()
    patches = fewpatch.load(options.patches, mpp=options.mpp)
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        model = fewpatch.train(patches, home / "fine", labels_per_class=12).model
        model.token_head = None
        model.save(home / "tiles")

        def scan(model, slide, out):
            return timed(out, [sys.executable, "-m", "fewpatch", "predict", model, str(slide), "-o", out], home)

        if options.only != "size":
            slide = mosaic_of(patches, TIMED_TILES, home / "timed.svs")
            rounds = [[scan(kind, slide, f"{kind}-{n}")[0] for kind in ("fine", "tiles")] for n in range(ROUNDS)]
            fine, tiles = map(statistics.median, zip(*rounds, strict=True))
            print(f"{TIMED_TILES:,} tiles: fine {fine:.1f} s, by tiles {tiles:.1f} s, ratio {fine / tiles:.2f}")
        if options.only != "time":
            count = round(HUGE_MM2 / (patches.size_px * patches.mpp / 1000) ** 2)
            seconds, peak_gb = scan("fine", mosaic_of(patches, count, home / "huge.svs", HUGE_SLIDE_PX), "huge")
            print(f"{HUGE_MM2} mm² on a slide of {HUGE_SLIDE_PX:,} px: {seconds:.0f} s, {peak_gb:.2f} GB")
            for path in sorted((home / "huge" / "huge").glob("*.*")):
                print(f"  {path.name}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
