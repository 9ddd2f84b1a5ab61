"""Scan one slide with fewpatch, WSInfer and TIAToolbox in turn, on the CPU, as whole processes, with one ResNet-18.

    python benchmarks/peers.py PATCHES NEW_FOLDER --mpp 0.495 --wsinfer ENV/bin/python --tiatoolbox ENV/bin/python

PATCHES is a folder of class folders. They are enlarged to 224 px; 12 of each class train the model, and the rest make
a mosaic slide. Each tool finds the tissue itself, and is scored on the tiles that it found. Each peer needs its own
environment: `wsinfer==0.6.1 'zarr<3' 'tiffslide<3'`, and `tiatoolbox==2.1.3`. Memory is the peak of a tool's largest
process, so it leaves out the peers' loader processes. Runs on Linux and macOS.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from mosaic import GLASS, disc, write_mosaic

import fewpatch
from fewpatch.patches.splits import draw_labels

SIZE_PX = 224
BACKBONE = "resnet18.a1_in1k"
LABELS_PER_CLASS = 12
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


@dataclass(frozen=True)
class Run:
    name: str
    tiles: int
    seconds: float
    peak_gb: float

    @property
    def rate(self) -> float:
        return self.tiles / self.seconds


def prepare(source: Path, mpp: float, tile_count: int, folder: Path) -> None:
    """Write the model, its WSInfer package and the slide."""
    at_mpp = mpp * fewpatch.load(source, mpp=mpp).size_px / SIZE_PX
    patches, rng = fewpatch.load(source, mpp=mpp, size_px=SIZE_PX, at_mpp=at_mpp), np.random.default_rng(0)
    labelled = draw_labels(patches, LABELS_PER_CLASS, 0)
    fewpatch.train(patches.take(labelled), folder / "model.safetensors", backbone=BACKBONE, device="cpu")
    fewpatch.export(folder / "model.safetensors", folder / "package", to="wsinfer")
    pixels = patches.read(rng.permutation(np.setdiff1d(np.arange(len(patches)), labelled))[:tile_count])
    pixels = pixels[[patch[::4, ::4].std((0, 1)).max() >= BLANK_SPREAD for patch in pixels]]
    tissue = disc((math.ceil(1.5 * math.sqrt(tile_count)),) * 2, tile_count)
    layout = np.full(tissue.shape, GLASS)
    layout[tissue] = np.resize(np.arange(len(pixels)), tile_count)
    write_mosaic(folder / "slides" / "mosaic.svs", pixels, layout, at_mpp)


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


def agreement(ours: pd.DataFrame, theirs: pd.DataFrame) -> str:
    ours, theirs = ours.align(theirs, join="inner")
    same, moved = ours.idxmax(axis=1) == theirs.idxmax(axis=1), (ours - theirs).abs().max(axis=1)
    return (
        f"labels agree on {same.sum():,} of {len(same):,} shared tiles ({same.mean():.2%}); "
        f"probabilities differ by {moved.mean():.1e} on average and {moved.max():.1e} at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patches", type=Path)
    parser.add_argument("folder", type=Path, help="a new folder for the slide, the results and the logs")
    parser.add_argument("--mpp", type=float, required=True, help="the patches' µm/px")
    parser.add_argument("--wsinfer", type=Path, required=True, help="the python of WSInfer's environment")
    parser.add_argument("--tiatoolbox", type=Path, help="the python of TIAToolbox's environment")
    parser.add_argument("--tiles", type=int, default=5400, help="tiles of tissue in the mosaic")
    options = parser.parse_args()
    folder = options.folder.absolute()
    if folder.exists():
        parser.error(f"{folder} exists, and the tools would skip finished work in it. Give a new folder.")
    prepare(options.patches, options.mpp, options.tiles, folder)
    runs, found = [], {}

    # Each tool is first started untimed, so that none pays for compiling its sources or reading them from disk.
    for precision in ("auto", "float32"):
        name = f"fewpatch-{precision}"
        command = ["-m", "fewpatch", "predict", "model.safetensors", "slides", "-o", name, "--device", "cpu"]
        timed("warm-up", [sys.executable, "-c", "import fewpatch.commands.predict"], folder)
        cost = timed(name, [sys.executable, *command, "--precision", precision], folder)
        found[precision] = probabilities(folder / name / "mosaic" / "tiles.csv")
        runs.append(Run(name, len(found[precision]), *cost))

    # Offline, WSInfer needs a list of public models in the home folder, so it is given a home of its own.
    (folder / ".wsinfer-zoo").mkdir()
    (folder / ".wsinfer-zoo" / "wsinfer-zoo-registry.json").write_text(json.dumps({"models": {}}), encoding="utf-8")
    wsinfer, apart = [str(options.wsinfer.absolute()), "-m", "wsinfer"], {"HOME": str(folder), "WSINFER_FORCE_CPU": "1"}
    timed("warm-up", [*wsinfer, "--help"], folder, **apart)
    package = ["-c", "package/config.json", "-p", "package/torchscript_model.pt"]
    cost = timed("wsinfer", [*wsinfer, "run", "-i", "slides", "-o", "wsinfer-out", *package], folder, **apart)
    found["wsinfer"] = probabilities(folder / "wsinfer-out" / "model-outputs-csv" / "mosaic.csv")
    runs.append(peer := Run("WSInfer", len(found["wsinfer"]), *cost))

    if options.tiatoolbox:
        python = [str(options.tiatoolbox.absolute()), "-c"]
        timed("warm-up", [*python, "import tiatoolbox.models"], folder, HOME=str(folder))
        cost = timed("tiatoolbox", [*python, TIATOOLBOX], folder, HOME=str(folder))
        runs.append(Run("TIAToolbox", int((folder / "tia-out" / "tiles.txt").read_bytes()), *cost))

    print(f"A mosaic of real patches, ResNet-18 at {SIZE_PX} px, {os.cpu_count()} cores, whole processes")
    print(f"{'':18}{'tiles':>8}{'seconds':>9}{'tiles/s':>9}{'peak GB':>9}{'× WSInfer':>11}")
    for run in runs:
        figures = f"{run.tiles:8,}{run.seconds:9.1f}{run.rate:9.1f}{run.peak_gb:9.2f}{run.rate / peer.rate:11.2f}"
        print(f"{run.name:18}{figures}")
    print("Default against float32:", agreement(found["auto"], found["float32"]))
    print("Default against WSInfer:", agreement(found["auto"], found["wsinfer"]))
    print("float32 against WSInfer:", agreement(found["float32"], found["wsinfer"]))


if __name__ == "__main__":
    main()
