"""Scoring a verdict model on labelled slides that no training used."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.evaluation.slide_calls import Calls
from fewpatch.evaluation.slide_scores import CohortScores, label_patients, score_calls
from fewpatch.maps.scan_files import Scan
from fewpatch.maps.verdict.labels import read_slide_labels
from fewpatch.maps.verdict.lesions import FEATURES
from fewpatch.maps.verdict.model import (
    VerdictModel,
    pick_worst_slides,
)
from fewpatch.patches.bags import Unit
from fewpatch.patches.identity import fold_name
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables.patients import fold_patient


def read_test_labels(
    path: Path, labels_of: Unit | None, model: VerdictModel, heatmaps: Path, scans: Mapping[str, Scan]
) -> tuple[pd.DataFrame, Unit]:
    """The labels of the slides that are new to both models, in the verdict's spelling, and what they describe."""
    problems = Problems(str(path))
    labels_of = labels_of or (model.labels_of if model.labels_of == "patient" else None)
    slides, _, unit = read_slide_labels(path, heatmaps, scans, labels_of, problems)
    learned = [name for name, scan in scans.items() if scan.slide.key in model.slide_keys]
    patients = [*slides["patient"][slides["slide"].isin(learned)], *(scans[name].slide.patient for name in learned)]
    known = set(map(fold_patient, patients)) - {""}
    seen = slides["slide"].isin(learned) | slides["patient"].map(fold_patient).isin(known)
    if seen.all():
        raise InputError(f"{path}: training used all these slides or their patients. Label new ones to score on.")
    if seen.any():
        problems.warn(
            f"not scored, since the verdict learned from them or their patients: {listed(slides['slide'][seen])}."
        )
    spelt = slides["label"].map(fold_name).map({fold_name(name): name for name in model.classes})
    if spelt.isna().any():
        raise InputError(
            f"{path}: the verdict has no class named {listed(map(repr, slides['label'][spelt.isna()].unique()))}. "
            f"Its classes are {listed(map(repr, model.classes), 20)}. Rename or remove those labels."
        )
    return slides.assign(label=spelt)[~seen], unit


def score_verdicts(table: pd.DataFrame, truth: pd.DataFrame, unit: Unit, model: VerdictModel) -> CohortScores:
    """The calls in `table` against the labels of `read_test_labels`, by slide and by patient where each is known."""
    slides = truth.merge(table.drop(columns=["label", "patient"]), on="slide")
    # A patient's slides may differ only in that some are of the class that no lesion at all would give.
    normal = model.classes[model.linear.probabilities(np.zeros((1, len(FEATURES)))).argmax()]
    patients = pick_worst_slides(slides)
    patients = patients.assign(label=patients["patient"].map(label_patients(slides, normal))).dropna(subset="label")
    calls: Calls = {"slide": slides} if unit == "slide" else {}
    if len(patients):
        calls["patient"] = patients
    return score_calls(calls, model.classes)
