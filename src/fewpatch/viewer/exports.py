"""What a user leaves with: a model, a label sheet, and annotations for QuPath."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from fewpatch import __version__
from fewpatch.console import log
from fewpatch.errors import InputError
from fewpatch.inference.features import extract_features
from fewpatch.patches.label_tables import make_label_table
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.slides.annotations.qupath import format_area, write_features
from fewpatch.slides.colours import class_colours
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import digest, write_csv, write_json
from fewpatch.training.probe.classifier import Classifier
from fewpatch.training.probe.fit import assemble
from fewpatch.viewer.session import MODEL, QUPATH, SHEET, Session

SAVE_WAIT_S = 120
MAX_BOXES = 1000  # of one class on one slide; more are merged, since they would slow QuPath down

_WRITTEN = ".fewpatch-written"
_writing = threading.Lock()


def save_model(session: Session) -> Path:
    """Write the model that gives the overlay's probabilities. Classes with no label are left out."""
    embedder = session.embedder
    if not embedder.wait_for(session.labels.now.training, SAVE_WAIT_S) and embedder.running:
        raise InputError("Some labelled patches are not embedded yet. Try again in a moment.")
    assessment = session.learner.assess()
    if assessment is None or embedder.projection is None:
        raise InputError("A model needs labels in at least two classes. Label some more.")
    fit, estimate = assessment.fit, assessment.estimate
    present, counts = np.unique(fit.patches.targets, return_counts=True)
    patches = fit.patches.with_classes([fit.patches.classes[target] for target in present])
    classifier = Classifier(fit.classifier.weight[present], fit.classifier.bias[present], assessment.temperature)
    vectors = extract_features(embedder.encoder, patches, embedder.device)
    model = assemble(embedder.encoder, embedder.projection, classifier, patches, vectors, assessment.inner)
    sample = session.pool.take(embedder.sample)
    model.seen = session.origin.seen.including(patches, "labelled").including(sample, "unlabelled")
    recipe = session.recipe.model_copy(update={"head": session.head})
    unused = {"encoder", "normalise_by", "patch_size", "mpp"} if session.model else set()  # a model brings its own
    init = "encoder" if session.model or recipe.init_file else recipe.init
    caveat = "The patches were chosen while labelling, so they are not a fair sample."
    model.provenance = {
        "fewpatch": __version__,
        "recipe": recipe.model_dump(mode="json", exclude={"name", *unused}) | {"init": init},
        "labels": dict(zip(patches.classes, counts.tolist(), strict=True)),
        "estimate": estimate and asdict(replace(estimate, caveat=f"{estimate.caveat} {caveat}".strip())),
    }
    with _replacing(session.project, [session.project / MODEL]):
        model.save(session.project / MODEL)
    return session.project / MODEL


def export_labels(session: Session) -> tuple[int, list[Path]]:
    """Write every label, the data's own included. Returns their number, and the sheet and folder written."""
    now, sheet, folder = session.labels.now, session.project / SHEET, session.project / QUPATH
    table = now.patches(np.flatnonzero(now.targets != UNLABELLED)).table
    if table.empty:
        raise InputError("Nothing is labelled yet. Label some patches first.")
    if find_pcam(Path(table["source"].iat[0])):
        raise InputError("A sheet cannot name patches inside PCam's files. Save the model instead.")
    rows = make_label_table(table, sheet, session.mpp)
    # A slide that states no resolution may have had it from a sheet, and not from --mpp.
    if given := {slide.key: slide.mpp for slide in session.slides if slide.mpp_source == "--mpp"}:
        rows["mpp"] = [given.get(key, session.mpp) for key in table["slide_key"]]
    namesakes = Counter(slide.name.casefold() for slide in session.slides)
    on_slide = dict(iter(table.groupby("slide_key")))
    paths = [
        folder / (slide.key[:8] if namesakes[slide.name.casefold()] > 1 else "") / f"{slide.name}.geojson"
        for slide in session.slides
    ]
    with _replacing(session.project, [sheet, *paths]):
        write_csv(sheet, rows)
        for slide, path in zip(session.slides, paths, strict=True):
            if slide.key in on_slide:
                write_features(path, _annotations(on_slide[slide.key], now.classes, slide))
            else:
                path.unlink(missing_ok=True)
    return len(table), [sheet, folder] if on_slide.keys() - {""} else [sheet]


@contextmanager
def _replacing(project: Path, paths: Sequence[Path]) -> Iterator[None]:
    """The block may replace or delete these files. Any that is not as the viewer wrote it is first renamed."""

    def digests() -> dict[str, str]:
        return {path.relative_to(project).as_posix(): digest(path.read_bytes()) for path in paths if path.exists()}

    with _writing:
        record = project / _WRITTEN
        written = json.loads(record.read_bytes()) if record.exists() else {}
        for path in [project / name for name, found in digests().items() if found != written.get(name)]:
            names = (path.with_stem(f"{path.stem}-kept-{number}") for number in count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            log.warning(f"{path}: it was changed outside the viewer, so it is kept as {kept.name}.")
        yield
        write_json(record, written | digests())


def _annotations(tiles: pd.DataFrame, classes: tuple[str, ...], slide: Slide) -> Iterator[str]:
    colours = dict(zip(classes, class_colours(len(classes)), strict=True))
    for label, alike in tiles.groupby("label"):
        x, y, extent = alike[["x", "y", "extent"]].to_numpy().T
        boxes = shapely.box(x, y, x + extent, y + extent)
        merged = (x % extent == 0) & (y % extent == 0) & (len(boxes) > MAX_BOXES)
        for area in (*boxes[~merged], *shapely.get_parts(shapely.union_all(boxes[merged]).simplify(0))):
            yield format_area(area, label=label, colour=colours[label], origin=slide.bounds[:2])
