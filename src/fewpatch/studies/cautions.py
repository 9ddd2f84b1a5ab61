"""Reasons why a study's scores may be higher or lower than a user would get on new slides."""

from collections.abc import Iterator

import numpy as np

from fewpatch.console import listed
from fewpatch.model.leakage_record import IDS_UNCHECKED, LeakageRecord, Role
from fewpatch.model.model import load_model
from fewpatch.patches.patchset import PatchSet
from fewpatch.studies.layout import Study


def find_cautions(study: Study) -> Iterator[str]:
    """A sentence for each leak into the test patches, and for classes that folds hold too few labels of."""
    first = study.runs[0]
    test = first.test.patches if study.protocol == "fixed" else study.data.labelled()
    if study.protocol == "stratified":
        reason = "The folds ignore slides" if test.group_by else "No slide or patient ids are known"
        yield f"{reason}, so one slide may be on both sides of a fold: expect less on new slides."
    if study.protocol == "fixed":
        for name, subset in ("The training data", first.train), ("The validation data", first.validation):
            if subset:
                yield from _describe_leak(name, LeakageRecord().including(subset.patches, "labelled"), test)
        if not (test.group_by and first.train.patches.group_by):
            yield "Slide ids are missing, so whether training and test data share slides was not checked."
    for weak in {task.weak.path: task.weak for task in study.pretrainings}.values():
        yield from _describe_leak("The weak data", LeakageRecord().including(weak.patches, "labelled"), test)
    encoders = {run.recipe.init_file for run in study.runs if run.recipe.init_file}
    for path in sorted(encoders - {task.path for task in study.pretrainings}):
        name, leakage = f"The data that trained {path.name}", load_model(path, allow_encoder=True).leakage
        yield from _describe_leak(name, leakage, test) or _describe_leak(name, leakage, test, "unlabelled")
        if leakage.ids_missing:
            yield f"{path.name}: {IDS_UNCHECKED}"

    classes = np.array(study.data.classes)
    fewest = np.min([split.count_labels(study.data) for split in study.splits], axis=0)
    if not fewest.all():
        absent = listed(classes[fewest == 0])
        yield f"Some training folds have no label of {absent}, whose test patches then count as wrong."
    most = max((budget for budget in study.budgets if budget != "all"), default=1)
    short = [f"{name} ({count})" for name, count in zip(classes, fewest, strict=True) if 0 < count < most]
    if short:
        yield f"Some training folds have fewer than {most:,} labels of {listed(short)}, and use what there is."


def _describe_leak(name: str, leakage: LeakageRecord, test: PatchSet, role: Role = "labelled") -> list[str]:
    overlap, parts = leakage.overlap(test.table, role), []
    for column, shown in ("patient", "patient"), ("slide", "slide"), ("pixels", "id"):
        found = overlap[column].to_numpy()
        if found.any():
            names = listed(test.table[shown][found].unique(), 3)
            parts.append(f"the {column} of {found.sum():,} test patches ({names})")
    return [f"{name} shares {' and '.join(parts)}, so the scores are optimistic."] if parts else []
