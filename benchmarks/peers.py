"""Scan one slide with fewpatch, WSInfer and TIAToolbox in turn, on the CPU, as whole processes.

    python benchmarks/peers.py PATCHES NEW_FOLDER --mpp 0.495 --wsinfer ENV/bin/python --tiatoolbox ENV/bin/python

All three run one ResNet-18 at 224 px and 0.5 µm/px. fewpatch also runs it with torchvision's weights, then `quick` and
`fast`, and each of those again in float32. PATCHES are labelled. Some train the models, and the rest make a mosaic
slide, in squares of one class.

Each tool finds the tissue itself, and is scored on the tiles that it found. Each peer needs its own environment:
`wsinfer==0.6.1 'zarr<3' 'tiffslide<3'`, and `tiatoolbox==2.1.3`. Memory is the peak of a tool's largest process, so it
leaves out the peers' loader processes. Runs on Linux and macOS. avx2_only.c holds a newer CPU to AVX2.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from mosaic import GLASS, disc, write_mosaic

import fewpatch
from fewpatch.maps.scan_files import read_scan

MPP = 0.5
MODELS = {
    "ResNet-18": {"backbone": "resnet18.a1_in1k", "patch_size": 224},
    "ResNet-18-tv": {"backbone": "resnet18.tv_in1k", "patch_size": 224},
    "quick": {"recipe": "quick", "patch_size": 160},
    "fast": {"recipe": "fast", "patch_size": 160},
}
LABELS_PER_CLASS = 12
SQUARE_UM = 300
MOST_PATCHES = 2000
BLANK_SPREAD = 8  # grey levels; patches with less are glass, which no tool would scan

# A child's peak memory starts from its parent's, so a small process starts and times each tool.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""

TIATOOLBOX = """
import json, os, torch, zarr
from tiatoolbox.models import PatchPredictor
from tiatoolbox.models.models_abc import ModelABC

class Exported(ModelABC):
    def __init__(self):
        super().__init__()
        self.network = torch.jit.load("package/torchscript_model.pt")

    def forward(self, images):
        return self.network(images).softmax(1)

    @staticmethod
    def infer_batch(model, batch_data, device):
        with torch.inference_mode():
            return model(batch_data.permute(0, 3, 1, 2).float() / 255).numpy()

    @staticmethod
    def postproc(probabilities):
        return probabilities.argmax(-1)

config = json.load(open("package/config.json", encoding="utf-8"))
shape = (config["patch_size_pixels"],) * 2
results = PatchPredictor(Exported(), batch_size=32, num_workers=os.cpu_count()).run(
    ["slides/mosaic.svs"], patch_mode=False, save_dir="tia-out", output_type="zarr", return_probabilities=True,
    patch_input_shape=shape, stride_shape=shape,
    input_resolutions=[{"units": "mpp", "resolution": config["spacing_um_px"]}],
)
with open("tia-out/tiles.txt", "w", encoding="utf-8") as file:
    print(zarr.open(str(*results.values()), mode="r")["coordinates"].shape[0], file=file)
"""


def prepare(source: Path, mpp: float, tissue_mm2: float, models: list[str], folder: Path) -> None:
    """Write the models, the ResNet's WSInfer package and the slide."""
    size_px = round(fewpatch.load(source, mpp=mpp).size_px * mpp / MPP)
    patches, rng = fewpatch.load(source, mpp=mpp, size_px=size_px, at_mpp=MPP), np.random.default_rng(3)
    patches = patches.take(np.sort(rng.permutation(len(patches))[:MOST_PATCHES]))
    pixels = patches.read(np.arange(len(patches)))
    has_tissue = np.array([patch[::4, ::4].std((0, 1)).max() >= BLANK_SPREAD for patch in pixels])
    by_class = [rng.permutation(np.flatnonzero(patches.targets == number)) for number in range(len(patches.classes))]

    across = math.ceil(MODELS["ResNet-18"]["patch_size"] / size_px)
    taught = np.concatenate([np.resize(rows, (across, across * LABELS_PER_CLASS)) for rows in by_class])
    write_mosaic(folder / "taught.svs", pixels, taught, MPP)
    labels = [
        {"path": "taught.svs", "x": column * across * size_px, "y": row * across * size_px, "label": name}
        for row, name in enumerate(patches.classes)
        for column in range(LABELS_PER_CLASS)
    ]
    pd.DataFrame(labels).to_csv(folder / "labels.csv", index=False)
    for name in sorted({"ResNet-18", *models}):
        fewpatch.train(folder / "labels.csv", folder / f"{name}.safetensors", at_mpp=MPP, device="cpu", **MODELS[name])
    fewpatch.export(folder / "ResNet-18.safetensors", folder / "package", to="wsinfer")

    others = [np.setdiff1d(rows[has_tissue[rows]], taught) for rows in by_class if has_tissue[rows].mean() > 0.5]
    count, square = math.ceil(tissue_mm2 / (size_px * MPP / 1000) ** 2), max(round(SQUARE_UM / size_px / MPP), 1)
    squares = rng.integers(len(others), size=(math.ceil(1.5 * math.sqrt(count) / square),) * 2)
    layout = np.vectorize(lambda number: rng.choice(others[number]))(squares.repeat(square, 0).repeat(square, 1))
    write_mosaic(folder / "slides" / "mosaic.svs", pixels, np.where(disc(layout.shape, count), layout, GLASS), MPP)


def timed(name: str, command: list[str], folder: Path, **variables: str) -> tuple[float, float]:
    """Seconds and peak gigabytes of a command run in `folder`. What it prints goes to NAME.log there."""
    print(f"Running {name}", file=sys.stderr)
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", **variables}
    with (folder / f"{name}.log").open("wb") as log:
        command = [sys.executable, "-c", STOPWATCH, *command]
        done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, check=False)
    if done.returncode:
        sys.exit(f"{name} failed. See {log.name}.")
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def probabilities(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, encoding="utf-8", index_col=["minx", "miny"]).filter(regex="^prob_")


def compare_tiles(ours: pd.DataFrame, theirs: pd.DataFrame) -> dict[str, float]:
    """Percentages of the tiles that both have, and the largest change in a probability."""
    ours, theirs = ours.align(theirs, join="inner")
    same, moved = ours.idxmax(axis=1) == theirs.idxmax(axis=1), (ours - theirs).abs().max(axis=1)
    return {"same tiles": 100 * same.mean(), "tiles within 0.1": 100 * (moved <= 0.1).mean(), "worst": moved.max()}


def compare_scans(ours: Path, theirs: Path) -> dict[str, float]:
    """As `compare_tiles`, then the same for the maps' tissue, and the largest change in a share, in points."""
    first, second = (tifffile.imread(folder / "probabilities.ome.tif")[:-1] for folder in (ours, theirs))
    first, second = (levels[:, second.any(0)].astype(np.int16) for levels in (first, second))
    return compare_tiles(probabilities(ours / "tiles.csv"), probabilities(theirs / "tiles.csv")) | {
        "same map": 100 * (first.argmax(0) == second.argmax(0)).mean(),
        "map within 0.1": 100 * (np.abs(first - second).max(0) <= 25).mean(),
        "share": 100 * np.abs(np.subtract(read_scan(ours).shares, read_scan(theirs).shares)).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patches", type=Path)
    parser.add_argument("folder", type=Path, help="a new folder for the slide, the results and the logs")
    parser.add_argument("--mpp", type=float, required=True, help="the patches' µm/px")
    parser.add_argument("--wsinfer", type=Path, help="the python of WSInfer's environment")
    parser.add_argument("--tiatoolbox", type=Path, help="the python of TIAToolbox's environment")
    parser.add_argument("--mm2", type=float, default=72, help="the tissue in the mosaic")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--skip-float32", action="store_true")
    options = parser.parse_args()
    folder = options.folder.absolute()
    if folder.exists():
        parser.error(f"{folder} exists, and the tools would skip finished work in it. Give a new folder.")
    prepare(options.patches, options.mpp, options.mm2, options.models, folder)
    runs, agreements = {}, {}

    def record(name: str, model: str, tiles: int, cost: tuple[float, float]) -> None:
        mm2 = tiles * (MODELS[model]["patch_size"] * MPP / 1000) ** 2
        runs[name] = {"tiles": tiles, "seconds": cost[0], "mm²/s": mm2 / cost[0], "peak GB": cost[1]}

    # Each tool is first started untimed, so that none pays for compiling its sources or reading them from disk.
    timed("warm-up", [sys.executable, "-c", "import fewpatch.commands.predict"], folder)
    for model in options.models:
        for precision in ("auto",) if options.skip_float32 else ("auto", "float32"):
            name = f"{model}-{precision}"
            command = ["-m", "fewpatch", "predict", f"{model}.safetensors", "slides", "-o", name, "--device", "cpu"]
            cost = timed(name, [sys.executable, *command, "--precision", precision], folder)
            record(name, model, len(probabilities(folder / name / "mosaic" / "tiles.csv")), cost)
        if not options.skip_float32:
            agreements[model] = compare_scans(folder / f"{model}-auto" / "mosaic", folder / name / "mosaic")

    if options.wsinfer:
        # Offline, WSInfer needs a list of public models in the home folder, so it is given a home of its own.
        (folder / ".wsinfer-zoo").mkdir()
        (folder / ".wsinfer-zoo" / "wsinfer-zoo-registry.json").write_text(json.dumps({"models": {}}), encoding="utf-8")
        wsinfer = [str(options.wsinfer.absolute()), "-m", "wsinfer"]
        apart = {"HOME": str(folder), "WSINFER_FORCE_CPU": "1"}
        timed("warm-up", [*wsinfer, "--help"], folder, **apart)
        package = ["-c", "package/config.json", "-p", "package/torchscript_model.pt"]
        cost = timed("wsinfer", [*wsinfer, "run", "-i", "slides", "-o", "wsinfer-out", *package], folder, **apart)
        theirs = probabilities(folder / "wsinfer-out" / "model-outputs-csv" / "mosaic.csv")
        record("WSInfer", "ResNet-18", len(theirs), cost)
        if "ResNet-18" in agreements:
            agreements["WSInfer"] = compare_tiles(probabilities(folder / "ResNet-18-float32/mosaic/tiles.csv"), theirs)

    if options.tiatoolbox:
        python = [str(options.tiatoolbox.absolute()), "-c"]
        timed("warm-up", [*python, "import tiatoolbox.models"], folder, HOME=str(folder))
        cost = timed("tiatoolbox", [*python, TIATOOLBOX], folder, HOME=str(folder))
        record("TIAToolbox", "ResNet-18", int((folder / "tia-out" / "tiles.txt").read_bytes()), cost)

    table = pd.DataFrame(runs).T
    if options.wsinfer:
        table["× WSInfer"] = table["mm²/s"] / table["mm²/s"]["WSInfer"]
    print(f"A mosaic of real patches, {os.cpu_count()} cores, whole processes\n{table.round(2).to_string()}")
    print(f"Agreement with float32\n{pd.DataFrame(agreements).T.to_string(na_rep='', float_format='{:.5g}'.format)}")


if __name__ == "__main__":
    main()
