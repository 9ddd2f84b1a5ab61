"""Time the viewer through its real server over loopback, and score `search`'s neighbours.

    python benchmarks/viewer.py [--data CRC_TABLE_OR_FOLDER] [--mpp 0.495] [--scale 0.1]

Overlay and search times use generated embeddings, since embedding a million tiles takes hours; the work is the
same. Image tiles come from a generated JPEG slide while the default encoder really embeds it. Times run from sending
a request to holding the reply, so they leave out the browser's painting.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import httpx
import numpy as np
import tifffile
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.inference.features import extract_features
from fewpatch.inference.projection import ProjectionSettings
from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.patches.options import SlideOptions
from fewpatch.retrieval.pool import sample_pool
from fewpatch.retrieval.search import top_rows
from fewpatch.training.recipe import load_recipe
from fewpatch.viewer.labels import MAX_FITTED_LABELS
from fewpatch.viewer.pictures import TILE_PX
from fewpatch.viewer.server import listen, serving
from fewpatch.viewer.session import Session, open_project

CLASSES, REPEATS = 8, 20
PAGE_CONNECTIONS, SCREENFUL = 4, (5, 4)  # as the page asks for image tiles

rng = np.random.default_rng(0)


def write_slide(path, pixels, compression):
    image = Image.fromarray(pixels)
    options = {"tile": (256, 256), "compression": compression, "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        for factor in 1, 4, 16:
            tiff.write(np.asarray(image.reduce(factor)), metadata=None, subfiletype=int(factor > 1), **options)
    return path


@contextmanager
def served(slide, size_px, prepare=lambda session: None):
    pool = load(slide, size_px=size_px, tiles="all", slide_options=SlideOptions(tissue="everything"))
    with listen(None) as listener, open_project(slide.with_suffix("")) as store:
        session = Session(pool, store, load_recipe("quick"), None, "cpu")
        prepare(session)
        with serving(session, listener) as address:
            origin, token = address.split("/?token=")
            with httpx.Client(base_url=f"{origin}/api", params={"token": token}, timeout=60, trust_env=False) as http:
                http.event_hooks["response"] = [httpx.Response.raise_for_status]
                yield session, http


def timed_ms(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - start)


def spread(times_ms):
    median, high = np.percentile(times_ms, [50, 95]).round(1).tolist()
    return {"median_ms": median, "p95_ms": high, "trials": len(times_ms)}


def on_generated_embeddings(folder, count, with_labels):
    """One slide of `count` tiny tiles, whose embeddings are overlapping clusters, one for each class."""
    side, dimensions = int(np.ceil(count**0.5)), ProjectionSettings().dimensions
    truth = rng.integers(CLASSES, size=side**2)

    def fill(session):
        centres = rng.normal(0, 0.15, (CLASSES, dimensions)).astype(np.float32)
        embeddings = rng.standard_normal((side**2, dimensions), np.float32)
        for start in range(0, len(embeddings), 10_000):
            some = embeddings[start : start + 10_000]
            some += centres[truth[start : start + 10_000]]
            some /= np.linalg.norm(some, axis=1, keepdims=True)
        session.embedder.embeddings, session.embedder.ready[:] = embeddings, True

    slide = write_slide(folder / f"{count}.tif", np.full((8 * side, 8 * side, 3), 200, np.uint8), "zlib")
    no_sample = mock.patch("fewpatch.viewer.embedder.Embedder._run", lambda embedder: embedder._wanted.fill(False))
    with no_sample, served(slide, 8, fill) as (_, http):

        def label(rows):
            for target in np.unique(truth[rows]).tolist():
                chosen = rows[truth[rows] == target].tolist()
                http.post("actions", json={"kind": "label", "target": target, "rows": chosen})
            http.get("slides/0/overlay")

        results = {"tiles": side**2, "embeddings": "generated"}
        for target in range(CLASSES):
            http.post("classes", json={"name": f"class {target}"})
        order, done = rng.permutation(side**2), 0
        for labels in (200, MAX_FITTED_LABELS) if with_labels else ():
            label(order[done:labels])
            singles = order[labels : (done := labels + REPEATS), None]
            results[f"label_to_overlay_at_{labels}_labels"] = spread([timed_ms(label, row) for row in singles])
        if with_labels:
            results["suggestions"] = spread([timed_ms(http.get, "suggestions") for _ in range(5)])
        results["search"] = spread([timed_ms(http.get, f"patches/{row}/similar") for row in order[:REPEATS]])
    return results


def while_embedding(folder, seconds):
    """Screenfuls of image tiles at random places and zooms, a quarter of a second apart."""
    grain = Image.fromarray(rng.integers(70, 240, (512, 512, 3), np.uint8)).resize((2048, 2048), Image.BICUBIC)
    slide = write_slide(folder / "textured.tif", np.tile(np.asarray(grain), (5, 5, 1)), "jpeg")
    empty_cache = mock.patch.dict(os.environ, FEWPATCH_CACHE=str(folder))
    with empty_cache, served(slide, 160) as (session, http), ThreadPoolExecutor(PAGE_CONNECTIONS) as page:
        times, started, first_embeddings_s = [], time.perf_counter(), None
        while session.embedder.running and time.perf_counter() - started < seconds:
            halvings = rng.integers(4)
            column, row = rng.integers(session.slides[0].width // (TILE_PX << halvings) - np.array(SCREENFUL) + 1)
            paths = [f"slides/0/tiles/{halvings}/{column + i}/{row + j}" for i, j in np.ndindex(SCREENFUL)]
            times += page.map(lambda path: timed_ms(http.get, path), paths)
            time.sleep(0.25)
            if first_embeddings_s is None and session.embedder.ready.any():
                first_embeddings_s = round(time.perf_counter() - started, 1)
        if session.embedder.problem:
            raise RuntimeError(session.embedder.problem)
    return {"slide": "generated", "image_tiles": spread(times), "first_embeddings_after_s": first_embeddings_s}


def neighbours(data, mpp):
    """The share of each labelled patch's ten nearest, itself left out, that have its class."""
    patches = load(data, mpp=mpp).labelled()
    encoder = new_encoder(EncoderSettings(), patches.size_px, mpp=patches.mpp)
    embeddings = sample_pool(encoder, patches, ProjectionSettings(), "auto").fit_projection()(
        extract_features(encoder, patches).features
    )
    results = {"patches": len(patches)}
    for name, groups in ("same_class", np.arange(len(patches))), ("same_class_on_other_slides", patches.groups):
        if groups is not None:
            nearest = [
                top_rows(np.where(groups == groups[i], -np.inf, embeddings @ p), 10) for i, p in enumerate(embeddings)
            ]
            results[name] = round(float((patches.targets[np.array(nearest)] == patches.targets[:, None]).mean()), 4)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="labelled patches, for the share of neighbours in the query's class")
    parser.add_argument("--mpp", type=float)
    parser.add_argument("--scale", type=float, default=1, help="of the sizes, for a rehearsal; 0.03 or more")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = {
            "hundred_thousand": lambda: on_generated_embeddings(folder, round(100_000 * options.scale), True),
            "million": lambda: on_generated_embeddings(folder, round(1_000_000 * options.scale), False),
            "while_embedding": lambda: while_embedding(folder, max(20 * options.scale, 4)),
        } | ({"neighbours": lambda: neighbours(options.data, options.mpp)} if options.data else {})
        for part, measure in parts.items():
            print(json.dumps({part: measure(), "cores": os.cpu_count()}), flush=True)


if __name__ == "__main__":
    main()
