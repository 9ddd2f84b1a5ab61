"""From the labels of slides or patients to a head for tiles, a head for slides, and their estimated accuracy."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fewpatch.console import listed, log, progress
from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import Estimate
from fewpatch.evaluation.slide_calls import Calls, call_slides
from fewpatch.evaluation.slide_scores import add_labels, score_calls
from fewpatch.inference.projection import FITTED_ROWS, Embeddings, FeatureSet, Projection
from fewpatch.model.head import Head
from fewpatch.model.slide_head import SlideHead
from fewpatch.patches.bags import Bags, find_bags
from fewpatch.patches.identity import fold_name
from fewpatch.patches.patchset import UNLABELLED, PatchSet, Rows
from fewpatch.training.multiple_instance import Tiles, fit_bags, split_tiles
from fewpatch.training.probe.classifier import Classifier
from fewpatch.training.probe.fit import build_head

MIN_PATIENTS = 3  # of each class: one to test on, one to learn from, and one whose tiles that judges

_NORMAL = re.compile(
    r"normal|benign|healthy|control|neg(ative)?|clear|absent|no|false|"
    r"(no|non|not) ?(tumou?r|cancer|malignant|lesion|metastas[ie]s)|(tumou?r|cancer) free"
)


@dataclass(frozen=True, eq=False)
class BagProbe:
    """The fitted heads. `held_out` has each slide's and patient's call in the cross-validation of the `estimate`."""

    head: Head
    slide_head: SlideHead
    estimate: Estimate | None
    held_out: Calls


def choose_tiles(patches: PatchSet) -> PatchSet:
    """The tiles that are in a bag or marked as one of the bags' classes, which become the set's."""
    bags = _require_bags(patches)
    table, in_bag = patches.table, bags.labels != ""
    group = "patient" if (table["patient"] != "").any() else "slide"
    counts = table[group][in_bag].groupby(bags.labels[in_bag]).nunique()
    if len(counts) < 2 or counts.min() < MIN_PATIENTS:
        raise InputError(
            f"{patches.name}: learning from {bags.unit} labels needs two or more classes, each with at least "
            f"{MIN_PATIENTS} {group}s, but has {listed(f'{count} {label!r}' for label, count in counts.items())}. "
            "Add more or, if each slide is wholly of its class, give --labels-of patch."
        )
    marked = table["label"].isin(bags.classes)
    others = sorted(set(table["label"][~marked].unique()) - {""})
    if others:
        log.warning(
            f"{patches.name}: the patches labelled {listed(map(repr, others))} teach nothing, since no {bags.unit} "
            f"has that label. To use them, name them as one of {listed(map(repr, bags.classes), 20)}."
        )
    chosen = patches.relabel(table["label"].where(marked, "").to_numpy()).take((in_bag | marked).to_numpy())
    return chosen.with_classes(bags.classes)


def list_normals(patches: PatchSet, normal: str | None) -> list[int | None]:
    """The classes that may be the one with no finding, and None if the findings may be diffuse."""
    names = [fold_name(name) for name in patches.classes]
    if normal is not None:
        if fold_name(normal) not in names:
            raise InputError(f"{patches.name}: --normal {normal!r} is none of its labels, {listed(patches.classes)}.")
        return [names.index(fold_name(normal))]
    plain = [at for at, name in enumerate(names) if _NORMAL.fullmatch(re.sub(r"[\W\d_]+", " ", name).strip())]
    return [*(plain or range(len(names))), None]


def fit_bag_probe(known: FeatureSet, normals: list[int | None], most_folds: int, seed: int) -> BagProbe:
    """Fit on the features of `choose_tiles`. Each fold of the estimate makes every choice again, by itself."""
    patches, bags = known.patches, _require_bags(known.patches)
    numbers, everything = _number_tiles(patches, bags), np.arange(len(patches))
    folds = split_tiles(numbers, most_folds, seed) if most_folds >= 2 else []

    def fit_rows(rows: Rows) -> tuple[Projection, Embeddings, Classifier, SlideHead]:
        sample = rows[:: math.ceil(len(rows) / FITTED_ROWS)]
        projection = known.fit_projection(np.union1d(sample, np.intersect1d(rows, known.copied)))
        embeddings = projection(known.features)
        tiles = Tiles(embeddings[rows], numbers.iloc[rows], len(patches.classes), bags.unit)
        return projection, embeddings, *fit_bags(tiles, normals, seed)

    by_fold = []
    with progress(f"Learning from {bags.unit}s", len(folds) + 1) as advance:
        for test in folds:
            _, embeddings, classifier, head = fit_rows(np.setdiff1d(everything, test))
            test = test[numbers["bag"].to_numpy()[test] != UNLABELLED]
            probabilities = classifier.probabilities(embeddings[test])
            by_fold.append(call_slides(head, patches.classes, patches.table.iloc[test], probabilities))
            advance(1)
        projection, _, classifier, head = fit_rows(everything)
    if not folds:
        return BagProbe(build_head(projection, classifier, 1), head, None, {})
    calls = {unit: pd.concat([fold.get(unit) for fold in by_fold]) for fold in by_fold for unit in fold}
    held_out = add_labels(calls, patches.table, bags, head.name_normal(patches.classes))
    cohort, group = score_calls(held_out, patches.classes), "patient" if "patient" in calls else "slide"
    method = f"cross-validated by {group} in {len(folds)} folds"
    main = cohort.main
    estimate = Estimate(main.accuracy, main.balanced_accuracy, len(patches), method, cohort=cohort)
    estimate = replace(estimate, interval=main.intervals.accuracy, balanced_interval=main.intervals.balanced_accuracy)
    estimate = estimate.with_caveat(" ".join(cohort.list_cautions()))
    return BagProbe(build_head(projection, classifier, 1), head, estimate, held_out)


def _require_bags(patches: PatchSet) -> Bags:
    bags = find_bags(patches.table)
    if bags is None:
        raise InputError(f"{patches.name}: no tile of a labelled slide can be read. Copy or scan the slides again.")
    return bags


def _number_tiles(patches: PatchSet, bags: Bags) -> pd.DataFrame:
    """The table of a Tiles."""
    table = patches.table
    names = {
        "bag": table[bags.unit].where(bags.labels != ""),
        "slide": table["slide"],
        "group": table["patient"].where(table["patient"] != "", "/" + table["slide"]),
    }
    numbers = pd.DataFrame({name: pd.factorize(column, sort=True)[0] for name, column in names.items()})
    return numbers.assign(bag_label=pd.Index(patches.classes).get_indexer(bags.labels), label=patches.targets)
