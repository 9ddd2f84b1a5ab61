"""Every check and benchmark of the GPU's code, in under ten minutes and with no network.

    python benchmarks/gpu.py                  # on a CUDA GPU
    python benchmarks/gpu.py --device cpu     # a rehearsal, at small sizes

All data is generated and all weights start random, so this shows speed and agreement with the CPU, never accuracy.
Each check is a process with its own share of the time. The exit code is 1 if any fails.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import training
from mosaic import write_mosaic
from peers import compare_scans
from PIL import Image

import fewpatch
from fewpatch.inference.generated_patches import generate_patches
from fewpatch.inference.precision import exact_runtime
from fewpatch.slides.generated import write_generated_slide
from fewpatch.training.finetune import batches
from fewpatch.training.recipe import recipe_names

TESTS = Path(__file__).parents[1] / "tests"
GPU_TESTS = "training/finetune/test_gpu.py", "inference/test_runtime.py"
RANDOM = {"init": "random", "seed": 0}
TRAINING_FLOOR = 6  # times stock PyTorch, at batch 32


def write_patches(folder, count, side_px=96):
    """Two class folders, the paler half and the darker."""
    patches = sorted(generate_patches(count, side_px), key=np.mean)
    for number, patch in enumerate(patches):
        path = folder / ("dark" if number < count // 2 else "pale") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(patch).save(path)
    return folder


def check_training_speed(home, device):
    """fewpatch beside stock PyTorch."""
    on_gpu = device != "cpu"
    rates = training.measure(write_patches(home / "patches", 512 if on_gpu else 8), 32 if on_gpu else 2, device, 1)
    for name, rate in rates.items():
        print(f"{name:20}{rate:9.1f} images/s{rate / rates['stock']:7.2f}× stock")
    assert not on_gpu or rates["fewpatch, long run"] >= TRAINING_FLOOR * rates["stock"], "slower than the floor"


def check_scans(home, device):
    """The tiles and the fine map of a slide, at both precisions, against the CPU's float32."""
    write_generated_slide(home / "train" / "taught.tif", 0, with_lesion=True, annotated=True)
    model = fewpatch.train(home / "train", home / "model", device=device, **RANDOM).model
    patches = generate_patches(64, model.size_px)

    def scan(tiles_across, name, **options):
        layout = np.random.default_rng(0).integers(len(patches), size=(tiles_across, tiles_across))
        slide = home / str(tiles_across) / "mosaic.svs"
        if not slide.exists():
            write_mosaic(slide, patches, layout, model.mpp)
        start = time.perf_counter()
        fewpatch.predict(model, slide, home / name, **options)
        print(f"{name}: {layout.size / (time.perf_counter() - start):.0f} tiles/s")
        return home / name / "mosaic"

    reference = scan(16, "reference", device="cpu", precision="float32")
    for precision, least in ("float32", 0.9995), ("auto", 0.995):
        found = compare_scans(scan(16, precision, device=device, precision=precision), reference)
        print(", ".join(f"{name} {value:.4g}" for name, value in found.items()))
        assert min(found["same tiles"], found["same map"]) >= 100 * least and found["tiles within 0.1"] >= 99.9
    scan(20 if device == "cpu" else 140, "large", device=device)


def check_recipes(home, device):
    """A few steps of each recipe; its model must then give the CPU's probabilities."""
    patches = write_patches(home / "patches", 24 if device == "cpu" else 256)
    for name in recipe_names():
        recipe, path, changes = fewpatch.load_recipe(name), home / name, {}
        if recipe.loop:
            changes = {"loop.steps": 2, "loop.batch": 4} if device == "cpu" else {"loop.steps": 20}
        options = {"recipe": name, "changes": changes, "mpp": 1, "device": device, **RANDOM}
        if "weak" in name:
            fewpatch.pretrain(patches, path, patch_size=64, **options)
            print(f"{name}: pre-trained")
            continue
        model = fewpatch.train(patches, path, **options).model
        some = fewpatch.load(patches, mpp=1).take(np.arange(8))
        with torch.no_grad():
            expected = model.cpu()(torch.from_numpy(some.read(np.arange(8))).permute(0, 3, 1, 2) / 255).softmax(1)
        difference = np.abs(fewpatch.classify(model, some, device, "float32").probabilities - expected.numpy()).max()
        print(f"{name}: probabilities differ from plain torch on the CPU by {difference:.1e}")
        assert difference < 1e-2


def check_streaming(home, device):
    """Patches that are streamed must train as those held in memory do."""
    patches, losses = write_patches(home / "patches", 64, 32), []
    changes = {"loop.steps": 6, "loop.batch": 8, "loop.precision": "float32"}
    for name in "held", "streamed":
        fewpatch.pretrain(patches, home / name, patch_size=24, changes=changes, device=device, **RANDOM)
        losses.append(fewpatch.load_model(home / name, allow_encoder=True).provenance["loss"])
        batches.HOST_BYTES = batches.GPU_SHARE = 0
    print("Losses, held and streamed:", losses)
    assert np.isclose(*losses, rtol=0.05)


def check_full_memory(home, device):
    """With too little memory for its batch, inference must give the same features."""
    if device == "cpu":
        print("Needs a GPU. The tests cover it with a mock.")
        return
    encoder = fewpatch.train(write_patches(home / "patches", 16), home / "model", mpp=2, **RANDOM).model.encoder
    runtime, pixels = exact_runtime(encoder, torch.device(device)), generate_patches(256, 96)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    idle, expected, batch = torch.cuda.memory_reserved(), runtime(pixels), runtime.batch
    allowed = idle + (torch.cuda.max_memory_reserved() - idle) / 3
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    torch.testing.assert_close(runtime(pixels), expected, atol=1e-3, rtol=1e-3)
    print(f"The batch went from {batch} to {runtime.batch}.")
    assert runtime.batch < batch


def check_tests(home, device):
    """The tests that skip without a GPU."""
    subprocess.run([sys.executable, "-m", "pytest", "-q", *(TESTS / name for name in GPU_TESTS)], check=True)


# Each check's seconds. What one leaves goes to the next.
CHECKS = {
    check_training_speed: 190,
    check_scans: 100,
    check_recipes: 130,
    check_streaming: 30,
    check_full_memory: 30,
    check_tests: 100,
}


def main():
    names = {check.__name__.removeprefix("check_"): check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", choices=names, help="run this check alone, with no time limit")
    options = parser.parse_args()
    if options.only:
        with tempfile.TemporaryDirectory() as home:
            os.environ["FEWPATCH_CACHE"] = home
            return names[options.only](Path(home), options.device)
    deadline, failed = time.monotonic(), []
    for name, check in names.items():
        print(f"== {name}: {check.__doc__}", flush=True)
        deadline += CHECKS[check]
        command = [sys.executable, "-u", __file__, "--device", options.device, "--only", name]
        try:
            subprocess.run(
                command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, timeout=deadline - time.monotonic(), check=True
            )
        except subprocess.SubprocessError as error:
            print(error, flush=True)
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
