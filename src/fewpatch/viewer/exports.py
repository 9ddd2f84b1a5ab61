"""What a user leaves with: a model, a label table, and annotations for QuPath."""

import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from fewpatch.errors import InputError
from fewpatch.inference.features import extract_features
from fewpatch.model.model import Model, private_file
from fewpatch.model.out_of_distribution import fit_out_of_distribution
from fewpatch.patches.identity import name_slides
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.patches.sources.pcam import find_pcam
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.slides.annotations.qupath import format_area, write_features
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import Slide
from fewpatch.storage.files import fit_name, write_csv
from fewpatch.storage.outputs import replacing
from fewpatch.training.fit import record_labels, record_provenance
from fewpatch.training.probe.classifier import Classifier
from fewpatch.training.probe.fit import build_head
from fewpatch.viewer.session import MODEL, QUPATH, TABLE, Session

SAVE_WAIT_S = 120
CHOSEN_WHILE_LABELLING = "The patches were chosen while labelling, so they are not a fair sample."
MAX_BOXES = 1000  # of one class on one slide; more are merged, since they would slow QuPath down

_writing = threading.Lock()


def save_model(session: Session) -> Path:
    """Write the model that gives the overlay's probabilities. Classes with no label are left out."""
    embedder = session.embedder
    if not embedder.wait_for(session.labels.now.training, SAVE_WAIT_S) and embedder.running:
        raise InputError("Some labelled patches are not embedded yet. Try again in a moment.")
    checked = session.learner.check_fit()
    if checked is None or embedder.sample is None or embedder.projection is None:
        raise InputError("A model needs labels in at least two classes. Label some more.")
    fit, assessment = checked.fit, checked.assessment
    present = np.unique(fit.patches.targets)
    patches = fit.patches.with_classes([fit.patches.classes[target] for target in present])
    classifier = Classifier(fit.classifier.weight[present], fit.classifier.bias[present])
    head = build_head(embedder.projection, classifier, assessment.temperature if assessment else 1)
    features = extract_features(embedder.encoder, patches, embedder.device).features
    ood = fit_out_of_distribution(features, head)
    leakage = session.start.leakage.including(patches, "labelled").including(embedder.sample.patches, "unlabelled")
    recipe = session.recipe.model_copy(update={"head": session.head})
    estimate = assessment.estimate.with_caveat(CHOSEN_WHILE_LABELLING) if assessment else None
    provenance = record_provenance(recipe, session.start.kind, seed=0) | record_labels(patches, estimate)
    if session.model:  # it brings its own
        for key in "encoder", "normalise_by", "patch_size", "mpp":
            provenance["recipe"].pop(key, None)
    colours = {name: session.colours[name] for name in patches.classes}
    model = Model(embedder.encoder, head, None, colours, (patches.size_px, patches.mpp), ood, leakage, provenance)
    with _writing, replacing(session.project, [private_file(Path(MODEL)).name, MODEL]) as staging:
        model.save(staging / MODEL)
    return session.project / MODEL


def export_labels(session: Session) -> tuple[int, list[Path]]:
    """Write every label, the data's own included. Returns their number, and the table and folder written."""
    now, path = session.labels.now, session.project / TABLE
    table = now.patches(np.flatnonzero(now.targets != UNLABELLED)).table
    if table.empty:
        raise InputError("Nothing is labelled yet. Label some patches first.")
    if find_pcam(Path(table["source"].iat[0])):
        raise InputError("A table cannot name patches inside PCam's files. Save the model instead.")
    rows = make_label_table(table, path, session.pool)
    on_slide = dict(iter(table.groupby("slide_key")))
    with _writing, replacing(session.project, [QUPATH, TABLE]) as staging:
        write_csv(staging / TABLE, rows)
        for slide, name in zip(session.slides, name_slides([slide.path for slide in session.slides]), strict=True):
            if slide.key in on_slide:
                folder = staging / QUPATH / ("" if name == slide.name else slide.key[:8])  # namesakes keep their names
                write_features(
                    folder / fit_name(slide.name, ".geojson"),
                    _outline_labels(on_slide[slide.key], session.colours, slide),
                )
    return len(table), [path, session.project / QUPATH] if on_slide.keys() - {""} else [path]


def _outline_labels(tiles: pd.DataFrame, colours: dict[str, Colour], slide: Slide) -> Iterator[str]:
    for label, alike in tiles.groupby("label"):
        x, y, extent = alike[["x", "y", "extent"]].to_numpy().T
        boxes = shapely.box(x, y, x + extent, y + extent)
        merged = (x % extent == 0) & (y % extent == 0) & (len(boxes) > MAX_BOXES)
        for area in (*boxes[~merged], *shapely.get_parts(shapely.union_all(boxes[merged]).simplify(0))):
            yield format_area(area, label=label, colour=colours[label], origin=slide.qupath_origin)
