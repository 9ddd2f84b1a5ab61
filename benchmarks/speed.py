"""Time every feature on small and large inputs, beside stock PyTorch and the hardware's limit, in one run.

    python benchmarks/speed.py CLASS_FOLDERS OTHER_CLASS_FOLDERS SLIDE --mpp 0.495 --other-mpp 0.97 --slide-mpp 0.25

The two sets of class folders should differ in patch size. Mosaic slides are built from the first. Each row is one
process with no cached embeddings: "command" counts all of it, and "Python" only the function, after the start-up.

"Stock" is timm's float32 network alone, on a ready batch. "Limit" is the slower of decoding alone and fewpatch's
network alone. training.py and viewer.py run last. Runs on Linux and macOS.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from mosaic import GLASS, disc, write_mosaic
from peers import timed
from PIL import Image

import fewpatch
from fewpatch.inference.devices import pick_device
from fewpatch.inference.precision import fast_runtime
from fewpatch.inference.projection import ProjectionSettings
from fewpatch.model.pixels import to_unit

SMALL, LARGE = 400, 4000
HUGE_SLIDE_PX = 100_000

CHILD = """
import gc, json, sys, time
import fewpatch.cli
marks = []
gc.freeze = lambda freeze=gc.freeze: (freeze(), marks.append(time.perf_counter()))  # called once imports are done
try:
    fewpatch.cli.main(sys.argv[1:])
finally:
    json.dump(time.perf_counter() - marks[0], open("seconds.txt", "w"))
"""


def per_second(work, count, seconds=2.0):
    work()
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        work()
        done += count
    return done / (time.perf_counter() - start)


def network_rates(model, patches):
    """Patches a second of the stock network, and of fewpatch's."""
    encoder, device = fewpatch.load_model(model).encoder, pick_device()
    pixels = patches.read(np.arange(64 if device.type == "cpu" else 1024))
    runtime = fast_runtime(encoder, device)
    images, network = to_unit(torch.from_numpy(pixels[:32])), encoder.network.to(device)
    images = torch.nn.functional.interpolate(images, encoder.input_px).contiguous().to(device)
    with torch.inference_mode():
        return per_second(lambda: network(images).cpu(), len(images)), per_second(lambda: runtime(pixels), len(pixels))


def decoding_rate(read, items):
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        start = time.perf_counter()
        for _ in pool.map(read, items):
            pass
    return len(items) / (time.perf_counter() - start)


def slide_facts(path, model, mpp=None):
    """The number of tissue tiles, and tiles a second of reading alone."""
    model = fewpatch.load_model(model)
    tiles = fewpatch.load(path, mpp=mpp, size_px=model.size_px, at_mpp=model.mpp, tiles="all")
    parts = np.array_split(np.arange(min(len(tiles), 1024)), 16)
    return len(tiles), decoding_rate(tiles.read, parts) * min(len(tiles), 1024) / 16


class Bench:
    def __init__(self, folder):
        self.folder, self.rows = folder, []

    def run(self, name, count, command, stock=math.nan, limit=math.nan, warm=False):
        if not warm:
            shutil.rmtree(self.folder / "cache" / "fewpatch-cache" / "embeddings", ignore_errors=True)
        words = [sys.executable, "-c", CHILD, *map(str, command)]
        try:
            seconds, peak_gb = timed(name, words, self.folder, FEWPATCH_CACHE=str(self.folder / "cache"))
        except SystemExit:  # the other rows are still worth having
            print(f"{name} FAILED: {(self.folder / f'{name}.log').read_text(encoding='utf-8')}", flush=True)
            return
        inside = json.loads((self.folder / "seconds.txt").read_bytes())
        self.rows.append(
            {
                "feature": name,
                "items": count,
                "seconds": seconds,
                "start-up": seconds - inside,
                "command /s": count / seconds,
                "Python /s": count / inside,
                "peak GB": peak_gb,
                "× stock": count / inside / stock,
                "of limit": count / inside / limit,
            }
        )


def table_of(patches, count, path):
    table = patches.table.sample(count, random_state=0)
    pd.DataFrame({"path": table["source"], "label": table["label"], "mpp": patches.mpp}).to_csv(path, index=False)
    return path


def split_classes(table, path, parts=10):
    """The same patches in ten times the classes, which are generated: each real one is cut up by its files' sizes."""
    rows = pd.read_csv(table)
    ranks = rows["path"].map(lambda name: Path(name).stat().st_size).groupby(rows["label"]).rank(pct=True)
    rows.assign(label=rows["label"] + " " + np.ceil(parts * ranks).astype(str)).to_csv(path, index=False)
    return path


def mosaic_of(patches, tile_count, path, side_px=0):
    rng = np.random.default_rng(0)
    pixels = patches.read(rng.permutation(len(patches))[:1000])
    pixels = pixels[pixels[:, ::4, ::4].std((1, 2)).max(1) >= 8]  # not glass
    shape = (max(math.ceil(1.3 * tile_count**0.5), math.ceil(side_px / patches.size_px)),) * 2
    layout = np.where(disc(shape, tile_count), rng.integers(len(pixels), size=shape), GLASS)
    return write_mosaic(path, pixels, layout, patches.mpp)


def time_patches(bench, patches, tag, backbone, sizes):
    """Returns the model that it trained, with its network's rates."""
    model = bench.folder / f"{tag}.safetensors"
    fewpatch.train(patches, model, labels_per_class=12, backbone=backbone)
    stock, own = rates = network_rates(model, patches)
    decoding = decoding_rate(lambda path: np.asarray(Image.open(path)), patches.table["source"].tolist()[:2000])
    for count in sizes:
        table = table_of(patches, count, bench.folder / f"{tag}-{count}.csv")
        out, name = f"{tag}-{count}", f"{patches.size_px} px, {backbone}"
        share = count / (
            count + min(count * ProjectionSettings().views, ProjectionSettings().view_budget)
        )  # the rest is views
        chosen = ["--backbone", backbone]
        bench.run(f"inspect, {name}", count, ["inspect", table], limit=decoding)
        bench.run(f"train, {name}", count, ["train", table, "-o", out, *chosen], stock * share, own * share)
        bench.run(f"train again, {name}", count, ["train", table, "-o", out, *chosen], stock * share, warm=True)
        if count > SMALL:
            many = ["train", split_classes(table, bench.folder / "many.csv"), "-o", out, *chosen]
            bench.run(f"train again, ten times the classes, {name}", count, many, warm=True)
            pd.read_csv(table).drop(columns="label").to_csv(bench.folder / "pool.csv", index=False)
            suggest = ["suggest", "pool.csv", "-o", f"{out}-next.csv", *chosen]
            bench.run(f"suggest, cached, {name}", count, suggest, stock * share, warm=True)
            search = ["search", table, patches.table["source"].iloc[0], "-o", f"{out}-hits.csv", *chosen]
            bench.run(f"search, cached, {name}", count, search, stock * share, warm=True)
        command = "evaluate" if count == SMALL else "predict"
        limit = min(decoding, own)
        bench.run(f"{command}, {name}", count, [command, model, table, "-o", f"{out}-{command}"], stock, limit)
    return model, rates


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "patches", "other", "slide":
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    for name in "--mpp", "--other-mpp", "--slide-mpp":
        parser.add_argument(name, type=float, required=name != "--slide-mpp")
    parser.add_argument("--commands-only", action="store_true", help="leave out training.py and viewer.py")
    options = parser.parse_args()
    patches, other = (
        fewpatch.load(options.patches, mpp=options.mpp),
        fewpatch.load(options.other, mpp=options.other_mpp),
    )
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(folder := Path(name))
        first = ["train", options.patches, "--mpp", options.mpp, "--labels-per-class", 12, "-o", "first"]
        bench.run("train, the first ever", 12 * len(patches.classes), first)
        bench.run("train, 12 a class", 12 * len(patches.classes), first)
        os.environ["FEWPATCH_CACHE"] = str(folder / "cache")
        model, (stock, own) = time_patches(bench, patches, "first", "dino-small", (SMALL, LARGE))
        time_patches(bench, other, "other", "resnet34.tv_in1k", (LARGE,))
        slides = {
            "mosaic": mosaic_of(patches, 1200, folder / "small.svs"),
            "mosaic, ten times the tissue": mosaic_of(patches, 12_000, folder / "large.svs"),
            "mosaic, 100,000 px square": mosaic_of(patches, 1200, folder / "huge.svs", HUGE_SLIDE_PX),
            "real slide": options.slide,
        }
        for name, slide in slides.items():
            count, decoding = slide_facts(slide, model, options.slide_mpp)
            mpp = ["--mpp", options.slide_mpp] if slide == options.slide and options.slide_mpp else []
            limit = min(decoding, own)
            bench.run(f"predict, {name}", count, ["predict", model, slide, "-o", slide.stem, *mpp], stock, limit)
        crops = ["--steps", 50]
        bench.run("pretrain, 50 steps", 50 * 64, ["pretrain", folder / "first-400.csv", *crops, "-o", "weak"])
        bench.run("compare more-labels", SMALL, ["compare", "more-labels", "--data", "first-400.csv", "-o", "curve"])
        bench.run("embed", LARGE, ["embed", f"first-{LARGE}.csv"], stock, own)
        for kind in "onnx", "wsinfer":
            bench.run(f"export to {kind}", 1, ["export", model, "--to", kind, "-o", kind])
        bench.run("demo", 1, ["demo"])
        calls = ["verdict", "predict", "fewpatch-demo/verdict.json", "fewpatch-demo/cohort-heatmaps", "-o", "calls"]
        bench.run("verdict predict, generated slides", 12, calls)
        print(f"--help: {timed('help', [sys.executable, '-m', 'fewpatch', '--help'], folder)[0]:.2f} s")
    print(f"Default network alone: stock {stock:.0f}/s, fewpatch {own:.0f}/s")
    print(pd.DataFrame(bench.rows).to_string(index=False, na_rep="", float_format="{:.2f}".format), flush=True)
    if not options.commands_only:
        here = Path(__file__).parent
        subprocess.run([sys.executable, here / "training.py", options.other], check=True)
        subprocess.run([sys.executable, here / "viewer.py"], check=True)


if __name__ == "__main__":
    main()
