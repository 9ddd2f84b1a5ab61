"""Measure the viewer through its real server over loopback, and score `search`'s neighbours.

    python benchmarks/viewer.py [--scale 0.1]                     # times and memory
    python benchmarks/viewer.py --paint DATA [--tune]             # a simulated user on lung/val
    python benchmarks/viewer.py --data CRC_TABLE --mpp 0.495      # neighbours, and misfiled patches

Times and memory are taken on generated slides. Their tiles' features are generated too, since embedding a million takes
hours, but the default encoder really gives the tokens. Times run from sending a request to holding the reply, so they
leave out the browser's painting. DATA is as for maps.py. Runs on Linux and macOS.
"""

import argparse
import json
import logging
import os
import resource
import shutil
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import httpx
import imagecodecs
import maps
import numpy as np
import tifffile
from painter import paint_until_done
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.inference.features import Extracted, extract_features, stream_features
from fewpatch.inference.projection import ProjectionSettings
from fewpatch.model.encoder import EncoderSettings, new_encoder
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import split_rows
from fewpatch.retrieval.pool import sample_pool
from fewpatch.retrieval.search import top_rows
from fewpatch.training.recipe import load_recipe
from fewpatch.viewer.learning import trainer
from fewpatch.viewer.pictures import TILE_PX
from fewpatch.viewer.server import listen, serving
from fewpatch.viewer.session import Launch, Session, open_project

CLASSES, REPEATS = 4, 20
SIDE_PX, MPP = 160, 0.5  # of a tile, by default
VIEW_TILES = 21, 14  # about the largest view that gets a fine map
COHORT_VIEW_TILES = 12, 10  # on 20 slides, more than the tokens that are kept
PAGE_CONNECTIONS, SCREENFUL = 4, (5, 4)  # as the page asks for image tiles
PALETTE = (120, 50, 140), (225, 130, 180), (170, 60, 90), (190, 150, 200)

rng = np.random.default_rng(0)


def write_slide(path, tiles, seed):
    """A square JPEG slide of so many tiles. It repeats a few stored ones, in four colours, so the file is small."""
    own, side, textures = np.random.default_rng(seed), SIDE_PX * round(tiles**0.5), []
    for colour in PALETTE * 4:
        grain = Image.fromarray(own.normal(0, 25, (64, 64)).astype(np.float32)).resize((256, 256), Image.BICUBIC)
        textures.append(imagecodecs.jpeg8_encode((np.asarray(grain)[..., None] + colour).clip(0, 255).astype(np.uint8)))
    options = {"tile": (256, 256), "compression": "jpeg", "resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    path.parent.mkdir(exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for factor in 1, 4, 16:
            count = (-(side // factor // -256)) ** 2
            stored = iter([*textures, *[b""] * count][:count])
            shape, level = (side // factor, side // factor, 3), int(factor > 1)
            tiff.write(stored, shape=shape, dtype=np.uint8, metadata=None, subfiletype=level, **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            chosen = own.integers(min(len(textures), len(page.dataoffsets)), size=len(page.dataoffsets))
            for name, values in ("TileOffsets", page.dataoffsets), ("TileByteCounts", page.databytecounts):
                page.tags[name].overwrite(np.array(values)[chosen].tolist())
    return path


class Page:
    """Asks what the page would."""

    def __init__(self, session, http):
        self.session, self.http = session, http

    def get(self, path, **query):
        return self.http.get(path, params=self.http.params.merge(query))

    def change(self, kind, **fields):
        return self.http.post("changes", json={"id": uuid.uuid4().hex, "tab": "1", "kind": kind, **fields}).json()

    def wait_for_map(self, slide, box):
        """The fine map of a box, once it is complete."""
        query = dict(zip(("x", "y", "width", "height"), map(int, box), strict=True))
        while (reply := self.get(f"slides/{slide}/fine", **query).json())["pending"]:
            time.sleep(0.02)
        return reply

    def wait_for(self, condition):
        while not condition():
            if problem := self.get("state").json()["problem"] or self.session.trainer.problem:
                raise RuntimeError(problem)
            time.sleep(0.1)


@contextmanager
def served(data, mpp=None, size_px=None, as_slides=False):
    options = DataOptions(mpp, FieldOfView(size_px), as_slides=as_slides)
    pool = open_data(data, options.for_pool())
    with listen(None) as listener, tempfile.TemporaryDirectory() as project, open_project(project) as store:
        session = Session(pool, store, load_recipe("quick"), None, "cpu", Launch(options))
        with serving(session, listener) as address:
            origin, token = address.split("/?token=")
            with httpx.Client(base_url=f"{origin}/api", params={"token": token}, timeout=600, trust_env=False) as http:
                http.event_hooks["response"] = [httpx.Response.raise_for_status]
                yield Page(session, http)


@contextmanager
def generated_features():
    """Tiles get the features of the pool's sample, in turn, except those of a slide named real.tif."""
    sample = []

    def keep_sample(*arguments):
        sample.append(sample_pool(*arguments))
        return sample[0]

    def stream(encoder, patches, device):
        is_real = patches.table["source"].str.endswith("real.tif").to_numpy()
        generated, real, features = np.flatnonzero(~is_real), np.flatnonzero(is_real), sample[0].features
        for part in split_rows(len(generated), len(features)):
            yield Extracted(generated[part], features[: len(part)], np.ones(len(part), bool))
        for some in stream_features(encoder, patches.take(real), device):
            yield some._replace(rows=real[some.rows])

    with (
        mock.patch.multiple("fewpatch.viewer.learning.embedder", sample_pool=keep_sample, stream_features=stream),
        mock.patch.object(trainer, "stream_features", stream),
    ):
        yield


def timed_ms(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - start)


def spread(times_ms):
    median, high = np.percentile(times_ms, [50, 95]).round(1).tolist()
    return {"median_ms": median, "p95_ms": high, "trials": len(times_ms)}


def draw_stroke(page, slide, box, width_um):
    """Five points at random in a box, a few brush widths apart, in a class at random."""
    steps = rng.normal(0, 2 * width_um / MPP, (5, 2)).cumsum(0)
    path = (rng.uniform(0, box[2:]) + steps).clip(0, box[2:]) + box[:2]
    page.change("paint", slide=slide, path=path.tolist(), widthUm=width_um, target=int(rng.integers(CLASSES)))


def time_strokes(folder, tiles):
    """Strokes in a full view of the fine map, and wide ones on the whole slide. A second slide is really embedded."""
    write_slide(folder / "large" / "large.tif", tiles, 0)
    write_slide(folder / "large" / "real.tif", 2500, int(time.time()))  # new each time, so that it is not in the cache
    with generated_features(), served(folder / "large") as page:
        session, view = page.session, (SIDE_PX * 5, SIDE_PX * 5, *(SIDE_PX * count for count in VIEW_TILES))
        whole = 0, 0, session.slides[0].width, session.slides[0].height

        def paint_in_view():
            draw_stroke(page, 0, view, 24)
            page.wait_for_map(0, view)

        def paint_on_whole():
            draw_stroke(page, 0, whole, 200)
            page.get("slides/0/overlay")

        def time_each(paint, count, pause_s):
            times = []
            for _ in range(count):
                times.append(timed_ms(paint))
                for path in "overlay", "shapes", "areas":
                    page.get(f"slides/0/{path}")
                time.sleep(pause_s)
            return spread(times)

        for target in range(CLASSES):
            page.change("add", name=f"class {target}")
        page.wait_for(lambda: session.embedder.is_done(session.spans[0]))
        results = {"tiles": session.spans[0].stop, "first_view_s": round(timed_ms(page.wait_for_map, 0, view) / 1e3, 1)}
        for _ in range(REPEATS // 2):
            paint_in_view()
        page.wait_for(lambda: page.get("slides/0/areas").json()["complete"])
        results["stroke_to_fine_map_while_embedding"] = time_each(paint_in_view, REPEATS // 2, 0.2)
        results["embedding_lasted"] = session.embedder.running
        page.wait_for(lambda: not session.embedder.running)
        results["stroke_to_fine_map"] = time_each(paint_in_view, REPEATS, 0)
        time.sleep(trainer.QUIET_S + 0.3)
        results["stroke_to_fine_map_during_exact_fit"] = time_each(paint_in_view, 4, trainer.QUIET_S + 0.3)
        results["save_s"] = round(timed_ms(page.http.post, "model") / 1e3, 1)
        results["wide_stroke_to_tile_map"] = time_each(paint_on_whole, REPEATS, 0)
        results["suggestions"] = spread([timed_ms(page.get, "suggestions") for _ in range(5)])
        results["search"] = spread([timed_ms(page.get, f"patches/{row}/similar") for row in range(REPEATS)])
    return results


def measure_memory(folder, slides, tiles):
    """Every tile is embedded, and each slide is opened, painted on and finely mapped. Then the model is saved."""
    for number in range(slides):
        write_slide(folder / "cohort" / f"{number}.tif", tiles, number)
    with generated_features(), served(folder / "cohort") as page:
        session, view = page.session, (0, 0, *(SIDE_PX * count for count in COHORT_VIEW_TILES))
        for target in range(CLASSES):
            page.change("add", name=f"class {target}")
        page.wait_for(lambda: not session.embedder.running)
        for slide in range(slides):
            page.get(f"slides/{slide}/corners")
            for _ in range(2):
                draw_stroke(page, slide, view, 24)
            page.wait_for_map(slide, view)
            for path in "overlay", "thumbnail", "tiles/2/0/0":
                page.get(f"slides/{slide}/{path}")
        page.get("suggestions")
        page.http.post("model")
        page.wait_for(lambda: page.get("state").json()["map"]["stage"] == "exact")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    mm2 = len(session.pool) / slides * (SIDE_PX * MPP / 1000) ** 2
    return {"slides": slides, "mm2_each": round(mm2), "tiles": len(session.pool), "peak_gb": round(peak / 1e9, 2)}


def while_embedding(folder, seconds):
    """Screenfuls of image tiles at random places and zooms, a quarter of a second apart."""
    slide = write_slide(folder / "textured.tif", 4096, 0)
    empty_cache = mock.patch.dict(os.environ, FEWPATCH_CACHE=str(folder))
    with empty_cache, served(slide) as page, ThreadPoolExecutor(PAGE_CONNECTIONS) as connections:
        session, times, started, first_embeddings_s = page.session, [], time.perf_counter(), None
        while session.embedder.running and time.perf_counter() - started < seconds:
            halvings = rng.integers(4)
            column, row = rng.integers(session.slides[0].width // (TILE_PX << halvings) - np.array(SCREENFUL) + 1)
            paths = [f"slides/0/tiles/{halvings}/{column + i}/{row + j}" for i, j in np.ndindex(SCREENFUL)]
            times += connections.map(lambda path: timed_ms(page.get, path), paths)
            time.sleep(0.25)
            if first_embeddings_s is None and session.embedder.ready.any():
                first_embeddings_s = round(time.perf_counter() - started, 1)
        if session.embedder.problem:
            raise RuntimeError(session.embedder.problem)
    return {"image_tiles": spread(times), "first_embeddings_after_s": first_embeddings_s}


def simulate_user(data, seeds):
    """Dice on the painted regions themselves. The user sees the quick fit, and then saves the exact one."""
    classes, *halves = maps.read_lung(data, tune=True)
    by_name = {field.name: field for half in halves for field in half}
    with mock.patch.object(trainer, "QUIET_S", np.inf), served(data / "lung" / "val", 1, as_slides=True) as page:
        for name in classes:
            page.change("add", name=name)
        page.wait_for(lambda: not page.session.embedder.running)
        fields = [by_name[slide.name] for slide in page.session.slides]
        runs = [paint_until_done(page, fields, seed) for seed in seeds]
    return {"seeds": list(seeds)} | {key: [run[key] for run in runs] for key in runs[0]}


def find_misfiled(folder, data, mpp, seeds):
    """The places in the review of 5 patches of 160 that lie in the wrong class folder, and the review's length."""
    table, runs = load(data, mpp=mpp).labelled().table, []
    for seed in seeds:
        own = np.random.default_rng(seed)
        chosen = table.groupby("label").sample(160 // table["label"].nunique(), random_state=seed)
        wrong = own.choice(len(chosen), 5, replace=False)
        for number, (source, label) in enumerate(zip(chosen["source"], chosen["label"], strict=True)):
            filed = own.choice(sorted({*table["label"]} - {label})) if number in wrong else label
            (folder / str(seed) / filed).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / str(seed) / filed / f"{number}{Path(source).suffix}")
        with served(folder / str(seed), mpp) as page:
            page.wait_for(lambda page=page: not page.session.embedder.running)
            listed = [int(Path(one["name"]).stem) for one in page.get("patches", only="doubtful").json()["patches"]]
        runs.append({"places": [at for at, number in enumerate(listed, 1) if number in wrong], "listed": len(listed)})
    return runs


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
    parser.add_argument("--data", type=Path, help="labelled patches, for their neighbours and for misfiling some")
    parser.add_argument("--mpp", type=float)
    parser.add_argument("--paint", type=Path, metavar="DATA")
    parser.add_argument("--tune", action="store_true", help="seeds from 100")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--scale", type=float, default=1, help="of the sizes, for a rehearsal; 0.03 or more")
    parser.add_argument("--only", help="the name of one part")
    options = parser.parse_args()
    logging.getLogger("fewpatch").setLevel(logging.ERROR)
    seeds = range(100, 100 + options.seeds) if options.tune else range(options.seeds)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = {  # memory comes first, since its peak is that of the whole process
            "memory": lambda: measure_memory(folder, max(round(20 * options.scale), 2), 31_329),
            "strokes": lambda: time_strokes(folder, 100_489 * options.scale),
            "while_embedding": lambda: while_embedding(folder, max(20 * options.scale, 4)),
        }
        if options.paint:
            parts = {"user": lambda: simulate_user(options.paint, seeds)}
        elif options.data:
            parts = {
                "neighbours": lambda: neighbours(options.data, options.mpp),
                "misfiled": lambda: find_misfiled(folder, options.data, options.mpp, seeds),
            }
        for part in [options.only] if options.only else parts:
            print(json.dumps({part: parts[part](), "cores": os.cpu_count()}), flush=True)


if __name__ == "__main__":
    main()
