"""Nothing leaves the machine, files that get shared name nobody, and a slide's label is never shown.

Run as a program, this file runs every command but `fetch` in the working folder, and records what Python's sockets do.
The demo is watched in test_docs.py, which runs it anyway.
"""

import base64
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import made_slides
import numpy as np
import pytest
import tifffile
from command_line import FIELD, LOOPBACK, NETWORK, contents, succeed, watch_sockets, write_study
from PIL import Image

SECRET = "zebedee"
CACHED = "--backbone", "test_resnet.r160_in1k"
MARK = 0, 255, 0  # the colour of the label and macro images


def visit(address):
    import httpx

    origin, token = address.split("/?token=")
    try:
        with httpx.Client(base_url=origin, params={"token": token}, trust_env=False, timeout=60) as client:
            for path in "/", "/api/setup", "/api/state", "/api/slides/0/thumbnail":
                client.get(path).raise_for_status()
            while client.post("/api/model").status_code != 200:  # until the labelled patches are embedded
                assert client.get("/api/state").is_success
    finally:
        STOP.set()


def run_every_command():
    import webbrowser
    from types import SimpleNamespace

    from fewpatch.commands import view

    def wait(_):
        STOP.wait(60)
        raise KeyboardInterrupt

    webbrowser.open, view.time = visit, SimpleNamespace(sleep=wait)
    slides, small = Path("slides").absolute(), ("--set", "encoder.input_px=[16, 64]")
    encoder = Path(f"{SECRET}-encoder").absolute()
    succeed("inspect", slides, "-o", "looked", *FIELD)
    succeed("pretrain", slides, "-o", encoder, "--init", "imagenet", *CACHED, *FIELD, *small, "--steps", 1)
    succeed("train", slides, "-o", "shared/published", *CACHED, *FIELD, *small)
    succeed("train", slides, "-o", "shared/model", "--init", encoder, "--unlabelled", "cohort", *FIELD, *small)
    succeed("evaluate", "shared/model", slides, "-o", "scored")
    succeed("predict", "shared/published", "cohort", "-o", "heatmaps")
    succeed("verdict", "train", "heatmaps", "calls.csv", "-o", "shared/verdict.json")
    succeed("verdict", "predict", "shared/verdict.json", "heatmaps", "-o", "verdicts")
    succeed("compare", "plan.toml", "-o", "compared")
    succeed("suggest", "cohort", "-o", "round.csv", "-n", 4, *CACHED, *FIELD)
    succeed("search", slides, f"{SECRET}-taught-0.tif:64,64", "-o", "hits.csv", *CACHED, *FIELD)
    succeed("view", slides, "--project", "viewed", "--model", "shared/model")
    for target in "onnx", "wsinfer", "timm":
        succeed("export", "shared/model", "--to", target, "-o", f"shared/{target}")
    succeed("embed", "cohort", *CACHED, *FIELD)
    succeed("cache")
    encoder.rename("shared/encoder")
    Path("viewed/model.safetensors").rename("shared/viewed")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder after all commands have run, with generated weights in a Hugging Face cache of its own."""
    import safetensors.torch
    import timm

    folder = write_study(tmp_path_factory.mktemp(SECRET) / "étude à part", SECRET)
    entry, commit = folder / "hub" / f"models--timm--{CACHED[1]}", "0" * 40
    for part in "refs", f"snapshots/{commit}":
        (entry / part).mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit, encoding="utf-8")
    weights = timm.create_model(CACHED[1]).state_dict()
    safetensors.torch.save_file(weights, entry / "snapshots" / commit / "model.safetensors")
    data = {name: contents(folder / name) for name in ("slides", "cohort")}
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "ORT_"))}
    environment = plain | {
        "PYTHONPATH": str(Path(made_slides.__file__).parent),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HOME": str(folder / "hf"),
    }
    child = subprocess.run([sys.executable, __file__], cwd=folder, env=environment, capture_output=True, timeout=600)
    assert child.returncode == 0, child.stderr.decode()
    assert {name: contents(folder / name) for name in data} == data  # so DATA may be read-only
    return folder


@pytest.mark.slow
def test_no_command_connects_or_looks_up_a_name_beyond_loopback(study):
    hosts = json.loads((study / "hosts.json").read_bytes())
    assert hosts and set(hosts) <= LOOPBACK  # the visit to the viewer shows that the watch works


@pytest.mark.slow
def test_files_that_get_shared_hold_no_patient_slide_or_path(study):
    files = contents(study / "shared")
    assert {"model", "encoder", "viewed", "verdict.json", "onnx/model.onnx", "timm/config.json"} < set(files)
    with zipfile.ZipFile(io.BytesIO(files["wsinfer/torchscript_model.pt"])) as archive:
        files |= {name: archive.read(name) for name in archive.namelist()}
    secrets = SECRET, sys.prefix, str(Path(__file__).parents[2] / "src")
    shared = {name: data for name, data in files.items() if not name.endswith(".doubtful.csv")}
    assert [(name, secret) for name in shared for secret in secrets if secret.encode() in shared[name]] == []


def write_labelled_slide(path):
    """An Aperio or OME file that holds a label and a macro image as scanners store them, with its annotations."""
    pixels, marked = made_slides.picture(), np.full((96, 128, 3), MARK, np.uint8)
    made_slides.annotated_slide(path.with_suffix(".tif")).unlink()
    with tifffile.TiffWriter(path) as tiff:
        if path.suffix == ".svs":
            head = "Aperio Image Library\n"
            tiff.write(pixels, tile=(32, 32), description=f"{head}448x320|MPP = 0.5", metadata=None)
            tiff.write(pixels[::4, ::4], description=f"{head}448x320 -> 112x80", metadata=None)
            for kind, name in (1, "label"), (9, "macro"):
                tiff.write(marked, subfiletype=kind, description=f"{head}{name} 128x96", metadata=None)
        else:
            tiff.write(marked, metadata={"Name": "label image"})
            tiff.write(pixels, tile=(32, 32), metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
            tiff.write(marked.repeat(5, 0).repeat(5, 1), metadata={"Name": "macro image"})


def shows_mark(picture):
    pixels = np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"), np.int16)
    green = (pixels[..., 1] - pixels[..., ::2].max(2) > 100) & (pixels[..., 0] < 120)
    return green.mean() > 0.05  # outlines of tissue are green too, but thin


@pytest.mark.slow
def test_label_and_macro_images_reach_no_report_and_no_viewer_picture(tmp_path):
    import openslide
    import viewing

    slides, out = tmp_path / "slides", tmp_path / "out"
    for name in "aperio.svs", "open.ome.tif":
        write_labelled_slide(slides / name)
    with openslide.OpenSlide(slides / "aperio.svs") as slide:
        for name in "label", "macro":
            slide.associated_images[name].save(tmp_path / "found.png")
            assert shows_mark((tmp_path / "found.png").read_bytes())
    succeed("inspect", slides, "-o", out / "looked", *FIELD)
    succeed("train", slides, "-o", out / "model", *NETWORK, *FIELD)
    succeed("evaluate", out / "model", slides, "-o", out / "scored")
    succeed("predict", out / "model", slides, "-o", out / "heatmaps")
    succeed("suggest", slides, "-o", out / "round.csv", "-n", 8, "--model", out / "model", "--tissue", "everything")
    files = contents(out)
    pictures = [data for name, data in files.items() if name.endswith((".png", ".jpg"))]
    pages = b"".join(data for name, data in files.items() if name.endswith(".html"))
    pictures += map(base64.b64decode, re.findall(rb"data:image/(?:png|jpeg);base64,([\w+/=]+)", pages))
    with viewing.opened(slides, project=tmp_path / "project", wait=False) as viewer:
        for slide in 0, 1:
            pictures.append(viewer.get(f"slides/{slide}/thumbnail").content)
            pictures += [viewer.get(f"slides/{slide}/tiles/{halvings}/0/0").content for halvings in range(6)]
            pictures.append(viewer.get(f"patches/{viewer.row(64, 64, slide)}/picture", surroundings=True).content)
    assert len(pictures) > 30 and not any(map(shows_mark, pictures))


if __name__ == "__main__":
    import threading

    STOP = threading.Event()
    with watch_sockets() as seen:
        run_every_command()
    Path("hosts.json").write_text(json.dumps(seen), encoding="utf-8")
